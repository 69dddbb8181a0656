"""Envs as people write them, through every entrance."""

import functools
import itertools
import threading
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from envtools import Collector, RecordChunks, VectorRecordChunks, make_vec, sb3
from envtools.parallel import WorkerError
from tests.recording.conversion_envs import BOX, Three, replacing

BYTES = spaces.Box(0, 9, (1,), np.uint8)


def record_chunks(make):
    env = RecordChunks(make(), 3)
    env.reset()
    for _ in range(3):
        env.step(0)
    return env.pop_chunks()[0]


def collector(make):
    return Collector(make(), length=3).collect()


def vector(make, **kwargs):
    with make_vec(make, 2, **kwargs) as inner:
        envs = VectorRecordChunks(inner, 3)
        envs.reset()
        for _ in range(3):
            envs.step([0, 0])
        return envs.pop_chunks()[0]


def next_step(make):
    return vector(make, autoreset_mode="NextStep")


def record_vec_env(venv):
    venv = sb3.VecRecordChunks(venv, 3)
    venv.reset()
    for _ in range(3):
        venv.step(np.zeros(2, int))
    return venv.pop_chunks()[0]


def dummy(make):
    return record_vec_env(DummyVecEnv([lambda: Monitor(make())] * 2))


def bridge(make):
    return record_vec_env(sb3.to_vec_env(make_vec(make, 2)))


def policy_for(env):
    return "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"


def on_policy(make):
    env = make()
    return sb3.A2C(policy_for(env), env, n_steps=3, device="cpu").learn(3).last_chunk


def off_policy(make):
    env = make()
    model = sb3.DQN(policy_for(env), env, buffer_size=8, train_freq=3, device="cpu").learn(3)
    return model.replay_buffer.replay.sample(64)


RECORDERS = [record_chunks, collector, vector, next_step, dummy, bridge]
ENTRANCES = [*RECORDERS, on_policy, off_policy]


def next_values(data):
    obs = data.next_obs
    if isinstance(obs, dict):
        assert list(obs) == ["x"]
        obs = obs["x"]
    return np.unique(obs).tolist()


ACCEPTED = {
    "bare number": {"obs": lambda t: t},
    "list": {"obs": lambda t: [t]},
    "extra axes": {"obs": lambda t: np.full((1, 1), t)},
    "missing axis": {"space": spaces.Box(0, 9, (2, 1)), "obs": lambda t: np.full(2, t)},
    "tensor": {"obs": lambda t: torch.tensor(float(t), requires_grad=True)},
    "array for Discrete": {"space": spaces.Discrete(4), "obs": lambda t: np.array([t])},
    "extra key": {"space": spaces.Dict(x=BOX), "obs": lambda t: {"x": t, "y": "more"}},
    "whole floats": {"space": spaces.Box(0, 9, (1,), np.int8), "obs": lambda t: np.float64([t])},
    "reward array": {"edit": replacing(1, np.ones(1))},
    "reward tensor": {"edit": replacing(1, torch.ones(1, 1))},
    "reward Decimal": {"edit": replacing(1, Decimal(1))},
    "flag array": {"edit": replacing(2, np.ones(1, bool), at=[3])},
    "flag list": {"edit": replacing(2, [True], at=[3])},
}
REFUSED = {
    r"reward must be a real number, got None; return 0\.0": replacing(1, None),
    r"reward must be a real number, got '1'": replacing(1, "1"),
    r"got .*1\..*1\..*scalarise.*info_keys.*returns as reward=": replacing(1, np.ones(2)),
    r"five values.*got 4 values.*terminated": lambda t, result: result[:4],
    r"reset\(\) must return two values": lambda t, result: result if t else result[0],
    r"shape \(1,\), got \(2,\).*Box": replacing(0, [1, 2]),
    r"real numbers, got None.*Box": replacing(0, None, at=[2]),
    r"None on a step that is truncated": lambda t, r: (None, 1.0, False, True, {}) if t else r,
}


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("name", ACCEPTED)
def test_what_fits_without_loss_is_accepted(entrance, name):
    data = entrance(functools.partial(Three, **ACCEPTED[name]))
    assert next_values(data) == [1, 2, 3]
    assert (data.reward == 1).all()


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_none_may_end_a_terminated_episode(entrance):
    space = spaces.Box(-5, -1, (1,))
    data = entrance(lambda: Three(space, lambda t: None if t == 3 else t - 5))
    assert next_values(data) == [-4, -3, -1]


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("message", REFUSED)
def test_the_rest_is_refused_by_name(entrance, message):
    with pytest.raises(ValueError, match=f"in lane 0, .*{message}"):
        entrance(lambda: Three(edit=REFUSED[message]))


@pytest.mark.parametrize("entrance", RECORDERS)
@pytest.mark.parametrize("flag", [[False], (np.False_,), {"red": False, "blue": True}])
@pytest.mark.parametrize(("index", "name"), [(2, "terminated"), (3, "truncated")])
def test_a_container_of_false_flags_ends_no_episode(entrance, flag, index, name):
    with pytest.raises(ValueError, match=f"in lane 0, the env's {name} must be one bool, got"):
        entrance(lambda: Three(edit=replacing(index, flag)))


@pytest.mark.parametrize("entrance", [collector, vector, next_step])
@pytest.mark.parametrize(("info", "at"), [("won", 1), ([{"score": 1}], 3), (7, 3)])
def test_an_info_that_is_no_dict_is_refused_by_name(entrance, info, at):
    with pytest.raises(ValueError, match="the env's info must be a dict, got"):
        entrance(lambda: Three(edit=replacing(4, info, at=[at])))


def test_an_info_of_none_leaves_the_defaults():
    env = RecordChunks(Three(edit=replacing(4, None)), 1, info_keys={"cost": 0.5})
    env.reset()
    env.step(0)
    assert env.pop_chunks()[0].extras["cost"] == 0.5


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("when", [0, 1, 3])
def test_a_fraction_is_refused_on_its_own_step(entrance, when):
    seen = []

    def obs(t):
        seen.append(t)
        return [0.5 if t == when else t]

    with pytest.raises(ValueError, match=r"lane 0, .*got 0\.5 .*Box\(0, 9.*uint8.*declare"):
        entrance(lambda: Three(BYTES, obs))
    assert seen[-1] == when


def test_workers_follow_the_rule():
    def make():
        return Three(
            spaces.Dict(x=BYTES),
            lambda t: None if t == 3 else {"x": float(t), "y": threading.Lock()},
            replacing(1, np.ones(1)),
        )

    chunk = vector(make, workers=1)
    assert chunk.next_obs["x"][:, 1, 0].tolist() == [1, 2, 0]
    assert (chunk.reward == 1).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_refusal_names_its_lane(workers):
    makers = [lambda: Three(BYTES, float), lambda: Three(BYTES, lambda t: t / 2)]
    with pytest.raises((ValueError, WorkerError), match=r"in lane 1, .*got 0\.5"):
        vector(makers, workers=workers)


def test_gymnasiums_own_vector_env():
    def collect(**kwargs):
        envs = SyncVectorEnv([Three, lambda: Three(**kwargs)], autoreset_mode="SameStep")
        return Collector(envs, length=3).collect()

    assert collect(edit=replacing(0, None, at=[3])).next_obs[2, :, 0].tolist() == [3, 0]
    with pytest.raises(ValueError, match=r"in lane 1, .*NaN.*None"):
        collect(edit=replacing(1, None))


def test_results_pass_through_unchanged():
    reward = np.ones(1)
    env = RecordChunks(Three(obs=lambda t: t, edit=replacing(1, reward)), 3)
    assert type(env.reset()[0]) is int
    result = env.step(0)
    assert type(result[0]) is int
    assert result[1] is reward


def test_scripts_still_reach_the_envs_of_a_dummy_vec_env():
    env = Three(obs=lambda t: t)
    model = sb3.A2C("MlpPolicy", env, n_steps=3, device="cpu").learn(3)
    assert model.env.envs[0].env is env
    assert model.env.envs[0].get_episode_rewards() == [3]


VALUES = [1, 0.5, True, None, "a", 2**70, np.int8(3), 300, [1, 2], [[1], 2], {"a": 1}, {"a": None}]
VALUES += [np.ones(1), np.ones(2), np.arange(3), np.array(["a"]), np.array(["long"]), np.True_]


@pytest.mark.parametrize("workers", [0, 1])
def test_make_vec_keeps_any_two_values_of_an_info_key(workers):
    pairs = list(itertools.product(VALUES, repeat=2))
    infos = [{f"k{i}": pair[lane] for i, pair in enumerate(pairs)} for lane in range(2)]
    odd = [{"_x": "a", "x": 1, 3: 1, None: 2}, {"x": 2, "_x": [], (1, 2): 3, "3": None}]
    edits = [replacing(4, info | more) for info, more in zip(infos, odd, strict=True)]
    makers = [functools.partial(Three, edit=edit) for edit in edits]
    with make_vec(makers, 2, workers=workers) as envs:
        envs.reset()
        results = [envs.step([0, 0])[4] for _ in range(3)]
    for merged in (results[0], results[2]["final_info"]):
        assert merged["x"].tolist() == [1, 2]
        assert merged["_x"].tolist() == [True, True]
        for i, pair in enumerate(pairs):
            column = merged[f"k{i}"]
            for lane, value in enumerate(pair):
                got = {"a": column["a"][lane]} if isinstance(column, dict) else column[lane]
                np.testing.assert_equal(got, value)


def test_info_values_that_cannot_leave_a_worker_are_replaced():
    class NeedsTwo(Exception):  # it pickles, and then cannot be unpickled
        def __init__(self, code, text):
            super().__init__(text)

    def edit(t, result):
        odd = [threading.Lock(), (i for i in "ab"), NeedsTwo(1, "a"), [threading.Lock()]][t]
        return *result[:-1], {"t": t, "odd": odd, "inner": {"t": t, "odd": odd}}

    with (
        make_vec([Three, lambda: Three(edit=edit)], 2, workers=2) as envs,
        pytest.warns(RuntimeWarning, match="'odd' holds a value that does not survive"),
    ):
        infos = [envs.reset()[1], *(envs.step([0, 0])[4] for _ in range(3))]
    assert infos[3]["final_obs"][0].tolist() == infos[3]["final_obs"][1].tolist() == [3]
    infos[3] = infos[3]["final_info"]
    for t, kind in enumerate(["lock", "generator", "NeedsTwo", "list"]):
        for info in infos[t], infos[t]["inner"]:
            assert info["t"][1] == t
            assert info["odd"].tolist() == [None, f"<{kind} left in its worker>"]


def test_an_info_may_hold_itself():
    shared = [1]
    root = {"children": [], "twice": (shared, shared)}
    root["children"].append({"parent": root})
    with make_vec(lambda: Three(edit=replacing(4, {"tree": root})), 1) as envs:
        envs.reset()
        tree = envs.step([0])[4]["tree"]
    assert tree["children"][0] == [{"parent": ...}]
    assert tree["twice"][0] == ([1], [1])


def test_a_stand_in_is_not_taken_for_an_overwritten_observation():
    envs = SyncVectorEnv(
        [lambda: Three(edit=replacing(0, None, at=[3]))], autoreset_mode="SameStep"
    )
    assert Collector(envs, length=3).collect().next_obs.ravel().tolist() == [1, 2, 0]


@pytest.mark.parametrize("entrance", [dummy, on_policy, off_policy])
def test_nor_is_a_stand_in_inside_a_dummy_vec_env(entrance):
    data = entrance(lambda: Three(edit=replacing(0, None, at=[3])))
    assert set(data.next_obs.ravel().tolist()) == {1, 2, 0}


@pytest.mark.parametrize("info", [None, MappingProxyType({"a": 1})], ids=["None", "read-only"])
@pytest.mark.parametrize("entrance", [dummy, on_policy, off_policy])
def test_a_dummy_vec_env_takes_an_info_that_cannot_be_written(entrance, info):
    data = entrance(lambda: Three(edit=lambda t, result: (*result[:-1], info)))
    assert set(data.next_obs.ravel().tolist()) == {1, 2, 3}
