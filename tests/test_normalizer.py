"""`Normalizer`, held against plain loops, Gymnasium's statistics and its own saved state."""

import copy
import enum
import io
import json
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given

from envtools import Chunk, Collector, Normalizer, NStepBuffer, ReplayBuffer, batching, make_vec
from envtools.torch import to_torch
from tests.buffers.test_cuts import runs, streams
from tests.strategies import assert_same, generators, quick

SAVED = Path(__file__).with_name("saved") / "normalizer-format-1.json"


def running_returns(chunk, gamma):
    found = []
    for run in runs(chunk):
        total = 0.0
        for cell in run:
            total = gamma * total + float(chunk.reward[cell])
            found.append(total)
    return found


def spread(values):
    return np.sqrt(np.var(values) + 1e-8) if np.ptp(values) else 1


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def episode(obs):
    """Two steps with the three observations `obs`."""
    return Chunk.from_episode(obs, [0, 0], [1, 3], terminated=True)


@quick
@given(streams(), streams(), generators)
def test_cuts_interleaving_and_checkpoints_change_no_statistic(first, second, rng):
    queues = [list(first[1]), list(second[1])]
    normalizer = Normalizer(obs="all", gamma=0.9, clip=None)
    while any(queues):
        normalizer.update((queues[rng.integers(2)] or max(queues, key=len)).pop(0))
        if rng.random() < 0.2:
            state = json.loads(json.dumps(normalizer.state_dict()))
            normalizer = Normalizer(obs="all", gamma=0.9, clip=None)
            normalizer.load_state_dict(state)

    chunks = first[0], second[0]
    obs = np.concatenate([chunk.obs[chunk.valid] for chunk in chunks])
    assert normalizer.steps == len(obs)
    if len(obs) < 2:
        return
    returns = [total for chunk in chunks for total in running_returns(chunk, 0.9)]
    raw = first[0]
    scaled = normalizer(raw)
    for name in ("obs", "next_obs"):
        expected = (getattr(raw, name) - obs.mean()) / spread(obs)
        np.testing.assert_allclose(getattr(scaled, name), expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(scaled.reward, raw.reward / spread(returns), rtol=1e-4)


def test_the_autoreset_mode_changes_no_statistic():
    results = []
    for mode in ("SameStep", "NextStep", "Disabled"):
        envs = make_vec("Pendulum-v1", 2, autoreset_mode=mode, max_episode_steps=5)
        normalizer = Normalizer(gamma=0.99)
        with Collector(envs, lambda obs: obs[:, :1], length=7, seed=0, total_steps=60) as collector:
            for chunk in collector:
                normalizer.update(chunk)
        results.append(normalizer(episode(np.eye(3))))
    for result in results[1:]:
        np.testing.assert_allclose(result.obs, results[0].obs, rtol=1e-5)
        np.testing.assert_allclose(result.reward, results[0].reward, rtol=1e-5)


def test_it_agrees_with_gymnasiums_running_mean():
    theirs = gym.wrappers.utils.RunningMeanStd(epsilon=0, shape=(4,))
    ours = Normalizer()
    with Collector(make_vec("CartPole-v1", 3), length=50, seed=0, total_steps=600) as collector:
        for chunk in collector:
            ours.update(chunk)
            theirs.update(chunk.obs[chunk.valid])
    expected = (chunk.obs - theirs.mean) / np.sqrt(theirs.var + 1e-8)
    np.testing.assert_allclose(ours.obs(chunk.obs), expected, atol=1e-4)


def test_a_normalised_stream_keeps_its_episodes_and_the_raw_one_stays_raw():
    with Collector(make_vec("CartPole-v1", 4), length=8, seed=0, total_steps=480) as collector:
        chunks = list(collector)
    before = copy.deepcopy(chunks)
    normalizer = Normalizer(gamma=0.99)
    scaled = []
    for chunk in chunks:
        normalizer.update(chunk)
        scaled.append(normalizer(chunk))
    raw, found = ([e.shape[0] for e in batching.episodes(source)] for source in (chunks, scaled))
    assert found == raw
    assert_same(chunks[0].as_dict(), before[0].as_dict())


def observations():
    values = np.float32([0, 2, 5])
    return {
        "speed": values[:, None],
        "arm": (values.astype(np.float64), values.astype(np.int64)),
        "action_mask": np.float32([[0, 1], [1, 1], [1, 0]]),
        "camera": values[:, None, None] * np.ones((40, 40), np.float32),
        "pixels": (values[:, None, None] * np.ones((4, 4))).astype(np.uint8),
        "mission": np.array(["a", "b", "c"], object),
    }


@pytest.mark.parametrize(
    ("choice", "changed"),
    [
        (True, {"speed", "arm 0", "camera"}),
        (False, set()),
        ("all", {"speed", "arm 0", "arm 1", "action_mask", "camera", "pixels"}),
        (["pixels", ("arm", 1)], {"pixels", "arm 1"}),
        ("arm", {"arm 0", "arm 1"}),
    ],
)
def test_which_parts_are_normalised(choice, changed):
    def flat(obs):
        arm = {f"arm {i}": part for i, part in enumerate(obs["arm"])}
        return {key: part for key, part in obs.items() if key != "arm"} | arm

    normalizer = Normalizer(obs=choice)
    normalizer.update(episode(observations()))
    raw, found = flat(observations()), flat(normalizer.obs(observations()))
    assert {key for key in raw if not np.array_equal(raw[key], found[key])} == changed


def test_tensors_and_transitions_give_what_arrays_give():
    chunk = episode(np.float32([[0], [2], [500]]))
    normalizer = Normalizer(gamma=0.5, clip=3)
    normalizer.update(chunk)
    scaled = normalizer(chunk)
    assert scaled.next_obs.ravel().tolist() == [1, 3]
    tensors = normalizer(to_torch(chunk))
    assert_same(tensors.next_obs.numpy(), scaled.next_obs)
    assert_same(tensors.reward.numpy(), scaled.reward)

    expected = NStepBuffer(2, 0.5).add(scaled)
    batch = NStepBuffer(2, 0.5).add(chunk)
    for found in (normalizer(batch), normalizer(to_torch(batch))):
        np.testing.assert_allclose(found.reward, expected.reward, rtol=1e-6)
        np.testing.assert_allclose(found.next_obs, expected.next_obs, rtol=1e-6)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (np.float32([[1], [np.nan], [0]]), "obs must hold finite numbers"),
        (np.zeros((3, 2), np.float32), r"items of shape \(1,\)"),
        ({"speed": np.zeros((3, 1), np.float32)}, "must be those of the earlier data"),
    ],
)
def test_a_refused_chunk_changes_nothing(obs, message):
    normalizer = Normalizer(gamma=0.5)
    normalizer.update(episode(np.float32([[0], [2], [5]])))
    before = normalizer.state_dict()
    with pytest.raises(ValueError, match=message):
        normalizer.update(episode(obs))
    assert normalizer.state_dict() == before


def test_a_state_passes_through_torch_and_pickle_and_must_match():
    normalizer = Normalizer(gamma=0.5)
    normalizer.update(episode(observations())[:1])
    twin = Normalizer(gamma=0.5)
    twin.load_state_dict(through_a_file(normalizer.state_dict()))
    assert twin.state_dict() == normalizer.state_dict()
    assert pickle.loads(pickle.dumps(normalizer)).state_dict() == normalizer.state_dict()
    with pytest.raises(ValueError, match="make it as that one was"):
        Normalizer().load_state_dict(normalizer.state_dict())
    with pytest.raises(ValueError, match="must come from Normalizer"):
        twin.load_state_dict(NStepBuffer(1, 0.5).state_dict())
    with pytest.raises(ValueError, match="in format 2"):
        twin.load_state_dict(normalizer.state_dict() | {"version": 2})


def test_the_saved_state_of_version_1_opens():
    normalizer = Normalizer(gamma=0.5)
    normalizer.load_state_dict(json.loads(SAVED.read_text()))
    scaled = normalizer(episode(observations()))
    assert scaled.next_obs["speed"].ravel().tolist() == [1, 4]
    np.testing.assert_allclose(scaled.reward.ravel(), [0.8, 2.4], rtol=1e-6)
    normalizer.update(episode(observations()))
    assert_same(normalizer.obs(observations())["camera"], observations()["camera"])


def test_a_stream_that_carries_on_outlasts_any_number_of_checkpoints():
    chunk = Chunk.from_episode(range(31), [0] * 30, [1] * 30, terminated=True)
    whole = Normalizer(gamma=0.9)
    whole.update(chunk)
    restored = Normalizer(gamma=0.9)
    for row in range(30):
        restored.update(chunk[row : row + 1])
        restored = copy.deepcopy(restored)
    np.testing.assert_allclose(restored(chunk).reward, whole(chunk).reward, rtol=1e-6)


def test_numpy_integers_pick_the_parts_of_a_tuple():
    chunk = episode(observations()["arm"])
    normalizer = Normalizer(obs=np.array([1]))
    normalizer.update(chunk)
    assert normalizer(chunk).obs[1].ravel().tolist() == [-1, 1]
    Normalizer(obs=[1]).load_state_dict(through_a_file(normalizer.state_dict()))


@pytest.mark.parametrize("choice", [{"speed": True, "arm": False}, [False, True], np.ones(2, bool)])
def test_switches_are_not_taken_for_keys(choice):
    with pytest.raises(TypeError, match="a list of keys"):
        Normalizer(obs=choice)


def test_its_own_result_is_not_taken_for_raw_data():
    raw = episode(np.float32([0, 2, 5]))
    normalizer = Normalizer()
    normalizer.update(raw)
    chunk = normalizer(raw)
    with pytest.raises(ValueError, match="normalised copy"):
        normalizer.update(chunk)
    assert normalizer.steps == 2
    Normalizer(obs=False, gamma=0.5).update(chunk)


def test_sampled_sequences_cannot_scale_rewards_but_whole_episodes_can():
    replay = ReplayBuffer(10, gamma=0.5, seed=0)
    replay.add(episode(np.float32([0, 2, 5])))
    sequences = replay.sample_sequences(4, 2)
    with pytest.raises(ValueError, match="sampled sequences"):
        Normalizer(gamma=0.5).update(sequences)
    Normalizer().update(sequences)
    Normalizer(gamma=0.5).update(replay.sample_episodes(1)[0])


def test_a_state_has_plain_keys_whatever_the_observations_have():
    obs = {np.str_("arm"): {np.int64(3): [1.0, 3.0, 5.0]}}
    normalizer = Normalizer()
    normalizer.update(Chunk.from_episode(obs, [0, 0], [1, 1], terminated=True))
    state = normalizer.state_dict()
    assert list(map(type, state["obs"][0]["path"])) == [str, int]  # as torch.load demands
    normalizer.load_state_dict(state)
    assert normalizer.obs(obs)["arm"][3] == pytest.approx([-1, 1, 3])


def test_text_stays_text_among_the_parts_that_were_asked_for():
    obs = Normalizer(obs="all").obs({"mission": ("left", "right"), "steps": np.array([1, 2])})
    assert list(map(type, obs["mission"])) == [str, str]
    assert obs["steps"].dtype == np.float32


def test_states_are_plain_with_enum_keys():
    key = enum.Enum("Key", {"SPEED": "speed"}, type=str).SPEED
    chunk = episode({key: np.arange(3.0)})
    normalizer, nstep = Normalizer(obs=key), NStepBuffer(3, 0.5)
    normalizer.update(chunk)
    nstep.add(chunk[:1])
    for part in (normalizer, nstep):
        part.load_state_dict(through_a_file(part.state_dict()))
    assert normalizer(chunk).obs[key].ravel().tolist() == pytest.approx([-1, 1])
    assert nstep.flush().next_obs[key].tolist() == [1]


@pytest.mark.parametrize("convert", [lambda chunk: chunk, to_torch])
@pytest.mark.parametrize("start", [np.int32(2**30), np.uint32(2**31), np.int64(-(2**50))])
def test_large_integers_keep_their_differences(convert, start):
    chunk = convert(episode(start + np.array([0, 3, 6], start.dtype)))
    normalizer = Normalizer(obs="all")
    normalizer.update(chunk)
    assert_same(np.asarray(normalizer(chunk).next_obs), np.float32([[1], [3]]))


@pytest.mark.parametrize("pay", [0, 0.1])
def test_what_has_no_spread_yet_is_not_blown_up(pay):
    normalizer = Normalizer(gamma=0)
    for _ in range(3):
        normalizer.update(Chunk.from_episode([0.1] * 8, [0] * 7, [pay] * 7, terminated=True))
    scaled = normalizer(Chunk.from_episode([0.1, 0.6, 0], [0, 0], [-0.25, 50], terminated=True))
    assert scaled.reward.ravel().tolist() == [-0.25, 50]
    assert scaled.obs.ravel() == pytest.approx([0, 0.5])


def test_a_reward_counts_the_same_in_windows_of_every_length():
    chunk = Chunk.from_episode(np.zeros(2001), [0] * 2000, [0] * 1999 + [1], terminated=True)
    normalizer = Normalizer(gamma=0.99)
    normalizer.update(chunk)
    found = normalizer(NStepBuffer(3, 0.5).add(chunk)).reward[-3:]
    assert found / found[-1] == pytest.approx([0.25, 0.5, 1])


def test_pieces_out_of_order_cannot_scale_rewards():
    whole = Chunk.from_episode(np.arange(13.0), [0] * 12, [1] * 12, terminated=True)
    shuffled = next(batching.chunk_and_shuffle([whole], length=4, batch_size=3, seed=0))
    windows = next(batching.windows([whole], length=4, batch_size=3, period=4))
    normalizer = Normalizer(gamma=0.9)
    normalizer.update(whole[4:8])  # to join a stream late is no fault
    for pieces in (pickle.loads(pickle.dumps(shuffled)), to_torch(windows), whole[2:4]):
        with pytest.raises(ValueError, match="wrong reward scale"):
            normalizer.update(pieces)
        Normalizer().update(pieces)
    assert normalizer.steps == 4


def test_dropped_streams_are_forgotten_and_a_live_one_is_not():
    live = Chunk.from_episode(range(13), [0] * 12, [1] * 12, terminated=True)
    normalizer = Normalizer(obs=False, gamma=1)
    for i in range(1100):
        normalizer.update(episode([0, 1, 2])[:1])
        if i % 100 == 0:
            normalizer.update(live[i // 100])
    running = normalizer.state_dict()["running"]
    assert len(running) == 1024
    assert max(lane["return"] for lane in running) == 11
