"""`VecRecordChunks` under stock training."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

from envtools import Collector, make_vec
from envtools.sb3 import VecRecordChunks, from_vec_env, to_vec_env
from tests.recording import helpers as h
from tests.recording.interrupts import SCRIPTS, assert_right, at_every_line, drive_wrapper
from tests.sb3.on_helpers import VECTOR, Noise, scripts, tiny

ZEROS = np.zeros(2, np.int64)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("kind", [sb3.PPO, sb3.DQN])
def test_rewards_are_raw_and_final_observations_true(kind, normalize):
    factories = scripts(2, 3, endings=["truncated", "terminated"], rewards=lambda e, s: 10 * e + s)
    recording = VecRecordChunks(DummyVecEnv(factories), 8, info_keys=["step"])
    venv = VecNormalize(recording) if normalize else recording
    model = tiny(kind, venv) if kind is sb3.PPO else kind("MlpPolicy", venv, buffer_size=50)
    model.learn(32)
    chunks = recording.pop_chunks()
    assert len(chunks) == 2
    for chunk in chunks:
        episode, step = np.moveaxis(chunk.obs, -1, 0)
        ended = step + 1 == [2, 3]
        np.testing.assert_array_equal(chunk.reward, 10 * episode + step)
        np.testing.assert_array_equal(chunk.next_obs, np.add(chunk.obs, [0, 1]))
        np.testing.assert_array_equal(chunk.truncated, ended & (episode % 2 == 0))
        np.testing.assert_array_equal(chunk.terminated, ended & (episode % 2 == 1))
        np.testing.assert_array_equal(chunk.reset, step == 0)
        np.testing.assert_array_equal(chunk.extras["step"], step + 1)


@pytest.mark.parametrize(
    "space",
    [spaces.MultiBinary(2), spaces.Box(-0.1, 0.1, (2,)), spaces.Box(-3, 3, (2,), int)],
    ids=str,
)
def test_actions_are_those_that_the_env_got(space):
    venv = VecRecordChunks(DummyVecEnv([partial(Noise, VECTOR, space)] * 2), 8)
    tiny(sb3.A2C, venv).learn(16)
    np.testing.assert_array_equal(venv.pop_chunks()[0].action[-1], venv.get_attr("action"))


def test_a_reset_truncates_and_close_flushes():
    chunks = []
    venv = VecRecordChunks(DummyVecEnv(scripts(9, 9)), 4, on_chunk=chunks.append)
    with pytest.raises(ResetNeeded):
        venv.step(ZEROS)
    for _ in range(2):
        venv.reset()
        venv.step(ZEROS)
    venv.close()
    (chunk,) = chunks
    assert chunk.valid[:, 0].tolist() == [True, True, False, False]
    assert chunk.truncated[:2, 0].tolist() == [True, False]
    assert chunk.next_obs[:2, 0].tolist() == [[0, 1], [1, 1]]


class Toggle(gym.Env):
    """Goes 0, 1, 0 and ends, so its final observation looks as if the reset had overwritten it."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float32), spaces.Discrete(2)

    def reset(self, **_):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps % 2]), 0.0, self.steps == 2, False, {}


class Opaque(VecNormalize):
    """Stands for another library's `VecEnv`, whose envs are out of reach."""

    unwrapped = property(lambda self: self)

    def __init__(self, venv):
        super().__init__(venv, norm_obs=False)


def test_only_envs_that_can_lose_a_final_observation_are_suspected():
    def run(venv):
        venv = VecRecordChunks(venv, 2)
        venv.reset(), venv.step(ZEROS), venv.step(ZEROS)

    run(to_vec_env(make_vec(Toggle, 2)))
    run(DummyVecEnv([Toggle] * 2))
    with pytest.warns(RuntimeWarning, match="reuses its observation array"):
        run(Opaque(DummyVecEnv([Toggle] * 2)))


class Forgetful(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        *result, infos = self.venv.step_wait()
        return *result, [{"TimeLimit.truncated": info["TimeLimit.truncated"]} for info in infos]


def test_only_a_termination_may_lack_its_final_observation():
    def forgetful(ending):
        return Forgetful(DummyVecEnv(scripts(1, 2, endings=ending)))

    venv = VecRecordChunks(forgetful("terminated"), 1)
    venv.reset(), venv.step(ZEROS)
    (chunk,) = venv.pop_chunks()
    assert chunk.terminated.tolist() == [[True, False]] and not chunk.next_obs[0, 0].any()
    with pytest.raises(ValueError, match="no final observation"):
        Collector(from_vec_env(forgetful("truncated")), length=1).collect()


def test_ctrl_c_at_each_line():
    def trial(interrupter):
        inner = [h.logged(script, ("terminated", "truncated")) for script in SCRIPTS]
        venv = DummyVecEnv([lambda env=env: env for env in inner])
        venv = VecRecordChunks(venv, 2, info_keys=["step"])
        chunks = drive_wrapper(venv, interrupter, venv.reset, lambda: venv.step(ZEROS), "step")
        assert_right(chunks, [env.log for env in inner], may_miss=3)

    at_every_line(trial)


def test_a_flush_while_a_step_is_awaited_loses_nothing():
    inner = h.logged([9])
    venv = VecRecordChunks(DummyVecEnv([lambda: inner]), 4)
    venv.reset()
    venv.step(np.array([0]))
    venv.step_async(np.array([1]))
    venv.flush()
    venv.step_wait()
    venv.close()
    h.assert_matches_logs(venv.pop_chunks(), [inner.log])


def test_a_step_that_failed_cannot_be_awaited_again():
    venv = VecRecordChunks(DummyVecEnv([lambda: h.failing_once(h.logged([9]), 1)]), 2)
    venv.reset()
    with pytest.raises(OSError, match="the env broke"):
        venv.step(ZEROS[:1])
    with pytest.raises(ResetNeeded):
        venv.step_wait()


def test_a_deep_copy_feeds_no_real_sink():
    chunks = []
    venv = VecRecordChunks(DummyVecEnv([Toggle] * 2), 1, on_chunk=lambda c: chunks.append(c))
    venv.reset()
    imagined = copy.deepcopy(venv)
    imagined.step(ZEROS)
    assert not chunks
    assert len(imagined.pop_chunks()) == 1
    assert venv.get_attr("steps") == [0, 0]
