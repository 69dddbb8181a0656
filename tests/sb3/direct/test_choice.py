"""Which path and device a model takes, and what it says of them."""

import functools
import io
import sys
from unittest import mock

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import base_class, policies
from torch import nn
from torch.nn.modules import module as torch_modules

import envtools.sb3
from envtools.sb3 import DQN, PPO, SAC
from envtools.sb3._direct import mixin
from tests.sb3.direct.helpers import assert_ordinary, assert_same, both, make, outcome

torch_optimizer = sys.modules["torch.optim.optimizer"]


def nothing(*args):
    pass


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def wrap(owner, name):
    setattr(owner, name, wrapped(getattr(owner, name)))


def patched(owner, name):
    return mock.patch.object(owner, name, wrapped(getattr(owner, name)))


def layer(model):
    return model.q_net.q_net[2]


@pytest.fixture
def torch_layers_ran():
    """Count calls of torch's layers, by a means that the gate allows."""
    with mock.patch.object(nn.functional, "linear", wraps=nn.functional.linear) as linear:
        yield linear


CHANGES = [
    ("direct is False", lambda m: setattr(m, "direct", False)),
    ("train is replaced", lambda m: wrap(m, "train")),
    ("Policy._predict is replaced", lambda m: wrap(m.policy, "_predict")),
    ("Linear.forward is replaced", lambda m: wrap(layer(m), "forward")),
    ("step is replaced", lambda m: torch.optim.lr_scheduler.StepLR(m.policy.optimizer, 1)),
    ("hook", lambda m: layer(m).register_forward_hook(nothing)),
    ("hook", lambda m: m.policy.register_forward_pre_hook(nothing)),
    ("hook", lambda m: layer(m).register_full_backward_hook(nothing)),
    ("hook", lambda m: layer(m).bias.register_hook(nothing)),
    ("hook", lambda m: layer(m).bias.register_post_accumulate_grad_hook(nothing)),
    ("hook", lambda m: m.policy.optimizer.register_step_pre_hook(nothing)),
    ("hook", lambda m: m.policy.optimizer.register_step_post_hook(nothing)),
    ("contiguous", lambda m: setattr(layer(m).weight, "data", layer(m).weight.data.T)),
    ("maximize", lambda m: m.policy.optimizer.param_groups[0].update(maximize=True)),
    ("one network", lambda m: setattr(m, "q_net_target", m.q_net)),
]


@pytest.mark.parametrize(("reason", "change"), CHANGES)
def test_a_change_to_a_model_counts_at_the_next_update(reason, change, torch_layers_ran):
    model = make(DQN).learn(12)
    torch_layers_ran.reset_mock()
    model.train(1, 4)
    assert not torch_layers_ran.called
    change(model)
    model.train(1, 4)
    assert torch_layers_ran.called
    assert_ordinary(model, reason)


@pytest.mark.parametrize(
    ("reason", "surrounding"),
    [
        ("autocast", lambda: torch.autocast("cpu")),
        ("hook", lambda: torch_modules.register_module_forward_hook(nothing)),
        ("hook", lambda: torch_optimizer.register_optimizer_step_post_hook(nothing)),
        ("Linear.forward is patched", lambda: patched(nn.Linear, "forward")),
        ("Module.__call__ is patched", lambda: patched(nn.Module, "__call__")),
        ("Adam.step is patched", lambda: patched(torch.optim.Adam, "step")),
        ("DQN.train is patched", lambda: patched(sb3.DQN, "train")),
        ("extract_features is patched", lambda: patched(policies.BaseModel, "extract_features")),
        ("clip_grad_norm_ is patched", lambda: patched(nn.utils, "clip_grad_norm_")),
    ],
)
def test_a_change_to_torch_or_sb3_counts_while_it_lasts(reason, surrounding, torch_layers_ran):
    model = make(DQN).learn(12)
    torch_layers_ran.reset_mock()
    with surrounding():
        model.train(1, 4)
        assert torch_layers_ran.called
        assert_ordinary(model, reason)
    assert model.update_path().direct


def test_a_subclass_is_direct_until_it_overrides_what_matters():
    class Policy(policies.ActorCriticPolicy):
        def step(self):
            pass

    class Mine(PPO):
        def dump_logs(self, *args, **kwargs):
            pass

    model = make(Mine, policy=Policy)
    assert model.update_path().direct
    with patched(Policy, "forward"):
        assert_ordinary(model, "Policy.forward is overridden")
    with patched(Mine, "train"):
        assert_ordinary(model, "Mine.train is overridden")


def test_an_update_under_ours_among_the_bases_is_called():
    class Idle(sb3.PPO):
        def train(self):
            self.was_called = True

    class IdlePPO(PPO, Idle):
        pass

    assert make(IdlePPO).learn(8).was_called


def test_compiling_the_policy_counts_and_compiling_something_else_does_not():
    torch.compile(nn.Linear(1, 1), backend="eager")
    model = make(PPO)
    assert model.update_path().direct
    model.policy.compile(backend="eager")
    assert_ordinary(model, "_compiled_call_impl")


def test_without_gradients_training_raises_as_on_stock():
    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        make(PPO).learn(4)


def test_if_a_private_name_of_torchs_is_gone_only_the_direct_path_is_lost(monkeypatch):
    monkeypatch.delattr(torch_optimizer, "_global_optimizer_pre_hooks")
    model = make(SAC)
    assert_ordinary(model, "torch is too new")
    assert model.action_space.contains(model.predict(model.observation_space.sample())[0])


@pytest.mark.parametrize("name", ["TRPO", "CrossQ", "RecurrentPPO"])
def test_other_algorithms_say_that_they_have_none(name):
    policy = "MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy"
    options = {"buffer_size": 10} if name == "CrossQ" else {}
    model = getattr(envtools.sb3, name)(policy, "Pendulum-v1", direct=True, **options)
    assert_ordinary(model, f"{name} has no direct path")


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_the_switch_is_checked_saved_and_loaded(name, tmp_path):
    ours, stock = both(name)
    with pytest.raises((TypeError, ValueError), match="direct"):
        make(ours, direct="no")
    model = make(ours, direct=False).learn(8)
    assert_same(outcome(model), outcome(make(stock).learn(8)))
    model.save(tmp_path / "model")
    assert_ordinary(ours.load(tmp_path / "model"), "direct is False")
    assert ours.load(tmp_path / "model", direct=True).update_path().direct


@pytest.mark.parametrize(("verbose", "count"), [(0, 0), (1, 1)])
def test_a_verbose_model_prints_its_path_once(verbose, count, capsys):
    make(PPO, verbose=verbose).learn(8).learn(8)
    assert capsys.readouterr().out.count("direct path") == count


@pytest.fixture
def gpu(monkeypatch):
    """Let torch's device "meta", which has shapes and no numbers, pass for a GPU."""

    def get_device(device):
        return torch.device("meta" if device in ("auto", "cuda") else device)

    for module in (mixin, base_class, sys.modules["stable_baselines3.common.buffers"]):
        monkeypatch.setattr(module, "get_device", get_device)


@pytest.mark.filterwarnings("ignore:You are trying to run", "ignore:.*meta parameter")
@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_auto_picks_the_cpu_for_a_small_network_on_the_direct_path(name, gpu):
    model = make(name, device="auto").learn(8)
    assert_same(outcome(model), outcome(make(name).learn(8)))
    for options in (
        {"device": "cuda"},
        {"direct": False},
        {"policy_kwargs": {"optimizer_class": torch.optim.SGD}},
        {"policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 20_000, "n_steps": 20_000},
    ):
        other = make(name, **{"device": "auto"} | options)
        assert other.device == next(other.policy.parameters()).device == torch.device("meta")

    file = io.BytesIO()
    model.save(file)
    assert type(model).load(file).update_path().direct
    if name != "SAC":  # torch cannot put the CPU's numbers in a tensor on "meta"
        assert type(model).load(file, direct=False).device.type == "meta"


def test_a_device_given_by_position_is_obeyed(gpu):
    names = list(sb3.DQN.__init__.__annotations__)
    defaults = sb3.DQN.__init__.__defaults__[: names.index("device") - 2]
    assert_ordinary(DQN("MlpPolicy", "CartPole-v1", *defaults, "cuda"), "pass device='cpu'")
