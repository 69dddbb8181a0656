"""How reliably the examples solve CartPole-v1."""

import torch

from benchmarks.harness import verdict
from examples import a2c, dqn

ENV = "CartPole-v1"


def row(example, steps, train):
    scores = [example.evaluate(ENV, train(steps, seed), seed + 1000).mean() for seed in range(5)]
    solved, shown = sum(score >= 475 for score in scores), ", ".join(f"{x:.0f}" for x in scores)
    name = example.__name__.replace(".", "/")
    work = f"`{name}.py`, score after {steps // 1000}k steps, seeds 0 to 4"
    return work, "", shown, "", f"{solved} of 5 reach 475", verdict("4 of 5", solved >= 4)


def run():
    torch.set_num_threads(1)
    yield row(dqn, 60_000, lambda steps, seed: dqn.train(ENV, steps, seed, progress=False))
    yield row(a2c, 300_000, lambda steps, seed: a2c.train(ENV, steps, seed, progress=False)[0])
