"""Each reason for the ordinary path, and the switch."""

import functools
import importlib.util
import types
from unittest import mock

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers, distributions, policies
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.nn.utils import parametrizations
from torch.optim import optimizer as torch_optimizer

import envtools.sb3
from envtools.sb3 import A2C, DQN, PPO
from envtools.sb3._direct import methods
from tests.sb3.off_helpers import scripted

each_algorithm = pytest.mark.parametrize("algorithm", [PPO, A2C, DQN])


def make(algorithm, env=None, policy="MlpPolicy", policy_kwargs=(), **options):
    if issubclass(algorithm, sb3.DQN):
        options = {"buffer_size": 50, "learning_starts": 0} | options
    else:
        options = {"n_steps": 4} | options
    if issubclass(algorithm, sb3.PPO):
        options = {"batch_size": 4, "n_epochs": 1} | options
    policy_kwargs = {"net_arch": [4, 4], **dict(policy_kwargs)}
    return algorithm(
        policy, env or scripted(), policy_kwargs=policy_kwargs, device="cpu", **options
    )


def assert_ordinary(model, reason):
    path = model.update_path()
    assert not path.direct
    assert reason in path.reason


def chain(model):
    return model.q_net.q_net if isinstance(model, DQN) else model.policy.mlp_extractor.policy_net


def layer(model):
    return chain(model)[2]


def state(model):
    return model.policy.optimizer.state[layer(model).weight]


def buffer(model):
    return model.replay_buffer if isinstance(model, DQN) else model.rollout_buffer


def nothing(*args):
    pass


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def wrap(owner, name):
    setattr(owner, name, wrapped(getattr(owner, name)))


CHANGES = [
    ("direct is False", lambda m: setattr(m, "direct", False)),
    ("device is meta", lambda m: setattr(m, "device", torch.device("meta"))),
    ("max_grad_norm is not a number", lambda m: setattr(m, "max_grad_norm", None)),
    ("train is replaced", lambda m: wrap(m, "train")),
    ("Policy.forward is replaced", lambda m: wrap(m.policy, "forward")),
    ("Linear.forward is replaced", lambda m: wrap(layer(m), "forward")),
    ("_get_samples is replaced", lambda m: wrap(buffer(m), "_get_samples")),
    ("step is replaced", lambda m: torch.optim.lr_scheduler.StepLR(m.policy.optimizer, 1)),
    ("_compiled_call_impl", lambda m: m.policy.compile(backend="eager")),
    ("OptimizedModule", lambda m: setattr(m, "policy", torch.compile(m.policy, backend="eager"))),
    ("Linear has a hook", lambda m: layer(m).register_forward_hook(nothing)),
    ("Policy has a hook", lambda m: m.policy.register_forward_pre_hook(nothing)),
    ("Linear has a hook", lambda m: layer(m).register_full_backward_hook(nothing)),
    ("Sequential has a hook", lambda m: chain(m).register_full_backward_pre_hook(nothing)),
    ("parameter has a hook", lambda m: layer(m).bias.register_hook(nothing)),
    ("parameter has a hook", lambda m: layer(m).bias.register_post_accumulate_grad_hook(nothing)),
    ("optimizer has a hook", lambda m: m.policy.optimizer.register_step_pre_hook(nothing)),
    ("optimizer has a hook", lambda m: m.policy.optimizer.register_step_post_hook(nothing)),
    ("ParametrizedLinear", lambda m: parametrizations.weight_norm(layer(m))),
    ("Dropout", lambda m: chain(m).append(nn.Dropout())),
    ("module", lambda m: m.policy.add_module("head", nn.Linear(1, 1))),
    ("lacks", lambda m: setattr(layer(m), "bias", None)),
    ("frozen", lambda m: layer(m).bias.requires_grad_(False)),
    ("shared", lambda m: setattr(layer(m), "bias", chain(m)[0].bias)),
    ("shared", lambda m: setattr(layer(m).bias, "data", chain(m)[0].bias.data)),
    ("optimizer's parameters", lambda m: chain(m).__setitem__(2, nn.Linear(4, 4))),
    ("a parameter is not", lambda m: m.policy.double()),
    ("a parameter is not", lambda m: setattr(layer(m).weight, "data", layer(m).weight.data.T)),
    ("a gradient is not", lambda m: setattr(layer(m).weight, "grad", torch.ones(4, 4).T)),
    ("optimizer's state", lambda m: state(m).update(exp_avg=torch.ones(4, 4).T)),
    ("optimizer's state", lambda m: state(m).update(exp_avg=torch.ones(4, 4).double())),
    ("weight_decay", lambda m: m.policy.optimizer.param_groups[0].update(weight_decay=0.1)),
]


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize(("reason", "change"), CHANGES)
def test_a_change_to_a_model(algorithm, reason, change):
    model = make(algorithm)
    assert model.update_path().direct
    change(model)
    assert_ordinary(model, reason)


def patched(owner, name):
    return mock.patch.object(owner, name, wrapped(getattr(owner, name)))


SURROUNDINGS = [
    ("gradients are off", torch.no_grad),
    ("gradients are off", torch.inference_mode),
    ("autocast", lambda: torch.autocast("cpu")),
    ("anomaly", lambda: torch.autograd.set_detect_anomaly(True)),
    ("global hook", lambda: torch_modules.register_module_forward_hook(nothing)),
    ("global hook", lambda: torch_modules.register_module_forward_pre_hook(nothing)),
    ("global hook", lambda: torch_optimizer.register_optimizer_step_post_hook(nothing)),
    ("Linear.forward is patched", lambda: patched(nn.Linear, "forward")),
    ("Linear.forward is patched", lambda: mock.patch.object(nn.Linear, "forward", nn.ReLU.forward)),
    ("Module.__call__ is patched", lambda: patched(nn.Module, "__call__")),
    ("Adam.step is patched", lambda: patched(torch.optim.Adam, "step")),
    ("extract_features is patched", lambda: patched(policies.BaseModel, "extract_features")),
    ("to_torch is patched", lambda: patched(buffers.BaseBuffer, "to_torch")),
    ("clip_grad_norm_ is patched", lambda: patched(nn.utils, "clip_grad_norm_")),
]


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize(("reason", "surrounding"), SURROUNDINGS)
def test_a_change_to_torch_or_sb3_counts_while_it_lasts(algorithm, reason, surrounding):
    model = make(algorithm)
    assert model.update_path().direct
    with surrounding():
        assert_ordinary(model, reason)
    assert model.update_path().direct


class MyExtractor(FlattenExtractor):
    pass


@each_algorithm
@pytest.mark.parametrize(
    ("reason", "policy_kwargs"),
    [
        ("MyExtractor", {"features_extractor_class": MyExtractor}),
        ("ELU", {"activation_fn": nn.ELU}),
        ("SGD", {"optimizer_class": torch.optim.SGD}),
    ],
)
def test_parts_of_ones_own(algorithm, reason, policy_kwargs):
    assert_ordinary(make(algorithm, policy_kwargs=policy_kwargs), reason)


@each_algorithm
def test_a_subclass_is_direct_until_it_overrides_what_matters(algorithm):
    class Policy(algorithm.policy_aliases["MlpPolicy"]):
        def describe(self):
            pass

    class Mine(algorithm):
        table = np.zeros(2)

        def dump_logs(self, *args, **kwargs):
            pass

    model = make(Mine, policy=Policy)
    assert model.update_path().direct
    Mine.table = np.ones(2)
    assert model.update_path().direct
    with patched(Policy, "forward"):
        assert_ordinary(model, "Policy.forward is overridden")
    with patched(Mine, "train"):
        assert_ordinary(model, "Mine.train is overridden")
    with patched(getattr(sb3, algorithm.__name__), "train"):
        assert_ordinary(model, f"{algorithm.__name__}.train is patched")


def test_reasons_of_the_actor_critics():
    assert_ordinary(make(PPO, scripted(box=True), use_sde=True), "gSDE")
    env = scripted()
    env.action_space = spaces.MultiBinary(2)
    assert_ordinary(make(A2C, env), "BernoulliDistribution")
    model = make(PPO)
    with patched(distributions.CategoricalDistribution, "entropy"):
        assert_ordinary(model, "CategoricalDistribution.entropy is patched")
    with patched(torch.distributions.Categorical, "sample"):
        assert_ordinary(model, "Categorical.sample is patched")
    wrap(model.policy.action_dist, "log_prob")
    assert_ordinary(model, "log_prob is replaced")


@pytest.mark.parametrize("name", ["ent_coef", "vf_coef"])
def test_a_coefficient_that_is_learned_gets_its_gradient(name):
    coefficient = torch.tensor(0.1, requires_grad=True)
    make(A2C, **{name: coefficient}).learn(4)
    assert coefficient.grad is not None


@each_algorithm
def test_what_stock_cannot_train_raises(algorithm):
    with pytest.raises(TypeError, match="NoneType"):
        make(algorithm, max_grad_norm=None).learn(4)
    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        make(algorithm).learn(4)


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN"])
def test_compiling_something_else_changes_nothing(name):
    torch.compile(nn.Linear(1, 1), backend="eager")(torch.ones(1))
    torch.distributions.Distribution.set_default_validate_args(False)  # as a first compile does
    ours, stock = (make(getattr(x, name), seed=0).learn(8) for x in (envtools.sb3, sb3))
    assert ours.update_path().direct
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict())


def test_reasons_of_dqn():
    class MyBuffer(buffers.ReplayBuffer):
        pass

    assert_ordinary(make(DQN, replay_buffer_class=MyBuffer), "MyBuffer")
    assert_ordinary(make(DQN, FakeImageEnv(screen_height=8, screen_width=8)), "image")
    model = make(DQN)
    model.q_net_target(torch.ones(1, 2)).sum().backward()
    assert_ordinary(model, "target network has gradients")
    model.q_net_target = model.q_net
    assert_ordinary(model, "q_net_target")


@each_algorithm
def test_a_large_network(algorithm):
    policy_kwargs = {"net_arch": [1024, 1024]}
    if algorithm is not DQN:
        policy_kwargs["ortho_init"] = False  # which is slow
    assert_ordinary(make(algorithm, policy_kwargs=policy_kwargs), "torch is quicker")


def test_size_counts_the_batch_and_the_threads():
    model = make(DQN, policy_kwargs={"net_arch": [256, 256]}, batch_size=512)
    assert model.update_path().direct
    torch.set_num_threads(2)
    assert_ordinary(model, "torch is quicker")
    model.batch_size = 32
    assert model.update_path().direct


def function_from(path, source):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.train


def test_a_fingerprint_follows_the_code_alone(tmp_path):
    sources = [
        "def train(x):\n    return (x, 1)\n",
        'def train(x: int) -> tuple:\n    """Words."""\n    # More.\n\n    return x,1\n',
        "def train(x):\n    return (x, 2)\n",
    ]
    plain, commented, changed = (
        methods.fingerprint(function_from(tmp_path / f"m{i}.py", source).__code__)
        for i, source in enumerate(sources)
    )
    assert plain == commented != changed


@each_algorithm
@pytest.mark.parametrize("has_source", [True, False])
def test_an_sb3_with_another_update(algorithm, has_source, tmp_path):
    stock = getattr(sb3, algorithm.__name__)
    code = function_from(tmp_path / "later.py", "def train(self):\n    pass\n").__code__
    if not has_source:
        code = code.replace(co_filename="missing.py", co_firstlineno=9)
    train = types.FunctionType(code, stock.train.__globals__)
    train.__qualname__ = stock.train.__qualname__
    with mock.patch.object(stock, "train", train):
        assert_ordinary(make(algorithm), f"this SB3's {train.__qualname__}")


@each_algorithm
def test_the_switch_is_checked_saved_and_loaded(algorithm, tmp_path):
    stock = getattr(sb3, algorithm.__name__)
    with pytest.raises((TypeError, ValueError), match="direct"):
        make(algorithm, direct="no")
    make(algorithm, direct=False).learn(4).save(tmp_path / "ours")
    assert_ordinary(algorithm.load(tmp_path / "ours"), "direct is False")
    assert algorithm.load(tmp_path / "ours", direct=True).update_path().direct
    stock.load(tmp_path / "ours", scripted()).learn(4)
    make(stock).learn(4).save(tmp_path / "stock")
    assert algorithm.load(tmp_path / "stock").update_path().direct
