"""GAE beside SB3, rlax, Tianshou and rlox, and how the kernels' time grows."""

import gymnasium as gym
import jax
import numpy as np
import rlax
import rlox
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.data import Batch, ReplayBuffer

from benchmarks.harness import check_same, named, speed_row
from envtools import Steps, returns

GAMMA, LAM = 0.99, 0.95


def rollout(rows, lanes):
    rng = np.random.default_rng(0)
    reward = rng.standard_normal((rows, lanes), np.float32)
    values = rng.standard_normal((rows + 1, lanes), np.float32)
    return reward, values, rng.random((rows, lanes)) < 0.03


def envtools_gae(reward, values, done):
    steps = Steps(reward, terminated=done, truncated=np.zeros_like(done))
    value, next_value = values[:-1], values[1:]
    return lambda: returns.gae(steps, value=value, next_value=next_value, gamma=GAMMA, lam=LAM)[0]


def sb3_gae(reward, values, done):
    rows, lanes = reward.shape
    space = gym.spaces.Box(0, 1, (1,))
    buffer = RolloutBuffer(rows, space, space, "cpu", LAM, GAMMA, lanes)
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = reward, values[:-1], done[:-1]
    last = torch.from_numpy(values[-1])

    def gae():
        buffer.compute_returns_and_advantage(last, done[-1])
        return buffer.advantages

    return gae


def rlax_gae(reward, values, done):
    one = rlax.truncated_generalized_advantage_estimation
    batched = jax.jit(jax.vmap(lambda r, d, v: one(r, d, LAM, v), in_axes=1, out_axes=1))
    inputs = jax.device_put((reward, np.float32(GAMMA) * ~done, values))
    return lambda: batched(*inputs).block_until_ready()


def tianshou_gae(reward, values, done):
    """Tianshou wants the lanes end to end, so each lane's last step is marked as truncated."""
    cut = np.zeros_like(done)
    cut[-1] = ~done[-1]
    rew, term, trunc, value, next_value = (
        x.T.ravel() for x in (reward, done, cut, values[:-1], values[1:])
    )
    buffer = ReplayBuffer.from_data(rew, rew, rew, term, trunc, term | trunc, rew)
    batch, index = Batch(rew=rew, terminated=term, truncated=trunc), np.arange(len(rew))
    compute = Algorithm.compute_episodic_return
    shape = reward.shape[::-1]
    return lambda: compute(batch, buffer, index, next_value, value, GAMMA, LAM)[1].reshape(shape).T


def rlox_gae(reward, values, done):
    """rlox takes one lane, in float64."""
    reward, values, done = (x[:, 0].astype(np.float64) for x in (reward, values, done))
    inputs = reward, values[:-1], done, float(values[-1]), GAMMA, LAM
    return lambda: rlox.compute_gae(*inputs)[0]


def other_estimators(reward, values, done):
    steps = Steps(reward, terminated=done, truncated=np.zeros_like(done))
    value = values[:-1]
    log_rho = reward / 10
    shared = {"next_value": values[1:], "gamma": GAMMA}
    return {
        "`td_lambda`": lambda: returns.td_lambda(steps, lam=LAM, **shared),
        "`nstep`, n=5": lambda: returns.nstep(steps, n=5, **shared),
        "`retrace`": lambda: returns.retrace(steps, q=value, log_rho=log_rho, **shared),
        "`vtrace`": lambda: returns.vtrace(steps, value=value, log_rho=log_rho, **shared),
    }


def one_long_lane():
    data = rollout(2048, 1)
    ours = envtools_gae(*data)
    peer = rlox_gae(*data)
    check_same(lambda: ours()[:, 0], peer)
    yield speed_row("`gae`, [2048, 1]", named("rlox", "`compute_gae`"), ours, peer, 0.4)
    for work, other in other_estimators(*data).items():
        yield speed_row(f"{work}, [2048, 1]", "our `gae`", other, ours, seconds=0.02)


def nstep(rows, n):
    reward, values, done = rollout(rows, 8)
    steps = Steps(reward, terminated=done & False, truncated=done & False)
    return lambda: returns.nstep(steps, next_value=values[1:], gamma=GAMMA, n=n)


def run():
    for lanes, target in ((8, 50), (1024, 8)):
        data = rollout(128, lanes)
        ours = envtools_gae(*data)
        for name, make, goal in (
            (named("stable-baselines3", "`compute_returns_and_advantage`"), sb3_gae, target),
            (named("rlax", "under `jit`"), rlax_gae, None),
            (named("tianshou", "`compute_episodic_return`"), tianshou_gae, None),
        ):
            peer = make(*data)
            check_same(ours, peer)
            yield speed_row(f"`gae`, [128, {lanes}]", name, ours, peer, goal)
    yield from one_long_lane()
    work = "`nstep`, [10000, 8]"
    yield speed_row(f"{work}, n=5000", "itself with n=5", nstep(10_000, 5000), nstep(10_000, 5))
    yield speed_row(f"{work}, n=5", "itself on [1000, 8]", nstep(10_000, 5), nstep(1000, 5))
