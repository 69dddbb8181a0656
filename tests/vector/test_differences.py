"""Where `make_vec` does better than `SyncVectorEnv`, and what it refuses."""

import collections
import functools
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from envtools import Collector, make_vec
from envtools.testing import ScriptedEnv
from tests.recording.conversion_envs import Three
from tests.recording.helpers import DISABLED, each_mode
from tests.vector.envs import Echo, Faulty, Noisy, Thrifty
from tests.vector.helpers import assert_same, each_place


@each_place
@pytest.mark.parametrize("nested", [False, True])
def test_an_env_may_reuse_its_observation_and_info(workers, nested):
    with make_vec(Thrifty, 2, workers=workers, nested=nested) as envs:
        envs.reset()
        first, last, _ = [envs.step([0, 0]) for _ in range(3)]
        envs.reset()
    final = last[4]["final_obs"][1]
    assert (final["x"] if nested else final).tolist() == [2]
    assert (first[0]["x"] if nested else first[0]).tolist() == [[1], [1]]
    for info, step in ((first[4], 1), (last[4]["final_info"], 2), (last[4], 0)):
        found = info["step"][1], info["deep"]["array"][1], info["items"][1], info["pair"][1][0]
        assert [np.ravel(item).tolist() for item in found] == [[step]] * 4


def test_a_final_info_keeps_a_tensor_or_deque_that_the_reset_rewrites():
    tensor = torch.zeros(())
    recent = collections.deque(maxlen=1)

    def with_info(t, result):
        tensor.fill_(t)
        recent.append(t)
        return *result[:-1], {"deep": {"tensor": tensor}, "recent": recent}

    envs = make_vec(lambda: Three(edit=with_info), 1)
    extras = Collector(envs, length=3, info_keys=["deep", "recent"]).collect().extras
    assert [int(item) for item in extras["deep"]["tensor"][:, 0]] == [1, 2, 3]
    assert [item[0] for item in extras["recent"][:, 0]] == [1, 2, 3]


@each_mode
def test_an_env_that_pops_its_options_takes_them_from_no_other(mode):
    class Popping(Three):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return np.float32([(options or {}).pop("start", 0)]), {}

    envs = make_vec(Popping, 2, autoreset_mode=mode)
    chunk = Collector(envs, length=4, reset_options={"start": 7}).collect()
    assert chunk.obs[chunk.reset].ravel().tolist() == [7] * 4


@each_mode
def test_an_env_that_reuses_its_array_is_recorded_rightly(mode):
    envs = make_vec(Thrifty, 1, autoreset_mode=mode)
    steps = Collector(envs, length=6, info_keys=["step"]).collect().flatten()
    assert steps["obs"][:4, 0].tolist() == [0, 1, 0, 1]
    assert steps["next_obs"][:4, 0].tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize(
    "values",
    [[0, 0.7], [0.7, 0], [True, 5], [False, np.float32(0.5)], [np.array([1]), np.array([0.5])]],
    ids=str,
)
def test_info_values_are_not_rounded(values):
    envs = make_vec([functools.partial(Faulty, info={"a": {"b": v}}) for v in values], 2)
    envs.reset()
    assert envs.step([0, 0])[4]["a"]["b"].tolist() == np.array(values).tolist()


def test_masks_may_be_lists_or_empty_and_stay_in_the_options():
    envs = make_vec(ScriptedEnv, 2, lengths=9)
    envs.reset()
    envs.step([0, 0])
    assert envs.reset(options={"reset_mask": [False, False]})[0].tolist() == [[0, 1], [0, 1]]
    options = {"reset_mask": [0, 1]}
    envs.reset(options=options)
    assert envs.reset(options=options)[0].tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize("seed", [np.int64(7), np.array([7, 8]), (np.uint8(7), 8)], ids=repr)
def test_numpy_seeds(seed):
    assert_same(make_vec(Noisy, 2).reset(seed=seed), make_vec(Noisy, 2).reset(seed=7))


def test_tensor_actions_reach_the_env_as_arrays():
    torch = pytest.importorskip("torch")
    envs = make_vec(Noisy, 2)
    envs.reset(seed=0)
    got = envs.step(torch.ones(2, 2, requires_grad=True))
    envs.reset(seed=0)
    assert_same(got, envs.step(np.ones((2, 2), np.float32)))


def test_the_mode_is_not_written_into_the_envs_class():
    envs = make_vec(Noisy, 1, autoreset_mode="Disabled")
    assert envs.metadata["autoreset_mode"] is DISABLED
    assert "autoreset_mode" not in Noisy.metadata


ONE, LOCK = Noisy(), threading.Lock()
UNLIKE = [functools.partial(Echo, spaces.Discrete(n)) for n in (2, 3)]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_envs": 0}, ValueError, "num_envs.*got 0"),
        ({"num_envs": 10**6}, ValueError, "num_envs.*1 to 100000, got 1000000"),
        ({"num_envs": 10**4, "workers": 10**4}, ValueError, "workers.*0 to (4096|512), got 10000"),
        ({"num_envs": None}, TypeError, "num_envs.*got None"),
        ({"workers": 3}, ValueError, "workers.*0 to 2, got 3"),
        ({"workers": -1}, ValueError, "workers.*got -1"),
        ({"autoreset_mode": "never"}, ValueError, "autoreset_mode.*never"),
        ({"step_timeout": 1}, ValueError, "step_timeout must be None with workers=0.*got 1"),
        ({"step_timeout": 0, "workers": 1}, ValueError, "step_timeout.*got 0"),
        ({"env": ONE}, TypeError, "env must be an env id"),
        ({"env": [Noisy]}, TypeError, "list of 2"),
        ({"env": lambda: 5}, TypeError, "returns an Env, got 5"),
        ({"env": lambda: ONE}, ValueError, "new Env on each call"),
        ({"env": UNLIKE}, ValueError, r"env 1 has Discrete\(3\)"),
        ({"workers": 1, "lock": LOCK}, TypeError, "must be picklable"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        make_vec(**{"env": Noisy, "num_envs": 2, **arguments})


def test_a_refused_call_changes_nothing():
    envs = make_vec(ScriptedEnv, 2, lengths=9)
    envs.reset()
    for actions in ([0], np.zeros(3, int), 0, None, np.array(0)):
        with pytest.raises(ValueError, match="one action for each of 2"):
            envs.step(actions)
    for seed in (-1, 0.5, [1], [1, -1]):
        with pytest.raises(ValueError, match="seed"):
            envs.reset(seed=seed)
    for mask in ([True], [0, 2]):
        with pytest.raises(ValueError, match="reset_mask"):
            envs.reset(options={"reset_mask": mask})
    assert envs.step([0, 0])[0].tolist() == [[0, 1], [0, 1]]


def test_steps_out_of_turn():
    envs = make_vec([lambda: ScriptedEnv(5), lambda: ScriptedEnv(1)], 2, autoreset_mode=DISABLED)
    with pytest.raises(ResetNeeded):
        envs.reset(options={"reset_mask": [True, False]})
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(ResetNeeded, match=r"lanes \[1\] have ended"):
        envs.step([0, 0])
    envs.close()
    for call in (envs.reset, envs.render, lambda: envs.step([0, 0])):
        with pytest.raises(ClosedEnvironmentError):
            call()


def test_an_error_in_process_is_the_envs_own_and_needs_a_reset():
    envs = make_vec(Faulty, 2, fault="raise")
    envs.reset()
    with pytest.raises(KeyError):
        envs.step([0, 0])
    envs.set_attr("fault", None)
    with pytest.raises(ResetNeeded):
        envs.step([0, 0])
    envs.reset()
    assert envs.step([0, 0])[1].tolist() == [1, 1]


@each_place
def test_observations_may_differ_in_their_bounds_alone(workers):
    def make(low, high, dtype=np.float32):
        env = Three()
        env.observation_space = spaces.Dict(x=spaces.Box(low, high, (1,), dtype))
        return env

    makers = [functools.partial(make, -1, 9), functools.partial(make, -5, 3)]
    with make_vec(makers, 2, workers=workers) as envs:
        assert envs.single_observation_space == make(-5, 9).observation_space
    with pytest.raises(ValueError, match="one observation_space"):
        make_vec([makers[0], functools.partial(make, -1, 9, np.int64)], 2)
