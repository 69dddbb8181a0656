"""`reward=`, trailing axes and `pad_to`, against a loop over the entries."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from envtools import Chunk, Steps
from envtools.testing import reference
from tests.returns.test_returns import ARRAYS, every_estimator, lane, run, values
from tests.strategies import (
    chunk_arrays,
    generators,
    nested_chunk,
    quick,
    recurrent_chunks,
    step_arrays,
)

# The trailing axes of the values, and those that a reward or gamma may have beside them.
FITS = {
    (): [()],
    (2,): [(), (1,), (2,)],
    (3,): [(), (3,)],
    (2, 3): [(), (1,), (2,), (2, 1), (1, 3), (2, 3)],
    (2, 2): [(), (2, 1), (1, 2)],
    (2, 1): [(), (2,)],
}


def entry(array, lead, index):
    """Pick what belongs to one entry of the values."""
    sizes = array.shape[len(lead) :]
    return array[(..., *[i % size for i, size in zip(index, sizes, strict=False)])]


@every_estimator
@quick
@given(step_arrays(), generators, st.sampled_from(list(FITS)), st.booleans(), st.data())
def test_each_entry_equals_a_call_of_its_own(name, arrays, rng, axes, one_lane, data):
    if one_lane:
        arrays = {key: array[:, 0] for key, array in arrays.items()}
    valid = arrays["valid"]
    lead = valid.shape
    fits = st.sampled_from(FITS[axes])
    kwargs = values(name, lead + axes, rng)
    kwargs["gamma"] = rng.random(lead + data.draw(fits))
    if "log_rho" in kwargs:
        kwargs["log_rho"] = rng.normal(size=lead)
    if data.draw(st.booleans()):
        kwargs["reward"] = rng.normal(size=lead + data.draw(fits))
    for array in kwargs.values():
        array[~valid] = data.draw(st.sampled_from([np.nan, np.inf]))

    result = run(name, Steps(**arrays), **kwargs)

    assert result.shape[1:] == lead + axes
    for index in np.ndindex(axes):
        alone = {key: entry(array, lead, index) for key, array in kwargs.items()}
        steps = Steps(**arrays | {"reward": alone.pop("reward", arrays["reward"])})
        assert_allclose(result[(..., *index)], run(name, steps, reference, **alone), 1e-9, 1e-9)


@every_estimator
def test_the_reward_has_no_say_in_the_kind_of_result(name):
    torch = pytest.importorskip("torch")
    kwargs = {key: np.zeros(2, np.float32) for key in ARRAYS[name]}
    reward = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    result = run(name, lane([0, 0], ".."), **kwargs, reward=reward)
    assert_array_equal(result, run(name, lane([1, 2], ".."), **kwargs), strict=True)


def test_bfloat16_tensors_with_trailing_axes():
    torch = pytest.importorskip("torch")
    chunk = Chunk.from_episode([1, 2, 4], [0, 0], [1, 1], terminated=False)

    def critic(obs):
        return torch.tensor(obs)[..., None] * torch.tensor([2, 4], dtype=torch.bfloat16)

    next_value = chunk.next_value(critic(chunk.obs), critic, pad_to=4)
    assert next_value.dtype == torch.float32
    reward = torch.ones(2, 1, 2, dtype=torch.bfloat16)
    target = run("nstep", chunk, next_value=next_value.bfloat16(), reward=reward)
    assert target[0, :, 0].tolist() == [[3.5, 5.5], [5, 9]]


def test_a_last_axis_of_one_is_kept_if_the_reward_has_it_too():
    result = run("nstep", lane([0, 0], ".x"), next_value=[[0], [0]], reward=[[1], [2]])
    assert result[0].tolist() == [[2], [2]]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"value": (4, 2, 1), "next_value": (4, 2, 1)}, "value must.*squeeze"),
        ({"value": (4, 2, 3)}, r"value must have shape \(4, 2\), got \(4, 2, 3\)"),
        ({"next_value": (4, 2, 3)}, r"next_value must have shape \(4, 2\), got \(4, 2, 3\)"),
        ({"both": (2, 4, 3)}, r"value must have shape \(4, 2\), got \(2, 4, 3\)"),
        ({"reward": (4, 2, 1)}, "reward must.*squeeze"),
        ({"reward": (4, 2, 3)}, "reward must.*the values must have each"),
        ({"reward": ()}, r"reward must have shape \(4, 2\), got \(\)"),
        ({"both": (4, 2, 2), "reward": (2, 2)}, r"reward must have shape \(4, 2\), got \(2, 2\)"),
        ({"both": (4, 2, 5, 3), "reward": (4, 2, 3)}, "reward must.*give it size 1"),
        ({"both": (4, 2, 3), "reward": (4, 2, 3, 5)}, "reward must.*axes of the values"),
        ({"both": (4, 2, 3, 3), "reward": (4, 2, 3)}, r"reward.*\(4, 2, 3, 1\) or \(4, 2, 1, 3\)"),
        ({"both": (4, 2, 3), "gamma": (3,)}, r"gamma must have shape \(4, 2\), got \(3,\)"),
        ({"both": (4, 2, 3), "log_rho": (4, 2, 3)}, r"log_rho must have shape \(4, 2\)"),
    ],
)
def test_shapes_that_do_not_fit_or_fit_twice(shapes, message):
    zeros = np.zeros((4, 2))
    both = shapes.get("both", (4, 2))
    shapes = {"value": both, "next_value": both, "log_rho": (4, 2)} | shapes
    kwargs = {key: np.zeros(shape) for key, shape in shapes.items() if key != "both"}
    with pytest.raises(ValueError, match=f"^{message}"):
        run("vtrace", Steps(zeros, terminated=zeros, truncated=zeros), **kwargs)


@quick
@given(chunk_arrays(), generators, st.sampled_from(list(FITS)), st.none() | st.integers(1, 9))
def test_next_value_equals_evaluating_every_successor(arrays, rng, axes, pad_to):
    chunk = Chunk.from_arrays(**arrays)
    weights = rng.normal(size=axes)
    sizes = []

    def critic(obs):
        sizes.append(len(obs))
        return np.multiply.outer(obs, weights)

    value = np.multiply.outer(chunk.obs, weights)
    value[~chunk.valid] = np.nan
    expected = np.multiply.outer(chunk.next_obs, weights)
    expected[chunk.terminated | ~chunk.valid] = 0
    assert_array_equal(chunk.next_value(value, critic), expected)
    needed = sizes.copy()
    sizes.clear()
    assert_array_equal(chunk.next_value(value, critic, pad_to=pad_to), expected)
    step = pad_to or 1
    assert sizes == [-(-size // step) * step for size in needed]


def test_pad_to_pads_nested_observations_and_a_given_state():
    def critic(obs, state):
        assert obs["pixels"].shape == (5, 2)
        assert obs["parts"][1].tolist() == ["s2"] + ["s11"] * 4
        return obs["parts"][0] + state["h"]

    state = {"h": np.array([[100], [200], [300]])}
    result = nested_chunk().next_value([[0], [1], [10]], critic, next_state=state, pad_to=5)
    assert result[:, 0].tolist() == [1, 202, 311]


def test_pad_to_pads_the_recorded_state():
    def critic(obs, state):
        assert len(obs) == len(state) == 8
        return state[:, 0]

    with recurrent_chunks(4) as collector:
        result = collector.collect().next_value(np.zeros((4, 1)), critic, pad_to=np.int64(8))
    assert result[:, 0].tolist() == [0, 0, 8, 6]


@pytest.mark.parametrize(
    ("shape", "result", "pad_to", "message"),
    [
        *[((2, 1), (1,), bad, f"pad_to must be an integer.*got {bad}") for bad in (0, 1.5, True)],
        ((2, 1, 1), (1, 1), None, "value must.*squeeze"),
        ((2, 1, 3), (1,), None, r"value_fn's result must have shape \(1, 3\)"),
        ((2, 1), (1,), 4, r"value_fn's result must have shape \(4,\)"),
    ],
)
def test_bad_arguments_to_next_value(shape, result, pad_to, message):
    chunk = Chunk.from_episode([1, 2, 4], [0, 0], [1, 1], terminated=False)
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        chunk.next_value(np.zeros(shape), lambda obs: np.zeros(result), pad_to=pad_to)
