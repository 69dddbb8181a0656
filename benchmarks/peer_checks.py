"""The checks of `envtools.testing` on other libraries, each used by its own conventions."""

import functools
import re

import cpprb
import gymnasium as gym
import jax
import numpy as np
import rlax
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer, RolloutBuffer
from stable_baselines3.common.buffers import ReplayBuffer as SB3ReplayBuffer
from tensordict import TensorDict
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.data import Batch, ReplayBuffer
from torchrl.envs import MultiStepTransform
from torchrl.objectives.value import TD0Estimator, functional

from envtools.testing import check_gae, check_nstep, check_replay

# In the n-step adapters an observation is its own value, so V is the identity.
SPACE = gym.spaces.Box(-np.inf, np.inf, (1,))


def sb3_gae(rewards, values, episode_starts, last_values, dones, gamma, lam):
    buffer = RolloutBuffer(len(rewards), SPACE, SPACE, "cpu", lam, gamma, rewards.shape[1])
    buffer.rewards, buffer.values, buffer.episode_starts = rewards, values, episode_starts
    buffer.compute_returns_and_advantage(torch.tensor(last_values), dones)
    return buffer.advantages


def tianshou_data(reward, next_value, terminated, truncated):
    buffer = ReplayBuffer(len(reward) + 1)
    for step in zip(reward, next_value, terminated, truncated, strict=True):
        fields = dict(zip(("rew", "obs_next", "terminated", "truncated"), step, strict=True))
        buffer.add(Batch(obs=0.0, act=0, **fields))
    batch, index = buffer.sample(0)
    return batch, buffer, index


def tianshou_gae(value, gamma, lam, **steps):
    data = tianshou_data(**steps)
    return Algorithm.compute_episodic_return(*data, steps["next_value"], value, gamma, lam)[1]


def tianshou_nstep(gamma, n, **steps):
    def target_q(buffer, index):
        return torch.tensor(buffer.obs_next[index])

    batch = Algorithm.compute_nstep_return(*tianshou_data(**steps), target_q, gamma, n)
    return batch.returns.flatten()


def torchrl_gae(estimate, reward, value, next_value, done, terminated, gamma, lam):
    tensors = (torch.tensor(x.T)[..., None] for x in (value, next_value, reward, done, terminated))
    return estimate(torch.tensor(gamma), torch.tensor(lam), *tensors)[0][..., 0].T


def torchrl_vec_gae_above_zero(terminated, lam, **rest):
    estimate = functional.vec_generalized_advantage_estimate
    return torchrl_gae(estimate, terminated=terminated, lam=max(lam, 1e-6), **rest)


def torchrl_nstep(reward, next_value, terminated, truncated, gamma, n, done_keys=None):
    """The transform holds back its last `n` rows, so an episode of padding follows the data."""
    truncated = np.append(truncated[:-1], True)
    arrays = {"reward": reward, "obs": next_value, "terminated": terminated, "truncated": truncated}
    arrays["done"] = terminated | truncated
    after = {name: torch.tensor(np.pad(x, (0, n)))[:, None] for name, x in arrays.items()}
    data = TensorDict({"next": after}, [len(reward) + n])
    data = MultiStepTransform(n, gamma, done_keys=done_keys).inv(data)
    estimator = TD0Estimator(gamma=gamma, value_network=None)
    return estimator.value_estimate(data, next_value=data["next", "obs"])[:, 0]


class Cpprb:
    def __init__(self, capacity, n, gamma):
        fields = {"obs": {"shape": 2}, "next_obs": {"shape": 2}, "act": {}, "rew": {}, "done": {}}
        nstep = {"size": n, "gamma": gamma, "rew": "rew", "next": "next_obs"} if n > 1 else None
        self.buffer = cpprb.ReplayBuffer(capacity, fields, Nstep=nstep)
        self.sample = lambda batch_size: self.buffer.sample(batch_size)

    def add(self, obs, act, rew, next_obs, done):
        self.buffer.add(obs=obs, act=act, rew=rew, next_obs=next_obs, done=done)
        if done:
            self.buffer.on_episode_end()


RLAX_GAE = jax.jit(rlax.truncated_generalized_advantage_estimation)
RLAX_NSTEP = jax.jit(rlax.n_step_bootstrapped_returns, static_argnums=3)


def padded(x, rows=256):
    """One length spares compilations. Rows in front cannot change those after them."""
    return np.pad(x.astype(np.float32), (rows - len(x), 0))


def rlax_gae(r_t, discount_t, lambda_, values):
    advantage = RLAX_GAE(padded(r_t), padded(discount_t), lambda_, padded(values, 257))
    return np.asarray(advantage)[-len(r_t) :]


def rlax_nstep(reward, next_value, terminated, truncated, gamma, n):
    arrays = map(padded, (reward, gamma * ~terminated, next_value))
    return np.asarray(RLAX_NSTEP(*arrays, n, padded(~truncated)))[-len(reward) :]


def fault(check, adapter, options):
    """Return the settings at which a check fails and what it finds, or None if it passes."""
    try:
        check(adapter, **options)
    except AssertionError as error:
        pattern = r"wrong: (.*?)\.\n.*? (?:has|with) (\w+=.*?):"
        name, settings = re.search(pattern, str(error), re.S).groups()
        cause = error.__cause__
        return f"At {settings}: " + (f"raises `{type(cause).__name__}`" if cause else name)
    return None


def run():
    blind = {"time_limits": False}  # for a layout that cannot express one
    starts = {"convention": ("starts", "last_value"), "batched": True}
    done = {"convention": ("done",), "batched": True}
    looped = functools.partial(torchrl_gae, functional.generalized_advantage_estimate)
    vectorised = functools.partial(torchrl_gae, functional.vec_generalized_advantage_estimate)
    one_key = functools.partial(torchrl_nstep, done_keys=["done"])
    cases = [
        ("SB3's `RolloutBuffer`", check_gae, sb3_gae, starts | blind),
        ("SB3's `ReplayBuffer`", check_replay, SB3ReplayBuffer, {}),
        ("SB3's `NStepReplayBuffer`", check_replay, NStepReplayBuffer, {}),
        ("Tianshou's GAE", check_gae, tianshou_gae, {}),
        ("Tianshou's n-step returns", check_nstep, tianshou_nstep, {}),
        ("rlax's GAE", check_gae, rlax_gae, {"convention": ("discounts", "T+1")} | blind),
        ("rlax's n-step returns", check_nstep, rlax_nstep, {}),
        ("TorchRL's GAE", check_gae, looped, done),
        ("TorchRL's vectorised GAE", check_gae, vectorised, done),
        ("TorchRL's vectorised GAE, `lam` above 0", check_gae, torchrl_vec_gae_above_zero, done),
        ("TorchRL's `MultiStepTransform`", check_nstep, torchrl_nstep, {}),
        ('TorchRL\'s `MultiStepTransform`, `done_keys=["done"]`', check_nstep, one_key, {}),
        ("cpprb's `Nstep`", check_replay, Cpprb, blind),
    ]
    passed = 0
    for name, *case in cases:
        if found := fault(*case):
            yield name, "", "", "", found, ""
        else:
            passed += 1
    yield "The other set-ups", "", "", "", f"{passed} pass", ""
