"""What the parallel and recurrent examples learn, and how the eight-worker A3C on Pong ends."""

import re
import subprocess
import sys
import tempfile

import numpy as np
import torch

from benchmarks.harness import verdict
from envtools import Collector, make_vec
from examples import a3c, impala, recurrent_a2c

ENV, SEEDS = "CartPole-v1", range(3)


def score(logits, seed):
    """The mean of each lane's first episode, with the likeliest actions."""
    envs, scores = make_vec(ENV, 20), {}
    with Collector(
        envs, lambda obs: logits(torch.as_tensor(obs)).argmax(-1), length=500, seed=seed + 1000
    ) as collector:
        collector.collect()
        for episode in collector.pop_episodes():
            scores.setdefault(episode.lane, episode.score)
    return np.mean(list(scores.values()))


def shown(scores):
    return ", ".join(f"{x:.0f}" for x in scores)


def solved_row(name, steps, train):
    scores = [score(train(steps, seed).actor, seed) for seed in SEEDS]
    solved = sum(x >= 475 for x in scores)
    work = f"{name}, score after {steps // 1000}k steps, seeds 0 to 2"
    return work, "", shown(scores), "", f"{solved} of 3 reach 475", verdict("solved", solved >= 2)


def train_a3c(steps, seed):
    torch.manual_seed(seed)
    agent = a3c.Agent(ENV)
    a3c.train(agent, ENV, 2, steps, seed, progress=False)
    return agent


def recurrent_row(steps):
    def scores(recurrent):
        agents = (recurrent_a2c.train(steps, seed, recurrent, False)[0] for seed in SEEDS)
        return [recurrent_a2c.evaluate(agent, 1000).mean() for agent in agents]

    lstm, plain = scores(True), scores(False)
    work = f"`examples/recurrent_a2c.py`, score after {steps // 1000}k steps, seeds 0 to 2"
    result = f"mean {np.mean(lstm):.0f} and {np.mean(plain):.0f}"
    goal = verdict("clearly above", min(lstm) > 2 * max(plain))
    return work, "`--feed-forward`", shown(lstm), shown(plain), result, goal


def pong_row():
    options = "--env ALE/Pong-v5 --workers 8 --steps 200000"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, a3c.__file__, *options.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        saved = len(torch.load(f"{folder}/a3c.pt")) > 0
    steps, spread = re.search(r"Took (\d+) steps.* within (\S+) s", done.stdout).groups()
    result = f"{int(steps):,} steps; the workers ended within {spread} s; saved"
    met = saved and int(steps) == 200_000 and float(spread) < 1
    return f"`examples/a3c.py {options}`", "", "", "", result, verdict("exact, 1 s", met)


def run():
    torch.set_num_threads(1)
    yield solved_row("`examples/a3c.py`", 200_000, train_a3c)
    for backend in ("process", "ray"):
        yield solved_row(
            f"`examples/impala.py --backend {backend}`",
            400_000,
            lambda steps, seed, backend=backend: impala.train(ENV, 2, backend, steps, seed, False)[
                0
            ],
        )
    yield recurrent_row(300_000)
    yield pong_row()
