"""A user's script that mypy must accept. It is checked, and never run."""

from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from typing_extensions import assert_type

import envtools
from envtools import Chunk, Collector, EpisodeScore, ReplayBuffer, Transitions, batching, returns
from envtools.parallel import ActorPool
from envtools.sb3 import A2C, DQN, PPO, SAC, TD3
from envtools.torch import masked_mean, to_torch, unroll


def policy(obs: np.ndarray) -> np.ndarray:
    return np.zeros(len(obs), np.int64)


def recurrent_policy(obs: np.ndarray, state: np.ndarray) -> envtools.PolicyOutput:
    return envtools.PolicyOutput(policy(obs), extras={"value": obs[:, 0]}, state=state)


def critic(obs: Tensor) -> Tensor:
    return obs.sum(-1)


def recording() -> None:
    with envtools.make_vec("CartPole-v1", 4, workers=2) as envs:
        assert_type(envs.num_envs, int)
        with Collector(envs, policy, length=8, seed=0) as collector:
            assert_type(collector, Collector)
            assert_type(collector.collect(), Chunk[np.ndarray])
            assert_type(next(iter(collector)), Chunk[np.ndarray])
            assert_type(collector.pop_episodes(), list[EpisodeScore])
    Collector(gym.make("CartPole-v1"), recurrent_policy, length=8, initial_state=np.zeros(3))
    Collector("CartPole-v1", lambda obs: [0], length=8)
    env = envtools.RecordChunks(gym.make("CartPole-v1"), 8, on_chunk=ReplayBuffer(9, gamma=1).add)
    assert_type(env.pop_chunks(), list[Chunk[np.ndarray]])
    with ActorPool("CartPole-v1", None, actors=2, length=8) as pool:
        assert_type(pool, ActorPool)
        assert_type(next(pool), Chunk[np.ndarray])


def fields(chunk: Chunk, batch: Transitions) -> None:
    assert_type(chunk.reward, np.ndarray)
    assert_type(chunk[:4].valid, np.ndarray)
    assert_type(chunk.map_obs(lambda obs: obs / 255).continues, np.ndarray)
    assert_type(batch.discount, np.ndarray)
    assert_type(to_torch(chunk).reward, Tensor)
    assert_type(to_torch(chunk, "cpu")[:4].terminated, Tensor)
    assert_type(to_torch(batch).discount, Tensor)
    assert_type(to_torch([chunk])[0].reward, Tensor)
    assert_type(to_torch([batch])[0].reward, Tensor)
    assert_type(to_torch(chunk.reward), Tensor)


def on_arrays(chunk: Chunk, value: np.ndarray) -> None:
    advantage, target = returns.gae(chunk, value=value, next_value=value, gamma=0.99, lam=1)
    assert_type(advantage, np.ndarray)
    assert_type(target, np.ndarray)
    assert_type(returns.td_lambda(chunk, next_value=value, gamma=value, lam=0.9), np.ndarray)
    steps = envtools.Steps([1, 2.5], terminated=[False, True], truncated=[0, 0])
    assert_type(returns.nstep(steps, next_value=[0, 0], gamma=np.float32(1), n=3), np.ndarray)


def on_tensors(chunk: Chunk[Tensor], lstm: torch.nn.LSTM) -> None:
    value = critic(chunk.obs)
    ahead = chunk.next_value(value, critic)
    assert_type(ahead, Tensor)
    pair = returns.gae(chunk, value=value, next_value=ahead, gamma=0.99, lam=0.95)
    assert_type(pair, tuple[Tensor, Tensor])
    pair = returns.vtrace(chunk, value=value, next_value=ahead, log_rho=value, gamma=0.99)
    assert_type(returns.retrace(chunk, q=value, next_value=ahead, log_rho=value, gamma=1), Tensor)
    assert_type(masked_mean(pair[0], chunk.valid), Tensor)
    assert_type(unroll(lstm, chunk.obs, chunk.reset, chunk.state)[0], Tensor)


def on_untyped_values(chunk: Chunk, net: torch.nn.Module) -> None:
    returns.nstep(chunk, next_value=net(chunk.next_obs), gamma=0.99, n=3).unsqueeze(-1)


def buffers(chunk: Chunk) -> None:
    assert_type(envtools.NStepBuffer(3, 0.99).add(chunk), Transitions[np.ndarray])
    replay = ReplayBuffer.load(Path("replay.zip"))
    assert_type(replay, ReplayBuffer)
    replay.add(chunk)
    batch = to_torch(replay.sample(32))
    assert_type(replay.sample_sequences(4, 16), Chunk[np.ndarray])
    replay.update_priorities(batch.index, batch.reward.abs())
    with batching.prefetch(batching.episodes([chunk])) as episodes:
        assert_type(next(episodes), Chunk[np.ndarray])
        assert_type(batching.pack(episodes, length=8, batch_size=2), Iterator[Chunk[np.ndarray]])


def stable_baselines(chunk: Chunk) -> None:
    envs = envtools.make_vec("CartPole-v1", 4)
    assert_type(PPO("MlpPolicy", envs, n_steps=64).learn(100), PPO)
    assert_type(PPO.load("ppo.zip"), PPO)
    assert_type(PPO.load("ppo.zip", env=envs), PPO)
    A2C.load(Path("a2c.zip"), envs, device="cpu").set_env(envs)
    assert_type(A2C("MlpPolicy", "CartPole-v1").last_chunk, Chunk[np.ndarray] | None)
    assert_type(DQN("MlpPolicy", envs, n_steps=3, prioritized=True).learn(100), DQN)
    assert_type(DQN.load("dqn.zip", env=envs), DQN)
    assert_type(SAC.load(Path("sac.zip")), SAC)
    SAC(policy="MlpPolicy", env=envs, ent_coef="auto").prefill(chunk)
    TD3("MlpPolicy", gym.make("Pendulum-v1"), 1e-3, policy_delay=2).set_env(envs)
