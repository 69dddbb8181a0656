"""Draw a learning curve from the CSV that an example's `--curve` writes."""

import argparse

import numpy as np
from matplotlib import pyplot

WINDOW = 100

parser = argparse.ArgumentParser(prog="python -m benchmarks.curve", description=__doc__)
parser.add_argument("csv")
parser.add_argument("png")
args = parser.parse_args()

step, score = np.loadtxt(args.csv, delimiter=",", skiprows=1, unpack=True)
mean = np.convolve(score, np.ones(WINDOW) / WINDOW, "valid")
figure, ax = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
ax.plot(step / 1e6, score, ".", color="#9ecae9", markersize=2, label="a game")
ax.plot(step[WINDOW - 1 :] / 1e6, mean, color="#08306b", label=f"mean of the last {WINDOW}")
ax.set(xlabel="million steps", ylabel="score")
ax.legend(frameon=False, loc="upper left")
figure.savefig(args.png)
print(f"Mean score of the last {WINDOW} games: {mean[-1]:.1f}")
