"""`read`, `returns.transitions` and `Recorder`, in the recipes that they are for."""

import dataclasses

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.harness import check_same, named, speed_row
from envtools import Chunk, Recorder, ReplayBuffer, returns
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
    """Return a 1-step and a 3-step sampler. Each gives transitions and their goals, as tensors."""

    def draw():
        batch = replay.sample(BATCH)
        _, after = replay.extent(batch.index)
        later = replay.read(batch.index, start=rng.integers(after + 1)).next_obs["achieved_goal"][0]
        relabelled = rng.random((BATCH, 1)) < RELABELLED
        return batch, np.where(relabelled, later, batch.obs["desired_goal"])

    def one_step():
        batch, goal = draw()
        reward = GoalEnv.compute_reward(batch.next_obs["achieved_goal"], goal)
        return to_torch(dataclasses.replace(batch, reward=reward)), to_torch(goal)

    def three_steps():
        batch, goal = draw()
        window = replay.read(batch.index, 3)
        reward = GoalEnv.compute_reward(window.next_obs["achieved_goal"], goal)
        return to_torch(returns.transitions(window, gamma=GAMMA, reward=reward)), to_torch(goal)

    return one_step, three_steps


def action_chunks(rng):
    replay = ReplayBuffer(2000, gamma=GAMMA, seed=0)
    for _ in range(10):
        images = rng.integers(256, size=(201, 96, 96, 3), dtype=np.uint8)
        action = rng.random((200, 7), np.float32)
        replay.add(Chunk.from_episode(images, action, np.zeros(200), terminated=True))

    def read():
        index = rng.integers(len(replay), size=64)  # no step has been dropped
        return replay.read(index, 2, start=-1), replay.read(index, 50, obs=False)

    return read, lambda: replay.sample_sequences(64, 50, across_episodes=False)


def single_steps(rng):
    """Two ways to store an episode of 100 steps, with 17 floats observed and 6 in the action."""
    obs, action = list(rng.random((101, 17), np.float32)), list(rng.random((100, 6), np.float32))
    recorder, replay = Recorder(128), ReplayBuffer(100_000, gamma=GAMMA)

    def record():
        for t in range(100):
            recorder.add(0, obs[t], 1.0, False, False, action[t])
        recorder.add(0, obs[100], 1.0, True, False)
        recorder.pop_chunks()

    def add_steps():
        for t in range(100):
            replay.add_step(obs[t], action[t], 1.0, obs[t + 1], t == 99, False)

    return record, add_steps


def run():
    rng = np.random.default_rng(0)
    name = named("stable-baselines3", "`HerReplayBuffer`, n=1")
    for size in (100_000, 1_000_000):
        chunk = goal_steps(size // LANES, rng)
        replay = ReplayBuffer(size, gamma=GAMMA, seed=0)
        replay.add(chunk)
        peer = sb3_hindsight(chunk)
        for n, ours, target in zip((1, 3), hindsight(replay, rng), (3, 2), strict=True):
            work = f"A hindsight batch of {BATCH}, n={n}, from {size:,} steps"
            yield speed_row(work, name, ours, peer, target, **ROUNDS)

    work = "50 actions and 2 images, for each of 64 samples"
    yield speed_row(work, "`sample_sequences` of 50", *action_chunks(rng), 10, **ROUNDS)

    calls = single_steps(rng)
    yield speed_row("`Recorder.add`", "`ReplayBuffer.add_step`", *calls, 1, per=100, **ROUNDS)

    drawn = replay.sample(BATCH, n=3)

    def fold():
        return returns.transitions(replay.read(drawn.index, 3), gamma=GAMMA)

    check_same(lambda: fold().reward, lambda: drawn.reward)
    calls = fold, lambda: replay.sample(BATCH, n=3)
    work = "`transitions(read(index, 3))`"
    yield speed_row(work, f"`sample({BATCH}, n=3)`", *calls, 0.33, **ROUNDS)
