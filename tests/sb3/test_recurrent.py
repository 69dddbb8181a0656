"""`RecurrentPPO` against sb3-contrib's."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from envtools import make_vec
from envtools.sb3 import RecurrentPPO
from tests.sb3.on_helpers import (
    MIXED,
    VECTOR,
    Centring,
    Noise,
    Unfamiliar,
    assert_same_weights,
    scripts,
    tiny,
)

KINDS = (RecurrentPPO, sb3_contrib.RecurrentPPO)
CASES = {
    "plain": (Noise, {}),
    "layers": (Noise, {"lstm": {"n_lstm_layers": 3}}),
    "shared": (Noise, {"lstm": {"shared_lstm": True, "enable_critic_lstm": False}}),
    "no-critic-lstm": (Noise, {"lstm": {"enable_critic_lstm": False}}),
    "no-bias": (Noise, {"lstm": {"lstm_kwargs": {"bias": False}}}),
    "dict": (partial(Noise, MIXED), {"policy": "MultiInputLstmPolicy"}),
    "box": (partial(Noise, VECTOR, spaces.Box(-1, 1, (2,))), {}),
    "discrete-obs": (partial(Noise, spaces.Discrete(3), spaces.MultiDiscrete([2, 3])), {}),
}


def build(kind, env, policy="MlpLstmPolicy", lstm=(), **options):
    return tiny(kind, env, policy, {"lstm_hidden_size": 5, **dict(lstm)}, **options)


def evaluate(model, batch):
    actions = batch.actions
    if isinstance(model.action_space, spaces.Discrete):
        actions = actions.long().flatten()
    outputs = model.policy.evaluate_actions(
        batch.observations, actions, batch.lstm_states, batch.episode_starts
    )
    return [output.flatten()[batch.mask > 0] for output in outputs]


def frozen(kind, env, steps, **options):
    """Return a model with a full buffer, and the weights that filled it."""
    return build(kind, env, learning_rate=0.0, n_epochs=1, **options).learn(steps)


@pytest.mark.parametrize("case", CASES)
def test_same_outputs_and_gradients_on_the_same_batch(case):
    (env, options), results = CASES[case], []
    for kind in KINDS:
        model, result = frozen(kind, DummyVecEnv([env] * 2), 32, **options), []
        for batch in model.rollout_buffer.get(6):
            outputs, real = evaluate(model, batch), batch.mask > 0
            model.policy.zero_grad()
            sum((output * batch.advantages[real]).sum() for output in outputs).backward()
            gradients = [p.grad for p in model.policy.parameters()]
            result.append([outputs, gradients, batch.returns[real], batch.old_log_prob[real]])
        results.append(result)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_multi_binary_actions():
    env = partial(Noise, VECTOR, spaces.MultiBinary(2))
    model = frozen(RecurrentPPO, make_vec(env, 2), 16)
    (batch,) = model.rollout_buffer.get()
    torch.testing.assert_close(evaluate(model, batch)[1], batch.old_log_prob)


def test_filler_leaves_no_trace_in_the_state():
    model = frozen(RecurrentPPO, Unfamiliar(scripts(3, 5, endings="truncated")), 20)
    assert not model.last_chunk.valid.all()
    for batch in model.rollout_buffer.get(5):
        values, log_probs, _ = evaluate(model, batch)
        torch.testing.assert_close((values, log_probs), (batch.old_values, batch.old_log_prob))
        for obs, value in zip(batch.observations, values, strict=True):
            episode = torch.tensor([[obs[0], t] for t in range(int(obs[1]) + 1)])
            state, starts = (torch.zeros(1, 1, 5),) * 2, torch.zeros(len(episode))
            from_scratch = model.policy.predict_values(episode, state, starts)
            torch.testing.assert_close(value, from_scratch[-1, 0])


def test_few_lstm_calls_and_little_padding_on_mixed_lengths():
    envs = make_vec(scripts(2, 999, 2, 999), 4)
    model, cells = frozen(RecurrentPPO, envs, 1, n_steps=64, batch_size=128), []
    model.policy.lstm_actor.register_forward_hook(
        lambda _, inputs, output: cells.append(np.prod(inputs[0].shape[:2]))
    )
    model.train()
    assert 2 <= len(cells) <= 6
    assert 256 <= sum(cells) <= 1.5 * 256


class OwnPolicy(MlpLstmPolicy):
    def evaluate_actions(self, obs, actions, lstm_states, episode_starts):
        assert len(obs) % lstm_states.pi[0].shape[1] == 0  # equal, padded sequences
        return super().evaluate_actions(obs, actions, lstm_states, episode_starts)


def test_a_policy_of_your_own_keeps_padded_batches():
    ours, stock = (build(kind, DummyVecEnv([Noise] * 2), OwnPolicy).learn(32) for kind in KINDS)
    assert_same_weights(ours, stock)
    with pytest.raises(ValueError, match=r"OwnPolicy.*filler"):
        build(RecurrentPPO, gym.make_vec("CartPole-v1", 2), OwnPolicy).learn(1)


def test_padded_sequences_take_one_call_of_each_lstm(monkeypatch):
    options = {"features_extractor_class": Centring}
    model = frozen(RecurrentPPO, make_vec(scripts(3), 1), 8, lstm=options)
    calls = []
    forward = nn.LSTM.forward
    monkeypatch.setattr(nn.LSTM, "forward", lambda *args: calls.append(1) or forward(*args))
    model.train()
    assert model.rollout_buffer.padded
    assert len(calls) == 2
