"""What `SAC` learns beside stock SB3's: three seeds each, on the same budget."""

from benchmarks import sb3_scores
from benchmarks.sb3_scores import Task

# Small networks and a high learning rate, so that a short run shows learning.
SAC = {"learning_rate": 2e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
TASKS = (
    Task("SAC", "Pendulum-v1", 1, 4000, SAC | {"gamma": 0.98, "tau": 0.02}),
    Task("SAC", "Hopper-v5", 4, 20_000, SAC | {"learning_starts": 1000, "tau": 0.02}),
)


def run():
    return sb3_scores.run(TASKS)
