"""Priorities in QR-DQN, in subclasses with a `train` of their own, and where they are refused."""

import copy

import numpy as np
import pytest
import torch
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.callbacks import CallbackList

import envtools.sb3
from envtools.sb3 import DQN, QRDQN
from tests.sb3.off_helpers import build, scripted, stock_class, weights


def task(**options):
    endings = ["truncated", "terminated"]
    return scripted(5, endings=endings, rewards=lambda e, s: s - e / 2, **options)


class OwnTrain(DQN):
    updates = False

    def train(self, gradient_steps, batch_size=100):
        batch = self.replay_buffer.sample(batch_size)
        if self.updates:
            error = self.q_net(batch.observations).gather(1, batch.actions) - batch.rewards
            self.replay_buffer.update_priorities(batch.indices, error.abs())


class LookAtStart(CallbackList):
    def __init__(self):
        super().__init__([])

    def _on_training_start(self):
        self.model.replay_buffer.sample(1)


def test_unused_priorities_warn():
    with pytest.warns(UserWarning, match="OwnTrain.train never updates the priorities"):
        build(task(), OwnTrain, prioritized=True, learning_starts=2).learn(4)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_subclass_can_use_them_and_beta_rises():
    model = build(task(), OwnTrain, prioritized=True, learning_starts=2)
    model.updates = True
    buffer = model.learn(8).replay_buffer
    assert buffer._beta == 1
    assert len(buffer.sample(50).weights.unique()) > 1
    model.learn(4)  # a look at the buffer between runs is no training step
    model.learn(4, LookAtStart())
    build(task(), OwnTrain, learning_starts=2).learn(6)


@pytest.mark.parametrize("as_dict", [False, True])
def test_samples_carry_weights_and_indices_and_unpack_as_sb3s(as_dict):
    options = {"prioritized": True, "priority_alpha": 1.0}
    model, plain = build(task(as_dict=as_dict), **options), build(task(as_dict=as_dict))
    buffer = model.learn(2).replay_buffer
    buffer.update_priorities([0, 1], torch.tensor([[1.0], [4.0]]))
    batch, uniform = buffer.sample(100), plain.learn(2).replay_buffer.sample(1)
    assert isinstance(batch, type(uniform))
    assert len(batch) == len(uniform)
    np.testing.assert_allclose(batch.weights, 0.25 ** batch.indices[:, None], rtol=1e-4)
    assert batch._replace(rewards=None).weights is batch.weights
    with pytest.raises(ValueError, match="prioritized=True"):
        plain.replay_buffer.update_priorities([0], [1.0])


@pytest.mark.parametrize("name", ["DQN", "QRDQN"])
def test_with_equal_weights_the_update_is_stocks(name):
    options = {"n_steps": 2, "max_grad_norm": 0.5, "learning_rate": 0.01}
    ours = build(task(), getattr(envtools.sb3, name), prioritized=True, priority_alpha=0, **options)
    stock = build(task(), stock_class(name), **options).learn(1)
    stock.replay_buffer = copy.deepcopy(ours.learn(12).replay_buffer)
    for model in (ours, stock):
        model.train(3, 8)
    torch.testing.assert_close(weights(ours), weights(stock))
    assert ours.logger.name_to_value["train/n_updates"] == 3
    got, expected = (model.logger.name_to_value["train/loss"] for model in (ours, stock))
    assert got == pytest.approx(expected, rel=1e-5)


def test_qrdqn_weights_each_rows_loss_and_sets_its_priority():
    keywords = {"net_arch": [8], "n_quantiles": 5}
    model = build(task(), QRDQN, prioritized=True, priority_alpha=1.0, policy_kwargs=keywords)
    buffer, priority = model.learn(12).replay_buffer, np.arange(1.0, 13)
    buffer.update_priorities(np.arange(12), priority)
    net, batch = copy.deepcopy(model.quantile_net), copy.deepcopy(buffer).sample(6)
    model.train(1, 6)
    for i in range(6):
        following = model.quantile_net_target(batch.next_observations[[i]]).detach()
        following = following[..., following.mean(dim=1).argmax()]
        target = batch.rewards[i] + 0.5 * (1 - batch.dones[i]) * following
        taken = net(batch.observations[[i]])[..., batch.actions[i, 0]]
        (quantile_huber_loss(taken, target) * batch.weights[i, 0] / 6).backward()
        priority[batch.indices[i]] = (target - taken).mean().abs().item()
    for got, expected in zip(model.quantile_net.parameters(), net.parameters(), strict=True):
        torch.testing.assert_close(got.grad, expected.grad)
    after = buffer.sample(500)
    product = after.weights[:, 0].numpy() * priority[after.indices]
    np.testing.assert_allclose(product, product[0], rtol=1e-3)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "TQC", "CrossQ"])
def test_the_others_refuse_priorities_by_name(name, tmp_path):
    algorithm = getattr(envtools.sb3, name)
    with pytest.raises(TypeError, match="prioritized"):
        build(task(box=True), algorithm, prioritized=True)
    build(task(box=True), algorithm).save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"{name} has no prioritized=True"):
        algorithm.load(tmp_path / "model", prioritized=True)
