"""Batching beside `tf.data`, on the 20,000 synthetic episodes of `examples/variable_length.py`.

Each side reads the same episodes from its own store, and gives observations, actions, rewards and a
mask.
"""

import collections
import gc
import itertools
import tempfile

import gymnasium as gym
import numpy as np
import tensorflow as tf

from benchmarks.harness import held_megabytes, named, speed_row, take_turns, timed_row, verdict
from envtools import Chunk, Collector, batching
from envtools.datasets import ChunkWriter, Dataset
from examples.variable_length import padded, synthetic

TF = named("tensorflow-cpu", "")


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


def strategies(source):
    return {
        "`chunk_and_shuffle`, 32 x 32": lambda: batching.chunk_and_shuffle(
            source(), length=32, batch_size=32, seed=0
        ),
        "`bucket`, batch 32": lambda: batching.bucket(source(), batch_size=32),
        "`pack`, 300 x 8": lambda: batching.pack(source(), length=300, batch_size=8),
    }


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


def cutting_rows():
    with Collector(gym.make_vec("CartPole-v1", 256), length=128, seed=0) as collector:

        def record():
            return [collector.collect() for _ in range(8)]

        def cut():
            return list(batching.episodes(chunks))

        def cut_and_read():
            drain(episode.reward for episode in batching.episodes(chunks))

        chunks = record()
        steps = sum(chunk.valid.sum() for chunk in chunks)
        for work, ours, target in (("", cut, 1), (" and reading each", cut_and_read, None)):
            work = f"`episodes`{work}, native CartPole x256, a step"
            yield speed_row(work, "recording it", ours, record, target, per=steps, rounds=5)


def tf_data_rows(chunks, folder):
    with ChunkWriter(folder) as writer:
        for chunk in chunks:
            writer.add(chunk)
    separate = [episode[:] for episode in batching.episodes(chunks)]
    stores = {
        "`episodes`": list(batching.episodes(chunks)),
        "a `Dataset`": list(Dataset(folder).episodes()),
        "separate arrays": separate,
    }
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
    for work, make, name, peer, target in (
        ("`chunk_and_shuffle`, 32 x 32", shuffled, "unbatch, batch, shuffle, batch", reshuffled, 8),
        ("`bucket`, batch 32", bucketed, "`bucket_by_sequence_length`", by_length, 5),
        ("`pad`, batch 32", padded, "`padded_batch`", data.padded_batch(32), 1),
    ):
        calls = [lambda make=make, store=store: drain(make(store)) for store in stores.values()]
        *ours, theirs = take_turns([*calls, lambda peer=peer: drain(peer)], rounds=5).T
        for store, times in zip(stores, ours, strict=True):
            medians = np.median([times, theirs, theirs / times], axis=1)
            goal = None if stores[store] is separate else target
            yield timed_row(f"{work}, from {store}, a step", TF + name, *medians, goal, per=steps)


def run():
    gc.freeze()  # or one full collection, over TensorFlow's objects, would outlast a whole round
    yield from cutting_rows()
    episodes = list(synthetic(20_000))
    steps = sum(episode.shape[0] for episode in episodes)
    ours = strategies(lambda: iter(episodes))
    for (work, make), target in zip(ours.items(), (0.995, 0.85, 0.97), strict=True):
        shapes = [batch.shape for batch in make()]
        share, count = steps / np.prod(shapes, axis=1).sum(), len(set(shapes))
        result, goal = f"{share:.1%}, in {count} shape{'s' * (count > 1)}", f"{target:.1%}"
        yield (
            f"{work}, useful share",
            "",
            "",
            "",
            result,
            verdict(goal, share >= target and count <= 8),
        )

    with tempfile.TemporaryDirectory() as folder:
        yield from tf_data_rows(rollouts(episodes), folder)

    def cycled(count):
        return strategies(lambda: itertools.islice(itertools.cycle(episodes), count))

    for (work, many), few in zip(cycled(100_000).items(), cycled(10_000).values(), strict=True):
        calls = lambda many=many: drain(many()), lambda few=few: drain(few())
        yield speed_row(f"{work}, 100k episodes", "itself on 10k", *calls, rounds=3)
        large, small = held_megabytes(many), held_megabytes(few)
        sizes = f"{large:.1f} MB", f"{small:.1f} MB", f"{large / small:.2f}x"
        yield (
            f"{work}, memory held, 100k episodes",
            "itself on 10k",
            *sizes,
            verdict("flat", large < small + 1),
        )
