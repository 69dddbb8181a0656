"""Empty input, episodes that do not fit, and bad arguments."""

import numpy as np
import pytest

from envtools import Chunk, ReplayBuffer, batching
from envtools.datasets import ChunkWriter, Dataset
from tests.batching.helpers import STRATEGIES, episode, numbered

ARGUMENTS = {
    batching.pad: {"length": 4},
    batching.bucket: {"batch_size": 2, "max_buckets": 2, "buffer_size": 2},
    batching.pack: {"length": 4, "batch_size": 2},
    batching.chunk_and_shuffle: {"length": 4, "batch_size": 2, "buffer_size": 2},
    batching.compare: {"batch_size": 2, "max_length": 4, "chunk_length": 4, "max_buckets": 2},
    batching.prefetch: {"queue_size": 2},
}
every_strategy = pytest.mark.parametrize("run", STRATEGIES.values(), ids=STRATEGIES)


@pytest.mark.parametrize("empty", [list, lambda: iter([])])
def test_empty_input(empty):
    for fn in (batching.episodes, batching.bucket, batching.pack, batching.chunk_and_shuffle):
        assert list(fn(empty(), **ARGUMENTS.get(fn, {}))) == []
    for fn in (batching.pad, batching.compare):
        with pytest.raises(ValueError, match="is empty"):
            fn(empty())


@pytest.mark.parametrize(
    ("run", "limit"),
    [("pad to length", "length=12"), ("pack", "length=12"), ("bucket by boundaries", "s, 12")],
)
def test_a_long_episode_is_refused(run, limit):
    with pytest.raises(ValueError, match=f"13 steps is longer than .*{limit}"):
        list(STRATEGIES[run](numbered([12, 13]), 2))


@pytest.mark.parametrize(("fn", "name"), [(f, n) for f, names in ARGUMENTS.items() for n in names])
def test_a_bad_size_fails_at_the_call(fn, name):
    source = [1] if fn is batching.compare else iter(numbered([1]))
    for value in (0, -1, 2.5, "3"):
        with pytest.raises((ValueError, TypeError), match=f"{name} must be .* got {value!r}"):
            fn(source, **{**ARGUMENTS[fn], name: value})
    assert len(list(source)) == 1


@pytest.mark.parametrize("boundaries", [[], [5, 5], [9, 2], [0, 3], [2.5], "long"])
def test_bad_boundaries_fail_at_the_call(boundaries):
    with pytest.raises((ValueError, TypeError), match="boundaries must be"):
        batching.bucket([], batch_size=2, boundaries=boundaries)


def test_a_bad_seed_fails_at_the_call():
    with pytest.raises(ValueError, match="seed must be"):
        batching.chunk_and_shuffle([], length=2, batch_size=2, seed=-1)


@pytest.mark.parametrize("fn", [*ARGUMENTS, batching.episodes, batching.interleave])
def test_a_source_that_is_not_iterable_fails_at_the_call(fn):
    with pytest.raises(TypeError, match=r"must be .* got .*7"):
        fn(7, **ARGUMENTS.get(fn, {}))


def test_compare_refuses_impossible_lengths():
    with pytest.raises(ValueError, match="each of lengths"):
        batching.compare([3, 0])
    with pytest.raises(ValueError, match="max_length must be an integer of at least 9"):
        batching.compare([3, 9], max_length=8)


@every_strategy
def test_items_must_be_chunks_of_one_lane(run):
    with pytest.raises(TypeError, match="each of episodes must be a Chunk"):
        list(run([np.zeros(3)], 2))
    with pytest.raises(ValueError, match=r"got \(2, 2\).*batching.episodes"):
        list(run([batching.pad(numbered([2, 2]))], 2))


def test_a_store_of_steps_is_told_how_to_give_its_episodes(tmp_path):
    with ChunkWriter(tmp_path) as writer:
        writer.add(one_step())
    with pytest.raises(TypeError, match=r"got Dataset.*pass its episodes\(\)"):
        batching.pack(Dataset(tmp_path), length=2, batch_size=2)
    with pytest.raises(TypeError, match=r"got ReplayBuffer.*pass its episodes"):
        batching.pad(ReplayBuffer(10, gamma=0.5))


def one_step(**changes):
    fields = {"obs": [0, 1], "action": [0], "reward": [1], "terminated": True}
    return Chunk.from_episode(**fields | changes)


@every_strategy
@pytest.mark.parametrize(
    ("field", "other"),
    [
        ("obs", one_step(obs=np.float32([0, 1]))),
        ("obs", one_step(obs=np.zeros((2, 3), np.int64))),
        ("obs", one_step(obs={"x": [0, 1]})),
        ("action", one_step(action=[0.5])),
        ("extras", one_step(extras={"value": [1.0]})),
    ],
)
def test_unlike_episodes_are_refused(run, field, other):
    for pair in ([one_step(), other], [other, one_step()]):
        with pytest.raises(ValueError, match=f"{field} must be like the first episode"):
            list(run(pair, 2))


def test_a_lone_episode_and_numpy_integers_are_taken():
    assert batching.pad(episode(0, 2), length=np.int32(3)).shape == (3, 1)
