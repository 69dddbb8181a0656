"""Pickles. Those in `tests/saved` stand for users' files: never write them anew."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

from envtools import Chunk, NStepBuffer, Steps
from tests.strategies import assert_same, nested_chunk, recurrent_chunks

SAVED = Path(__file__).parents[1] / "saved"
MAKERS = {
    "nested": nested_chunk,
    "recurrent": lambda: recurrent_chunks(5).collect(),
    "transitions": lambda: NStepBuffer(2, 0.5).add(nested_chunk()),
}


@pytest.mark.parametrize("name", MAKERS)
def test_round_trip_names_no_private_module(name):
    data = MAKERS[name]()
    saved = pickle.dumps(data)
    assert b"envtools." not in saved
    assert_same(pickle.loads(saved).as_dict(), data.as_dict())


def test_steps_pickle_under_their_public_name_and_copy():
    steps = Steps([1, 2], terminated=[0, 1], truncated=[0, 0])
    saved = pickle.dumps(steps)
    assert b"envtools." not in saved
    for twin in (pickle.loads(saved), copy.copy(steps), copy.deepcopy(steps)):
        assert_same(vars(twin), vars(steps))


@pytest.mark.parametrize("name", MAKERS)
def test_a_newer_format_is_refused(name):
    data = MAKERS[name]()
    with pytest.raises(ValueError, match=r"format 99.*upgrade envtools"):
        object.__new__(type(data)).__setstate__({**data.__getstate__(), "version": 99})


def test_observations_are_stored_once():
    frames = np.random.default_rng(0).integers(256, size=(21, 64, 64), dtype=np.uint8)
    chunk = Chunk.from_episode(frames, [0] * 20, [0] * 20, terminated=False)
    assert len(pickle.dumps(chunk)) < 1.05 * frames.nbytes


def test_a_pickled_buffer_and_chunk_carry_on_their_stream():
    chunk = Chunk.from_episode([0, 1, 2], [0, 0], [1, 4], terminated=True)
    buffer = NStepBuffer(2, 0.5)
    buffer.add(chunk[:1])
    buffer, rest = pickle.loads(pickle.dumps((buffer, chunk[1:])))
    assert buffer.add(rest).reward.tolist() == [3, 4]


def observations(episode, step):
    return {"episode": np.uint8(episode), "clock": (np.float32(step),)}


def test_a_format_1_chunk_loads():
    chunk = pickle.loads((SAVED / "chunk-format-1.pickle").read_bytes())
    expected = {
        "obs": observations([[0], [0], [1]], [[0], [1], [0]]),
        "action": np.ones((3, 1), np.int64),
        "reward": np.float32([[1], [4], [100]]),
        "next_obs": observations([[0], [0], [1]], [[1], [2], [1]]),
        "terminated": np.zeros((3, 1), bool),
        "truncated": np.array([[False], [True], [False]]),
        "reset": np.array([[True], [False], [True]]),
        "valid": np.ones((3, 1), bool),
        "extras": {"value": np.float32([[5], [6], [5]])},
        "state": np.float32([5]),
    }
    assert_same(chunk.as_dict(), expected)
    next_value = chunk.next_value(chunk.extras["value"], lambda obs, state: state)
    assert next_value.tolist() == [[6], [7], [6]]
    assert NStepBuffer(2, 0.5).add(chunk).reward.tolist() == [3, 4]


def test_format_1_transitions_load():
    transitions = pickle.loads((SAVED / "transitions-format-1.pickle").read_bytes())
    expected = {
        "obs": observations([0, 0], [0, 1]),
        "action": np.ones(2, np.int64),
        "reward": np.float32([3, 4]),
        "discount": np.float32([0.25, 0.5]),
        "next_obs": observations([0, 0], [2, 2]),
        "num_steps": np.array([2, 1]),
        "extras": {"value": np.float32([5, 6])},
    }
    assert_same(transitions.as_dict(), expected)
