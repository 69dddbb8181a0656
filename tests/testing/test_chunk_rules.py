"""`assert_chunk`, and the Hypothesis strategies."""

import dataclasses

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from hypothesis import Phase, find, given, settings

from envtools import Chunk, Collector, ReplayBuffer, batching, make_vec
from envtools.testing import ScriptedEnv, assert_chunk, strategies
from envtools.torch import to_torch

QUICK = settings(
    database=None, derandomize=True, deadline=None, phases=[Phase.generate, Phase.shrink]
)


def column(*values, dtype=bool):
    return np.array(values, dtype)[:, None]


ARRAYS = {
    "obs": [0, 1, 2, 10],
    "action": [0, 0, 0, 0],
    "reward": [1, 1, 0, 1],
    "next_obs": [1, 2, 10, 11],
    "terminated": [0, 1, 0, 0],
    "truncated": [0, 0, 0, 0],
    "valid": [1, 1, 0, 1],
}


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"reward": column(1, 1, 0, 1, dtype=float)}, "reward must be float32"),
        ({"valid": np.ones(4, bool)}, r"valid must have shape \(4, 1\)"),
        ({"action": np.zeros((3, 1))}, "action must be an array whose shape begins"),
        ({"extras": {"value": np.zeros(4)}}, "extras.*value.* shape begins"),
        ({"state": np.zeros((2, 5))}, "state must be an array whose shape begins"),
        ({"valid": column(0, 0, 0, 0)}, "must have a valid row"),
        ({"reward": column(1, 1, 1, 1, dtype="f4")}, "reward 0, but see row 2 of lane 0"),
        ({"terminated": column(0, 1, 1, 0)}, "no flags, but see row 2"),
        ({"truncated": column(0, 0, 1, 0)}, "no flags, but see row 2"),
        ({"reset": column(1, 0, 1, 1)}, "no flags, but see row 2"),
        ({"reset": column(1, 0, 0, 0)}, "must have reset set, but see row 3"),
        ({"truncated": column(1, 0, 0, 0)}, "must have reset set, but see row 1"),
    ],
)
def test_a_broken_rule_is_named(change, text):
    chunk = Chunk.from_arrays(**ARRAYS)
    assert_chunk(chunk)
    with pytest.raises(AssertionError, match=text):
        assert_chunk(dataclasses.replace(chunk, **change))


def test_a_jump_within_an_episode():
    jump = ARRAYS | {"next_obs": [7, 2, 10, 11], "reset": [1, 0, 0, 1]}
    with pytest.raises(AssertionError, match="next row's obs, but see row 0"):
        assert_chunk(Chunk.from_arrays(**jump))


def test_something_else_than_a_chunk():
    with pytest.raises(AssertionError, match="must be a Chunk"):
        assert_chunk(ARRAYS)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_librarys_own_chunks_pass(mode):
    def make():
        return ScriptedEnv([1, 4, 2, 7], endings=["terminated", "truncated", "both"])

    with Collector(make_vec(make, 2, autoreset_mode=mode), length=5, seed=0) as collector:
        chunks = [collector.collect(rows) for rows in (5, 5, 3, 5, 5, 5, 5)]
    episodes = list(batching.episodes(chunks))
    replay = ReplayBuffer(50, gamma=0.9, seed=0)
    for chunk in chunks:
        replay.add(chunk)
    for chunk in [
        *chunks,
        *(chunk[1:4] for chunk in chunks),
        *(chunk[:, [1]] for chunk in chunks),
        to_torch(chunks[0]),
        *episodes,
        batching.pad(episodes),
        *batching.bucket(episodes, batch_size=3),
        *batching.pack(episodes, length=8, batch_size=3),
        *batching.chunk_and_shuffle(episodes, length=3, batch_size=4, seed=0),
        replay.sample_sequences(32, 4, burn_in=2),
        *replay.sample_episodes(4),
    ]:
        assert_chunk(chunk)


def kinds(x):
    ended = x.terminated | x.truncated
    cells = {
        "terminated": x.terminated & ~x.truncated,
        "truncated": x.truncated & ~x.terminated,
        "both": x.terminated & x.truncated,
        "one step": x.reset & ended,
        "an end on the last row": ended[-1],
        "an open end": x.valid[-1] & ~ended[-1],
        "a gain": x.reward > 0,
        "a loss": x.reward < 0,
        "several lanes": x.valid[:, 1:],
        "filler": ended[:-1] & ~x.valid[1:],
        "a gap": x.valid[:-1] & ~ended[:-1] & ~x.valid[1:],
        "a reset without a flag": x.valid[:-1] & ~ended[:-1] & x.reset[1:],
    }
    return {kind: bool(where.any()) for kind, where in cells.items()}


@pytest.mark.parametrize("flags_only", [False, True])
@pytest.mark.parametrize("strategy", [strategies.steps, strategies.chunks])
def test_draws_are_valid_and_reach_every_boundary(strategy, flags_only):
    seen = []

    @settings(QUICK, max_examples=50)
    @given(strategy(max_rows=6, max_lanes=2, flags_only=flags_only))
    def draw(x):
        assert x.reward.shape[0] <= 6 and x.reward.shape[1] <= 2
        if isinstance(x, Chunk):
            assert_chunk(x)
        seen.append(kinds(x))

    draw()
    never = [kind for kind in seen[0] if not any(found[kind] for found in seen)]
    assert never == ["filler", "a gap", "a reset without a flag"] * flags_only


def test_draws_shrink():
    chunk = find(strategies.chunks(), lambda x: x.truncated.any(), settings=QUICK)
    assert chunk.shape == (1, 1)
    assert chunk.valid.all() and not chunk.terminated.any() and not chunk.reward.any()


@pytest.mark.parametrize("name", ["max_rows", "max_lanes"])
def test_a_wrong_size_is_refused(name):
    with pytest.raises(ValueError, match=name):
        strategies.chunks(**{name: 0})


@pytest.mark.parametrize("name", ["obs", "action", "reward", "next_obs"])
def test_a_nan_is_named_in_a_valid_row_only(name):
    def with_nan(row):
        arrays = {**ARRAYS, "obs": np.float32(ARRAYS["obs"])}
        values = np.array(ARRAYS.get(name, [0, 0, 0, 0]), float)
        values[row] = np.nan
        arrays[name] = values
        return Chunk.from_arrays(**arrays)

    assert_chunk(with_nan(2))
    with pytest.raises(AssertionError, match=f"no NaN in {name}.*row 3 of lane 0"):
        assert_chunk(with_nan(3))
