"""The gate to the direct path, which a model takes only when it is certain to change nothing.

A callback can change any part of a model, so the gate runs again as training goes on. It keeps
nothing about a model, and takes some tens of microseconds.
"""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from envtools._data import checks
from envtools.sb3._direct.methods import changed_method
from envtools.sb3._direct.mlp import LAYER_TYPES
from envtools.sb3._direct.old_optimizer import unsupported
from envtools.sb3.buffers import NStepReplayBuffer

# Notices that a callback has changed a network, quickly enough to ask on every step.


class Snapshot:
    """What a network's forward pass depends on, apart from the values of its weights.

    It only tells that something changed. Whether that bars the direct path is for the gate to say.

    Attributes:
        attributes: The `vars` of each module.
    """

    def __init__(self, network: nn.Module, *others: object) -> None:
        modules = list(network.modules())
        self.attributes = [vars(module) for module in modules]
        self._holders = [module._parameters for module in modules if module._parameters]
        self._parameters = self._find_parameters()  # kept alive, so that their ids stay unique
        self._addresses = self._find_addresses()

        # A hook, or a method replaced on an instance, makes one of these longer.
        self._sized: list[Sized] = [*self.attributes, *map(vars, others)]
        self._sized += [module._forward_pre_hooks for module in modules]
        self._sized += [module._forward_hooks for module in modules]
        self._sized += torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks
        self._sizes = list(map(len, self._sized))

        # A new layer, or a patched class, changes one of these.
        classes = {base for item in (*modules, *others) for base in type(item).__mro__[:-1]}
        tables: list[Mapping[str, object]] = [*map(vars, classes)]
        tables += [module._modules for module in modules if not isinstance(module, LAYER_TYPES)]
        self._tables = tables
        self._copies = [dict(table) for table in self._tables]

    def holds(self) -> bool:
        """Tell whether all is as it was."""
        if list(map(len, self._sized)) != self._sizes:
            return False
        if self._find_addresses() != self._addresses:
            return False
        try:
            return self._tables == self._copies
        except (ValueError, RuntimeError):  # a class attribute has become another array or tensor
            return False

    def _find_parameters(self) -> list[nn.Parameter]:
        return [x for holder in self._holders for x in holder.values() if x is not None]

    def _find_addresses(self) -> list[int]:
        """Locate each parameter and its memory. Either can be replaced without the other."""
        parameters = self._find_parameters()
        return [*map(id, parameters), *map(Tensor.data_ptr, parameters)]


_DISTRIBUTIONS = {
    distributions.CategoricalDistribution: torch.distributions.Categorical,
    distributions.MultiCategoricalDistribution: torch.distributions.Categorical,
    distributions.DiagGaussianDistribution: torch.distributions.Normal,
}
_FLAT_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_GLOBAL_HOOKS = (
    torch_modules._global_forward_pre_hooks,
    torch_modules._global_forward_hooks,
    torch_modules._global_backward_pre_hooks,
    torch_modules._global_backward_hooks,
    _global_optimizer_pre_hooks,
    _global_optimizer_post_hooks,
)
# An update's work is its weights times its rows. On one thread torch draws level at about 65
# million, and its threads are taken to share the work, though no more than a few of them pay.
_MOST_WORK = 40_000_000
_USEFUL_THREADS = 4
_FEWEST_ROWS = 64  # with fewer, the time goes on the passes over the weights


class UpdatePath(NamedTuple):
    """How a model acts and trains.

    Attributes:
        direct: True for NumPy views of the weights, and False for SB3's own code.
        reason: Why, in plain words.
    """

    direct: bool
    reason: str


_DIRECT = UpdatePath(True, "the policy is one of SB3's own small MLPs, in float32 on the CPU")


class DirectSwitch:
    """Gives an algorithm the keyword and attribute `direct`, and `update_path`."""

    direct: bool = True

    def __init__(self, *args: Any, direct: bool = True, **kwargs: Any) -> None:
        self.direct = checks.flag("direct", direct)
        super().__init__(*args, **kwargs)

    def update_path(self) -> UpdatePath:
        """Say whether the model, as it is now, takes the direct path, and why.

        Returns:
            A named tuple of `direct`, a bool, and `reason`, a sentence.

        Examples:
            >>> from envtools.sb3 import PPO
            >>> PPO("MlpPolicy", "Pendulum-v1", device="cpu").update_path().direct
            True
            >>> PPO("MlpPolicy", "Pendulum-v1", device="cpu", use_sde=True).update_path()
            UpdatePath(direct=False, reason='the model uses gSDE')
        """
        try:
            _check(self)
        except _Ordinary as obstacle:
            return UpdatePath(False, str(obstacle))
        return _DIRECT


class _Ordinary(Exception):
    """The reason why a model must take the ordinary path."""


class _Parts:
    """All that the direct path stands in for, gathered while the policy's shape is checked."""

    def __init__(self) -> None:
        self.modules: list[Any] = []
        self.trained: list[nn.Parameter] = []
        self.target: list[nn.Parameter] = []
        self.others: list[object] = []
        self.classes: list[type] = []  # of objects that last for one call

    def module(self, module: object, *kinds: type) -> dict[str, Any]:
        """Add a module, which must be exactly of one of these kinds, and return its children."""
        if type(module) not in kinds:
            raise _Ordinary(f"the policy has a {type(module).__name__}")
        self.modules.append(module)
        return module.__dict__["_modules"]

    def extractor(self, extractor: object) -> None:
        children = self.module(extractor, FlattenExtractor, CombinedExtractor)
        if type(extractor) is CombinedExtractor:
            children = self.module(children["extractors"], nn.ModuleDict)
        for child in children.values():
            self.module(child, nn.Flatten)

    def layer(self, layer: nn.Module, parameters: list[nn.Parameter]) -> None:
        self.module(layer, *LAYER_TYPES)
        if type(layer) is nn.Linear:
            own = layer._parameters
            weight = own.get("weight")
            bias = own.get("bias")
            if weight is None or bias is None:
                raise _Ordinary("a Linear layer lacks a plain weight or bias")
            parameters += (weight, bias)

    def chain(self, chain: object, parameters: list[nn.Parameter]) -> None:
        for layer in self.module(chain, nn.Sequential).values():
            self.layer(layer, parameters)


def _check(model: Any) -> None:
    if not model.direct:
        raise _Ordinary("direct is False")
    if model.use_sde:
        raise _Ordinary("the model uses gSDE")
    if model.device.type != "cpu":
        raise _Ordinary(f"the device is {model.device}")
    _check_torch_modes()
    _check_settings(model)
    policy = getattr(model, "policy", None)
    if isinstance(model, DQN):
        parts = _q_learning_parts(model, policy)
        rows = model.batch_size
    else:
        parts = _actor_critic_parts(model, policy)
        rollout = model.n_steps * model.n_envs
        rows = min(getattr(model, "batch_size", None) or rollout, rollout)  # A2C has no minibatches
    _check_space(model.policy.observation_space)
    _check_hooks(parts.modules)
    optimizer = model.policy.optimizer
    _check_optimizer(optimizer, parts.trained)
    _check_parameters(parts)
    if reason := changed_method([model, optimizer, *parts.modules, *parts.others], *parts.classes):
        raise _Ordinary(reason)
    _check_size(parts.trained, rows)


def _check_settings(model: Any) -> None:
    for name in ("max_grad_norm", "ent_coef", "vf_coef"):  # DQN has only the first
        if not isinstance(getattr(model, name, 0), (float, int, np.number)):
            raise _Ordinary(f"{name} is not a number")


def _check_torch_modes() -> None:
    if not torch.is_grad_enabled():
        raise _Ordinary("torch's gradients are off")
    if torch._C._is_any_autocast_enabled():  # the public test takes no device before torch 2.4
        raise _Ordinary("torch's autocast is on")
    if torch.is_anomaly_enabled():
        raise _Ordinary("torch's anomaly detection is on")
    if any(_GLOBAL_HOOKS):
        raise _Ordinary("torch has a global hook")


def _actor_critic_parts(model: Any, policy: object) -> _Parts:
    if not isinstance(policy, ActorCriticPolicy):
        raise _Ordinary(f"the policy is a {type(policy).__name__}")
    kind = type(policy.action_dist)
    if kind not in _DISTRIBUTIONS or policy.squash_output:
        raise _Ordinary(f"the actions come from a {kind.__name__}, or are squashed")
    parts = _Parts()
    parts.others += (policy.action_dist, model.rollout_buffer)
    parts.classes.append(_DISTRIBUTIONS[kind])
    if kind is distributions.DiagGaussianDistribution:
        parts.trained.append(policy.log_std)
    for name, child in parts.module(policy, type(policy)).items():
        if name in ("features_extractor", "pi_features_extractor", "vf_features_extractor"):
            parts.extractor(child)
        elif name == "mlp_extractor":
            for chain in parts.module(child, MlpExtractor).values():
                parts.chain(chain, parts.trained)
        elif name in ("action_net", "value_net"):
            parts.layer(child, parts.trained)
        else:
            raise _Ordinary(f"the policy has a module of its own, {name}")
    _check_heads(policy)
    return parts


def _check_heads(policy: Any) -> None:
    """See that the last layers fit the distribution. torch would broadcast, and kernels cannot."""
    distribution = policy.action_dist
    if type(distribution) is distributions.MultiCategoricalDistribution:
        width = sum(distribution.action_dims)
    else:
        width = distribution.action_dim
    layers = policy._modules
    for name, outputs in (("action_net", width), ("value_net", 1)):
        weight = layers[name]._parameters.get("weight")
        if weight is None or weight.shape[0] != outputs:
            raise _Ordinary(f"the policy's {name} is not a Linear layer of width {outputs}")
    is_gaussian = type(distribution) is distributions.DiagGaussianDistribution
    if is_gaussian and policy.log_std.shape != (width,):
        raise _Ordinary("the policy's log_std is not one number for each part of the action")


def _q_learning_parts(model: Any, policy: object) -> _Parts:
    if not isinstance(policy, DQNPolicy):
        raise _Ordinary(f"the policy is a {type(policy).__name__}")
    buffer = getattr(model, "replay_buffer", None)
    if not isinstance(buffer, NStepReplayBuffer):
        raise _Ordinary(f"the replay buffer is a {type(buffer).__name__}")
    parts = _Parts()
    parts.others.append(buffer)
    networks = parts.module(policy, type(policy))
    if networks != {"q_net": model.q_net, "q_net_target": model.q_net_target}:
        raise _Ordinary("the policy's modules are not just the model's q_net and q_net_target")
    for name, parameters in (("q_net", parts.trained), ("q_net_target", parts.target)):
        children = parts.module(networks[name], QNetwork)
        parts.extractor(children["features_extractor"])
        parts.chain(children["q_net"], parameters)
    return parts


def _check_space(space: spaces.Space[Any]) -> None:
    for part in space.values() if isinstance(space, spaces.Dict) else (space,):
        if not isinstance(part, _FLAT_SPACES):
            raise _Ordinary(f"the observations have a {type(part).__name__}")
        if len(part.shape or ()) == 3 and is_image_space(part):
            raise _Ordinary("the observations have an image")


def _check_hooks(modules: list[nn.Module]) -> None:
    for module in modules:
        own = module.__dict__  # attributes of a module are slow to read
        forward = own["_forward_pre_hooks"] or own["_forward_hooks"]
        if forward or own["_backward_pre_hooks"] or own["_backward_hooks"]:
            raise _Ordinary(f"a {type(module).__name__} has a hook")


def _check_optimizer(optimizer: torch.optim.Optimizer, trained: list[nn.Parameter]) -> None:
    if reason := unsupported(optimizer):
        raise _Ordinary(reason)
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise _Ordinary("the optimizer has a hook")
    held = optimizer.param_groups[0]["params"]
    wanted = set(map(id, trained))
    if len(wanted) < len(trained):
        raise _Ordinary("a parameter is shared")
    if len(held) != len(wanted) or set(map(id, held)) != wanted:
        raise _Ordinary("the optimizer's parameters are not those of the policy's layers")
    for state in optimizer.state.values():
        for tensor in state.values():
            if type(tensor) is not torch.Tensor or not _is_plain(tensor):
                raise _Ordinary("the optimizer's state is not contiguous float32 on the CPU")


def _check_parameters(parts: _Parts) -> None:
    parameters = parts.trained + parts.target
    for parameter in parameters:
        if type(parameter) is not nn.Parameter or not _is_plain(parameter):
            raise _Ordinary("a parameter is not contiguous float32 on the CPU")
    if len(set(map(torch.Tensor.data_ptr, parameters))) < len(parameters):
        raise _Ordinary("a parameter is shared")
    for parameter in parts.trained:
        if not parameter.requires_grad:
            raise _Ordinary("a parameter is frozen")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise _Ordinary("a parameter has a hook")
        gradient = parameter.grad
        if gradient is not None and (gradient.requires_grad or not _is_plain(gradient)):
            raise _Ordinary("a gradient is not contiguous float32 without a graph")
    for parameter in parts.target:
        if parameter.grad is not None:  # SB3 would count it in the norm that it clips
            raise _Ordinary("the target network has gradients")


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()


def _check_size(trained: list[nn.Parameter], rows: int) -> None:
    weights = sum(map(torch.Tensor.numel, trained))
    threads = min(torch.get_num_threads(), _USEFUL_THREADS)
    if weights * max(rows, _FEWEST_ROWS) * threads > _MOST_WORK:
        raise _Ordinary(f"torch is quicker for {weights:,} weights and batches of {rows}")
