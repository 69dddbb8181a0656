"""Batching beside `tf.data`, on the 20,000 synthetic episodes of `examples/variable_length.py`.

Each side reads the same episodes from its own store, and gives observations, actions, rewards and a
mask.
"""

import collections
import gc

import numpy as np
import tensorflow as tf

from benchmarks.harness import take_turns, timed_row
from envtools import Chunk, batching
from examples.variable_length import padded, synthetic


def dataset(episodes):
    """The episodes as tensors in `tf.data`'s own cache, the quickest source that it has."""
    rows = [(e.obs[:, 0], e.action[:, 0], e.reward[:, 0], e.valid[:, 0]) for e in episodes]
    columns = [tf.constant(np.concatenate(column)) for column in zip(*rows, strict=True)]
    edges = np.cumsum([0] + [episode.shape[0] for episode in episodes])
    # `from_generator` would change a setting of malloc, and so slow the rest of the process.
    bounds = tf.data.Dataset.from_tensor_slices((edges[:-1], edges[1:]))
    cached = bounds.map(lambda start, stop: tuple(x[start:stop] for x in columns)).cache()
    drain(cached)
    return cached


def drain(batches):
    collections.deque(batches, maxlen=0)


def rollouts(episodes, rows=128, lanes=64):
    """The episodes as a recorder would give them: end to end in lanes, and cut into chunks."""
    steps = [episode.flatten() for episode in episodes]
    fields = {}
    for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated"):
        flat = np.concatenate([step[name] for step in steps])
        length = len(flat) // lanes
        fields[name] = flat[: length * lanes].reshape(lanes, length, *flat.shape[1:]).swapaxes(0, 1)
    whole = Chunk.from_arrays(**fields)
    return [whole[start : start + rows] for start in range(0, length, rows)]


def run():
    gc.freeze()  # or one full collection, over TensorFlow's objects, would outlast a whole round
    chunks = rollouts(list(synthetic(20_000)))
    recorded = list(batching.episodes(chunks))
    separate = [episode[:] for episode in batching.episodes(chunks)]
    steps = sum(episode.shape[0] for episode in separate)
    data = dataset(separate)

    def shuffled(episodes):
        return batching.chunk_and_shuffle(episodes, length=32, batch_size=32, seed=0)

    def bucketed(episodes):
        return batching.bucket(iter(episodes), batch_size=32)

    tops = sorted({batch.shape[0] for batch in bucketed(separate)})
    by_length = data.bucket_by_sequence_length(
        lambda obs, *rest: tf.shape(obs)[0],
        [top + 1 for top in tops],
        [32] * (len(tops) + 1),
        pad_to_bucket_boundary=True,
    )
    reshuffled = data.unbatch().batch(32, drop_remainder=True).shuffle(1024).batch(32)
    for work, make, episodes, peer, target in (
        ("`chunk_and_shuffle`", shuffled, recorded, reshuffled, 8),
        ("`bucket`", bucketed, recorded, by_length, 5),
        ("`pad`", padded, recorded, data.padded_batch(32), 1),
        ("`pad`, separate arrays", padded, separate, data.padded_batch(32), None),
    ):
        yield row(work, make, episodes, peer, target, steps)


def row(work, make, episodes, peer, target, steps):
    ours, theirs = take_turns([lambda: drain(make(episodes)), lambda: drain(peer)], rounds=5).T
    medians = np.median([ours, theirs, theirs / ours], axis=1)
    return timed_row(work, "", *medians, target, per=steps)
