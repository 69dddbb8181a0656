"""`examples/a2c.py` beside SB3's A2C, and how reliably it solves CartPole-v1."""

import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.harness import named, speed_row, verdict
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
    scores = [a2c.evaluate(ENV, train(300_000, seed), seed + 1000).mean() for seed in range(5)]
    solved = sum(score >= 475 for score in scores)
    shown = ", ".join(f"{score:.0f}" for score in scores)
    work = "`examples/a2c.py`, score after 300k steps, seeds 0 to 4"
    yield work, "", shown, "", f"{solved} of 5 reach 475", verdict("4 of 5", solved >= 4)
