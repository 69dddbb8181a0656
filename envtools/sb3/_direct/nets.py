"""A policy's modules as parts: functions on NumPy arrays that bring their own gradients.

Every part has the shape of `jax.vjp`:

    y, back = part(x)
    by_x = back(by_y, train=True)

`by_y` is the loss's gradient by `y`. With `train`, `back` also sets the gradient of each of the
part's `weights`, and without it leaves them alone. `to_input=False` says that nobody reads `by_x`,
which may then be None. `part.apply(x)` gives `y` alone. A part never changes `x` or `by_y`.

`Linear` layers and the usual activations run on NumPy views of torch's memory, which stays the only
copy. Any other module runs through autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from envtools._data import nest
from envtools._data.nest import Nest

Back: TypeAlias = Callable[..., Any]  # (by_y, train=True, to_input=True) -> by_x

# NumPy is the quicker to call. But above this many multiplications its BLAS starts threads, whatever
# `torch.set_num_threads` says, and on some CPUs it takes three times as long as torch's.
_SMALL_PRODUCT = 64**3


class Unsupported(Exception):
    """Why a model cannot take the direct path, and what to change."""


class Weight:
    """A parameter's memory, and room for its gradient.

    Attributes:
        value: A view of the parameter. It is stale once the parameter gets other memory.
        gradient: What the last `back` found. The optimizer shows it as `parameter.grad`.
        is_used: False if the last `back` did not reach this weight, which torch then passes over.
    """

    def __init__(self, parameter: Tensor) -> None:
        if parameter.dtype is not torch.float32 or not parameter.is_contiguous():
            raise Unsupported("a parameter is not contiguous float32: keep torch's default format")
        self.parameter = parameter
        self.value = parameter.detach().numpy()
        self.gradient = np.zeros_like(self.value)
        self.is_used = True


class Part(Protocol):
    weights: Sequence[Weight]

    def apply(self, x: Any) -> np.ndarray: ...

    def __call__(self, x: Any) -> tuple[np.ndarray, Back]: ...


def product(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Multiply two float32 matrices."""
    if len(a) * b.size <= _SMALL_PRODUCT:
        return a.dot(b, out)
    target = None if out is None else torch.from_numpy(out)
    return torch.mm(torch.from_numpy(a), torch.from_numpy(b), out=target).numpy()


class Linear:
    """`y = x W' + b`."""

    def __init__(self, layer: nn.Linear) -> None:
        self.weights = self._weight, self._bias = Weight(layer.weight), Weight(layer.bias)
        self._transposed = self._weight.value.T

    def apply(self, x: np.ndarray) -> np.ndarray:
        y = product(x, self._transposed)
        y += self._bias.value
        return y

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Back]:
        def back(by_y: np.ndarray, train: bool = True, to_input: bool = True) -> np.ndarray | None:
            if train:
                product(by_y.T, x, self._weight.gradient)
                np.add.reduce(by_y, axis=0, out=self._bias.gradient)
            return product(by_y, self._weight.value) if to_input else None

        return self.apply(x), back


def _elu(layer: nn.ELU, x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + layer.alpha * (np.exp(np.minimum(x, 0)) - 1)


def _leak(layer: nn.LeakyReLU, x: np.ndarray) -> np.ndarray:
    return np.float32(layer.negative_slope) * (x <= 0) + (x > 0)


# For each activation, y as a function of the layer and x, and dy/dx as one of the layer, x and y.
_ACTIVATIONS: dict[type, tuple[Callable[..., np.ndarray], Callable[..., np.ndarray]]] = {
    nn.Tanh: (lambda _, x: np.tanh(x), lambda _, x, y: 1 - y * y),
    nn.ReLU: (lambda _, x: np.maximum(x, 0), lambda _, x, y: y > 0),
    nn.ELU: (_elu, lambda layer, x, y: (np.minimum(y, 0) + layer.alpha) * (x <= 0) + (x > 0)),
    nn.LeakyReLU: (lambda layer, x: x * _leak(layer, x), lambda layer, x, y: _leak(layer, x)),
}


class Activation:
    """One of `_ACTIVATIONS`."""

    weights: Sequence[Weight] = ()

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._function, self._slope = _ACTIVATIONS[type(layer)]

    def apply(self, x: np.ndarray) -> np.ndarray:
        return self._function(self._layer, x)

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Back]:
        y = self.apply(x)
        return y, lambda by_y, train=True, to_input=True: by_y * self._slope(self._layer, x, y)


class Autograd:
    """Any module, through torch."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.weights = [Weight(each) for each in module.parameters() if each.requires_grad]

    def apply(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self._module(torch.tensor(x)).numpy()

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Back]:
        source = torch.from_numpy(x).requires_grad_()
        return self._traced(self._module(source.clone()), source)  # a module may work in place

    def _traced(self, y: Tensor, *sources: Tensor) -> tuple[np.ndarray, Back]:
        def back(by_y: np.ndarray, train: bool = True, to_input: bool = True) -> np.ndarray | None:
            weights = self.weights if train else ()
            wanted = [*(weight.parameter for weight in weights), *sources]
            found: Sequence[Any] = [None] * len(wanted)
            if wanted and y.requires_grad:
                by = torch.from_numpy(by_y)
                found = torch.autograd.grad(y, wanted, by, retain_graph=True, allow_unused=True)
            for weight, gradient in zip(weights, found, strict=False):
                weight.is_used = gradient is not None
                if weight.is_used:
                    weight.gradient[...] = gradient.numpy()
            return found[-1].numpy() if sources else None

        return y.detach().numpy(), back


class Features(Autograd):
    """A features extractor, from a batch of raw observations to `[B, features]`.

    Nothing lies before it, so its `back` gives None. One without `weights` needs no `back` at all.
    """

    def __init__(self, extractor: nn.Module, network: BaseModel) -> None:
        super().__init__(extractor)
        self._space = network.observation_space
        self._normalize_images = network.normalize_images
        parts = self._space.values() if isinstance(self._space, spaces.Dict) else [self._space]
        plain = (FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten)
        only_flattens = all(type(module) in plain for module in extractor.modules())
        self._is_flat = only_flattens and not any(map(is_image_space, parts))
        # Other code may depend on the order of memory, as `view` and dropout do.
        known = (*plain, NatureCNN, nn.Sequential, nn.Conv2d, nn.ReLU, nn.Linear)
        self._takes_any_order = all(type(module) in known for module in extractor.modules())

    def apply(self, obs: Nest) -> np.ndarray:
        if self._is_flat:
            return _flattened(obs, self._space)
        with torch.no_grad():
            return self._extract(obs).numpy()

    def __call__(self, obs: Nest) -> tuple[np.ndarray, Back]:
        if not self.weights:
            return self.apply(obs), lambda *args, **kwargs: None
        return self._traced(self._extract(obs))

    def _extract(self, obs: Nest) -> Tensor:
        tensors = nest.apply(_channels_last if self._takes_any_order else torch.as_tensor, obs)
        return self._module(preprocess_obs(tensors, self._space, self._normalize_images))


def _channels_last(array: np.ndarray) -> Tensor:
    """Give images the memory order in which torch's convolutions are quickest on the CPU."""
    tensor = torch.as_tensor(array)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _flattened(obs: Any, space: spaces.Space[Any]) -> np.ndarray:
    if type(space) is spaces.Box:
        return np.asarray(obs, np.float32).reshape(len(obs), -1)
    if isinstance(space, spaces.Dict):
        return np.hstack([_flattened(obs[key], part) for key, part in space.items()])
    encoded: Any = preprocess_obs(torch.as_tensor(obs), space)  # it refuses a choice out of range
    return encoded.numpy().reshape(len(obs), -1)


class Chain:
    """Modules in a row. A `Sequential` among them counts as its layers."""

    def __init__(self, *modules: nn.Module) -> None:
        self._parts = list(_parts_of(modules))
        self.weights = [weight for part in self._parts for weight in part.weights]

    def apply(self, x: np.ndarray) -> np.ndarray:
        for part in self._parts:
            x = part.apply(x)
        return x

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Back]:
        backs = []
        for part in self._parts:
            x, part_back = part(x)
            backs.append(part_back)

        def back(by_y: Any, train: bool = True, to_input: bool = True) -> Any:
            for i in reversed(range(len(backs))):
                by_y = backs[i](by_y, train, to_input or i > 0)
            return by_y

        return x, back


def _parts_of(modules: Iterable[Any]) -> Iterable[Part]:
    for module in modules:
        kind = type(module)
        if kind is nn.Sequential:
            yield from _parts_of(module)
        elif kind is nn.Linear and sum(p.requires_grad for p in module.parameters()) == 2:
            yield Linear(module)
        elif kind in _ACTIVATIONS:
            yield Activation(module)
        else:
            yield Autograd(module)
