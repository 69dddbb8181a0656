"""Planted mistakes, each marked with the kind of error that mypy must report on its line."""

import gymnasium as gym
import numpy as np
from torch import Tensor

from envtools import Chunk, Collector, NStepBuffer, RecordChunks, ReplayBuffer, Steps, make_vec
from envtools import batching as batch
from envtools import returns as ret
from envtools.sb3 import DQN, PPO
from envtools.torch import masked_mean, to_torch


def takes_nothing() -> int:
    return 0


def recording() -> None:
    Collector("CartPole-v1", takes_nothing, length=8)  # error: arg-type
    Collector("CartPole-v1", "random", length=8)  # error: arg-type
    Collector("CartPole-v1", lenght=8)  # error: call-arg
    Collector(4, length=8)  # error: arg-type
    make_vec("CartPole-v1", "4")  # error: arg-type
    make_vec(gym.make("CartPole-v1"), 4)  # error: arg-type
    RecordChunks(gym.make("CartPole-v1"), 8, on_chunk=takes_nothing)  # error: arg-type
    with Collector("CartPole-v1", length=8) as collector:
        collector.colect()  # error: attr-defined
        print(collector.pop_episodes()[0].reward)  # error: attr-defined
    with make_vec("CartPole-v1", 4) as envs:
        print(envs.n_envs)  # error: attr-defined


def fields(chunk: Chunk) -> None:
    print(chunk.rewards)  # error: attr-defined
    chunk.reward.detach()  # error: attr-defined
    to_torch(chunk).reward.astype(float)  # error: attr-defined
    chunk.reward = chunk.reward * 2  # error: misc
    masked_mean(chunk, chunk.valid)  # error: arg-type


def estimators(chunk: Chunk, value: np.ndarray, tensor: Tensor) -> None:
    ret.gae(chunk, value=value, next_value=value, gamma=0.9, lambda_=1)  # error: call-arg
    ret.gae(chunk, value=value, next_value=value, gamma=0.9, lam=1).mean()  # error: attr-defined
    ret.nstep(chunk.reward, next_value=value, gamma=0.9, n=3)  # error: arg-type
    ret.nstep(chunk, next_value=value, gamma="0.9", n=3)  # error: arg-type
    ret.nstep(chunk, next_value=None, gamma=0.9, n=3)  # error: arg-type
    ret.nstep(chunk, next_value=value, gamma=0.9, n=3).detach()  # error: attr-defined
    ret.nstep(chunk, next_value=tensor, gamma=0.9, n=3).astype(int)  # error: attr-defined
    Steps(value, terminated=True, truncated=value)  # error: arg-type


def buffers(chunk: Chunk, replay: ReplayBuffer) -> None:
    ReplayBuffer(1000)  # error: call-arg
    replay.add(NStepBuffer(3, 0.99).add(chunk))  # error: arg-type
    print(replay.sample(32).done)  # error: attr-defined
    ReplayBuffer.load("replay.zip").sampel(32)  # error: attr-defined
    batch.pad(replay.sample(32))  # error: arg-type
    with batch.prefetch([chunk]) as ahead:
        print(next(ahead).dones)  # error: attr-defined


def stable_baselines() -> None:
    DQN.load("dqn.zip").lern(100)  # error: attr-defined
    PPO.load("ppo.zip").prefill([])  # error: attr-defined
