"""Small envs and comparisons for the bridges and the on-policy algorithms."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

from envtools.testing import ScriptedEnv

MODES = list(AutoresetMode)
NEXT, SAME = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
TWO = spaces.Discrete(2)
MIXED = spaces.Dict({"vector": VECTOR, "choice": spaces.Discrete(3)})


class Noise(gym.Env):
    """Random observations, rewards that depend on the action, and both kinds of ending."""

    def __init__(self, observation_space=VECTOR, action_space=TWO):
        self.observation_space, self.action_space = deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps, self.options = 0, options
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps, self.action = self.steps + 1, action
        reward = float(np.sum(action)) + self.np_random.normal()
        terminated = bool(self.np_random.random() < 0.15)
        return self.observation_space.sample(), reward, terminated, self.steps == 5, {}


class Masked(Noise):
    """Allows a random part of the actions on each step, and raises at any other."""

    def action_masks(self):
        space = self.action_space
        sizes = [2] * space.n if isinstance(space, spaces.MultiBinary) else None
        sizes = sizes or np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.allowed = [self.np_random.random(size) < 0.4 for size in sizes]
        for allowed in self.allowed:
            allowed[self.np_random.integers(len(allowed))] = True
        return np.concatenate(self.allowed)

    def step(self, action):
        for allowed, choice in zip(getattr(self, "allowed", ()), np.ravel(action), strict=False):
            assert allowed[int(choice)]
        return super().step(action)


class Unfamiliar(SyncVectorEnv):
    """A next-step env of a kind whose `reset_mask` envtools does not know to work."""


def scripts(*lengths, **options):
    return [partial(ScriptedEnv, length, **options) for length in lengths]


class Hook(BaseCallback):
    """Calls `step` and `end` with itself, and stops the run on call number `stop_at`."""

    def __init__(self, step=None, end=None, stop_at=None):
        super().__init__()
        self.step, self.end, self.stop_at, self.chunks = step, end, stop_at, []

    def _on_step(self):
        if self.step:
            self.step(self)
        return self.n_calls != self.stop_at

    def _on_rollout_end(self):
        self.chunks.append(getattr(self.model, "last_chunk", None))
        if self.end:
            self.end(self)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.policy.parameters()])


def assert_same_weights(ours, stock, atol=1e-4):
    assert ours.num_timesteps == stock.num_timesteps
    torch.testing.assert_close(weights(ours), weights(stock), atol=atol, rtol=0)


def tiny(kind, env, policy="MlpPolicy", policy_kwargs=(), **options):
    """Build a small on-policy model whose every update moves the weights by far more than 1e-4."""
    defaults = {"n_steps": 8, "seed": 3, "learning_rate": 3e-3, "gamma": 0.9, "device": "cpu"}
    if "PPO" in kind.__name__:
        defaults |= {"batch_size": 8, "n_epochs": 2}
    if "TRPO" in kind.__name__:
        defaults |= {"batch_size": 8, "n_critic_updates": 2, "cg_max_steps": 3}
    policy_kwargs = {"net_arch": [8], **dict(policy_kwargs)}
    return kind(policy, env, policy_kwargs=policy_kwargs, **{**defaults, **options})


class Centring(FlattenExtractor):
    """Keeps a running mean of the rows that it is trained on."""

    mean = 0.0

    def forward(self, obs):
        if self.training:
            self.mean = 0.5 * (self.mean + obs.mean(0))
        return obs - self.mean
