"""`Collector.state_dict`, and copies of envs that do not keep their state."""

import collections
import copy
import io
import itertools
import json
import pickle
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import (
    Collector,
    Normalizer,
    NStepBuffer,
    PolicyOutput,
    RecordChunks,
    ReplayBuffer,
    VectorRecordChunks,
    batching,
    evaluate,
    make_atari,
    make_vec,
)
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h

SAVED = Path(__file__).parents[1] / "saved" / "collector-format-1.json"


def through_json(state):
    return json.loads(json.dumps(state))


def stopping_policy(calls=None):
    """Return a recurrent policy with extras, which raises after so many calls."""
    count = itertools.count()

    def policy(obs, state):
        if next(count) == calls:
            raise KeyboardInterrupt
        return PolicyOutput(np.zeros(len(obs), int), {"step": obs[:, 1]}, state + 1)

    return policy


def scripted(mode, scripts, length, calls=None, **options):
    policy = stopping_policy(calls)
    envs = h.vector(mode, scripts)
    return Collector(envs, policy, length=length, initial_state=0.0, seed=0, **options)


def until_stopped(collector):
    chunks = []
    with pytest.raises(KeyboardInterrupt):
        while True:
            chunks.append(collector.collect())
    return chunks


def plain_returns(log, n):
    """Sum up to `n` rewards from each logged step, within its episode."""
    sums = []
    for start in range(len(log)):
        total = 0
        for row in log[start : start + n]:
            total += row["reward"]
            if row["terminated"] or row["truncated"] or row.get("abandoned"):
                break
        sums.append(total)
    return sums


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    mode=st.sampled_from(h.MODES),
    scripts=st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=3),
    length=st.integers(1, 5),
    calls=st.integers(0, 9),
    same_object=st.booleans(),
)
def test_every_step_comes_out_once_and_none_is_joined_across_the_break(
    mode, scripts, length, calls, same_object
):
    first = scripted(mode, scripts, length, calls, total_steps=40, info_keys={"step2": 0.5})
    chunks = until_stopped(first)
    state = through_json(first.state_dict())
    second = first
    if not same_object:
        second = scripted(mode, scripts, length, total_steps=40, info_keys={"step2": 0.5})
    second.load_state_dict(state)
    assert second.steps == sum(map(len, first.env.get_attr("log")))
    chunks += list(second)

    logs = [log for collector in {first, second} for log in collector.env.get_attr("log")]
    rows = [row for log in logs for row in log]
    assert 40 <= second.steps == len(rows) < 40 + len(scripts)
    assert len(second.pop_episodes()) == sum(r["terminated"] or r["truncated"] for r in rows)
    assert {chunk.shape for chunk in chunks} == {(length, len(scripts))}
    buffer = NStepBuffer(3, 1.0)
    parts = [*map(buffer.add, chunks), buffer.flush()]
    found = sorted(reward for part in parts for reward in part.reward)
    assert found == sorted(total for log in logs for total in plain_returns(log, 3))
    for episode in batching.episodes(chunks):
        assert episode.extras["step"][:, 0].tolist() == list(range(episode.shape[0]))
    for chunk in chunks:
        assert (chunk.state == chunk.obs[0, :, 1])[chunk.valid[0]].all()


@h.each_mode
@pytest.mark.parametrize("calls", [4, 6])  # between two chunks, and within one
def test_a_whole_checkpoint_strands_no_step_and_joins_none(mode, calls, tmp_path):
    given_out = []

    def learn(chunks):
        for chunk in chunks:
            given_out.extend(nstep.add(chunk).reward)
            normalizer.update(chunk)
            replay.add(chunk)

    nstep = NStepBuffer(3, 1.0)
    normalizer = Normalizer(obs=False, gamma=1.0, clip=None)
    replay = ReplayBuffer(99, gamma=1.0, n=3, seed=0)
    first = scripted(mode, [[9], [3, 9]], 4, calls)
    (chunk,) = until_stopped(first)
    learn([chunk])
    states = through_json([part.state_dict() for part in (first, nstep, normalizer)])
    replay.save(tmp_path / "run.replay")

    nstep = NStepBuffer(3, 1.0)
    normalizer = Normalizer(obs=False, gamma=1.0, clip=None)
    replay = ReplayBuffer.load(tmp_path / "run.replay")
    second = scripted(mode, [[7], [2]], 4, total_steps=30)
    for part, state in zip((second, nstep, normalizer), states, strict=True):
        part.load_state_dict(state)
    learn(second)

    logs = first.env.get_attr("log") + second.env.get_attr("log")
    assert len(replay) == normalizer.steps == second.steps == sum(map(len, logs))
    cuts = [*chunk.valid.sum(0), 0, 0]  # an NStepBuffer's windows end at the last step that it saw
    runs = [run for log, cut in zip(logs, cuts, strict=True) for run in (log[:cut], log[cut:])]
    expected = sorted(total for run in runs for total in plain_returns(run, 3))
    assert sorted([*given_out, *nstep.flush().reward]) == expected
    expected = sorted(total for log in logs for total in plain_returns(log, 3))
    batch = replay.sample(2000)
    assert sorted(dict(zip(batch.index, batch.reward, strict=True)).values()) == expected
    so_far = []
    for row in itertools.chain(*logs):
        so_far.append(row["reward"] + (0 if row["reset"] else so_far[-1]))
    scale = batch.reward / normalizer(batch).reward
    np.testing.assert_allclose(scale, np.std(so_far), rtol=1e-4)


def test_taking_a_state_changes_nothing():
    runs = []
    for saves in (False, True):
        collector = scripted(h.NEXT, h.SCRIPTS, 4, calls=6)
        until_stopped(collector)
        if saves:
            collector.state_dict()
        runs.append((h.rows([collector.collect()], 2), collector.pop_episodes()))
    assert runs[0] == runs[1]


def test_held_rows_end_their_stream():
    first = scripted(h.SAME, [[9]], 4, calls=6)
    buffer = NStepBuffer(5, 1.0)
    assert len(buffer.add(*until_stopped(first))) == 0
    second = scripted(h.SAME, [[9]], 4)
    second.load_state_dict(first.state_dict())
    assert buffer.add(second.collect()).reward.tolist() == [15, 20, 18, 15, 11, 6]


@pytest.mark.parametrize(("scripts", "length"), [([[9]], 4), (h.SCRIPTS, 2)])
def test_held_rows_of_another_shape_are_taken_again(scripts, length):
    first = scripted(h.SAME, h.SCRIPTS, 4, calls=6)
    until_stopped(first)
    second = scripted(h.SAME, scripts, length, total_steps=24)
    second.load_state_dict(first.state_dict())
    assert second.steps == 12
    assert sum(chunk.valid.sum() for chunk in second) == 12


def test_held_rows_that_are_not_plain_data_are_taken_again():
    State = collections.namedtuple("State", "h")
    inner = stopping_policy(2)

    def policy(obs, state):
        return PolicyOutput(inner(obs, state.h).action, state=state)

    collector = Collector(ScriptedEnv(9), policy, length=4, initial_state=State(0.0))
    until_stopped(collector)
    collector.load_state_dict(through_json(collector.state_dict()))
    assert collector.steps == 0
    assert collector.collect().valid.all()


def test_torch_loads_it_by_default():
    torch = pytest.importorskip("torch")
    collector = scripted(h.NEXT, h.SCRIPTS, 4, calls=6)
    until_stopped(collector)
    collector.steps = np.int64(100)
    file = io.BytesIO()
    torch.save(collector.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == collector.state_dict()


def atari():
    pytest.importorskip("ale_py")
    return make_atari("breakout", 1)


ENVS = {
    "in process": lambda: make_vec("CartPole-v1", 2),
    "workers": lambda: make_vec("CartPole-v1", 2, workers=1),
    "native": lambda: gymnasium.make_vec("CartPole-v1", 2),
    "atari": atari,
}


@pytest.mark.parametrize("kind", ENVS)
def test_a_seeded_run_resumes_alike_each_time_and_replays_nothing(kind):
    with Collector(ENVS[kind](), length=32, seed=0) as first:
        start = first.collect()
        state = first.state_dict()
        first.collect()
        first.load_state_dict(state)
        resumed = first.collect()
        first.load_state_dict(first.state_dict())
        later = first.collect()
    with Collector(ENVS[kind](), length=32) as second:
        second.load_state_dict(state)
        again = second.collect()
        assert second.steps == start.valid.sum() + again.valid.sum()
    assert resumed.reset[0].all()
    assert h.rows([resumed]) == h.rows([again])
    for one, other in itertools.combinations([start, resumed, later], 2):
        assert (one.action != other.action).any()
        assert kind == "atari" or (one.obs[0] != other.obs[0]).all()


def test_a_finished_run_can_be_made_longer_and_its_bar_carries_on(capsys):
    with Collector(ScriptedEnv(2), length=4, total_steps=8) as first:
        list(first)
    first.pop_episodes()
    with Collector(ScriptedEnv(4), length=4, total_steps=12, progress=True) as second:
        second.load_state_dict(first.state_dict())
        assert len(list(second)) == 1
    assert second.pop_episodes() == [(0, 4, 4)]
    assert "score=2.4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "envtools.NStepBuffer"}, "must come from Collector.state_dict"),
        ({"version": 2}, "upgrade envtools"),
        ({"steps": -1}, "damaged"),
        ({"finished": [[0]]}, "damaged"),
        ({"finished": [[-1, 0.0, 1]]}, "damaged"),
        ({"held": [["dict", []]]}, "damaged"),
    ],
)
def test_a_refused_state_changes_nothing(change, message):
    collector = Collector(ScriptedEnv(9), length=2)
    state = collector.state_dict()
    collector.collect()
    with pytest.raises(ValueError, match=message):
        collector.load_state_dict(state | change)
    assert collector.steps == 2
    assert not collector.collect().reset.any()


def test_a_state_in_format_1_loads():
    collector = scripted(h.SAME, [[5]], 4)
    collector.load_state_dict(json.loads(SAVED.read_text()))
    assert collector.steps == 6
    assert collector.pop_episodes() == [(0, 15, 5)]
    assert h.column([collector.collect()], "next_obs") == [[0, 5], [1, 1]]


class Counter(gymnasium.Env):
    """Counts its steps from a random start, and so needs no reset to be stepped."""

    observation_space = gymnasium.spaces.Box(0, 2**31, (1,), np.int64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 10 * int(self.np_random.integers(1, 10**6))
        return np.array([self.count]), {}

    def step(self, action):
        self.count += 1
        return np.array([self.count]), 1.0, self.count % 5 == 0, False, {}


class ByEzPickle(Counter, EzPickle):
    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)


class HoldsOne(Counter):
    def __init__(self):
        self.simulator = ByEzPickle()

    def reset(self, **kwargs):
        return self.simulator.reset(**kwargs)

    def step(self, action):
        return self.simulator.step(action)


class DropsItsLock(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __getstate__(self):
        return {**vars(self), "lock": None}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


each_copy = pytest.mark.parametrize("copied", [pickled, copy.deepcopy])
each_forgetful = pytest.mark.parametrize("kind", [ByEzPickle, HoldsOne])


def assert_true_steps(chunks, count):
    moves = np.concatenate([(chunk.next_obs - chunk.obs)[chunk.valid] for chunk in chunks])
    assert moves.ravel().tolist() == [1] * count


@each_copy
@each_forgetful
@pytest.mark.parametrize("vector", [None, make_vec, gymnasium.vector.SyncVectorEnv])
def test_a_copied_collector_resets_an_env_that_came_back_fresh(copied, kind, vector):
    env = gymnasium.wrappers.TimeLimit(kind(), 99)
    if vector is not None:
        env = make_vec(kind, 1) if vector is make_vec else vector([kind])
    collector = Collector(env, length=3, seed=0)
    before = collector.collect()
    chunk, again = (copied(collector).collect() for _ in range(2))
    assert_true_steps([chunk], 3)
    assert chunk.reset[0, 0]
    assert chunk.obs[0] == again.obs[0] != before.obs[0]
    assert collector.collect().obs[0] == before.next_obs[-1]


@each_copy
@pytest.mark.parametrize("kind", [Counter, DropsItsLock])
def test_a_copy_that_kept_its_state_carries_on(copied, kind):
    env = RecordChunks(kind(), 99)
    collector = Collector(env, length=3, seed=0)
    collector.collect()
    assert h.rows([copied(collector).collect()]) == h.rows([collector.collect()])
    twin = copied(env)
    twin.step(0)
    twin.flush()
    assert_true_steps(twin.pop_chunks(), 7)


@each_copy
@each_forgetful
def test_a_copied_wrapper_must_be_reset_if_its_env_came_back_fresh(copied, kind):
    env = RecordChunks(kind(), 8)
    env.reset(seed=0)
    env.step(0)
    copy.copy(env).step(0)
    twin = copied(env)
    with pytest.raises(ResetNeeded, match="lost its state"):
        twin.step(0)
    twin.reset()
    twin.step(0)
    twin.flush()
    chunks = twin.pop_chunks()
    assert_true_steps(chunks, 3)
    assert h.column(chunks, "truncated") == [False, True, False]


@each_copy
@h.each_mode
@pytest.mark.parametrize("before", [2, 5])
def test_a_copied_vector_wrapper_must_too(copied, mode, before):
    envs = VectorRecordChunks(h.sync(mode, ByEzPickle(), ByEzPickle()), 16)
    envs.env.env_fns = None  # lambdas
    envs.reset(seed=0)
    for _ in range(before):
        h.step(envs, [0, 0])
    twin = copied(envs)
    with pytest.raises(ResetNeeded, match="lost its state"):
        h.step(twin, [0, 0])
    twin.reset()
    h.step(twin, [0, 0])
    twin.flush()
    assert_true_steps(twin.pop_chunks(), 2 * (before + 1))


@pytest.mark.parametrize("in_mid_step", [False, True])
def test_a_copied_sb3_wrapper_must_too(in_mid_step):
    from stable_baselines3.common.vec_env import DummyVecEnv

    from envtools.sb3 import VecRecordChunks

    actions = np.zeros(1, int)
    venv = VecRecordChunks(DummyVecEnv([ByEzPickle]), 4)
    venv.reset()
    venv.step(actions)
    if in_mid_step:
        venv.step_async(actions)
    twin = copy.deepcopy(venv)
    with pytest.raises(ResetNeeded):
        twin.step_wait() if in_mid_step else twin.step(actions)
    twin.reset()
    twin.step(actions)
    twin.flush()
    assert_true_steps(twin.pop_chunks(), 2)


def test_a_copied_collector_notices_that_its_env_was_evaluated():
    collector = Collector(Counter(), length=2, seed=0)
    collector.collect()
    twin = copy.deepcopy(collector)
    evaluate(twin.env, None, episodes=1)
    assert_true_steps([twin.collect()], 2)


@each_copy
def test_a_collector_with_a_progress_bar_can_be_copied(copied):
    with Collector(Counter(), length=3, seed=0, progress=True) as collector:
        collector.collect()
        assert h.rows([copied(collector).collect()]) == h.rows([collector.collect()])


def test_a_collector_with_workers_cannot_be_copied_and_says_what_works():
    with Collector(make_vec("CartPole-v1", 1, workers=1), length=3) as collector:
        for copied in (pickled, copy.deepcopy):
            with pytest.raises(TypeError, match=r"workers.*state_dict"):
                copied(collector)
        assert collector.collect().valid.all()
