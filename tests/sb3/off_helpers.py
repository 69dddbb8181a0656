"""Small envs and models for the off-policy tests, and checks of what their buffers hold."""

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from envtools.sb3 import DQN
from envtools.testing import ScriptedEnv

torch.set_num_threads(1)

BOX = spaces.Box(0, 10, (1,), np.float32)


def stock_class(name):
    return getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)


def scripted(lengths=1000, *, box=False, as_dict=False, **script):
    env = ScriptedEnv(lengths, **script)
    env.observation_space = spaces.Box(0, 1000, (2,), np.float32)
    if box:
        env.action_space = BOX
    if as_dict:
        space = spaces.Dict(x=env.observation_space, parity=spaces.Discrete(2))
        return gym.wrappers.TransformObservation(
            env, lambda x: {"x": x, "parity": int(x[1]) % 2}, space
        )
    return env


def painted(channels=1, lengths=7, size=(14, 13), **script):
    """Channel-last images that differ with the episode, the step, the row and the channel."""
    shape = (*size, channels)
    pattern = np.arange(np.prod(shape)).reshape(shape)
    return gym.wrappers.TransformObservation(
        scripted(lengths, **script),
        lambda x: ((pattern + 16 * x[0] + x[1]) % 256).astype(np.uint8),
        spaces.Box(0, 255, shape, np.uint8),
    )


def build(env, algorithm=DQN, **options):
    """A tiny model with gamma 0.5, which only collects unless `learning_starts` is given."""
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    defaults = {"buffer_size": 200, "batch_size": 8, "learning_starts": 10**6, "train_freq": 1}
    defaults |= {"gamma": 0.5, "seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}
    return algorithm(policy, env, **defaults | options)


def rows(batch):
    """The distinct rows of a sample, as sorted flat tuples of all the fields."""
    columns = []
    for field in batch[:5]:
        columns += [field[k] for k in sorted(field)] if isinstance(field, dict) else [field]
    columns += [] if batch.discounts is None else [batch.discounts]
    table = torch.cat([x.reshape(len(x), -1).double() for x in columns], dim=1)
    return sorted(set(map(tuple, table.tolist())))


def windows(model, env=None):
    """Map each stored `(episode, step)` to its window's `(episode, step, reward, done)`."""
    batch = model.replay_buffer.sample(2000, env)
    obs, after = batch.observations, batch.next_observations
    if isinstance(obs, dict):
        obs, after = obs["x"], after["x"]
    ends = torch.cat([after, batch.rewards, batch.dones], dim=1)
    return dict(zip(map(tuple, obs.tolist()), map(tuple, ends.tolist()), strict=True))


def run_of(episode, first, last, n=3, gamma=0.5, terminated=False):
    """What `windows` should give for unbroken steps from `first` to `last`, with rewards of 1."""
    expected = {}
    for step in range(first, last):
        end = min(step + n, last)
        reward = sum(gamma**k for k in range(end - step))
        expected[episode, step] = (episode, end, reward, terminated and end == last)
    return expected


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


class StopAt(BaseCallback):
    def __init__(self, step, error=None):
        super().__init__()
        self.step, self.error = step, error

    def _on_step(self):
        if self.n_calls == self.step and self.error:
            raise self.error
        return self.n_calls != self.step
