"""Batching beside `tf.data`, on the 20,000 synthetic episodes of `examples/variable_length.py`.

Both sides start from episodes in memory, and give observations, actions, rewards and a mask.
"""

import collections
import itertools

import numpy as np
import tensorflow as tf

from benchmarks.harness import held_megabytes, named, speed_row, verdict
from envtools import batching
from examples.variable_length import padded, synthetic

TF = named("tensorflow-cpu", "")


def dataset(episodes):
    """The episodes as tensors in `tf.data`'s own cache, the quickest source that it has."""
    rows = [(e.obs[:, 0], e.action[:, 0], e.reward[:, 0], e.valid[:, 0]) for e in episodes]
    signature = tuple(tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in rows[0])
    cached = tf.data.Dataset.from_generator(lambda: rows, output_signature=signature).cache()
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


def run():
    episodes = list(synthetic(20_000))
    steps, data = sum(e.shape[0] for e in episodes), dataset(episodes)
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

    shuffle, bucket, _ = ours.items()
    tops = sorted({batch.shape[0] for batch in bucket[1]()})
    by_length = data.bucket_by_sequence_length(
        lambda obs, *rest: tf.shape(obs)[0],
        [top + 1 for top in tops],
        [32] * (len(tops) + 1),
        pad_to_bucket_boundary=True,
    )
    reshuffled = data.unbatch().batch(32, drop_remainder=True).shuffle(1024).batch(32)
    for (work, make), name, peer, target in (
        (shuffle, "unbatch, batch, shuffle, batch", reshuffled, 8),
        (bucket, "`bucket_by_sequence_length`", by_length, 5),
        (("`pad`, batch 32", lambda: padded(episodes)), "`padded_batch`", data.padded_batch(32), 1),
    ):
        calls = lambda make=make: drain(make()), lambda peer=peer: drain(peer)
        yield speed_row(f"{work}, a step", TF + name, *calls, target, per=steps, rounds=5)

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
