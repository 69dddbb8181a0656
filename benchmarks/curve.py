"""Draw the learning curves in checkpoints of `examples/pong.py`, labelled by their names."""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib import pyplot

WINDOW = 20

parser = argparse.ArgumentParser(prog="python -m benchmarks.curve", description=__doc__)
parser.add_argument("checkpoints", nargs="+", type=Path)
parser.add_argument("png")
args = parser.parse_args()

figure, ax = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
for path in args.checkpoints:
    step, score = np.transpose(torch.load(path)["curve"])
    mean = np.convolve(score, np.ones(WINDOW) / WINDOW, "valid")
    (line,) = ax.plot(step[WINDOW - 1 :] / 1e6, mean, label=path.stem)
    ax.plot(step / 1e6, score, ".", color=line.get_color(), markersize=2, alpha=0.4)
ax.set(xlabel="million steps", ylabel=f"score, and the mean of {WINDOW} games", ylim=(-22, 22))
ax.legend(frameon=False, loc="upper left")
figure.savefig(args.png)
