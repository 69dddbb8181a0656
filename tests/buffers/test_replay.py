"""What the replay buffer's three kinds of sample hold."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from envtools import Chunk, Collector, returns
from envtools._data import nest
from envtools.testing import ScriptedEnv
from tests.buffers.replay_helpers import assert_same_samples, counting, filled, stack_chunks
from tests.strategies import assert_same, nested_chunk, recurrent_chunks


def windows(replay, **options):
    batch = replay.sample(500, **options)
    rows = zip(batch.reward.tolist(), batch.next_obs.tolist(), batch.discount.tolist(), strict=True)
    return dict(zip(batch.obs.tolist(), rows, strict=True))


@pytest.mark.parametrize("feed", ["steps", "slices", "one chunk"])
def test_the_newest_steps_are_not_spliced_onto_the_oldest(feed):
    replay, chunk = filled(4, n=3), counting(0, 6).replace(reward=np.arange(1, 7)[:, None])
    if feed == "one chunk":
        replay.add(chunk)
    for t in range(6):
        if feed == "steps":
            replay.add_step(t, 0, t + 1, t + 1, False, False)
        elif feed == "slices":
            replay.add(chunk[t])
        assert len(replay) <= 4
    assert windows(replay) == {
        2: (6.25, 5, 0.125),
        3: (8, 6, 0.125),
        4: (8, 6, 0.25),
        5: (6, 6, 0.5),
    }


def test_a_shortened_window_grows_when_its_lane_goes_on():
    chunk = counting(1, 5, ends=[3])
    replay = filled(9, chunk[:2], n=3)
    assert windows(replay)[1] == (2, 3, 0.25)
    replay.add(chunk[2:])
    assert windows(replay)[1] == (2.75, 4, 0)
    assert windows(replay, n=2, gamma=1)[1] == (3, 3, 1)


def test_hand_built_chunks_are_not_joined_even_if_they_line_up():
    assert windows(filled(9, counting(1, 3), counting(3, 5), n=3))[2] == (2, 3, 0.5)


def test_a_chunk_that_comes_twice_is_not_joined_to_its_first_copy():
    chunk = counting(1, 4)
    replay = filled(9, chunk, chunk, n=5)
    batch = replay.sample(100)
    assert_same(batch.num_steps, 4 - batch.obs)
    sequences = replay.sample_sequences(100, 5)
    assert_same(sequences.valid.sum(axis=0), 4 - sequences.obs[0])


def test_one_lane_of_a_stream_is_joined_without_the_others():
    obs = np.arange(4, dtype=np.int64)[:, None] + [100, 0]
    zeros = np.zeros_like(obs)
    chunk = Chunk.from_arrays(
        obs=obs, action=zeros, reward=obs, next_obs=obs + 1, terminated=zeros, truncated=zeros
    )
    other = counting(50, 53)[:2]
    assert windows(filled(9, chunk[:2, 1], other, chunk[2:, 1], n=3))[1] == (2.75, 4, 0.125)


def test_nothing_runs_across_an_invalid_row_that_no_reset_follows():
    fields = counting(1, 4).as_dict() | {"valid": [[1], [0], [1]]}
    fields.pop("state", None)
    replay = filled(9, Chunk.from_arrays(**fields), n=3)
    assert windows(replay) == {1: (1, 2, 0.5), 3: (3, 4, 0.5)}
    assert not replay.sample_sequences(20, 2).valid[1].any()


def test_add_step_marks_where_episodes_begin():
    replay = filled(9)
    for i in range(5):
        replay.add_step({"x": i}, 0, 0, {"x": i + 1}, i == 4, i == 1, reset=i == 3)
    episodes = {tuple(episode.obs["x"][:, 0]) for episode in replay.sample_episodes(50)}
    assert episodes == {(0, 1), (2,), (3, 4)}
    chunk = replay.sample_sequences(50, 5)
    assert chunk.reset[:, chunk.index.argmin()].tolist() == [1, 0, 1, 1, 0]


def test_an_episode_of_add_step_ends_at_load():
    replay = filled(9, n=3)
    replay.add_step(1, 0, 1, 2, False, False)
    replay = copy.deepcopy(replay)
    replay.add_step(2, 0, 100, 3, False, False)
    assert windows(replay)[1] == (1, 2, 0.5)


def test_sequences_keep_their_shape_when_episodes_are_short():
    replay = filled(50, counting(0, 20, ends=[19]), counting(100, 102, ends=[101]))
    padded = 0
    for _ in range(20):
        chunk = replay.sample_sequences(8, 5)
        assert chunk.shape == chunk.obs.shape == (5, 8)
        steps = chunk.obs[0] + np.arange(5)[:, None]
        assert_same(chunk.valid, (steps < 20) | np.isin(steps, [100, 101]))
        assert_same(chunk.reset, np.isin(steps, [0, 100]))
        padded += (~chunk.valid).sum()
    assert padded


def test_burn_in_starts_from_the_state_that_the_policy_had():
    with recurrent_chunks(2) as collector:
        replay = filled(50, *(collector.collect() for _ in range(9)))
    chunk = replay.sample_sequences(100, 3, burn_in=2)
    assert chunk.shape == (5, 100)
    assert set(chunk.index) == set(range(0, 16, 2))
    assert_same(chunk.state, 5 + chunk.obs[0, :, 1:])
    assert set(replay.sample_sequences(100, 3).index) == set(range(0, 18, 2))


@pytest.mark.parametrize(
    ("chunk", "length", "across", "refusal"),
    [
        (10, 10, True, None),
        (1, 3, False, None),
        (10, 9, True, "length=9 .* length of at least 10"),
        (10, 20, False, "length of at least 10 and across_episodes=True"),
    ],
)
def test_stored_states_leave_no_steps_out_of_reach(chunk, length, across, refusal):
    chunks = stack_chunks([500], length=chunk, count=200 // chunk, recurrent=True, side=3)
    replay = filled(200, *chunks)
    options = {"burn_in": 5, "across_episodes": across}
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            replay.sample_sequences(4, length, **options)
        assert_same(replay.sample(9).index, filled(200, *chunks).sample(9).index)
    else:
        drawn = replay.sample_sequences(999, length, **options)
        steps = drawn.index + np.arange(5 + length)[:, None]
        assert len(np.unique(steps[5:][drawn.valid[5:]])) > 0.97 * len(replay)


def test_a_length_that_passed_is_not_refused_in_mid_training():
    replay = filled(900, *stack_chunks([50], length=4, count=2, recurrent=True, side=3))
    replay.sample_sequences(4, 4)
    for chunk in stack_chunks([50], length=100, count=6, recurrent=True, side=3):
        replay.add(chunk)
        assert replay.sample_sequences(4, 4).shape == (4, 4)


def test_episodes_of_any_length_come_whole_and_unpadded():
    with Collector(ScriptedEnv([1, 700]), length=64) as collector:
        replay = filled(1000, *(collector.collect() for _ in range(12)))
    assert {episode.shape for episode in replay.sample_episodes(30)} == {(1, 1), (700, 1)}
    (episode,) = replay.sample_episodes(1)
    assert episode.valid.all() and episode.terminated[-1, 0] and episode.index is None


def test_episodes_come_without_a_state():
    with recurrent_chunks(2) as collector:
        replay = filled(9, *(collector.collect() for _ in range(3)))
    assert all(episode.state is None for episode in replay.sample_episodes(9))


def test_returns_work_on_sampled_sequences():
    replay = filled(50, counting(0, 30, ends=[3, 4, 17]))
    chunk = replay.sample_sequences(64, 6)
    next_value = chunk.next_value(10.0 * chunk.obs, lambda obs: 10.0 * obs)
    target = returns.nstep(chunk, next_value=next_value, gamma=0.5, n=3)
    expected = {
        i: r + discount * 10 * obs for i, (r, obs, discount) in windows(replay, n=3).items()
    }
    valid = chunk.valid[:4]
    assert target[:4][valid].tolist() == [expected[i] for i in chunk.obs[:4][valid]]
    assert not chunk.valid.all() and not target[~chunk.valid].any()


def test_nested_data_with_objects_keeps_its_structure():
    chunk = nested_chunk()
    replay, rows = filled(5, chunk), chunk.flatten()
    batch = replay.sample(20)
    for name in ("obs", "next_obs", "action", "extras"):
        assert_same(getattr(batch, name), nest.take(rows[name], batch.index))
    assert_same(replay.sample_episodes(1)[0].as_dict(), chunk[:2].as_dict())


def test_mutable_objects_are_copied_in_and_out():
    obs = np.empty(2, object)
    obs[:] = [[1], [2, 3]]
    chunk = Chunk.from_episode(obs, [0], [1], terminated=True)
    replay = filled(5, chunk)
    for data in chunk.obs[0], replay.sample(1).obs, replay.sample_sequences(1, 1).obs[0]:
        data[0].append("changed")
    assert replay.sample(1).obs[0] == [1]


def test_nan_and_negative_zero_are_kept_bit_for_bit():
    obs, next_obs = np.float32([[1], [0.0], [np.nan]]), np.float32([[-0.0], [np.nan], [2]])
    replay = filled(5)
    for a, b in zip(obs, next_obs, strict=True):
        replay.add_step(a, 0, 0, b, False, False)
    batch = replay.sample(30)
    assert batch.obs.tobytes() == obs[batch.index].tobytes()
    assert batch.next_obs.tobytes() == next_obs[batch.index].tobytes()


@pytest.mark.parametrize("options", [{}, {"frame_stack": 4}, {"frame_stack": 4, "compress": True}])
def test_the_buffer_shares_no_memory_with_what_goes_in_or_comes_out(options):
    chunks = stack_chunks([3, 5], length=4, count=5, nested=True, recurrent=True)
    replay = filled(16, *chunks, n=3, alpha=0.5, **options)
    twin = copy.deepcopy(replay)
    results = [replay.sample(9), replay.sample_sequences(9, 4), *replay.sample_episodes(2)]
    twin.sample(9), twin.sample_sequences(9, 4), twin.sample_episodes(2)
    for data in results + chunks:
        for leaf in nest.leaves(data.as_dict()):
            if leaf is not None:
                leaf[...] = 1
    assert_same_samples(replay, twin)


def test_sampling_changes_no_stored_data():
    replay = filled(20, counting(0, 30, ends=[12, 17]), alpha=1)
    before = copy.deepcopy(replay.__getstate__()[1])
    replay.sample(99, n=5), replay.sample_sequences(9, 30, burn_in=2), replay.sample_episodes(9)
    assert_same(replay.__getstate__()[1], before)


def test_repr_shows_the_settings_in_use():
    expected = "ReplayBuffer(len=2, capacity=9, gamma=0.5, n=3, compress=False)"
    assert repr(filled(9, counting(0, 2), n=3)) == expected


def test_the_seed_alone_decides_the_samples():
    def draw(seed, global_seed):
        np.random.seed(global_seed)
        return filled(50, counting(0, 50), seed=seed).sample(20).index.tolist()

    assert draw(1, 1) == draw(1, 2) != draw(2, 2)


def test_threads_add_while_others_sample():
    replay = filled(64, counting(0, 8), n=3, alpha=1)
    chunk = counting(0, 4000)

    def add_chunks():
        for t in range(0, 4000, 8):
            replay.add(chunk[t : t + 8])

    def add_steps():
        for i in np.arange(2000, dtype=np.int64):
            replay.add_step(i, -i, i, i + 1, False, False)

    def sample():
        for _ in range(500):
            batch = replay.sample(32)
            assert_same(batch.action, -batch.obs)
            assert_same(batch.next_obs, batch.obs + batch.num_steps)
            replay.update_priorities(batch.index, batch.num_steps)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(fn) for fn in (add_chunks, add_steps, sample, sample)]:
                future.result()
    finally:
        sys.setswitchinterval(interval)
    assert set(replay.sample(5000).index) == set(range(6008 - 64, 6008))


@pytest.mark.parametrize("dtype", [np.uint8, np.float64, bool])
@pytest.mark.parametrize("capacity", [100, 1000])
def test_long_chunks_give_what_their_single_rows_do(dtype, capacity):
    rng = np.random.default_rng(0)
    shape = (280, 3)
    obs = (rng.random((281, 3, 5, 2)) * 3).astype(np.uint8).astype(dtype)[..., 0]
    ends = rng.random(shape) < 0.1
    whole = Chunk.from_arrays(
        obs={"a": obs[:-1], "none": np.zeros((*shape, 0))},
        action=np.zeros(shape),
        reward=rng.random(shape),
        next_obs={
            "a": np.where(ends[..., None], obs[1:, :, ::-1], obs[1:]),
            "none": np.zeros((*shape, 0)),
        },
        terminated=ends,
        truncated=np.zeros(shape, bool),
    )
    long = filled(capacity, *[whole[t : t + 70] for t in range(0, 280, 70)], n=3)
    short = filled(capacity, *[whole[t] for t in range(280)], n=3)
    batch = long.sample(500)
    expected = short.sample(500)
    first = batch.index - batch.index.min()
    assert_same(first, expected.index - expected.index.min())
    assert_same(batch.obs, expected.obs)
    assert_same(batch.next_obs, expected.next_obs)
    cells = expected.index + 3 * (expected.num_steps - 1)
    assert_same(batch.next_obs["a"], whole.next_obs["a"].reshape(-1, 5)[cells])
