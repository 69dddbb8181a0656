"""Run every batching strategy on episodes of mixed lengths, and see how much of a batch is real."""

import argparse
import itertools
import time

import numpy as np

from envtools import Chunk, Collector, batching, make_vec


def synthetic(count, seed=0):
    """95% of these last 10 to 20 steps, and the rest 21 to 300."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        steps = rng.integers(10, 21) if rng.random() < 0.95 else rng.integers(21, 301)
        obs, action = rng.random((steps + 1, 17), np.float32), rng.random((steps, 6), np.float32)
        yield Chunk.from_episode(obs, action, rng.random(steps), terminated=True)


def recorded(env_id, count):
    with Collector(make_vec(env_id, 8), length=256, seed=0) as collector:
        yield from itertools.islice(batching.episodes(collector), count)


def padded(episodes, length=None):
    for start in range(0, len(episodes), 32):
        yield batching.pad(episodes[start : start + 32], length=length)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", help="play this env at random, in place of the synthetic episodes")
    parser.add_argument("--episodes", type=int, default=20_000)
    args = parser.parse_args()
    episodes = list(recorded(args.env, args.episodes) if args.env else synthetic(args.episodes))
    lengths = [episode.shape[0] for episode in episodes]
    longest = max(lengths)
    print(
        f"{len(lengths)} episodes of {min(lengths)} to {longest} steps. From the lengths alone:\n"
    )
    print(batching.compare(lengths), "\n\nAnd run for real:\n")

    for name, batches in {
        f"pad to {longest}": padded(episodes, longest),
        "pad each batch": padded(episodes),
        "bucket": batching.bucket(episodes, batch_size=32),
        "pack": batching.pack(episodes, length=longest, batch_size=32),
        "chunk_and_shuffle": batching.chunk_and_shuffle(episodes, length=32, batch_size=32, seed=0),
    }.items():
        start, steps, cells = time.perf_counter(), 0, 0
        for batch in batches:
            steps, cells = steps + np.count_nonzero(batch.valid), cells + batch.valid.size
        rate = steps / (time.perf_counter() - start)
        print(f"{name:<17}  {steps / cells:6.1%}  {steps} steps at {rate:,.0f} a second")


if __name__ == "__main__":
    main()
