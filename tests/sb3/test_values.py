"""What an env gives reaches a model as it was given, and the other way round, or is refused."""

import os
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)

from envtools import Collector, make_vec, sb3
from tests.sb3.off_helpers import BOX, build, painted, scripted


class Reusing(gym.Env):
    """Observes 0, 1, 2 and then `last` in one array, which its one info holds too."""

    action_space = spaces.Discrete(2)
    pay = 1.0

    def __init__(self, last=3, dtype=np.float32, terminates=False):
        self.observation_space = spaces.Box(0, 99, (1,), dtype)
        self.obs = np.zeros(1, dtype)
        self.info = {"obs": self.obs}
        self.last = last
        self.terminates = terminates
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        return self.obs, self.info

    def step(self, action):
        self.actions.append(action)
        ends = bool(self.obs[0] == 2)
        self.obs[:] = self.last if ends else self.obs + 1
        return self.obs, self.pay, ends and self.terminates, ends and not self.terminates, self.info


class Edited(VecEnvWrapper):
    """Passes each batch of observations through `edit`, and may drop the final ones."""

    def __init__(self, venv, edit=np.copy, drops_finals=False):
        super().__init__(venv)
        self.edit = edit
        self.drops_finals = drops_finals

    def reset(self):
        return self.edit(self.venv.reset())

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        if self.drops_finals:
            infos[0].pop("terminal_observation", None)
        return self.edit(obs), rewards, dones, infos


def on_policy(env, kind=sb3.A2C):
    return kind("MlpPolicy", env, n_steps=3, device="cpu")


def stored(model, steps=3):
    return model.learn(steps).replay_buffer.next_observations[:3, 0, -1].tolist()


def test_an_env_may_reuse_its_array_and_its_info():
    assert stored(build(Reusing())) == [1, 2, 3]
    model = on_policy(Reusing()).learn(3)
    assert model.last_chunk.next_obs.ravel().tolist() == [1, 2, 3]
    infos = [model.env.step([0])[3][0] for _ in range(3)]
    assert [info["obs"].item() for info in infos] == [1, 2, 3]
    assert ["episode" in info for info in infos] == [False, False, True]


class Own(DummyVecEnv):
    pass


@pytest.mark.filterwarnings("error:a final observation")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("last", [3, 0])  # with 0, an episode truly ends where it starts
@pytest.mark.parametrize(
    "kind", [Own, partial(SubprocVecEnv, start_method="spawn" if os.name == "nt" else "fork")]
)
def test_sb3s_other_vec_envs_keep_a_final_observation_in_a_reused_array(kind, last):
    with closing(kind([partial(Reusing, last)])) as venv:
        assert stored(build(venv)) == [1, 2, last]
    with closing(kind([partial(Reusing, last)])) as venv:
        assert Collector(venv, length=3).collect().next_obs.ravel().tolist() == [1, 2, last]


def test_a_vec_env_may_reuse_its_batch():
    def make():
        return Edited(DummyVecEnv([Reusing]), partial(np.positive, out=np.zeros((1, 1), "f")))

    for buffer in build(make()).learn(3).replay_buffer, on_policy(make()).learn(3).rollout_buffer:
        assert buffer.observations[:3].ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", [None, ReplayBuffer])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("inner", [Edited, partial(VecFrameStack, n_stack=2)])
def test_replay_holds_the_final_observation_from_below_vec_normalize(inner, dtype, kind):
    venv = VecNormalize(inner(DummyVecEnv([partial(Reusing, 50, dtype)] * 2)), clip_obs=1)
    assert stored(build(venv, replay_buffer_class=kind), 6) == [1, 2, 50]
    assert "step_wait" not in vars(venv.venv)


def test_a_wrapper_may_reshape_only_what_is_not_normalised():
    with pytest.raises(ValueError, match="VecNormalize outermost"):
        build(VecFrameStack(VecNormalize(DummyVecEnv([Reusing])), 2))
    venv = VecFrameStack(VecNormalize(DummyVecEnv([Reusing]), norm_obs=False), 2)
    buffer = build(venv, learning_starts=0).learn(3).replay_buffer
    assert buffer.observations[:3, 0].tolist() == [[0, 0], [0, 1], [1, 2]]
    assert buffer.next_observations[2, 0].tolist() == [2, 3]


def test_images_are_transposed_around_a_vec_normalize_of_other_keys():
    def make():
        env = painted(lengths=2, size=(36, 37))
        space = spaces.Dict(image=env.observation_space, x=BOX)
        return gym.wrappers.TransformObservation(
            env, lambda image: {"image": image, "x": np.float32(image[0, 0])}, space
        )

    venv = VecNormalize(DummyVecEnv([make]), norm_obs_keys=["x"])
    got, expected = (build(env).learn(3).replay_buffer for env in (venv, make()))
    np.testing.assert_equal(got.observations, expected.observations)
    np.testing.assert_equal(got.next_observations, expected.next_observations)


@pytest.mark.parametrize("kind", [None, ReplayBuffer])
@pytest.mark.parametrize("last", [np.nan, np.inf])
def test_a_terminal_observation_that_is_not_finite_is_stored_as_zeros(last, kind):
    venv = VecNormalize(DummyVecEnv([partial(Reusing, last, terminates=True)]))
    assert stored(build(venv, replay_buffer_class=kind)) == [1, 2, 0]


def test_only_a_time_limit_needs_its_final_observation():
    def make(**options):
        return Edited(DummyVecEnv([partial(Reusing, **options)]), drops_finals=True)

    assert stored(build(make(terminates=True))) == [1, 2, 0]
    with pytest.raises(ValueError, match="terminal_observation"):
        stored(build(make()))


@pytest.mark.parametrize("wrap", [Edited, VecNormalize])
def test_a_number_that_does_not_fit_is_refused_before_sb3s_own_buffer(wrap):
    venv = Edited(Own([partial(Reusing, dtype=np.uint8)]), lambda x: x.astype(int) + 300)
    with pytest.raises(ValueError, match="fit uint8, got 300"):
        build(wrap(venv), replay_buffer_class=ReplayBuffer).learn(2)


@pytest.mark.parametrize("make", [build, on_policy])
def test_a_number_that_does_not_fit_is_refused_from_any_vec_env(make):
    venv = Edited(DummyVecEnv([partial(Reusing, dtype=np.uint8)]), lambda x: x.astype(int) + 300)
    with pytest.raises(ValueError, match="fit uint8, got 300"):
        make(venv).learn(3)


@pytest.mark.parametrize("make", [partial(build, algorithm=sb3.QRDQN), on_policy])
@pytest.mark.parametrize(
    "wrap", [lambda f: f(), lambda f: DummyVecEnv([f]), lambda f: make_vec(f, 2)]
)
def test_actions_that_do_not_count_from_zero_are_refused(make, wrap):
    class Signed(Reusing):
        action_space = spaces.Discrete(3, start=-1)

    with pytest.raises(ValueError, match=r"TransformAction.*Discrete\(3\)"):
        make(wrap(Signed))


def test_set_attr_reaches_the_env_under_a_models_monitor():
    model = on_policy(Reusing())
    model.env.set_attr("pay", 5.0)
    assert model.learn(3).last_chunk.reward.ravel().tolist() == [5, 5, 5]


def test_recurrent_ppo_rescales_squashed_actions():
    env = Reusing()
    env.action_space = BOX
    options = {"use_sde": True, "policy_kwargs": {"squash_output": True, "lstm_hidden_size": 4}}
    model = sb3.RecurrentPPO("MlpLstmPolicy", env, n_steps=4, n_epochs=1, **options).learn(4)
    np.testing.assert_allclose(env.actions, 5 + 5 * model.last_chunk.action[:, 0], atol=1e-5)


def test_replay_keeps_the_fractions_of_scaled_integer_actions():
    env = scripted()
    env.action_space = spaces.Box(0, 4, (1,), np.int64)
    actions = build(env, sb3.SAC).learn(30).replay_buffer.actions
    assert np.unique(actions[:30]).tolist() == [-1, -0.5, 0, 0.5, 1]
