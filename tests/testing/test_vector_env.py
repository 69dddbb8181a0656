"""`check_vector_env` on real envs, and on small ones that misbehave."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import vector as stock

from envtools import make_atari, make_vec
from envtools.testing import ScriptedEnv, check_vector_env

NEXT, SAME, OFF = MODES = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


def check(envs, **options):
    with contextlib.closing(envs):
        return check_vector_env(envs, **options)


def nested():
    env = gym.make("CartPole-v1")
    pair = gym.spaces.Tuple([env.observation_space, gym.spaces.Discrete(2)])
    space = gym.spaces.Dict(pair=pair, name=gym.spaces.Text(3))
    return gym.wrappers.TransformObservation(
        env, lambda x: {"pair": (x, int(x[0] > 0)), "name": "abc"}, space
    )


class StopsStill(gym.Env):
    """Counts up from a random start. Action 0 ends the episode and shows nothing new."""

    observation_space, action_space = gym.spaces.Discrete(1000), gym.spaces.Discrete(3)

    def __init__(self, one_step=False):
        self.one_step = one_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = int(self.np_random.integers(500))
        return self.count, {}

    def step(self, action):
        stop = self.one_step or action == 0
        self.count += 0 if stop else int(action)
        return self.count, 1.0, stop, False, {}


def registered(prefix):
    """Find an id whose version depends on that of Gymnasium."""
    return next(name for name in gym.registry if name.startswith(prefix))


ENVS = {
    "a stop action": StopsStill,
    "a bandit": lambda: StopsStill(one_step=True),
    "CartPole": lambda: gym.make("CartPole-v1"),
    "FrozenLake": lambda: gym.make("FrozenLake-v1"),
    "FrozenLake on firm ground": lambda: gym.make("FrozenLake-v1", is_slippery=False),
    "FrozenLake, cut short": lambda: gym.make("FrozenLake-v1", max_episode_steps=2),
    "Pendulum": lambda: gym.make("Pendulum-v1", max_episode_steps=8),
    "Blackjack": lambda: gym.make("Blackjack-v1"),
    "Taxi": lambda: gym.make(registered("Taxi-"), max_episode_steps=3),
    "CliffWalking": lambda: gym.make(registered("CliffWalking-"), max_episode_steps=3),
    "nested": nested,
    "scripted": lambda: ScriptedEnv([3, 1, 2]),
    "one step": lambda: ScriptedEnv(1),
    "unpaid": lambda: ScriptedEnv(4, rewards=0),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ENVS)
def test_right_envs_raise_no_alarm(name, mode):
    with contextlib.closing(SyncVectorEnv([ENVS[name]] * 2, autoreset_mode=mode)) as envs:
        for seed in range(3):
            report = check_vector_env(envs, seed=seed)
            assert (report.declared_mode, report.observed_mode) == (mode, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shared", [True, False])
def test_async(mode, shared):
    envs = AsyncVectorEnv([ENVS["CartPole"]] * 2, shared_memory=shared, autoreset_mode=mode)
    report = check(envs, strict=False)
    assert (report.observed_mode, report.reset_mask) == (mode, "honoured")
    if mode is NEXT and not shared:
        assert all("is reset again by the next step" in problem for problem in report.problems)
    else:
        assert not report.problems


@pytest.mark.parametrize(("mode", "workers"), [(NEXT, 0), (SAME, 0), (OFF, 0), (SAME, 1)])
def test_make_vec(mode, workers):
    report = check(make_vec("CartPole-v1", 2, workers=workers, autoreset_mode=mode))
    assert (report.observed_mode, report.reset_mask) == (mode, "honoured")


def test_native_cartpole_ignores_the_mask():
    report = check(gym.make_vec("CartPole-v1", 3), strict=False)
    assert (report.observed_mode, report.reset_mask) == (NEXT, "resets every lane")
    assert len(report.problems) == 1


def test_make_atari():
    report = check(make_atari("pong", 2, max_num_frames_per_episode=120))
    assert report.observed_mode is report.declared_mode


@pytest.mark.parametrize(("mode", "lanes"), [(NEXT, 1), (SAME, 2)])
def test_raw_ale(mode, lanes):
    from ale_py import AtariVectorEnv

    envs = AtariVectorEnv("breakout", lanes, max_num_frames_per_episode=120, autoreset_mode=mode)
    assert check(envs).observed_mode is mode


WRAPPERS = [
    (NEXT, stock.NormalizeObservation),
    (NEXT, stock.FlattenObservation),
    *((mode, stock.NormalizeReward) for mode in MODES),
    *((mode, stock.RecordEpisodeStatistics) for mode in MODES),
    *((mode, stock.DictInfoToList) for mode in MODES),
    (NEXT, functools.partial(stock.ClipReward, min_reward=0.2, max_reward=0.8)),
]


@pytest.mark.parametrize("name", ["CartPole", "Pendulum"])
@pytest.mark.parametrize(("mode", "wrap"), WRAPPERS)
def test_stock_wrappers(name, mode, wrap):
    report = check(wrap(SyncVectorEnv([ENVS[name]] * 2, autoreset_mode=mode)))
    assert report.observed_mode in (mode, None)


def test_copy_false_is_reported_but_was_asked_for():
    assert check(SyncVectorEnv([ENVS["CartPole"]] * 2, copy=False)).reused == ("obs",)


@pytest.mark.parametrize("name", ["CartPole", "scripted"])
def test_sync_loses_the_final_observation_of_an_env_that_reuses_its_array(name):
    def make():
        env = ENVS[name]()
        array = np.zeros_like(env.observation_space.low)
        return gym.wrappers.TransformObservation(env, lambda x: np.add(x, 0, out=array), None)

    with pytest.raises(AssertionError, match="final observations:  overwritten"):
        check(SyncVectorEnv([make] * 2, autoreset_mode=SAME))


class Walk(VectorEnv):
    """Two lanes that walk by their actions until a limit, with the faults that it is given."""

    def __init__(self, mode, *faults, declares="the truth", pays=1.0):
        self.mode, self.faults, self.pays, self.num_envs = mode, faults, pays, 2
        if declares:
            self.metadata = {"autoreset_mode": mode if declares == "the truth" else declares}
        self.single_observation_space = gym.spaces.Box(0, 1e3, (1,), np.float64)
        self.single_action_space = gym.spaces.Discrete(3)
        self.observation_space = batch_space(self.single_observation_space, 2)
        self.action_space = batch_space(self.single_action_space, 2)
        self.obs, self.reward, self.age = np.zeros((2, 1)), np.zeros(2), np.zeros(2)
        self.ended, self.final = np.zeros(2, bool), np.zeros((2, 1))

    def out(self, name):
        return getattr(self, name) if f"reuses {name}" in self.faults else +getattr(self, name)

    def begin(self, lanes):
        self.obs[lanes], self.age[lanes] = self.np_random.random((lanes.sum(), 1)), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        lanes = np.ones(2, bool)
        if options and "refuses masks" in self.faults:
            raise NotImplementedError
        if options and "ignores masks" not in self.faults:
            lanes = options["reset_mask"] & ("masks do nothing" not in self.faults)
        self.begin(lanes)
        self.ended[lanes] &= "stays pending" in self.faults
        return self.out("obs"), {}

    def step(self, action):
        before, info = self.obs.copy(), {}
        self.obs[:, 0] += 1 + action
        self.age += 1
        self.reward[:] = self.pays
        if self.mode is NEXT:
            self.begin(self.ended)
            self.reward[self.ended] = 0
        self.ended = self.age == [4, 6] if "flags once" in self.faults else self.age >= [4, 6]
        if self.mode is SAME and self.ended.any():
            self.final[:] = before if "stale" in self.faults else self.obs
            self.begin(self.ended)
            final = self.obs.copy() if "overwrites" in self.faults else self.out("final")
            if "omits" not in self.faults:
                info = {"final_obs": [None] * 2 if "blank" in self.faults else final}
        return self.out("obs"), self.out("reward"), self.ended.copy(), np.zeros(2, bool), info


@pytest.mark.parametrize("pays", [0.0, 1.0])
@pytest.mark.parametrize("declared", MODES)
@pytest.mark.parametrize("mode", MODES)
def test_the_mode_is_observed_whatever_is_declared(mode, declared, pays):
    report = check(Walk(mode, declares=declared, pays=pays), strict=False)
    lie = f"it declares {declared.name}, but behaves as {mode.name}"
    assert report.observed_mode is mode
    assert report.problems == (() if mode is declared else (lie,))


@pytest.mark.parametrize(
    ("envs", "line"),
    [
        (Walk(NEXT, declares=None), "declared none, observed NEXT_STEP"),
        (Walk(SAME, "omits"), "final observations:  missing"),
        (Walk(SAME, "omits", declares=NEXT), "declares NEXT_STEP, but behaves as SAME_STEP"),
        (Walk(SAME, "omits", declares=NEXT, pays=0), "but behaves as SAME_STEP"),
        (Walk(SAME, "overwrites"), "final observations:  overwritten"),
        (Walk(SAME, "stale"), "final observations:  stale"),
        (Walk(SAME, "blank"), "final observations:  unreadable"),
        (Walk(NEXT, "reuses obs"), "overwrites what it returned as obs"),
        (Walk(NEXT, "reuses reward"), "overwrites what it returned as reward"),
        (Walk(SAME, "reuses final"), "overwrites what it returned as final_obs"),
        (Walk(NEXT, "ignores masks"), "it resets every lane"),
        (Walk(SAME, "masks do nothing"), "it resets nothing"),
        (Walk(OFF, "refuses masks"), "refuses reset_mask"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_fault_is_reported(envs, line):
    with pytest.raises(AssertionError, match=line):
        check(envs)


def test_a_refused_mask_is_no_fault_where_lanes_reset_themselves():
    assert check(Walk(NEXT, "refuses masks")).reset_mask == "refused"


def test_an_autoreset_that_outlives_a_reset_does_not_hide_the_mode():
    assert check(Walk(NEXT, "stays pending", pays=0), strict=False).observed_mode is NEXT


def test_a_lane_that_plays_on_after_its_end_raises_no_alarm():
    assert check(Walk(OFF, "flags once")).observed_mode in (OFF, None)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="envs must be a gymnasium"):
        check_vector_env(ScriptedEnv(3))
    with pytest.raises(ValueError, match="no episode ended within max_steps=3"):
        check_vector_env(Walk(NEXT), max_steps=3)
