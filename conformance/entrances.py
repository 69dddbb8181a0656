"""Ways to record a vector env. Each takes about `steps` steps a lane, and returns the chunks."""

import math

import gymnasium as gym

from conformance.reference import SEED
from envtools import Collector, VectorRecordChunks
from envtools.sb3 import PPO

LENGTH = 16  # short, so that episodes run across chunks


def own_loop(env, steps):
    """Drive a recording wrapper with random actions."""
    env.action_space.seed(SEED)
    env.reset(seed=SEED)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if not isinstance(env, gym.vector.VectorEnv) and (terminated or truncated):
            env.reset()
    env.close()
    return env.pop_chunks()


def vector_record_chunks(envs, steps):
    return own_loop(VectorRecordChunks(envs, LENGTH), steps)


def collector(env, steps, **options):
    with Collector(env, length=LENGTH, seed=SEED, **options) as source:
        return [source.collect() for _ in range(math.ceil(steps / LENGTH))]


def ppo(env, steps):
    """Train on one rollout, and return it."""
    is_dict = isinstance(env.observation_space, gym.spaces.Dict)
    policy = "MultiInputPolicy" if is_dict else "MlpPolicy"
    model = PPO(policy, env, n_steps=steps, batch_size=steps, n_epochs=1, seed=SEED, device="cpu")
    model.learn(1)
    env.close()
    return [model.last_chunk]
