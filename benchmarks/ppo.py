"""`examples/ppo.py` beside SB3's PPO with `VecNormalize`, on MuJoCo."""

import time
from functools import partial
from unittest import mock

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.harness import named, take_turns, timed_row, verdict
from envtools import Normalizer
from envtools.batching import minibatches
from examples import ppo

ENVS = "HalfCheetah-v5", "Hopper-v5"
ROLLOUT = ppo.NUM_ENVS * ppo.LENGTH
STEPS = 4 * ROLLOUT
PEER = named("stable-baselines3", "`PPO` with `VecNormalize`")


def train(env_id, steps, seed):
    return ppo.train(env_id, steps, seed, progress=False)


def train_sb3(env_id, steps, seed):
    """SB3's defaults are the example's network, initialisation, loss weights and gradient clip."""
    envs = VecNormalize(make_vec_env(env_id, ppo.NUM_ENVS), gamma=ppo.GAMMA)
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=ppo.LEARNING_RATE,
        n_steps=ppo.LENGTH,
        batch_size=ppo.BATCH_SIZE,
        n_epochs=ppo.EPOCHS,
        gamma=ppo.GAMMA,
        gae_lambda=ppo.LAM,
        clip_range=ppo.CLIP,
        seed=seed,
        device="cpu",
    )
    model.learn(steps)
    envs.close()
    return model


class Stopwatch:
    """Adds up the time in some functions. A call from within another counts once."""

    def __init__(self):
        self.seconds = 0.0

    def timed(self, fn):
        def call(*args, **kwargs):
            before = self.seconds
            start = time.perf_counter()
            result = fn(*args, **kwargs)
            self.seconds = before + time.perf_counter() - start
            return result

        return call


def share_row(env_id):
    normalizing = Stopwatch()
    batching = Stopwatch()
    whole = Stopwatch()
    names = "obs", "update", "__call__"
    methods = {name: normalizing.timed(getattr(Normalizer, name)) for name in names}
    listed = batching.timed(lambda *args, **kwargs: list(minibatches(*args, **kwargs)))
    with mock.patch.multiple(Normalizer, **methods), mock.patch.object(ppo, "minibatches", listed):
        whole.timed(train)(env_id, STEPS, 0)
    shares = [watch.seconds / whole.seconds for watch in (normalizing, batching)]
    work = f"`examples/ppo.py`, {env_id}, share of the time in `Normalizer` and `minibatches`"
    parts = " and ".join(f"{share:.1%}" for share in shares)
    return work, "", parts, "", f"{sum(shares):.1%}", verdict("under 5%", sum(shares) < 0.05)


def run():
    torch.set_num_threads(1)
    for env_id in ENVS:
        sides = [partial(side, env_id, STEPS, 0) for side in (train, train_sb3)]
        work = f"`examples/ppo.py`, a step of {env_id}"
        times = take_turns(sides, rounds=3)
        ratio = np.median(times[:, 1] / times[:, 0])
        yield timed_row(work, PEER, *np.median(times, axis=0), ratio, 1.5, per=STEPS)
        yield share_row(env_id)
