"""Episodes whose every step can be traced, and each strategy behind one signature."""

import numpy as np

from envtools import Chunk, batching


def episode(number, length, terminated=True):
    """Step `t` observes `1000 * number + t`."""
    obs = 1000 * number + np.arange(length + 1)
    return Chunk.from_episode(
        obs, -obs[:-1], 1 + obs[:-1] % 7, terminated=terminated, extras={"half": obs[:-1] / 2}
    )


def numbered(lengths):
    return [episode(i, length, i % 3 > 0) for i, length in enumerate(lengths)]


def steps(chunks):
    """List every valid row of chunks like those of `episode`, in order of observation."""
    rows = []
    for chunk in chunks:
        flat = chunk.flatten()
        columns = [flat.pop("obs"), flat.pop("extras")["half"], *map(flat.get, sorted(flat))]
        rows += zip(*(column.tolist() for column in columns), strict=True)
    return sorted(rows)


# Each takes episodes of up to 12 steps, and a batch size.
WHOLE = {
    "pad": lambda episodes, n: [batching.pad(episodes)],
    "pad to length": lambda episodes, n: [batching.pad(episodes, length=12)],
    "bucket": lambda episodes, n: batching.bucket(episodes, batch_size=n, max_buckets=3),
    "bucket a stream": lambda episodes, n: batching.bucket(
        iter(episodes), batch_size=n, max_buckets=7, buffer_size=2
    ),
    "bucket by boundaries": lambda episodes, n: batching.bucket(
        episodes, batch_size=n, boundaries=[2, 5, 12]
    ),
    "pack": lambda episodes, n: batching.pack(episodes, length=12, batch_size=n),
}
STRATEGIES = {
    **WHOLE,
    "chunk_and_shuffle": lambda episodes, n: batching.chunk_and_shuffle(
        episodes, length=4, batch_size=n, buffer_size=5, seed=0
    ),
}
