"""The replay buffer refuses wrong arguments clearly, and stays as it was."""

import numpy as np
import pytest

from envtools import Chunk, ReplayBuffer
from tests.buffers.replay_helpers import assert_same_samples, counting, filled
from tests.strategies import recurrent_chunks

OBS = np.int64([0, 1])
ACTION = np.int64([0])


def episode(obs=OBS, action=ACTION, **extras):
    return Chunk.from_episode(np.array(obs), np.array(action), [1], terminated=True, extras=extras)


REFUSED = {
    "chunk must be a Chunk": lambda r: r.add([counting(0, 2)]),
    r"obs .* int64, got int64\[2\]": lambda r: r.add(counting(0, 2, width=2)),
    "obs .* int64, got float64": lambda r: r.add(episode(obs=[0.5, 1])),
    "action .* int64, got float64": lambda r: r.add(episode(action=[0.5])),
    "extras .* got {value": lambda r: r.add(episode(value=[1])),
    r"obs must have shape \(\)": lambda r: r.add_step([0, 0], 0, 0, 1, False, False),
    "next_obs must hold whole numbers": lambda r: r.add_step(0, 0, 0, 0.5, False, False),
    "extras must have the keys": lambda r: r.add_step(0, 0, 0, 1, 0, 0, extras={"value": 1}),
    "VectorRecordChunks": lambda r: r.add_step(0, 0, [0, 0], 1, [0, 0], [0, 0]),
    "terminated must hold True": lambda r: r.add_step(0, 0, 0, 1, 2, False),
    "batch_size must be": lambda r: r.sample(0),
    "n must be": lambda r: r.sample(1, n=0),
    "gamma must be": lambda r: r.sample(1, gamma=1.5),
    "beta must be": lambda r: r.sample(1, beta=np.nan),
    "length must be": lambda r: r.sample_sequences(1, 2.5),
    "burn_in must be": lambda r: r.sample_sequences(1, 2, burn_in=-1),
    "no sequence with more than burn_in=4": lambda r: r.sample_sequences(1, 2, burn_in=4),
    "count must be": lambda r: r.sample_episodes(0),
    "no whole episode": lambda r: r.sample_episodes(1),
    "priority must .* got nan": lambda r: r.update_priorities([2, 3], [9, np.nan]),
    "priority must .* got inf": lambda r: r.update_priorities([2, 3], [9, np.inf]),
    "priority must .* got -1": lambda r: r.update_priorities([2, 3], [9, -1]),
    r"priority must .* to 1e\+38, got 1e\+39": lambda r: r.update_priorities([2], [1e39]),
    r"priority must have shape \(2,\)": lambda r: r.update_priorities([2, 3], [[9], [9]]),
    "index must .* got 6": lambda r: r.update_priorities([2, 6], [9, 9]),
    "index must .* got -1": lambda r: r.update_priorities([2, -1], [9, 9]),
    "index must hold whole numbers": lambda r: r.update_priorities([2.5], [9]),
    "index must .* got a mask": lambda r: r.update_priorities([True, False], [9, 9]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_call_changes_nothing(message):
    chunk = counting(0, 8)
    replay, twin = (filled(4, chunk[:3], chunk[3:6], n=3, alpha=1) for _ in range(2))
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message](replay)
    assert_same_samples(replay, twin)
    replay.add(chunk[6:]), twin.add(chunk[6:])
    assert_same_samples(replay, twin)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("capacity", value) for value in (0, -1, 2.5, None)),
        *(("n", 0), ("gamma", 1.1), ("alpha", -1), ("frame_stack", 0)),
        *(("compress", "lz4"), ("seed", -1)),
    ],
)
def test_wrong_settings(name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} must .*{value}"):
        ReplayBuffer(**{"capacity": 9, "gamma": 0.5, name: value})


@pytest.mark.parametrize("padding", [False, True])
def test_an_empty_buffer(padding):
    replay = filled(4, alpha=1)
    if padding:
        replay.add(filled(4, counting(0, 1)).sample_sequences(2, 3)[1:])
    assert len(replay) == 0
    for call in (replay.sample, replay.sample_episodes, lambda k: replay.sample_sequences(k, 2)):
        with pytest.raises(ValueError, match="empty"):
            call(1)


def test_priorities_need_alpha():
    with pytest.raises(ValueError, match="alpha"):
        filled(4, counting(0, 2)).update_priorities([0], [1])


def test_a_capacity_that_cannot_fit_in_memory():
    with pytest.raises(MemoryError, match="capacity=10,000,000,000,000"):
        ReplayBuffer(10**13, gamma=0.5)
    replay = ReplayBuffer(10**7, gamma=0.5)
    with pytest.raises(MemoryError, match="capacity=10,000,000 needs"):
        replay.add(counting(0, 1, width=10**6))
    replay.add(counting(0, 2))
    assert len(replay) == 2


def test_the_largest_capacity(monkeypatch):
    monkeypatch.setattr("envtools.buffers._ring.memory_limit", lambda: 2**62)
    assert ReplayBuffer(2**30 - 1, gamma=0.5).capacity == 2**30 - 1
    with pytest.raises(ValueError, match="capacity must"):
        ReplayBuffer(2**30, gamma=0.5)


def test_a_step_counts_as_one_frame_of_memory_unless_it_is_compressed(monkeypatch):
    monkeypatch.setattr("envtools.buffers._ring.memory_limit", lambda: 10**6)
    chunk = episode(obs=np.zeros((2, 4, 1000), np.uint8))
    with pytest.raises(MemoryError, match="capacity=1,000 needs"):
        filled(1000, chunk, frame_stack=4)
    assert len(filled(800, chunk, frame_stack=4)) == 1
    assert len(filled(1000, chunk, frame_stack=4, compress=True)) == 1


def test_a_saved_buffer_opens_on_a_machine_that_could_not_fill_it(monkeypatch, tmp_path):
    filled(1000, counting(0, 3, width=500)).save(tmp_path / "replay")
    monkeypatch.setattr("envtools.buffers._ring.memory_limit", lambda: 10**6)
    assert len(ReplayBuffer.load(tmp_path / "replay")) == 3


@pytest.mark.parametrize("options", [{"frame_stack": 4}, {"compress": True}], ids=str)
def test_image_options_need_an_image(options):
    replay = filled(4, **options)
    with pytest.raises(ValueError, match=rf"{next(iter(options))}=.* got int64\[3\]"):
        replay.add(counting(0, 2, width=3))
    replay.add(episode(obs=np.zeros((2, 4, 8))))
    assert len(replay) == 1


def test_a_state_cannot_appear_later():
    with recurrent_chunks(3) as collector:
        chunk = collector.collect()
    replay = filled(9, chunk[1:])
    with pytest.raises(ValueError, match=r"state .* None, got float32\[1\]"):
        replay.add(chunk)
    assert len(replay) == 2


def test_values_as_people_pass_them():
    replay = ReplayBuffer(1e1, gamma=np.float32(0.5), n=np.int64(2), alpha=1, seed=np.int64(0))
    obs = np.broadcast_to(np.float32(1), (2,))
    replay.add_step(obs, 1, 2, [3, 4], 0, np.False_)
    replay.add_step(np.arange(3, 5, 0.5)[::2], np.int32(0), np.array(4), obs, np.array(1), 0)
    replay.update_priorities(np.int32([0, 1]), (1, 0))
    batch = replay.sample(np.int64(1))
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([4], [0])
    assert batch.obs.dtype == np.float32
