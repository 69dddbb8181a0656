"""The trial notices an SB3 that computes something else, and changes nothing itself."""

import inspect
import random
import sys
import textwrap
import threading
import warnings

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, MaskablePPO
from stable_baselines3.common import distributions, policies
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

import envtools.sb3
from tests.sb3.direct.helpers import BOX, NAMES, assert_ordinary, assert_same, both, make, outcome


def plant(monkeypatch, owner, name, old, new):
    """Edit one of SB3's functions, as a later release might."""
    function = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    defined = {}
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), defined)
    defined[name].__qualname__ = function.__qualname__
    monkeypatch.setattr(owner, name, defined[name])


@pytest.mark.parametrize(
    ("algorithm", "owner", "name", "old", "new"),
    [
        ("PPO", sb3.PPO, "train", "1 + clip_range)", "1 + 2 * clip_range)"),
        ("PPO", sb3.PPO, "train", "advantages.std()", "advantages.std(correction=0)"),
        ("PPO", sb3.PPO, "train", "train/value_loss", "train/critic_loss"),
        ("PPO", sb3.PPO, "train", "self._n_updates += 1", "self._n_updates += 1; th.rand(1)"),
        ("PPO", distributions, "sum_independent_dims", "sum(dim=1)", "mean(dim=1)"),
        ("PPO", policies.BasePolicy, "predict", "np.clip(actions,", "np.clip(2 * actions,"),
        ("A2C", sb3.A2C, "train", "self.max_grad_norm", "2 * self.max_grad_norm"),
        ("MaskablePPO", MaskablePPO, "train", "=rollout_data.action_masks", "=None"),
        ("DQN", sb3.DQN, "train", "smooth_l1_loss", "mse_loss"),
        ("DQN", sb3.DQN, "train", "(1 - replay_data.dones)", "1"),
        ("QRDQN", QRDQN, "train", "sum_over_quantiles=True", "sum_over_quantiles=False"),
        ("SAC", sb3.SAC, "train", "0.5 * sum", "sum"),
        ("SAC", sb3.SAC, "train", "self.tau", "2 * self.tau"),
        ("TD3", sb3.TD3, "train", "self.policy_delay == 0", "self.policy_delay == 1"),
        ("TQC", TQC, "train", "[:, :n_target_quantiles]", "[:, -n_target_quantiles:]"),
    ],
)
def test_a_changed_sb3_is_noticed(algorithm, owner, name, old, new, monkeypatch):
    plant(monkeypatch, owner, name, old, new)
    model = make(algorithm, action=BOX if algorithm == "PPO" else None)
    with pytest.warns(UserWarning, match="direct path is off"):
        assert_ordinary(model, "differed from this SB3")


def test_an_sb3_that_is_only_worded_differently_passes(monkeypatch):
    plant(monkeypatch, sb3.PPO, "train", "policy_loss_1", "unclipped")
    assert make("PPO").update_path().direct


def test_a_failed_trial_warns_once_and_trains_as_that_sb3(monkeypatch):
    plant(monkeypatch, sb3.DQN, "train", "smooth_l1_loss", "mse_loss")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(*(outcome(make(kind).learn(12).learn(12)) for kind in both("DQN")))
    assert ["direct path is off" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("name", NAMES)
def test_a_trial_needs_no_env_and_leaves_no_trace(name, tmp_path):
    def traces():
        spaces = [model.action_space.np_random, model.observation_space.np_random]
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        weights = {k: v.numpy().copy() for k, v in model.policy.state_dict().items()}
        modes = [module.training for module in model.policy.modules()]
        return [each.bit_generator.state for each in spaces], generators, weights, modes

    make(name, learning_rate=lambda _: 1e-3).save(tmp_path / "model")
    model = both(name)[0].load(tmp_path / "model", device="cpu")
    model.lr_schedule = model.clip_range = lambda _: pytest.fail("a schedule may count its calls")
    before = traces()
    with torch.inference_mode():
        assert model.update_path().direct
    np.testing.assert_equal(traces(), before)
    assert model._n_updates == 0
    assert all(parameter.grad is None for parameter in model.policy.parameters())


def test_it_runs_once_for_each_structure():
    class Counted(FlattenExtractor):
        def __getstate__(self):
            copies.append(1)
            return vars(self)

    copies = []
    model = make("A2C", policy_kwargs={"features_extractor_class": Counted}).learn(8)
    first = len(copies)
    model.set_parameters(model.get_parameters())
    assert model.learn(8).update_path().direct
    assert len(copies) == first > 0
    model.policy.mlp_extractor.value_net[1] = nn.ReLU()
    assert model.update_path().direct
    assert len(copies) == 2 * first


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_the_weights_that_a_model_has_reached_raise_no_alarm(name):
    wide = {"net_arch": [64], "log_std_init": 1}
    model = make(name, action=BOX, use_sde=True, policy_kwargs=wide, direct=False).learn(8)
    for module in model.policy.modules():
        if isinstance(module, nn.Linear):
            module.weight.data *= 30
    model.direct = True
    assert model.update_path().direct


class Logarithms(FlattenExtractor):
    def forward(self, obs):
        return super().forward(obs).log1p()


def test_made_up_data_and_a_models_own_counts_raise_no_alarm():
    space = spaces.Box(-np.inf, np.inf, (3,))
    model = make("PPO", space, policy_kwargs={"features_extractor_class": Logarithms})
    model.visits = torch.zeros(3, dtype=torch.int64)
    assert model.update_path().direct


def test_a_policy_that_cannot_be_copied_takes_sb3s_code():
    model = make("A2C")
    model.policy.lock = threading.Lock()
    with pytest.warns(UserWarning, match="lock"):
        assert_ordinary(model.learn(8), "a trial on a copy")


def test_it_passes_when_numpy_is_set_to_raise():
    model = envtools.sb3.A2C("MlpPolicy", "CartPole-v1", seed=0)
    with np.errstate(all="raise"):  # as users do who hunt a NaN
        assert model.learn(8).update_path().direct
