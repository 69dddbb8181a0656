"""`NStepBuffer` against a model made of lists."""

import itertools

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from envtools import Chunk, Collector, NStepBuffer
from envtools.testing import ScriptedEnv
from tests.strategies import assert_same, chunk_arrays, generators, nested_chunk, quick

GAMMA = 0.5
sizes = st.integers(1, 5) | st.just(20)


def model(steps, n):
    """Turn one lane's `(obs, reward, next_obs, terminated, truncated, reset)` into windows."""
    windows = []
    for first in range(len(steps)):
        window = [steps[first]]
        for step in steps[first + 1 : first + n]:
            if window[-1][3] or window[-1][4] or step[5]:
                break
            window.append(step)
        reward = sum(GAMMA**k * step[1] for k, step in enumerate(window))
        discount = 0 if window[-1][3] else GAMMA ** len(window)
        windows.append((window[0][0], reward, window[-1][2], discount, len(window)))
    return windows


def lanes_of(arrays):
    names = "obs", "reward", "next_obs", "terminated", "truncated", "reset"
    return [
        list(zip(*(arrays[name][valid, j].tolist() for name in names), strict=True))
        for j, valid in enumerate(arrays["valid"].T)
    ]


def rows(*batches):
    names = "obs", "reward", "next_obs", "discount", "num_steps"
    return [
        row
        for batch in batches
        for row in zip(*(getattr(batch, name).tolist() for name in names), strict=True)
    ]


def assert_windows(batches, lanes, n):
    """Lane `j` observes numbers in the `j`-th hundred, and its windows must come in order."""
    actual = sorted(rows(*batches), key=lambda row: row[0] // 100)
    expected = [window for steps in lanes for window in model(steps, n)]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def episode(reward, terminated=True):
    size = len(reward)
    return Chunk.from_episode(range(size + 1), [0] * size, reward, terminated=terminated)


@pytest.mark.parametrize("feed", ["whole", "rows", "add_step"])
@pytest.mark.parametrize(
    ("n", "episodes", "expected"),
    [
        (5, [([1, 2, 4], True)], [(3, 3, 0), (4, 3, 0), (4, 3, 0)]),
        (5, [([1], True)], [(1, 1, 0)]),
        (3, [([1, 4], False), ([100], True)], [(3, 2, 0.25), (4, 2, 0.5), (100, 1, 0)]),
        (4, [([8] * 4, True)], [(15, 4, 0), (14, 4, 0), (12, 4, 0), (8, 4, 0)]),
    ],
    ids=["shorter than n", "one step", "time limit", "ends at step n"],
)
def test_cases(feed, n, episodes, expected):
    buffer, batches = NStepBuffer(n, GAMMA), []
    for chunk in itertools.starmap(episode, episodes):
        if feed == "add_step":
            for t, r, t1, *flags, _ in lanes_of(chunk.as_dict())[0]:
                batches.append(buffer.add_step(t, 0, r, t1, *flags))
        else:
            parts = [chunk] if feed == "whole" else [chunk[t] for t in range(chunk.shape[0])]
            batches += map(buffer.add, parts)
    assert [row[1:4] for row in rows(*batches)] == expected
    assert len(buffer.flush()) == 0


def test_a_huge_n_sums_whole_episodes():
    buffer, chunk = NStepBuffer(10**30, GAMMA), episode([1, 2, 4])
    assert len(buffer.add(chunk[:2])) == 0
    assert buffer.add(chunk[2:]).reward.tolist() == [3, 4, 4]
    assert 2**32 < buffer.n < 2**63


def test_a_window_comes_out_as_soon_as_it_is_complete():
    buffer, chunk = NStepBuffer(3, GAMMA), episode([1] * 5)
    assert [len(buffer.add(chunk[t])) for t in range(4)] == [0, 0, 1, 1]
    assert repr(buffer) == "NStepBuffer(n=3, gamma=0.5, held=2)"
    ints = np.dtype(int)
    assert repr(buffer.add(chunk[4])) == f"Transitions(len=3, obs={ints}, action={ints})"


@quick
@given(chunk_arrays(), sizes, generators)
def test_any_cut_into_rows_and_lanes(arrays, n, rng):
    chunk, buffer, batches = Chunk.from_arrays(**arrays), NStepBuffer(n, GAMMA), []
    length, lanes = chunk.shape
    cuts = [0, *(t for t in range(1, length) if rng.random() < 0.5), length]
    for start, stop in itertools.pairwise(cuts):
        for group in np.array_split(rng.permutation(lanes), rng.integers(1, lanes + 1)):
            batches.append(buffer.add(chunk[start:stop, group]))
    assert_windows(batches, lanes_of(arrays), n)
    assert all((batch.action == -batch.obs).all() for batch in batches)
    assert len(buffer.flush()) == 0


@quick
@given(chunk_arrays(), sizes, generators)
def test_interleaved_streams(arrays, n, rng):
    length, lanes = arrays["valid"].shape
    streams = [Chunk.from_arrays(**{k: v[:, j] for k, v in arrays.items()}) for j in range(lanes)]
    parts = [iter([stream[t : t + 2] for t in range(0, length, 2)]) for stream in streams]
    order = rng.permutation(np.repeat(range(lanes), (length + 1) // 2))
    buffer = NStepBuffer(n, GAMMA)
    assert_windows([buffer.add(next(parts[j])) for j in order], lanes_of(arrays), n)


@quick
@given(chunk_arrays(), sizes, generators)
def test_gaps_and_flushes_count_as_truncations(arrays, n, rng):
    chunk, buffer, batches = Chunk.from_arrays(**arrays), NStepBuffer(n, GAMMA), []
    for t in range(chunk.shape[0]):
        event = rng.choice(["add", "skip", "flush"], p=[0.7, 0.2, 0.1])
        if event == "skip":
            arrays["valid"][t] = False
        else:
            batches.append(buffer.add(chunk[t]))
        if event == "flush":
            batches.append(buffer.flush())
        if event != "add":
            arrays["reset"][t + 1 : t + 2] = True
    assert_windows([*batches, buffer.flush()], lanes_of(arrays), n)


@quick
@given(chunk_arrays(max_lanes=1), sizes)
def test_add_step(arrays, n):
    buffer, lanes = NStepBuffer(n, GAMMA), lanes_of(arrays)
    batches = [buffer.add_step(step[0], 0, *step[1:5], reset=step[5]) for step in lanes[0]]
    assert_windows([*batches, buffer.flush()], lanes, n)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("length", "filled"), [(1, 1), (2, 2), (5, 5), (5, 2), (40, 40)])
@pytest.mark.parametrize("n", [1, 2, 4])
def test_recorded_episodes_around_n_steps(mode, length, filled, n):
    scripts = [[1, max(n - 1, 1), n, n + 1], [n + 1, n, 1, max(n - 1, 1)]]
    endings = ["terminated", "truncated", "both"]

    def make_env(j):
        return lambda: ScriptedEnv(scripts[j], endings=endings, rewards=lambda e, t: e + t + j)

    envs = SyncVectorEnv([make_env(0), make_env(1)], autoreset_mode=mode)
    with Collector(envs, length=length, seed=0) as collector:
        chunks = [collector.collect(filled) for _ in range(40 // filled)]
    for j, script in enumerate(scripts):
        steps = []
        for e, size in enumerate(script * 10):
            flags = e % 3 != 1, e % 3 != 0
            for t in range(size):
                ends = flags if t == size - 1 else (False, False)
                steps.append(([e, t], e + t + j, [e, t + 1], *ends, t == 0))
        taken = sum(chunk.valid[:, j].sum() for chunk in chunks)
        buffer, batches = NStepBuffer(n, GAMMA), []
        for chunk in chunks:
            batches.append(buffer.add(chunk[:, j]))
        assert rows(*batches, buffer.flush()) == model(steps[:taken], n)


def test_nested_data_survives_being_held():
    chunk, buffer = nested_chunk(), NStepBuffer(3, GAMMA)
    empty, first = buffer.add(chunk[:1]), buffer.add(chunk[1:2])
    flat = chunk[:2].flatten()
    for name in ("obs", "action", "extras"):
        assert_same(getattr(first, name), flat[name])
    parts = np.array([2, 2]), np.array(["s2", "s2"], object)
    assert_same(first.next_obs, {"pixels": np.uint8([[2, 2], [2, 2]]), "parts": parts})
    assert_same(buffer.flush().as_dict(), empty.as_dict())


def test_add_step_copies_nested_data():
    buffer, obs = NStepBuffer(2, GAMMA), {"x": np.uint8([1, 2]), "y": (3, "text")}
    buffer.add_step(obs, 0.5, np.int64(1), obs, 0, np.False_, extras={"v": np.float32(7)})
    obs["x"][:] = 0
    result = buffer.flush()
    expected = {"x": np.uint8([[1, 2]]), "y": (np.array([3]), np.array(["text"], object))}
    assert_same((result.obs, result.next_obs), (expected, expected))
    assert_same((result.reward, result.extras), (np.float32([1]), {"v": np.float32([7])}))


def test_replace_keeps_a_chunk_in_its_stream():
    chunk, buffer = episode([1, 1]), NStepBuffer(2, GAMMA)
    buffer.add(chunk[:1])
    assert buffer.add(chunk[1:].replace(reward=[[8]])).reward.tolist() == [5, 8]


def test_a_chunk_that_comes_twice_is_not_joined_to_itself():
    part, buffer = episode([1, 1])[:1], NStepBuffer(2, GAMMA)
    assert rows(buffer.add(part), buffer.add(part), buffer.flush()) == [(0, 1, 1, 0.5, 1)] * 2


REJECTED = {
    r"chunk must be a Chunk, got \[1\]": lambda b: b.add([1]),
    r"chunk's obs.*int(32|64), got \{pixels": lambda b: b.add(nested_chunk()),
    r"obs must have shape \(\), got \(2,\)": lambda b: b.add_step([1, 1], 0, 4, 2, 0, 0),
    r"next_obs must hold whole.*2.5": lambda b: b.add_step(1, 0, 4, 2.5, 0, 0),
    r"reward must hold real numbers, got None": lambda b: b.add_step(1, 0, None, 2, 0, 0),
    r"terminated must hold True.*got 2": lambda b: b.add_step(1, 0, 4, 2, 2, 0),
    r"extras must have the keys \[\].*'v'": lambda b: b.add_step(1, 0, 4, 2, 0, 0, extras={"v": 1}),
    r"reward has shape \(2,\).*VectorRecordChunks": lambda b: b.add_step(*np.zeros((6, 2))),
    r"reward has shape \(1,\).*VectorRecordChunks": lambda b: b.add_step(*np.zeros((6, 1))),
}


@pytest.mark.parametrize("message", REJECTED)
def test_a_rejected_call_changes_nothing(message):
    buffer = NStepBuffer(3, GAMMA)
    buffer.add_step(0, 0, 1, 1, False, False)
    with pytest.raises((TypeError, ValueError), match=message):
        REJECTED[message](buffer)
    assert rows(buffer.add_step(1, 0, 4, 2, False, True)) == [(0, 3, 2, 0.25, 2), (1, 4, 2, 0.5, 1)]


def test_a_rejected_first_step_fixes_no_layout():
    buffer = NStepBuffer(1, GAMMA)
    with pytest.raises(ValueError, match="next_obs"):
        buffer.add_step([0, 0], 0, 1, 1, False, False)
    assert len(buffer.flush()) == 0
    assert len(buffer.add_step(0, 0, 1, 1, False, False)) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [*[("n", n) for n in (0, -1, 2.5, None)], *[("gamma", g) for g in (1.5, -0.1, np.nan, None)]],
)
def test_bad_settings(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be.*got {value}"):
        NStepBuffer(**{"n": 3, "gamma": GAMMA, name: value})
