"""Next-step envs that keep their filler steps."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, VectorRewardWrapper
from stable_baselines3.common.buffers import RolloutBuffer

from envtools.sb3 import A2C, PPO, TRPO, RecurrentPPO
from tests.sb3.on_helpers import MIXED, Hook, Noise, Unfamiliar, scripts, tiny, weights

every_kind = pytest.mark.parametrize("kind", [A2C, PPO, RecurrentPPO])


def build(kind, envs, **options):
    policy = "MultiInput" if isinstance(envs.single_observation_space, gym.spaces.Dict) else "Mlp"
    if kind is RecurrentPPO:
        policy, options["policy_kwargs"] = policy + "Lstm", {"lstm_hidden_size": 4}
    return tiny(kind, envs, policy + "Policy", normalize_advantage=True, **options)


def assert_real_steps(chunks, lengths):
    """Check that the valid rows of scripted envs are exactly their real steps."""
    assert chunks
    for chunk in chunks:
        valid, step = chunk.valid, chunk.obs[..., 1]
        np.testing.assert_array_equal(chunk.next_obs[valid], np.add(chunk.obs, [0, 1])[valid])
        np.testing.assert_array_equal(chunk.reward, valid)
        np.testing.assert_array_equal(chunk.reset, valid & (step == 0))
        ended = chunk.terminated | chunk.truncated
        np.testing.assert_array_equal(ended, valid & (step + 1 == lengths))


class PaysOnFiller(VectorRewardWrapper):
    def rewards(self, rewards):
        return np.where(rewards == 0, 99, rewards)


@every_kind
def test_filler_is_not_counted(kind):
    envs = PaysOnFiller(Unfamiliar(scripts(2, 3, endings=["terminated", "truncated"])))
    hook = Hook()
    model = build(kind, envs).learn(30, hook)
    assert_real_steps(hook.chunks, [2, 3])
    assert model.num_timesteps == sum(chunk.valid.sum() for chunk in hook.chunks) == 34
    assert {(info["r"], info["l"]) for info in model.ep_info_buffer} == {(2, 2), (3, 3)}


@every_kind
@pytest.mark.parametrize(
    "make",
    [lambda: gym.make_vec("CartPole-v1", 2), lambda: Unfamiliar([partial(Noise, MIXED)] * 2)],
    ids=["cartpole", "dict"],
)
def test_filler_reaches_neither_the_loss_nor_the_logs(kind, make):
    def poison(hook):
        buffer, filler = hook.model.rollout_buffer, ~hook.model.last_chunk.valid
        assert filler.any()
        for name in ("advantages", "returns", "values", "log_probs"):
            getattr(buffer, name)[filler] = np.nan

    clean, poisoned = (
        build(kind, make(), n_steps=40).learn(1, Hook(end=end)) for end in (None, poison)
    )
    assert torch.equal(weights(clean), weights(poisoned))
    assert clean.logger.name_to_value == poisoned.logger.name_to_value


@pytest.mark.parametrize("kind", [A2C, PPO, TRPO, RecurrentPPO])
def test_an_epoch_holds_each_real_step_once(kind):
    model = build(kind, Unfamiliar(scripts(2, 6))).learn(1)
    chunk, batches = model.last_chunk, list(model.rollout_buffer.get(4))
    seen = torch.cat([batch.observations for batch in batches]).tolist()
    real = chunk.obs[chunk.valid].tolist()
    assert {*map(tuple, seen)} == {*map(tuple, real)}
    assert len(real) <= len(seen) <= len(real) + (kind is RecurrentPPO)  # a lone row is doubled


def test_returns_stop_at_an_episode_end_and_bootstrap_a_truncation():
    def end(hook):
        value = hook.model.policy.predict_values(torch.tensor([[1.0, 2.0]])).item()
        returns = hook.model.rollout_buffer.returns[[0, 1, 3, 4], 0]
        np.testing.assert_allclose(returns, [1.9, 1, 1.9 + 0.81 * value, 1 + 0.9 * value], 1e-5)

    envs, hook = Unfamiliar(scripts(2, endings=["terminated", "truncated"])), Hook(end=end)
    build(A2C, envs, gae_lambda=1).learn(1, hook)
    assert len(hook.chunks) == 1


@every_kind
@pytest.mark.parametrize(
    ("lengths", "n_steps"), [([1], 2), ([1], 3), ([2], 2), ([1, 1], 1), ([1, 2], 1), ([1, 3], 2)]
)
def test_degenerate_rollouts_give_no_nan(kind, lengths, n_steps):
    hook, options = Hook(), {} if kind is A2C else {"batch_size": len(lengths) * n_steps}
    envs = Unfamiliar(scripts(*lengths, endings=["truncated", "terminated"]))
    model = build(kind, envs, n_steps=n_steps, **options).learn(6, hook)
    assert weights(model).isfinite().all()
    assert_real_steps(hook.chunks, lengths)


@every_kind
@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.parametrize("stop_at", [2, 3, 8, None])
def test_carrying_on_while_a_filler_is_pending(kind, stop_at, reset):
    model, hook = build(kind, Unfamiliar(scripts(2, 3))), Hook()
    model.learn(1, Hook(stop_at=stop_at))
    assert model.get_env().pending.any()
    model.learn(20, hook, reset_num_timesteps=reset)
    assert_real_steps(hook.chunks, [2, 3])
    assert hook.chunks[0].valid[0].all() == reset
    assert weights(model).isfinite().all()


def test_an_autoreset_that_outlives_a_reset_is_filler():
    envs, hook = AsyncVectorEnv(scripts(2, 3), shared_memory=False), Hook()
    model = build(PPO, envs).learn(1).learn(20, hook)
    envs.close()
    assert_real_steps(hook.chunks, [2, 3])
    assert {info["l"] for info in model.ep_info_buffer} == {2, 3}


def test_a_buffer_class_that_cannot_leave_filler_out_is_refused():
    class Own(RolloutBuffer):
        pass

    with pytest.raises(ValueError, match=r"Own.*filler"):
        build(PPO, gym.make_vec("CartPole-v1", 2), rollout_buffer_class=Own).learn(1)
