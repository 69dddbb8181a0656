"""What a trial cannot see: hooks, replaced methods, and changes made after it.

torch has no public way to list hooks, so this file, and no other, reads its private names.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.optim import Optimizer

from envtools.sb3._direct.nets import Unsupported

# The methods that the direct path stands in for, and so would fail to call.
_ACTING = frozenset(
    """predict _predict obs_to_tensor __call__ _compiled_call_impl forward forward_actor
    forward_critic extract_features predict_values get_distribution get_action_dist_params
    _get_action_dist_from_latent proba_distribution actions_from_params get_actions apply_masking
    sample mode log_prob get_std get_noise""".split()  # noqa: SIM905
)
_TRAINING = frozenset(
    """train evaluate_actions action_log_prob log_prob_from_params q1_forward entropy parameters
    set_training_mode reset_noise sample_weights step zero_grad""".split()  # noqa: SIM905
)
_METHODS = _ACTING | _TRAINING
_LIBRARIES = ("envtools", "sb3_contrib", "stable_baselines3", "torch")
_PARTS = (nn.Module, nn.Parameter, Optimizer, Distribution)
_forward_hooks = attrgetter("_forward_pre_hooks", "_forward_hooks")
_backward_hooks = attrgetter("_backward_pre_hooks", "_backward_hooks")
_step_hooks = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_gradient_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class Watch:
    """Notes how a model is put together, and tells in microseconds whether it still is.

    The values of the weights do not count, since a learner's views follow them. A watch holds no
    reference to the model, so that dropping a model frees its replay buffer at once.

    Attributes:
        parameters: The policy's, and any tensor on the model itself, like SAC's `log_ent_coef`.
        optimizers: All that the model or its networks hold.
        optimized: The parameters that those hold.
        trains_alike: Tells whether all that an update depends on, beyond acting, is as it was. It
            is apart from `acts_alike`, which runs at every step and so must look at little. The
            state that an optimizer gets at its first step is a change too, and costs one rebuild.
    """

    def __init__(self, model: Any) -> None:
        self._modules = list(model.policy.modules())
        self._attributes = [vars(module) for module in self._modules]
        values = [value for table in (vars(model), *self._attributes) for value in table.values()]
        self.optimizers = _instances(values, Optimizer)
        groups = [group for each in self.optimizers for group in each.param_groups]
        self.optimized = [parameter for group in groups for parameter in group["params"]]
        self._distributions = _instances(values, Distribution)
        self.parameters = [*model.policy.parameters(), *_instances(vars(model).values(), Tensor)]
        self._names = [k for k, v in vars(model).items() if isinstance(v, (*_PARTS, Tensor))]
        self._names += ["device", "use_sde", "train", "predict"]
        self._values = list(map(vars(model).get, self._names))
        self._kind = type(model)
        # The classes whose methods a learner would not call. A user's own modules are not among
        # them, since they run through autograd just as they are.
        self._bypassed = {self._kind, *map(type, self._distributions + self.optimizers)}
        for kind in map(type, self._modules):
            if issubclass(kind, (BaseModel, MlpExtractor)) or _is_from_library(kind):
                self._bypassed.add(kind)
        try:
            self._acting = self._note_acting()
            self.trains_alike = self._note_training()
        except AttributeError as error:
            raise Unsupported(f"{error}: this torch is too new for envtools") from None

    def acts_alike(self, model: Any) -> bool:
        """Tell whether all that acting depends on is as it was."""
        return all(map(is_, map(vars(model).get, self._names), self._values)) and self._acting()

    def _note_acting(self) -> Callable[[], bool]:
        self._forward_hooks = [table for each in self._modules for table in _forward_hooks(each)]
        self._forward_hooks.append(torch_modules._global_forward_pre_hooks)
        self._forward_hooks.append(torch_modules._global_forward_hooks)
        tables = [*self._attributes, *map(vars, self._distributions)]
        tables += [module._modules for module in self._modules if type(module) is not nn.Linear]
        tables += [module._parameters for module in self._modules if module._parameters]
        return _snapshot(
            [(table, k) for table in tables for k, v in table.items() if isinstance(v, _PARTS)],
            (len, tables + self._forward_hooks),  # a method set on an instance makes `vars` longer
            (Tensor.data_ptr, self.parameters + list(self._modules[0].buffers())),
            (torch.is_autocast_enabled, ["cpu"]),
            self._methods(_ACTING),
        )

    def _note_training(self) -> Callable[[], bool]:
        home = importlib.import_module("torch.optim.optimizer")
        self._other_hooks = [
            *(table for each in self._modules for table in _backward_hooks(each)),
            *(table for each in self.optimizers for table in _step_hooks(each)),
            *(t for each in self.parameters for t in _gradient_hooks(each) if t is not None),
            torch_modules._global_backward_pre_hooks,
            torch_modules._global_backward_hooks,
            home._global_optimizer_pre_hooks,
            home._global_optimizer_post_hooks,
        ]
        tables = []
        others = []
        for each in self.optimizers:
            tables += [each.state, *each.state.values(), *each.param_groups]
            others += [each.param_groups, *(group["params"] for group in each.param_groups)]
        # A learner reads numbers, such as the learning rate, at each step. It only checks switches.
        entries = [
            (table, key)
            for table in tables
            for key, value in table.items()
            if isinstance(value, (Tensor, dict, list, bool)) or key == "momentum"
        ]
        entries += [(vars(each), k) for each in self.optimizers for k in ("state", "param_groups")]
        others += map(vars, self.optimizers)
        entries.append((vars(nn.utils), "clip_grad_norm_"))
        state = _instances((value for table in tables for value in table.values()), Tensor)
        return _snapshot(
            entries,
            (Tensor.data_ptr, state),  # sending a tensor to another process moves its memory
            (len, tables + others + self._other_hooks),
            (attrgetter("requires_grad"), self.parameters),
            (Tensor.is_contiguous, self.parameters),
            (_gradient_hooks, self.parameters),  # these are None until the first hook
            self._methods(_TRAINING),
        )

    def _methods(self, names: frozenset[str]) -> tuple[Any, ...]:
        """Return a reading for `_snapshot`, which changes when a class is patched."""
        kinds = self._bypassed
        # Any class has a `__call__`, which makes its instances, so that name is read on `Module`.
        pairs = [(kind, n) for kind in kinds for n in names - {"__call__"} if getattr(kind, n, 0)]
        pairs += [(base, n) for base in self._kind.__mro__ for n in names.intersection(vars(base))]
        return getattr, *zip(*pairs, (nn.Module, "__call__"), strict=True)

    def refuse_bypassed_code(self, model: Any) -> None:
        """Raise `Unsupported` if the direct path would leave out code that the user has added."""
        if any(self._forward_hooks + self._other_hooks):
            raise Unsupported("a module, a parameter or an optimizer has a hook: remove it")
        for each in (model, *self._modules, *self._distributions, *self.optimizers):
            if name := _replaced_method(each):
                raise Unsupported(f"{type(each).__name__}.{name} is replaced: restore the method")
        for kind in sorted(self._bypassed, key=str):
            refuse_changed_methods(kind)
        if not is_original(nn.utils.clip_grad_norm_, "clip_grad_norm_"):
            raise Unsupported("torch's clip_grad_norm_ is patched: undo the patch")


def _snapshot(entries: list[tuple[Any, Any]], *readings: tuple[Any, ...]) -> Callable[[], bool]:
    """Return a function that tells whether things are as they are now. Its loops all run in C.

    Args:
        entries: Pairs of a dict and a key. The key must keep the very same object, or stay absent.
        *readings: Arguments of `map`, whose results must stay equal.
    """
    tables, keys = zip(*entries, strict=True)
    values = list(map(dict.get, tables, keys))
    results = [(reading, list(map(*reading))) for reading in readings]

    def holds() -> bool:
        for reading, result in results:
            if list(map(*reading)) != result:
                return False
        return all(map(is_, map(dict.get, tables, keys), values))

    return holds


def _instances(values: Iterable[object], kind: type) -> list[Any]:
    return [value for value in values if isinstance(value, kind)]


def _is_from_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def _replaced_method(item: object) -> str | None:
    names = _METHODS.intersection(vars(item))
    return min((name for name in names if hasattr(type(item), name)), default=None)


def refuse_changed_methods(kind: type) -> None:
    """Raise `Unsupported` if a class overrides or patches a method that would not be called."""
    inherited: set[str] = set()  # a subclass may use one of the names for a method of its own
    for base in reversed(kind.__mro__[:-1]):
        for name in sorted(_METHODS.intersection(vars(base))):
            label, method = f"{base.__name__}.{name}", vars(base)[name]
            if _is_from_library(base):
                inherited.add(name)
                # `Module` keeps some functions under other names, and a placeholder of None.
                if method and not is_original(method, "" if base is nn.Module else label):
                    raise Unsupported(f"{label} is patched: undo the patch")
            elif name in inherited:
                raise Unsupported(f"{label} is overridden: inherit it, or use a callback")


def is_original(function: object, name: str) -> bool:
    """Tell whether a function, and all that it wraps, is a library's own of that name."""
    if not isinstance(function, FunctionType) or not function.__qualname__.endswith(name):
        return False
    # `functools.wraps` copies a function's names, but not its globals.
    if function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        return False
    wrapped = getattr(function, "__wrapped__", None)
    return wrapped is None or is_original(wrapped, name)


def runs_own_code(module: nn.Module) -> bool:
    """Tell whether calling a module may run a user's code: a class, a hook or a replaced method."""
    try:
        has_hooks = any(_forward_hooks(module))
    except AttributeError:
        return True
    return has_hooks or not _is_from_library(type(module)) or bool(_replaced_method(module))
