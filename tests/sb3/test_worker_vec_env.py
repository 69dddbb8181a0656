"""`WorkerVecEnv`, held against `DummyVecEnv`."""

import os
import threading
from collections import OrderedDict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from envtools import make_vec
from envtools.parallel import WorkerError
from envtools.sb3 import WorkerVecEnv, to_vec_env


def make_classes():
    """Inner classes are pickled by value, so their workers start without importing torch."""

    class Varied(gym.Env):
        """Holds a lock, and gives infos that no batch would keep."""

        metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012
        render_mode = "rgb_array"
        observation_space = spaces.Box(0, 1, (2,), np.float32)
        action_space = spaces.Discrete(3)

        def __init__(self):
            self.lock = threading.Lock()
            self.level = 0

        def reset(self, *, seed=None, **options):
            super().reset(seed=seed)
            self.steps = 0
            return self.np_random.random(2, np.float32), {"seed": seed, **options}

        def step(self, action):
            self.steps += 1
            draw = self.np_random.random()
            info = {
                "mixed": [1, 0.5, True, None, "a", np.float32(2), (1, 2)][int(draw * 7)],
                "_mixed": 3,
                "nested": OrderedDict(steps=self.steps, empty={}),
                "final_info": "the env's own",
                "action": action,
            }
            obs = self.np_random.random(2, np.float32)
            return obs, int(action), draw < 0.3, self.steps == 3, info if draw < 0.9 else {}

        def action_masks(self):
            return np.array([False, True, True])

        def turn(self, by, times=1):
            self.level += by * times
            return self.level

        def render(self):
            return np.full((4, 4, 3), self.np_random_seed, np.uint8)

    class Limit(gym.wrappers.TimeLimit):
        pass

    return Varied, Limit


Varied, Limit = make_classes()
FACTORIES = [Varied, lambda: Limit(Varied(), 2), Varied]


@pytest.fixture(scope="module")
def ours():
    venv = WorkerVecEnv(FACTORIES, workers=2)
    yield venv
    venv.close()
    venv.close()
    assert venv.closed


def test_steps_infos_seeds_and_options_are_those_of_dummy_vec_env(ours):
    def play(venv):
        venv.seed(4)
        venv.set_options([{"level": 1}, {}, {"reset_mask": 2}])
        seen = [venv.reset(), list(venv.reset_infos), venv.render(), venv.metadata]
        for step in range(30):
            actions = [step % 3, 1, 2]
            obs, rewards, dones, infos = venv.step(np.array(actions) if step % 2 else actions)
            infos = [sorted(info.items()) for info in infos]
            seen.append((obs, rewards, dones, infos, list(venv.reset_infos)))
        return [*seen, venv.reset(), list(venv.reset_infos)]

    with np.printoptions(floatmode="unique"):  # the text shows types as well as values
        assert repr(play(ours)) == repr(play(DummyVecEnv(FACTORIES)))


def test_attributes_and_methods_are_those_of_dummy_vec_env(ours):
    def ask(venv):
        with pytest.raises(AttributeError):
            venv.get_attr("missing")
        with pytest.raises(TypeError):
            venv.env_method("level")
        return [
            venv.env_method("turn", 2, times=3, indices=[-1, 1]),
            venv.get_attr("turn", 0)[0](4),
            venv.get_attr("level"),
            venv.get_attr("_max_episode_steps", 1),
            [venv.has_attr(name) for name in ("lock", "turn", "missing", "_max_episode_steps")],
            [venv.env_is_wrapped(kind) for kind in (Limit, gym.wrappers.TimeLimit, Monitor)],
            venv.env_is_wrapped(Limit, [1, 0]),
        ]

    stock = DummyVecEnv(FACTORIES)
    for env in stock.envs[1:]:  # its set_attr stops at the outermost wrapper
        env.unwrapped.level = 5
    ours.set_attr("level", 5, indices=[1, 2])
    assert ask(ours) == ask(stock)


def test_stock_maskable_ppo_trains_on_envs_that_hold_a_lock(ours):
    with make_vec(Varied, 3, workers=1) as envs:
        for venv in (ours, to_vec_env(envs)):
            model = sb3_contrib.MaskablePPO("MlpPolicy", venv, n_steps=8, batch_size=24, n_epochs=1)
            assert set(model.learn(24).rollout_buffer.actions.ravel()) <= {1, 2}


def test_make_vec_env_writes_the_same_monitor_files(tmp_path):
    def episodes(kind, **options):
        folder = str(tmp_path / kind.__name__)
        venv = make_vec_env(
            "CartPole-v1", 2, 0, 0, folder, vec_env_cls=kind, vec_env_kwargs=options
        )
        venv.reset()
        for _ in range(30):
            venv.step(np.array([0, 1]))
        assert venv.env_is_wrapped(Monitor) == [True, True]
        venv.close()
        files = sorted((tmp_path / kind.__name__).glob("*.monitor.csv"))
        return [[row.split(",")[:2] for row in file.read_text().splitlines()[2:]] for file in files]

    expected = episodes(DummyVecEnv)
    assert len(expected) == 2 and all(expected)
    assert episodes(WorkerVecEnv, workers=1, start_method="fork") == expected


def test_fractions_in_a_space_of_integers_are_refused():
    def make():
        space = spaces.Dict({"pair": spaces.Box(0, 9, (2,), np.uint8)})
        return gym.wrappers.TransformObservation(Varied(), lambda obs: {"pair": obs * 9}, space)

    venv = WorkerVecEnv([make])
    with pytest.raises(WorkerError, match="whole numbers that fit uint8"):
        venv.reset()
    venv.close()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (partial(WorkerVecEnv, []), "env_fns"),
        (partial(WorkerVecEnv, Varied), "env_fns"),
        (partial(WorkerVecEnv, [Varied], 0), "workers"),
        (partial(WorkerVecEnv, [Varied], start_method="thread"), "start_method"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises((TypeError, ValueError), match=name):
        call()


def test_an_unknown_start_method_is_refused_in_the_words_of_stock():
    with pytest.raises(ValueError, match="cannot find context for 'thread'"):
        WorkerVecEnv([lambda: None], start_method="thread")


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs the affinity of Linux")
def test_by_default_there_is_a_worker_for_each_core_that_may_be_used(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    venv = WorkerVecEnv([Varied, Varied])
    try:
        assert len(venv.vector_env._envs._workers) == 1
    finally:
        venv.close()
