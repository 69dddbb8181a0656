"""`Recorder`, held against a plain list of episodes."""

import copy
import pickle
import tempfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import NStepBuffer, Recorder, ReplayBuffer, batching
from envtools.datasets import ChunkWriter, Dataset
from envtools.testing import assert_chunk

ENDINGS = {"terminated", "truncated", "none", "nan"}
KINDS = ["go"] * 6 + [*sorted(ENDINGS), "flush", "bad"]
CALLS = st.lists(st.tuples(st.sampled_from([0, "b", (1, 2)]), st.sampled_from(KINDS)), max_size=40)


def play(calls, length):
    """Return the chunks, and episodes of (obs, action, extra, reward, next_obs, terminated)."""
    recorder = Recorder(length)
    episodes, running = [], {}
    x = np.zeros(2, np.float32)  # one array for all calls
    for n, (lane, kind) in enumerate(calls, 1):
        x[:] = np.nan if kind == "nan" else n
        obs = None if kind == "none" else {"x": x, "pair": (n, x)}
        if kind == "flush":
            recorder.flush()
        elif kind == "bad":
            with pytest.raises(TypeError, match=r"lane .*action"):
                recorder.add(lane, obs, -1.0, False, False)
            if episodes:
                with pytest.raises(ValueError, match=r"lane .*extras"):
                    recorder.add(lane, obs, -1.0, False, False, (0, x), extras={"other": 0})
        else:
            terminated = kind in ("terminated", "none", "nan")
            acts = {} if kind in ENDINGS else {"action": (-n, x), "extras": {"e": {"x": x}}}
            recorder.add(lane, obs, n / 2, terminated, kind == "truncated", **acts)
            steps, before = running.pop(lane, ([], None))
            if before is not None:
                after = 0 if kind in ("none", "nan") else n
                steps.append((before, -before, before, n / 2, after, terminated))
            if kind == "go":
                running[lane] = steps, n
                if before is None:
                    episodes.append(steps)
    recorder.flush()
    return recorder.pop_chunks(), sorted(filter(None, episodes))


def steps_of(episode):
    rows = episode.flatten()
    assert rows["reset"].tolist() == [True] + [False] * (len(rows["reset"]) - 1)
    columns = rows["obs"]["x"][:, 0], rows["action"][0], rows["extras"]["e"]["x"][:, 1]
    columns += rows["reward"], rows["next_obs"]["pair"][0], rows["terminated"]
    return list(zip(*(column.tolist() for column in columns), strict=True))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(CALLS, st.integers(1, 5))
def test_every_consumer_finds_the_episodes_that_were_played(calls, length):
    chunks, episodes = play(calls, length)
    assert sum(chunk.valid.sum() for chunk in chunks) == sum(map(len, episodes))
    if not chunks:
        return
    replay, nstep = ReplayBuffer(64, n=3, gamma=1.0, seed=0), NStepBuffer(n=3, gamma=1.0)
    with tempfile.TemporaryDirectory() as folder:
        with ChunkWriter(folder) as writer:
            for chunk in chunks:
                assert chunk.shape == (length, 1)
                assert_chunk(chunk)
                replay.add(chunk)
                writer.add(chunk)
        assert sorted(map(steps_of, Dataset(folder).episodes())) == episodes
    assert sorted(map(steps_of, batching.episodes(chunks))) == episodes

    windows = {
        steps[t][0]: (sum(step[3] for step in steps[t : t + 3]), steps[t : t + 3][-1][4])
        for steps in episodes
        for t in range(len(steps))
    }
    batches = [*map(nstep.add, chunks), nstep.flush()]
    assert sum(len(batch.reward) for batch in batches) == len(windows)
    for batch in (replay.sample(64), *batches):
        found = zip(batch.reward, batch.next_obs["pair"][0], strict=True)
        assert list(found) == [windows[n] for n in batch.obs["pair"][0]]


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"action": 0.5}, r"action .*0\.5.* begin with 0\.0"),
        ({"obs": [1.0, 2.0]}, r"obs .*\(2,\)"),
        ({"obs": None, "truncated": True}, "obs may be None only"),
        ({"obs": "text", "terminated": True}, "obs .*'text'"),
        ({"reward": None}, "reward .*None"),
        ({"terminated": {"a": False}}, "terminated .*'a'"),
        ({"extras": {"value": 1.0}}, "extras .*'value'"),
    ],
)
def test_a_bad_call_names_the_lane_and_the_value_and_loses_nothing(length, bad, message):
    recorder = Recorder(length)
    with pytest.raises(TypeError, match="extras must be a dict"):
        recorder.add("arm", [0, 0, 0], None, False, False, 0, extras=3)  # it fixes no shape
    recorder.add("arm", 1.0, None, False, False, 0)
    good = {"obs": 2.0, "reward": 3.0, "terminated": False, "truncated": False, "action": 1}
    with pytest.raises((TypeError, ValueError), match=f"lane 'arm': {message}"):
        recorder.add("arm", **good | bad)
    recorder.add("arm", **good)
    recorder.flush()
    (rows,) = [chunk.flatten() for chunk in recorder.pop_chunks()]
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
    assert [rows[name].item() for name in names] == [1, 0, 3, 2, False, False]


def test_agents_that_never_return_hold_no_memory():
    recorder = Recorder(50, on_chunk=lambda chunk: None)
    obs = np.zeros(1000)
    tracemalloc.start()
    for agent in range(200):
        recorder.add(agent, obs, 0, False, False, 0)
        recorder.add(agent, obs, 1, True, False)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 5 * 50 * obs.nbytes


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_never_joined_to_the_original(clone):
    recorder = Recorder(1)
    recorder.add(0, "a", 0, False, False, 0)
    recorder.add(0, "b", 1, False, False, 0)
    chunks = recorder.pop_chunks()
    twin = clone(recorder)
    twin.add(0, "imagined", 2, True, False)
    recorder.add(0, "real", 3, True, False)
    episodes = batching.episodes(chunks + twin.pop_chunks() + recorder.pop_chunks())
    found = sorted(episode.next_obs[:, 0].tolist() for episode in episodes)
    assert found == [["b", "real"], ["imagined"]]


def test_a_chunk_waits_if_on_chunk_raises_and_recording_goes_on():
    recorder = Recorder(1, on_chunk=lambda chunk: 1 / 0)
    for obs in (1, 2):
        recorder.add(0, obs, 0, False, False, 0)
        with pytest.raises(ZeroDivisionError):
            recorder.add(0, -obs, 1, False, True)
    assert [chunk.next_obs.item() for chunk in recorder.pop_chunks()] == [-1, -2]
