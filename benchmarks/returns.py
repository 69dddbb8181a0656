"""GAE beside SB3, rlax, Tianshou and rlox."""

import gymnasium as gym
import jax
import numpy as np
import rlax
import rlox
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.data import Batch, ReplayBuffer

from benchmarks.harness import check_same, speed_row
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
    return lambda: rlox.compute_gae(*inputs)[0][:, None]


def run():
    for shape, name, make, target in (
        ((128, 8), "SB3", sb3_gae, 50),
        ((128, 8), "rlax", rlax_gae, None),
        ((128, 1024), "rlax", rlax_gae, None),
        ((128, 1024), "Tianshou", tianshou_gae, None),
        ((2048, 1), "rlox", rlox_gae, 0.4),
    ):
        data = rollout(*shape)
        ours = envtools_gae(*data)
        peer = make(*data)
        check_same(ours, peer)
        yield speed_row(f"`gae`, {list(shape)}", name, ours, peer, target)
