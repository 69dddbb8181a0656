"""How reliably `examples/dqn.py` solves CartPole-v1."""

import torch

from examples import dqn


def run():
    torch.set_num_threads(1)
    env = "CartPole-v1"
    models = [dqn.train(env, 80_000, seed, progress=False) for seed in range(5)]
    scores = [dqn.evaluate(env, q, seed + 1000).mean() for seed, q in enumerate(models)]
    shown = ", ".join(f"{score:.0f}" for score in scores)
    solved = f"{sum(score >= 475 for score in scores)} of 5 reach 475"
    yield "`examples/dqn.py`, score after 80k steps, seeds 0 to 4", "", shown, "", solved, ""
