"""Changes and readings of a policy that are easy for the direct path to miss."""

import pickle

import pytest
import stable_baselines3 as sb3
import torch
from torch import nn

from envtools.sb3 import A2C, DQN
from tests.sb3.direct.test_dqn import Change, assert_same, make


def actor_critic(algorithm, env="CartPole-v1", net_arch=(4,)):
    options = {"net_arch": list(net_arch)}
    return algorithm("MlpPolicy", env, policy_kwargs=options, seed=0, device="cpu")


def new_parameter_on_old_memory(model):
    policy = model.policy
    policy.action_net.weight = nn.Parameter(policy.action_net.weight.data)
    policy.optimizer = torch.optim.RMSprop(policy.parameters(), eps=1e-5)


def first_layer(model):
    model.policy.mlp_extractor.policy_net.append(nn.Tanh())


@pytest.mark.parametrize("change", [new_parameter_on_old_memory, first_layer])
def test_a_change_that_moves_no_memory_counts(change):
    results = []
    for kind in (A2C, sb3.A2C):
        model = actor_critic(kind, net_arch=[]).learn(20, Change(change, 7))
        results.append(model.policy.state_dict())
    assert_same(*results)


def test_dqn_leaves_kept_gradients_as_they_were():
    results = []
    for kind in (DQN, sb3.DQN):
        model = make(kind).learn(20)
        kept = []
        for _ in range(3):
            model.train(1, 8)
            kept.append([parameter.grad for parameter in model.q_net.parameters()])
        results.append(kept)
    assert_same(*results)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_pickled_policy_needs_no_envtools(env):
    policy = actor_critic(A2C, env).learn(5).policy
    saved = pickle.dumps(policy)
    assert b"envtools" not in saved
    latest = pickle.loads(saved).action_dist.distribution
    assert isinstance(latest, torch.distributions.Distribution)
