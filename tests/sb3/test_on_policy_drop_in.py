"""Scripts that look into the rollout loop, or change it, get the experiment that stock gives."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from envtools import make_vec
from envtools import sb3 as ours
from tests.sb3.on_helpers import (
    Hook,
    Masked,
    Noise,
    Unfamiliar,
    assert_same_weights,
    scripts,
    tiny,
)

STOCK = [sb3.A2C, sb3.PPO, sb3_contrib.TRPO, sb3_contrib.MaskablePPO, sb3_contrib.RecurrentPPO]
PAIRS = {stock.__name__: (getattr(ours, stock.__name__), stock) for stock in STOCK}
every_pair = pytest.mark.parametrize("kinds", PAIRS.values(), ids=PAIRS)
BOX = spaces.Box(-3, 2, (2,), np.float32)


def build(kind, env=None, policy_kwargs=(), **options):
    env = env or DummyVecEnv([Masked] * 2)
    if issubclass(kind, sb3_contrib.RecurrentPPO):
        policy_kwargs = {"lstm_hidden_size": 4, **dict(policy_kwargs)}
        return tiny(kind, env, "MlpLstmPolicy", policy_kwargs, **options)
    return tiny(kind, env, "MlpPolicy", policy_kwargs, **options)


def test_an_edit_to_earlier_rewards_counts():
    def step(hook):
        buffer = hook.model.rollout_buffer
        if hook.locals["dones"][0]:
            buffer.rewards[buffer.pos - 2 : buffer.pos] += 10

    env = make_vec(scripts(3, endings="terminated"), 1)
    model = tiny(ours.PPO, env, n_steps=6, batch_size=6).learn(6, Hook(step))
    assert model.rollout_buffer.rewards[:, 0].tolist() == [11, 11, 1, 11, 11, 1]
    assert (model.last_chunk.reward == 1).all()


@every_pair
def test_callbacks_see_the_buffer_and_the_locals_of_stock(kinds):
    numbers = (np.ndarray, np.generic, torch.Tensor, int, tuple)

    def look(seen, hook):
        model = hook.model
        found = {**vars(model.rollout_buffer), **{f"local {k}": v for k, v in hook.locals.items()}}
        found["last"] = (model._last_obs, model._last_episode_starts, model.num_timesteps)
        found["state"] = getattr(model, "_last_lstm_states", ())
        found.pop("seq_start_indices", None)  # it belongs to the latest padded minibatch
        seen.append({k: deepcopy(v) for k, v in found.items() if isinstance(v, numbers)})

    runs = [[], []]
    for kind, seen in zip(kinds, runs, strict=True):
        build(kind).learn(32, Hook(partial(look, seen), partial(look, seen)))
    assert "local terminal_value" in runs[1][-1]
    for found, expected in zip(*runs, strict=True):
        found = {name: found[name] for name in expected}  # ours may show more
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_vector_env_that_writes_into_the_actions_leaves_the_buffer_alone():
    envs = gym.wrappers.vector.VectorizeTransformAction(
        make_vec(Noise, 2), gym.wrappers.TransformAction, func=lambda a: 1 - a, action_space=None
    )
    model = build(ours.PPO, envs, learning_rate=0.0).learn(1)
    (batch,) = model.rollout_buffer.get()
    _, log_prob, _ = model.policy.evaluate_actions(batch.observations, batch.actions.flatten())
    torch.testing.assert_close(log_prob, batch.old_log_prob)


def test_an_integer_reward_keeps_its_time_out_bonus():
    class Integers(DummyVecEnv):
        def step_wait(self):
            obs, rewards, dones, infos = super().step_wait()
            return obs, rewards.astype(int), dones, infos

    envs = scripts(3, 4, endings="truncated")
    stock = build(sb3.PPO, DummyVecEnv(envs)).learn(16)
    assert_same_weights(build(ours.PPO, Integers(envs)).learn(16), stock)


def test_a_buffer_class_gets_every_call_in_step_with_the_env():
    class Own(RolloutBuffer):
        def add(self, obs, action, reward, *rest):
            super().add(obs, action, reward + self.env.get_attr("steps"), *rest)

        def compute_returns_and_advantage(self, last_values, dones):
            super().compute_returns_and_advantage(2 * last_values, ~dones)

    def run(kind):
        model = build(kind, rollout_buffer_class=Own)
        model.rollout_buffer.env = model.get_env()
        return model.learn(32)

    assert_same_weights(*map(run, PAIRS["PPO"]))


def test_the_mixin_keeps_a_loop_of_the_algorithms_own():
    class Shaped(sb3.PPO):
        def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps):
            go_on = super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
            rollout_buffer.advantages *= -1
            return go_on

    class Mixed(ours.ChunkMixin, Shaped):
        pass

    assert_same_weights(*(build(kind, batch_size=8).learn(32) for kind in (Mixed, Shaped)))
    with pytest.raises(ValueError, match=r"collect_rollouts of Mixed.*filler"):
        build(Mixed, gym.make_vec("CartPole-v1", 2), batch_size=8).learn(1)


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO"])
def test_a_subclass_may_run_the_loop_of_stock(name):
    kind, stock = PAIRS[name]

    class OwnPPO(kind):
        collect_rollouts = stock.collect_rollouts

    assert_same_weights(build(OwnPPO).learn(32), build(stock).learn(32))
    with pytest.raises(ValueError, match=r"collect_rollouts of your own.*filler"):
        build(OwnPPO, gym.make_vec("CartPole-v1", 2)).learn(1)


def test_the_mixin_gives_chunks_to_any_algorithm():
    class Idle(ours.ChunkMixin, OnPolicyAlgorithm):
        def train(self):
            self.rows = sum(len(batch.returns) for batch in self.rollout_buffer.get())

    envs = Unfamiliar(scripts(2, 3))
    model = Idle(sb3.ppo.MlpPolicy, envs, 1e-3, 8, 0.9, 1, 0, 1, 1, False, -1, device="cpu")
    assert model.learn(1).rows == model.last_chunk.valid.sum() < 16


def test_a_recurrent_train_of_your_own_gets_padded_sequences():
    def run(kind):
        class OwnPPO(kind):
            def train(self):
                self.batches = [batch.mask for batch in self.rollout_buffer.get(8)]

        return build(OwnPPO).learn(16).batches

    torch.testing.assert_close(*map(run, PAIRS["RecurrentPPO"]))


@pytest.mark.parametrize("start", [True, False, np.True_, 1, [True], np.zeros((1, 1))])
def test_recurrent_predict_takes_a_single_episode_start(start):
    state = (np.ones((1, 1, 4)), np.ones((1, 1, 4)))
    results = [build(k).predict(np.ones(3), state, start, True) for k in PAIRS["RecurrentPPO"]]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("back", [False, True])
def test_a_trained_cnn_may_change_its_memory_format(back):
    def run(kind):
        env = DummyVecEnv([partial(Noise, spaces.Box(0, 255, (36, 36, 3), np.uint8))])
        small = {"features_extractor_kwargs": {"features_dim": 8}}
        model = tiny(kind, env, "CnnPolicy", small, learning_rate=5e-4, n_epochs=1)
        formats = [torch.contiguous_format, torch.channels_last]
        for memory_format in formats[::-1] if back else formats:
            model.policy.to(memory_format=memory_format)
            model.learn(8)
        return model

    assert_same_weights(*map(run, PAIRS["PPO"]))


def test_a_complex_parameter():
    class Policy(sb3.ppo.MlpPolicy):
        def _build(self, lr_schedule):
            self.phase = torch.nn.Parameter(torch.tensor([1 + 1j]))
            super()._build(lr_schedule)

        def extract_features(self, obs):
            return super().extract_features(obs) * self.phase.abs()

    assert_same_weights(*(tiny(kind, Noise(), Policy).learn(16) for kind in PAIRS["PPO"]))


def test_normalised_integers_keep_their_fractions():
    env = DummyVecEnv([partial(Noise, spaces.Box(0, 9, (2,), np.int64))] * 2)
    model = build(ours.PPO, VecNormalize(env)).learn(16)
    assert (model.last_chunk.obs % 1).any()
    assert (model.rollout_buffer.observations % 1).any()
