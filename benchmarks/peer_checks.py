"""`check_nstep` and `check_gae` on other libraries, each used by its own conventions."""

import functools
import re

import cpprb
import gymnasium as gym
import jax
import numpy as np
import rlax
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer, RolloutBuffer
from tensordict import TensorDict
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.data import Batch, ReplayBuffer
from torchrl.envs import MultiStepTransform
from torchrl.objectives.value import TD0Estimator, functional

from benchmarks.harness import named
from envtools.testing import check_gae, check_nstep

# In the n-step adapters an observation is its own value, so V is the identity.
SPACE = gym.spaces.Box(-np.inf, np.inf, (1,))
FOLDED = "a time limit's bootstrap goes into the reward"


def folded(reward, next_value, terminated, truncated, gamma):
    """Return the reward and `done` for code that knows only one kind of ending."""
    return reward + gamma * next_value * (truncated & ~terminated), terminated | truncated


def sb3_gae(reward, value, next_value, terminated, truncated, gamma, lam):
    reward, done = folded(reward, next_value, terminated, truncated, gamma)
    buffer = RolloutBuffer(len(reward), SPACE, SPACE, "cpu", lam, gamma, reward.shape[1])
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = reward, value, done[:-1]
    buffer.compute_returns_and_advantage(torch.from_numpy(next_value[-1]), done[-1])
    return buffer.advantages


def sb3_nstep(reward, next_value, terminated, truncated, gamma, n):
    buffer = NStepReplayBuffer(len(reward) + 1, SPACE, SPACE, "cpu", n_steps=n, gamma=gamma)
    done, zero = terminated | truncated, np.zeros(1)
    for t in range(len(reward)):
        info = {"TimeLimit.truncated": truncated[t] and not terminated[t]}  # as its VecEnvs do
        buffer.add(zero, next_value[t], zero, reward[t], done[t], [info])
    batch = buffer._get_samples(np.arange(len(reward)))
    return (batch.rewards + (1 - batch.dones) * batch.discounts * batch.next_observations)[:, 0]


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


def torchrl_gae(estimate, reward, value, next_value, terminated, truncated, gamma, lam):
    arrays = value, next_value, reward, terminated | truncated, terminated
    tensors = (torch.tensor(x.T)[..., None] for x in arrays)
    return estimate(torch.tensor(gamma), torch.tensor(lam), *tensors)[0][..., 0].T


def torchrl_vec_gae_above_zero(lam, **rest):
    return torchrl_gae(functional.vec_generalized_advantage_estimate, lam=max(lam, 1e-6), **rest)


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


def cpprb_nstep(reward, next_value, terminated, truncated, gamma, n):
    truncated = np.append(truncated[:-1], True)
    reward, done = folded(reward, next_value, terminated, truncated, gamma)
    nstep = {"size": n, "gamma": gamma, "rew": "rew", "next": "next_obs"} if n > 1 else None
    buffer = cpprb.ReplayBuffer(len(reward), {"rew": {}, "next_obs": {}, "done": {}}, Nstep=nstep)
    for t in range(len(reward)):
        buffer.add(rew=reward[t], next_obs=next_value[t], done=done[t])
        if done[t]:
            buffer.on_episode_end()
    rows = buffer.get_all_transitions()
    return (rows["rew"] + np.where(rows["done"], 0, gamma**n * rows["next_obs"]))[:, 0]


RLAX_GAE = jax.jit(rlax.truncated_generalized_advantage_estimation)
RLAX_NSTEP = jax.jit(rlax.n_step_bootstrapped_returns, static_argnums=3)


def padded(x, rows=256):
    """One length spares compilations. Rows in front cannot change those after them."""
    return np.pad(x.astype(np.float32), (rows - len(x), 0))


def rlax_gae(reward, value, next_value, terminated, truncated, gamma, lam):
    reward, done = folded(reward, next_value, terminated, truncated, gamma)
    values = np.append(padded(value), next_value[-1])
    return np.asarray(RLAX_GAE(padded(reward), padded(gamma * ~done), lam, values))[-len(reward) :]


def rlax_nstep(reward, next_value, terminated, truncated, gamma, n):
    arrays = map(padded, (reward, gamma * ~terminated, next_value))
    return np.asarray(RLAX_NSTEP(*arrays, n, padded(~truncated)))[-len(reward) :]


def row(check, package, what, adapter, convention="", **options):
    try:
        check(adapter, **options)
        result = "passes"
    except AssertionError as error:
        fault, settings = re.search(r"wrong: (.*?)\.\n.* has (.*?):", str(error), re.S).groups()
        cause = error.__cause__
        result = f"fails at {settings}: " + (f"raises `{type(cause).__name__}`" if cause else fault)
    work = f"`{check.__name__}`" + ", batched" * bool(options)
    peer = named(package, what) + (f" ({convention})" if convention else "")
    return work, peer, "", "", result, ""


def run():
    sb3 = "stable-baselines3"
    yield row(check_gae, sb3, "`RolloutBuffer`", sb3_gae, FOLDED, batched=True)
    yield row(check_gae, "tianshou", "`compute_episodic_return`", tianshou_gae)
    for name in ("generalized_advantage_estimate", "vec_generalized_advantage_estimate"):
        adapter = functools.partial(torchrl_gae, getattr(functional, name))
        yield row(check_gae, "torchrl", f"`{name}`", adapter, batched=True)
    adapter, what = torchrl_vec_gae_above_zero, "`vec_generalized_advantage_estimate`"
    yield row(check_gae, "torchrl", what, adapter, "1e-6 for a `lam` of 0", batched=True)
    yield row(check_gae, "rlax", "`truncated_generalized_advantage_estimation`", rlax_gae, FOLDED)

    yield row(check_nstep, sb3, "`NStepReplayBuffer`", sb3_nstep)
    yield row(check_nstep, "tianshou", "`compute_nstep_return`", tianshou_nstep)
    what = "`MultiStepTransform`, then `TD0Estimator`"
    yield row(check_nstep, "torchrl", what, torchrl_nstep, "default `done_keys`")
    adapter = functools.partial(torchrl_nstep, done_keys=["done"])
    yield row(check_nstep, "torchrl", what, adapter, '`done_keys=["done"]`')
    yield row(check_nstep, "cpprb", "`Nstep`", cpprb_nstep, FOLDED)
    what = "`n_step_bootstrapped_returns`"
    yield row(check_nstep, "rlax", what, rlax_nstep, "`lambda_t` is 0 at a time limit")
