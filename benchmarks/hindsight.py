"""Hindsight goals through `read` and `returns.transitions`, beside SB3's `HerReplayBuffer`."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.harness import speed_row
from envtools import Chunk, ReplayBuffer, returns
from envtools.torch import to_torch

LANES, EPISODE = 20, 50
BATCH, GAMMA, RELABELLED = 256, 0.98, 0.8
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}  # those of FetchPush
ROUNDS = {"rounds": 15, "seconds": 0.05}


class GoalEnv(gym.Env):
    """The spaces and the reward that SB3's buffer asks an env for. It is never stepped."""

    observation_space = gym.spaces.Dict({k: gym.spaces.Box(0, 1, (n,)) for k, n in SIZES.items()})
    action_space = gym.spaces.Box(0, 1, (4,))

    @staticmethod
    def compute_reward(achieved, goal, info=None):
        return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)


def goal_steps(rows, rng):
    """Random steps, in episodes that a time limit ends."""
    obs = {key: rng.random((rows + 1, LANES, size), np.float32) for key, size in SIZES.items()}
    truncated = np.zeros((rows, LANES), bool)
    truncated[EPISODE - 1 :: EPISODE] = True
    return Chunk.from_arrays(
        obs={key: leaf[:-1] for key, leaf in obs.items()},
        action=rng.random((rows, LANES, 4), np.float32),
        reward=-np.ones((rows, LANES)),
        next_obs={key: leaf[1:] for key, leaf in obs.items()},
        terminated=np.zeros_like(truncated),
        truncated=truncated,
    )


def sb3_hindsight(chunk):
    spaces = GoalEnv.observation_space, GoalEnv.action_space
    envs = DummyVecEnv([GoalEnv] * LANES)
    buffer = HerReplayBuffer(chunk.reward.size, *spaces, envs, "cpu", LANES)
    both = chunk.obs, chunk.next_obs
    for t, ended in enumerate(chunk.truncated):
        obs, next_obs = ({key: leaf[t] for key, leaf in nest.items()} for nest in both)
        infos = [{"TimeLimit.truncated": flag} for flag in ended]
        buffer.add(obs, next_obs, chunk.action[t], chunk.reward[t], ended, infos)
    return lambda: buffer.sample(BATCH)


def hindsight(replay, rng):
    """Return a sampler of 3-step transitions and their goals, as tensors."""

    def sample():
        batch = replay.sample(BATCH)
        _, after = replay.extent(batch.index)
        later = replay.read(batch.index, start=rng.integers(after + 1)).next_obs["achieved_goal"][0]
        relabelled = rng.random((BATCH, 1)) < RELABELLED
        goal = np.where(relabelled, later, batch.obs["desired_goal"])
        window = replay.read(batch.index, 3)
        reward = GoalEnv.compute_reward(window.next_obs["achieved_goal"], goal)
        return to_torch(returns.transitions(window, gamma=GAMMA, reward=reward)), to_torch(goal)

    return sample


def run():
    rng = np.random.default_rng(0)
    for size in (100_000, 1_000_000):
        chunk = goal_steps(size // LANES, rng)
        replay = ReplayBuffer(size, gamma=GAMMA, seed=0)
        replay.add(chunk)
        calls = hindsight(replay, rng), sb3_hindsight(chunk)
        yield speed_row(f"From {size:,} steps", "", *calls, 2, **ROUNDS)
