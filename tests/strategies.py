"""Hypothesis strategies and small chunks that several test files share."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from envtools import Chunk, Collector, PolicyOutput
from envtools.testing import ScriptedEnv

quick = settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@st.composite
def step_arrays(draw, max_rows=12, max_lanes=3):
    """The arguments of `Steps`: any mix of flags, invalid rows and resets without a flag."""
    shape = draw(st.integers(1, max_rows)), draw(st.integers(1, max_lanes))
    rng = draw(generators)

    def mask():
        return rng.random(shape) < draw(st.sampled_from([0.15, 0.0, 0.4]))

    reward = rng.normal(size=shape).astype(np.float32)
    return {
        "reward": reward,
        "terminated": mask(),
        "truncated": mask(),
        "reset": mask(),
        "valid": ~mask(),
    }


@st.composite
def chunk_arrays(draw, max_rows=12, max_lanes=3):
    """The arguments of `Chunk.from_arrays`. Cell `[t, n]` observes `100 * n + t`.

    Its successor is the next row's observation where the episode goes on, and mostly that number
    plus 1000 elsewhere.
    """
    arrays = draw(step_arrays(max_rows, max_lanes))
    valid, ended = arrays["valid"], arrays["terminated"] | arrays["truncated"]
    arrays["reset"][1:] |= ended[:-1] | ~valid[:-1]
    t, n = np.indices(valid.shape)
    obs = 100 * n + t
    final = draw(generators).random(valid.shape) < 0.8
    final[:-1] &= arrays["reset"][1:]
    return {**arrays, "obs": obs, "action": -obs, "next_obs": obs + 1 + 1000 * final}


def nested_chunk():
    """Two steps that end in a truncation and one of the next episode, in a Dict with a Tuple."""

    def observe(x):
        return {
            "pixels": np.stack([x, x], -1).astype(np.uint8),
            "parts": (x, np.array([[f"s{v}"] for v in x[:, 0]], object)),
        }

    return Chunk.from_arrays(
        obs=observe(np.array([[0], [1], [10]])),
        next_obs=observe(np.array([[1], [2], [11]])),
        action=[[0], [1], [0]],
        reward=[[1], [4], [100]],
        terminated=[[0], [0], [0]],
        truncated=[[0], [1], [0]],
        extras={"log_prob": np.float32([[-1], [-2], [-3]])},
    )


def recurrent_chunks(length):
    """Truncated 3-step episodes, from a policy whose state counts the episode's steps from 5."""

    def policy(obs, state):
        return PolicyOutput(np.zeros(len(obs), np.int64), state=state + 1)

    env = ScriptedEnv(3, endings="truncated")
    return Collector(env, policy, length=length, seed=0, initial_state=np.float32([5]))


def assert_same(actual, expected):
    """Compare two nests by structure, dtype, shape and value."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, tuple):
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b)
    else:
        if np.dtype(int) == np.int32:  # as with NumPy 1 on Windows, where tests mix the two widths
            actual, expected = map(widened, (actual, expected))
        np.testing.assert_array_equal(actual, expected, strict=True)


def widened(value):
    array = np.asarray(value)
    return array.astype(np.int64) if array.dtype == np.int32 else array
