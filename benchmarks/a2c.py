"""`examples/a2c.py` beside SB3's A2C."""

import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.harness import named, speed_row
from examples import a2c

ENV, STEPS = "CartPole-v1", 20_480


def train(steps, seed):
    return a2c.train(ENV, steps, seed, progress=False)[0]


def train_sb3():
    """SB3's default policy is the example's network: two tanh layers of 64 each, twice."""
    envs = make_vec_env(ENV, a2c.NUM_ENVS)
    settings = {"n_steps": a2c.VECTORS.length, "learning_rate": a2c.VECTORS.learning_rate}
    A2C("MlpPolicy", envs, use_rms_prop=False, device="cpu", seed=0, **settings).learn(STEPS)


def run():
    torch.set_num_threads(1)
    work, peer = "`examples/a2c.py`, a CartPole step", named("stable-baselines3", "`A2C`")
    yield speed_row(work, peer, lambda: train(STEPS, 0), train_sb3, 1.5, per=STEPS, rounds=5)
