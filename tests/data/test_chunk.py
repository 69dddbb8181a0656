"""Building a chunk, and reading it back."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from envtools import Chunk
from tests.strategies import assert_same, chunk_arrays, nested_chunk, quick, recurrent_chunks


def lane(**changes):
    arrays = {
        "obs": [0, 1, 10, 11],
        "action": [0, 1, 0, 1],
        "reward": [1, 2, 3, 4],
        "next_obs": [1, 2, 11, 12],
        "terminated": [0, 0, 0, 0],
        "truncated": [0, 1, 0, 0],
    }
    return Chunk.from_arrays(**{**arrays, **changes})


@pytest.mark.parametrize("terminated", [True, False, 1, np.False_])
def test_from_episode(terminated):
    chunk = Chunk.from_episode([0, 1, 2], [7, 8], [1, 4], terminated=terminated)
    expected = {
        "obs": np.array([[0], [1]]),
        "action": np.array([[7], [8]]),
        "reward": np.float32([[1], [4]]),
        "next_obs": np.array([[1], [2]]),
        "terminated": np.array([[False], [bool(terminated)]]),
        "truncated": np.array([[False], [not terminated]]),
        "reset": np.array([[True], [False]]),
        "valid": np.ones((2, 1), bool),
        "extras": {},
        "state": None,
    }
    assert chunk.shape == (2, 1)
    assert_same(chunk.as_dict(), expected)


def test_from_episode_stacks_a_list_of_nested_observations():
    obs = [{"x": np.uint8([t, t]), "y": (t, f"s{t}")} for t in range(3)]
    chunk = Chunk.from_episode(obs, [0, 0], [1, 1], terminated=True)
    y = np.array([[1], [2]]), np.array([["s1"], ["s2"]], object)
    assert_same(chunk.next_obs, {"x": np.uint8([[[1, 1]], [[2, 2]]]), "y": y})


@pytest.mark.parametrize(
    ("changes", "reset"),
    [
        ({}, [1, 0, 1, 0]),
        ({"terminated": [1, 0, 0, 0]}, [1, 1, 1, 0]),
        ({"valid": [1, 1, 0, 1]}, [1, 0, 0, 1]),
        ({"reset": [0, 0, 1, 1]}, [0, 0, 1, 1]),
    ],
)
def test_reset_mask(changes, reset):
    assert_array_equal(lane(**changes).reset[:, 0], reset)


@quick
@given(chunk_arrays())
def test_valid_rows_are_kept_and_invalid_rows_cleared(arrays):
    chunk, valid = Chunk.from_arrays(**arrays), arrays["valid"]
    assert_same(chunk.flatten(), {**{k: v[valid] for k, v in arrays.items()}, "extras": {}})
    assert_array_equal(chunk.next_obs[valid], arrays["next_obs"][valid])
    for field in (chunk.reward, chunk.terminated, chunk.truncated, chunk.reset):
        assert not field[~valid].any()


@quick
@given(chunk_arrays())
def test_no_memory_is_shared_with_the_inputs(arrays):
    chunk = Chunk.from_arrays(**arrays, extras={"x": arrays["reward"]})
    for field in [*(getattr(chunk, name) for name in arrays), chunk.extras["x"]]:
        assert not any(np.shares_memory(field, array) for array in arrays.values())


def test_object_observations_are_copied_in_depth():
    obs = np.empty(3, object)
    obs[:] = [[0], [1, 1], [2, 2, 2]]
    chunk = Chunk.from_episode(obs, [0, 0], [1, 1], terminated=True)
    for item in obs:
        item.clear()
    assert chunk.obs[:, 0].tolist() == [[0], [1, 1]]
    assert chunk.next_obs[:, 0].tolist() == [[1, 1], [2, 2, 2]]


def test_a_successor_is_kept_to_the_bit():
    chunk = lane(obs=[1.0, 0.0, np.nan, 3.0], next_obs=[-0.0, np.nan, 3.0, 4.0])
    assert chunk.next_obs.tobytes() == np.array([-0.0, np.nan, 3.0, 4.0]).tobytes()


def test_nested_observations_keep_structure_and_dtypes():
    parts = np.array([2, 11]), np.array(["s2", "s11"], object)
    expected = {"pixels": np.uint8([[2, 2], [11, 11]]), "parts": parts}
    assert_same(nested_chunk()[1:].flatten()["next_obs"], expected)


@quick
@given(chunk_arrays(), st.data())
def test_slices_of_slices_keep_every_field(arrays, data):
    chunk = Chunk.from_arrays(**arrays)
    expected = {name: getattr(chunk, name) for name in arrays} | {"next_obs": arrays["next_obs"]}
    for _ in range(2):
        rows, lanes = chunk.shape
        start = data.draw(st.integers(0, rows - 1))
        time = slice(start, data.draw(st.integers(start + 1, rows)))
        lane_lists = st.lists(st.integers(-lanes, lanes - 1), min_size=1, max_size=4)
        key = time, data.draw(st.just(slice(None)) | lane_lists)
        chunk, expected = chunk[key], {name: x[key] for name, x in expected.items()}
        valid = expected["valid"]
        assert chunk.shape == valid.shape
        assert_same(chunk.flatten(), {**{k: v[valid] for k, v in expected.items()}, "extras": {}})


@pytest.mark.parametrize(
    ("key", "next_obs"),
    [(1, [2]), (-1, [12]), (np.int64(2), [11]), ((slice(2, 99), 0), [11, 12]), ((0, [True]), [1])],
)
def test_both_axes_always_stay(key, next_obs):
    assert_array_equal(lane()[key].next_obs, np.array(next_obs)[:, None], strict=True)


@pytest.mark.parametrize(
    "key", [np.s_[::2], np.s_[2:2], 4, -5, [0, 2], np.s_[:, []], np.s_[:, 1], np.s_[:, :, 0]]
)
def test_bad_indices(key):
    with pytest.raises(IndexError):
        lane()[key]


def test_only_a_slice_from_row_0_has_state():
    chunk = recurrent_chunks(5).collect()
    assert_same(chunk[:2, [0, 0]].state, np.float32([[5], [5]]))
    assert chunk[1:].state is None


def test_a_chunk_is_frozen_and_not_iterable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        lane().reward = None
    with pytest.raises(TypeError, match="not iterable"):
        iter(lane())


def test_replace():
    chunk = lane(valid=[1, 1, 1, 0], extras={"old": [0, 0, 0, 0]})
    other = chunk.replace(reward=[[5], [6], [7], [np.nan]], extras={"new": chunk.obs})
    changes = {"reward": np.float32([[5], [6], [7], [0]]), "extras": {"new": chunk.obs}}
    assert_same(other.as_dict(), {**chunk.as_dict(), **changes})
    assert_array_equal(chunk.reward[:, 0], [1, 2, 3, 0])
    assert list(chunk.extras) == ["old"]


def test_repr():
    assert repr(nested_chunk()).replace(np.dtype(int).name, "int64") == (
        "Chunk(shape=(3, 1), valid=3, terminated=0, truncated=1, "
        "obs={pixels: uint8[2], parts: (int64, object)}, action=int64, extras=['log_prob'])"
    )
    assert repr(recurrent_chunks(2).collect()).endswith("state=float32[1])")


@quick
@given(chunk_arrays(), st.sampled_from([np.float32, np.float64]))
def test_next_value_is_the_value_of_next_obs(arrays, dtype):
    chunk, batches = Chunk.from_arrays(**arrays), []

    def value_fn(obs):
        batches.append(obs)
        return obs + 0.5

    value = np.where(chunk.valid, chunk.obs + 0.5, np.nan).astype(dtype)
    expected = np.where(chunk.valid & ~chunk.terminated, arrays["next_obs"] + 0.5, 0)
    assert_same(chunk.next_value(value, value_fn), expected.astype(dtype))
    assert len(batches) <= 1


def test_next_value_evaluates_only_truncations_and_last_rows():
    assert_array_equal(lane().next_value(np.ones((4, 1)), np.negative)[:, 0], [1, -2, 1, -12])
    ended = Chunk.from_episode([0, 1, 2], [0, 0], [1, 1], terminated=True)
    assert_array_equal(ended.next_value([[3], [4]], pytest.fail)[:, 0], [4, 0])


def test_next_value_evaluates_a_successor_that_is_not_the_next_row():
    chunk = lane(truncated=[0, 0, 0, 0])
    assert_array_equal(chunk.next_value(np.ones((4, 1)), np.negative)[:, 0], [1, -2, 1, -12])


def test_next_value_gets_the_state_from_before_the_reset():
    chunk = recurrent_chunks(5).collect()
    for whole in (chunk, chunk[:, [0]]):
        result = whole.next_value(np.zeros((5, 1)), lambda obs, state: state[:, 0])
        assert_array_equal(result[:, 0], [0, 0, 8, 0, 7])
    with pytest.raises(ValueError, match="whole recorded chunk"):
        chunk[:2].next_value(np.zeros((2, 1)), lambda obs, state: state[:, 0])


ONES = np.ones((4, 1))
BAD_CALLS = {
    r"reward must have shape.*\(0,\)": lambda: lane(reward=[]),
    r"reward must hold real numbers.*'a'": lambda: lane(reward=list("abcd")),
    r"reward must be a rectangular.*\[2, 3\]": lambda: lane(reward=[[1], [2, 3]]),
    r"terminated must hold True.*got 2": lambda: lane(terminated=[0, 2, 0, 0]),
    r"valid must have shape \(4,\), got \(\)": lambda: lane(valid=True),
    r"action must have a shape.*\(3,\)": lambda: lane(action=[0, 0, 0]),
    r"next_obs must look like obs.*float64\[1\]": lambda: lane(next_obs=ONES),
    r"next_obs must hold whole numbers.*1.5": lambda: lane(next_obs=[1.5, 2, 3, 4]),
    r"next_obs must hold real numbers.*'a'": lambda: lane(obs=[0.0] * 4, next_obs=list("abcd")),
    r"extras must be a dict.*\[1\]": lambda: lane(extras=[1]),
    r"extras\['x'\].*\(1,\)": lambda: lane(extras={"x": [1]}),
    r"obs \(one more.*\(2,\)": lambda: Chunk.from_episode([0, 1], [0, 0], [1, 1], terminated=1),
    r"terminated.*None": lambda: Chunk.from_episode([0, 1], [0], [1], terminated=None),
    r"reward must have shape \(4, 1\), got \(4,\)": lambda: lane().replace(reward=[1, 2, 3, 4]),
    r"value must have shape \(4, 1\), got \(4,\)": lambda: lane().next_value([0] * 4, abs),
    r"value_fn must be a function, got None": lambda: lane().next_value(ONES, None),
    r"value_fn's result.*squeeze": lambda: lane().next_value(ONES, lambda obs: obs[:, None]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
