"""`A2C` and `PPO` reach the weights of stock SB3."""

from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from envtools import make_vec
from envtools.sb3 import A2C, PPO
from tests.sb3.on_helpers import (
    MIXED,
    MODES,
    TWO,
    VECTOR,
    Hook,
    Noise,
    assert_same_weights,
    tiny,
    weights,
)

pytestmark = pytest.mark.parametrize("kinds", [(A2C, sb3.A2C), (PPO, sb3.PPO)], ids=["A2C", "PPO"])
BOX = spaces.Box(-0.5, 1.5, (2,), np.float32)
CNN = {"features_extractor_kwargs": {"features_dim": 4}}


class Doubling(RolloutBuffer):
    def add(self, obs, action, reward, *rest):
        super().add(obs, action, 2 * reward, *rest)


CASES = {
    "discrete": (VECTOR, TWO, {"gae_lambda": 0.8, "normalize_advantage": True}),
    "box": (VECTOR, BOX, {}),
    "float64": (spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-1, 1, (2,), np.float64), {}),
    "integer-box": (VECTOR, spaces.Box(-3, 3, (2,), np.int64), {}),
    "gsde": (VECTOR, BOX, {"use_sde": True, "sde_sample_freq": 3}),
    "squashed": (VECTOR, BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "multi-discrete": (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2]), {}),
    "multi-binary": (spaces.MultiBinary(3), spaces.MultiBinary(2), {}),
    "discrete-obs": (spaces.Discrete(4), TWO, {}),
    "dict": (MIXED, TWO, {"policy": "MultiInputPolicy"}),
    "image": (
        spaces.Box(0, 255, (36, 36, 1), np.uint8),
        TWO,
        {"policy": "CnnPolicy", "policy_kwargs": CNN, "learning_rate": 5e-4},
    ),
    "own-buffer": (VECTOR, TWO, {"rollout_buffer_class": Doubling}),
}


def dummy(env=Noise):
    return DummyVecEnv([env] * 2)


@pytest.mark.parametrize("case", CASES)
def test_spaces_and_options(kinds, case):
    *env_spaces, options = CASES[case]
    env = partial(Noise, *env_spaces)
    ours = tiny(kinds[0], make_vec(env, 2), **options)
    before = weights(ours)
    ours.learn(48)
    assert (weights(ours) - before).abs().max() > 1e-3
    assert_same_weights(ours, tiny(kinds[1], dummy(env), **options).learn(48))


@pytest.mark.parametrize("mode", MODES)
def test_every_autoreset_mode(kinds, mode):
    ours = tiny(kinds[0], SyncVectorEnv([Noise] * 2, autoreset_mode=mode)).learn(48)
    assert_same_weights(ours, tiny(kinds[1], dummy()).learn(48))


def test_an_env_id(kinds):
    assert_same_weights(*(tiny(kind, "CartPole-v1").learn(32) for kind in kinds))


def test_vec_normalize(kinds):
    assert_same_weights(*(tiny(kind, VecNormalize(dummy())).learn(48) for kind in kinds))


def test_normalised_integers_keep_their_fractions(kinds):
    env = partial(Noise, spaces.Box(0, 9, (2,), np.int64))
    ours = tiny(kinds[0], VecNormalize(dummy(env))).learn(16)
    assert (ours.last_chunk.obs % 1).any()
    assert (ours.rollout_buffer.observations % 1).any()


@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.parametrize(
    "wrap", [lambda v: v, partial(VecFrameStack, n_stack=2)], ids=["", "stack"]
)
def test_a_second_learn(kinds, wrap, reset):
    ours, stock = (
        tiny(kind, wrap(dummy())).learn(16).learn(16, reset_num_timesteps=reset) for kind in kinds
    )
    np.testing.assert_array_equal(ours.last_chunk.reset, stock.rollout_buffer.episode_starts)
    assert_same_weights(ours, stock)


def test_set_env(kinds):
    def run(kind, env):
        model = tiny(kind, dummy()).learn(16)
        model.set_env(env)
        model.get_env().seed(9)
        return model.learn(32, reset_num_timesteps=False)

    assert_same_weights(run(kinds[0], make_vec(Noise, 2)), run(kinds[1], dummy()))


@pytest.mark.parametrize("force_reset", [True, False])
def test_load_and_resume(kinds, force_reset, tmp_path):
    def run(kind):
        model = tiny(kind, dummy()).learn(32)
        model.save(tmp_path / "model")
        model = kind.load(tmp_path / "model", model.get_env(), force_reset=force_reset)
        return model.learn(32, reset_num_timesteps=False)

    assert_same_weights(*map(run, kinds))


def test_callbacks_may_edit_rewards_and_recompute_advantages(kinds):
    def step(hook):
        hook.locals["rewards"] *= -1

    def end(hook):
        buffer = hook.locals["rollout_buffer"]
        buffer.rewards += buffer.observations[..., 0]
        buffer.compute_returns_and_advantage(hook.locals["values"], hook.locals["dones"])

    assert_same_weights(*(tiny(kind, dummy()).learn(96, Hook(step, end)) for kind in kinds))


def test_the_buffer_looks_like_the_stock_one(kinds):
    names = "observations actions rewards episode_starts values log_probs advantages returns"
    env, seen = partial(Noise, VECTOR, spaces.MultiBinary(2)), []

    def end(hook):
        seen.append([getattr(hook.model.rollout_buffer, name).copy() for name in names.split()])

    for kind in kinds:
        tiny(kind, dummy(env)).learn(16, Hook(end=end))
    for ours, stock in zip(*seen, strict=True):
        torch.testing.assert_close(ours, stock)


def test_optimizer_settings_are_left_as_they_were(kinds):
    ours, stock = (tiny(kind, dummy()).learn(16).policy.optimizer.state_dict() for kind in kinds)
    assert ours["param_groups"] == stock["param_groups"]
