"""Record a clumsy CartPole policy to disk, and learn a better one from the files alone."""

import argparse
import copy

import numpy as np
import torch
from torch import nn

from envtools import Collector, evaluate, make_vec
from envtools.datasets import ChunkWriter, Dataset
from envtools.torch import to_torch

ENV_ID = "CartPole-v1"
BATCH_SIZE = 256
TARGET_EVERY = 100


def record(path, steps, seed):
    """Append the play of a fixed rule that acts at random most of the time. Return its score."""
    rng = np.random.default_rng(seed)

    def clumsy(obs):
        toward_the_fall = obs[:, 2] + 0.5 * obs[:, 3] > 0
        at_random = rng.random(len(obs)) < 0.7
        return np.where(at_random, rng.integers(2, size=len(obs)), toward_the_fall)

    collector = Collector(make_vec(ENV_ID, 16), clumsy, length=128, seed=seed, total_steps=steps)
    with ChunkWriter(path) as writer, collector:
        for chunk in collector:
            writer.add(chunk)
        return np.mean([episode.score for episode in collector.pop_episodes()])


def train(path, updates, seed):
    """Fit n-step Q-values. No env is made here."""
    torch.manual_seed(seed)
    data = Dataset(path, seed=seed)
    q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    target_q = copy.deepcopy(q).requires_grad_(False)
    optimizer = torch.optim.Adam(q.parameters(), 2e-3, fused=True)
    for update in range(updates):
        batch = to_torch(data.sample(BATCH_SIZE, gamma=0.98, n=8))
        target = batch.reward + batch.discount * target_q(batch.next_obs).amax(1)
        value = q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        optimizer.zero_grad()
        nn.functional.mse_loss(value, target).backward()
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - update / updates)
        optimizer.step()
        if update % TARGET_EVERY == 0:
            target_q.load_state_dict(q.state_dict())
    return q


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cartpole-data", help="the dataset's folder")
    parser.add_argument("--steps", type=int, default=100_000, help="to record first; may be 0")
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # more threads only slow down a network this small

    if args.steps:
        score = record(args.data, args.steps, args.seed)
        print(f"Recorded {args.steps} steps in {args.data}, at a score of {score:.1f}")
    q = train(args.data, args.updates, args.seed)

    @torch.inference_mode()
    def greedy(obs):
        return q(torch.as_tensor(obs)).argmax(1)

    scores = [episode.score for episode in evaluate(ENV_ID, greedy, seed=args.seed + 1000)]
    print(f"Mean score of {len(scores)} episodes: {np.mean(scores):.1f}")


if __name__ == "__main__":
    main()
