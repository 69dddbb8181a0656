"""`MaskablePPO` on Gymnasium vector envs, and `MaskableRecurrentPPO`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from envtools import make_vec
from envtools.sb3 import MaskablePPO, MaskableRecurrentPPO, RecurrentPPO, to_vec_env
from tests.sb3.on_helpers import (
    MIXED,
    VECTOR,
    Masked,
    Noise,
    Unfamiliar,
    assert_same_weights,
    tiny,
)

ACTIONS = [spaces.Discrete(4), spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(3)]
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


class Permissive(Noise):
    def action_masks(self):
        return np.ones(4 + ACTIONS.index(self.action_space), bool)


class Padded(MaskableRecurrentPPO):
    def train(self):  # a train of its own gets padded minibatches
        super().train()


def recurrent(env, kind=MaskableRecurrentPPO, policy="MlpLstmPolicy", **options):
    options = {"batch_size": 8, "n_epochs": 2, **options}
    return tiny(kind, env, policy, {"lstm_hidden_size": 4}, **options)


@pytest.mark.parametrize("make", [AsyncVectorEnv, partial(make_vec, num_envs=2, workers=1)])
def test_masks_come_from_other_processes(make):
    envs = make([Masked] * 2)
    model = tiny(MaskablePPO, envs).learn(16)
    envs.close()
    chunk = model.last_chunk
    assert np.take_along_axis(chunk.extras["action_mask"], chunk.action[..., None], -1).all()
    assert_same_weights(model, tiny(sb3_contrib.MaskablePPO, DummyVecEnv([Masked] * 2)).learn(16))


def test_a_native_vector_env_gives_all_its_masks_at_once():
    class OneWay(CartPoleVectorEnv):
        def action_masks(self):
            return [[True, False], [False, True]]

    assert (tiny(MaskablePPO, OneWay(2)).learn(1).last_chunk.action == [0, 1]).all()


@pytest.mark.parametrize(("space", "policy"), [(VECTOR, "MlpPolicy"), (MIXED, "MultiInputPolicy")])
def test_masks_stay_with_their_rows_when_filler_is_left_out(space, policy):
    envs = Unfamiliar([partial(Masked, space, ACTIONS[0])] * 2)
    model = tiny(MaskablePPO, envs, policy, learning_rate=0.0).learn(1)
    (batch,) = model.rollout_buffer.get()
    assert len(batch.actions) == model.last_chunk.valid.sum() < 16
    outputs = model.policy.evaluate_actions(
        batch.observations, batch.actions.flatten(), batch.action_masks
    )
    torch.testing.assert_close(outputs[1], batch.old_log_prob)


@pytest.mark.parametrize(
    ("observations", "actions", "policy"),
    [
        (VECTOR, ACTIONS[2], "MlpLstmPolicy"),
        (MIXED, ACTIONS[1], "MultiInputLstmPolicy"),
        (IMAGE, ACTIONS[0], "CnnLstmPolicy"),
    ],
)
def test_with_all_actions_allowed_it_is_recurrent_ppo(observations, actions, policy):
    env = partial(Permissive, observations, actions)
    kinds = (MaskableRecurrentPPO, RecurrentPPO)
    models = (recurrent(make_vec(env, 2), kind, policy, ent_coef=0.1).learn(32) for kind in kinds)
    assert_same_weights(*models, atol=0)


@pytest.mark.parametrize("actions", ACTIONS, ids=str)
def test_it_acts_and_trains_under_the_masks(actions):
    """`Masked` raises at a masked action, and the log-probabilities show the masks in training."""
    envs = Unfamiliar([partial(Masked, VECTOR, actions)] * 2)
    model = recurrent(envs, learning_rate=0.0, n_steps=32, n_epochs=1).learn(1)
    assert not model.last_chunk.valid.all()
    for batch in model.rollout_buffer.get(7):
        taken = batch.actions.flatten() if actions is ACTIONS[0] else batch.actions
        outputs = model.policy.evaluate_actions(
            batch.observations, taken, batch.lstm_states, batch.episode_starts
        )
        torch.testing.assert_close(outputs[1], batch.old_log_prob)
    env = to_vec_env(make_vec(partial(Masked, VECTOR, actions), 2))
    evaluate_policy(model, env, deterministic=False)
    evaluate_policy(model, env, deterministic=True)


def test_padded_minibatches_carry_their_masks():
    kinds = (Padded, MaskableRecurrentPPO)
    assert_same_weights(*(recurrent(make_vec(Masked, 2), kind).learn(32) for kind in kinds))


def test_save_load_and_resume(tmp_path):
    model = recurrent(make_vec(Masked, 2)).learn(16)
    model.save(tmp_path / "model")
    loaded = MaskableRecurrentPPO.load(tmp_path / "model", make_vec(Masked, 3))
    results = [m.predict(np.ones(3), None, True, True, [0, 1]) for m in (model, loaded)]
    torch.testing.assert_close(*results)
    assert results[0][0] == 1
    assert loaded.learn(1, reset_num_timesteps=False).num_timesteps == 16 + 24


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"Discrete.*got Box"):
        recurrent("Pendulum-v1")
    with pytest.raises(ValueError, match=r"policy must be.*got RecurrentActorCriticPolicy"):
        recurrent(Masked(), policy=sb3_contrib.ppo_recurrent.MlpLstmPolicy)
    model = recurrent(Noise())
    with pytest.raises(ValueError, match=r"action_masks\(\).*use_masking=False"):
        model.learn(8)
    with pytest.raises(ValueError, match=r"action_masks must have shape \(3, 2\).*got \(2, 3\)"):
        model.predict(np.ones((3, 3)), action_masks=np.ones((2, 3)))
    model = recurrent(Noise()).learn(16, use_masking=False)
    assert_same_weights(model, recurrent(Noise(), RecurrentPPO).learn(16))


class Doors(gym.Env):
    """Shows a side, and then pays for the one open door on that side. Only the mask tells which
    of a side's doors is open."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.chooses = self.np_random.integers(2), False
        self.open = self.np_random.integers(4, size=2) + np.array([0, 4])
        return np.float32([2 * self.side - 1]), {}

    def step(self, action):
        ended, self.chooses = self.chooses, True
        reward = float(ended and action == self.open[self.side])
        return np.zeros(1, np.float32), reward, ended, False, {}

    def action_masks(self):
        return np.isin(np.arange(8), self.open)


def test_it_solves_a_task_that_needs_memory_and_masks():
    def score(kind, policy, policy_kwargs=(), masks=True):
        options = {"batch_size": 128, "n_epochs": 4, "learning_rate": 2e-2}
        model = tiny(kind, make_vec(Doors, 16), policy, policy_kwargs, **options)
        model.learn(1536, use_masking=masks)
        return evaluate_policy(model, model.get_env(), 160, use_masking=masks)[0]

    lstm = {"lstm_hidden_size": 16}
    assert score(MaskableRecurrentPPO, "MlpLstmPolicy", lstm) > 0.95
    assert score(MaskableRecurrentPPO, "MlpLstmPolicy", lstm, masks=False) < 0.4
    assert score(MaskablePPO, "MlpPolicy") < 0.65
