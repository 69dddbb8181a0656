"""A policy's modules as parts: functions on NumPy arrays that bring their own gradients.

Every part has the shape of `jax.vjp`:

    y, back = part(x)
    by_x = back(by_y, train=True)

`by_y` is the loss's gradient by `y`. With `train`, `back` also sets the gradient of each of the
part's `weights`, and without it leaves them alone. `to_input=False` says that nobody reads `by_x`,
which may then be None. `part.apply(x)` gives `y` alone. A `Chain` never changes `x` or
`by_y`. Leave `x` and `y` as they are until `back` has run.

A `Linear` layer, with one of the usual activations, runs on NumPy views of torch's memory, which
stays the only copy. Any other module runs through autograd.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from envtools._data.nest import Nest
from envtools._jit import helper, kernel

Back: TypeAlias = Callable[..., Any]  # (by_y, train=True, to_input=True) -> by_x

# NumPy is the quicker to call. But from this many multiplications its BLAS starts threads, whatever
# `torch.set_num_threads` says, and on some CPUs it takes three times as long as torch's.
_SMALL_PRODUCT = 64**3
# An older NumPy starts them much sooner for a matrix times a vector.
_SMALL_VECTOR_PRODUCT = _SMALL_PRODUCT if np.lib.NumpyVersion(np.__version__) >= "2.2.0" else 9000
_LARGE_PRODUCT = 2**23  # from here it pays to look for columns of zeros, and to leave them out


class Unsupported(Exception):
    """Why a model cannot take the direct path, and what to change."""


def view_of(tensor: Tensor) -> np.ndarray:
    """Return a view of a tensor that kernels can read. It is stale once that gets other memory."""
    if tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise Unsupported("a parameter is not contiguous float32: keep torch's default format")
    return tensor.detach().numpy()


class Weight:
    """A parameter's memory, and room for its gradient.

    Attributes:
        value: A view of the parameter.
        gradient: What the last `back` found. Write into it, and never replace it.
        grad: The same memory as a tensor, which the optimizer shows as `parameter.grad`.
        is_used: False if the last `back` did not reach this weight, which torch then passes over.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.value = view_of(parameter)
        # NumPy owns this memory, since torch frees a tensor's own when it sends it to a process.
        self.gradient = np.zeros_like(self.value)
        self.grad = torch.from_numpy(self.gradient)
        self.is_used = True


def product(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Multiply two float32 matrices."""
    work = len(a) * b.size
    if work <= _SMALL_VECTOR_PRODUCT or (work <= _SMALL_PRODUCT and min(len(a), b.shape[1]) > 1):
        return a.dot(b, out)
    target = None if out is None else torch.from_numpy(out)
    return torch.mm(torch.from_numpy(a), torch.from_numpy(b), out=target).numpy()


# The kernels know four curves, each with a setting c. _LEAKY is `c z` below zero, _ELU is
# `c (exp(z) - 1)` there, and _CLIP holds z between -c and c. They find the slope from y alone,
# which a negative c rules out: such a layer goes through autograd.
_LEAKY, _CLIP, _ELU, _TANH = range(4)
_CURVES: dict[type, Callable[[Any], tuple[int, float]]] = {
    nn.Identity: lambda layer: (_LEAKY, 1.0),
    nn.ReLU: lambda layer: (_LEAKY, 0.0),
    nn.LeakyReLU: lambda layer: (_LEAKY, float(layer.negative_slope)),
    nn.ELU: lambda layer: (_ELU, float(layer.alpha)),
    nn.Hardtanh: lambda h: (_CLIP, float(h.max_val if h.min_val == -h.max_val else -1)),
    nn.Tanh: lambda layer: (_TANH, 0.0),
}


class _Dense:
    """`y = activation(z)`, where `z = x W' + b`. Its `back` overwrites `by_y`."""

    def __init__(self, layer: nn.Linear, activation: nn.Module) -> None:
        self.weights = self._weight, self._bias = Weight(layer.weight), Weight(layer.bias)
        self._transposed = self._weight.value.T
        self._curve = functools.partial(_CURVES[type(activation)], activation)
        self._is_relu = type(activation) is nn.ReLU

    def apply(self, x: np.ndarray) -> np.ndarray:
        y = product(x, self._transposed)
        _activate(y, self._bias.value, *self._curve())
        return y

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Back]:
        y = self.apply(x)

        def back(by_y: np.ndarray, train: bool, to_input: bool) -> np.ndarray | None:
            by_bias = self._bias.gradient if train else np.empty_like(self._bias.gradient)
            _through_activation(by_y, y, by_bias, *self._curve())
            # In training, half the ReLUs of a wide layer are often off for a whole batch.
            if self._is_relu and x.size * y.shape[1] >= _LARGE_PRODUCT:
                live = np.flatnonzero(y.max(axis=0))
                if len(live) < 0.75 * y.shape[1]:
                    by_live = by_y.take(live, axis=1, mode="clip")  # the quickest mode
                    if train:
                        self._weight.gradient.fill(0)
                        self._weight.gradient[live] = product(by_live.T, x)
                    return product(by_live, self._weight.value[live]) if to_input else None
            if train:
                product(by_y.T, x, self._weight.gradient)
            return product(by_y, self._weight.value) if to_input else None

        return y, back


@helper
def _expm1(x: Any) -> Any:
    """Return `exp(x) - 1` for `x <= 0`, as exactly as float32 allows.

    A loop over it runs on vector instructions, and so several times as fast as NumPy's `tanh`.
    It sums the series for `x / 16`, and doubles that four times: `e(2r) = e(r) (e(r) + 2)`.
    """
    real, one = np.float32, np.float32(1)
    r = (real(-20) if x < real(-20) else x) * real(1 / 16)  # a NaN stays one
    tail = real(1 / 24) + r * (real(1 / 120) + r * real(1 / 720))
    e = r + r * r * (real(1 / 2) + r * (real(1 / 6) + r * tail))
    for _ in range(4):
        e += e * (e + one)
    return e


@kernel
def _activate(y: np.ndarray, bias: np.ndarray, curve: int, setting: float) -> None:
    """Turn `x W'` into `y`, in place."""
    zero, two, c = np.float32(0), np.float32(2), np.float32(setting)
    for i in range(len(y)):
        if curve < _ELU:
            for j in range(len(bias)):
                z = y[i, j] + bias[j]
                clipped = np.copysign(c, z) if abs(z) > c else z
                y[i, j] = clipped if curve == _CLIP else (z if z > zero else c * z)
        elif curve == _ELU:
            for j in range(len(bias)):
                z = y[i, j] + bias[j]
                y[i, j] = z if z > zero else c * _expm1(-abs(z))
        else:
            for j in range(len(bias)):
                z = y[i, j] + bias[j]
                e = _expm1(-two * abs(z))
                y[i, j] = np.copysign(e / (e + two), z)


@kernel
def _through_activation(
    by_y: np.ndarray, y: np.ndarray, by_bias: np.ndarray, curve: int, setting: float
) -> None:
    """Turn `by_y` into `by_z`, in place, and sum its rows into `by_bias`."""
    zero, one, c = np.float32(0), np.float32(1), np.float32(setting)
    for j in range(len(by_bias)):
        by_bias[j] = zero
    for i in range(len(y)):
        for j in range(len(by_bias)):
            value = y[i, j]
            if curve == _TANH:
                slope = one - value * value
            elif curve == _CLIP:
                slope = one if abs(value) < c else zero
            else:
                slope = one if value > zero else (value + c if curve == _ELU else c)
            by_y[i, j] *= slope
            by_bias[j] += by_y[i, j]


class _Autograd:
    """Any module, through torch."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.weights = [Weight(each) for each in module.parameters() if each.requires_grad]

    def apply(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self._module(torch.from_numpy(x.copy())).numpy()  # a module may work in place

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Back]:
        source = torch.from_numpy(x).requires_grad_()
        return self._traced(self._module(source.clone()), source)

    def _traced(self, y: Tensor, *sources: Tensor) -> tuple[np.ndarray, Back]:
        def back(by_y: np.ndarray, train: bool = True, to_input: bool = True) -> np.ndarray | None:
            weights = self.weights if train else ()
            wanted = [*(weight.parameter for weight in weights), *sources]
            found: Sequence[Any] = [None] * len(wanted)
            # `y` may depend on no weight. But with autograd off, let torch raise as on stock.
            if wanted and (y.requires_grad or not torch.is_grad_enabled()):
                by = torch.from_numpy(by_y)
                found = torch.autograd.grad(
                    y, wanted, by, retain_graph=bool(sources), allow_unused=True
                )
            for weight, gradient in zip(weights, found, strict=False):
                weight.is_used = gradient is not None
                if weight.is_used:
                    weight.gradient[...] = gradient.numpy()
            return found[-1].contiguous().numpy() if sources else None

        return y.detach().numpy(), back


class Features(_Autograd):
    """A features extractor, from a batch of raw observations to `[B, features]`.

    Nothing lies before it, so its `back` gives None, and serves once. One without `weights` needs
    no `back` at all.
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
            return self._module(self._input(obs, self._space, reorder=False)).numpy()

    def __call__(self, obs: Nest) -> tuple[np.ndarray, Back]:
        if not self.weights:
            return self.apply(obs), lambda *args, **kwargs: None
        return self._traced(self._module(self._input(obs, self._space, self._takes_any_order)))

    def _input(self, obs: Any, space: spaces.Space[Any], reorder: bool) -> Any:
        """Preprocess as SB3 does. With `reorder`, an image's channels come last in memory.

        That speeds up the gradients of convolutions, but does not pay for a forward pass alone.
        """
        if isinstance(space, spaces.Dict):
            return {key: self._input(part, space[key], reorder) for key, part in obs.items()}
        tensor = torch.as_tensor(obs)
        if not (self._normalize_images and is_image_space(space)):
            return preprocess_obs(tensor, space, normalize_images=False)
        order = torch.channels_last if reorder else torch.preserve_format
        return tensor.to(torch.float32, memory_format=order, copy=True).div_(255)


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
        self._parts = list(_parts_of(list(_layers_of(modules))))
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
            # The parts overwrite it, and their kernels trust its shape.
            by_y = np.array(by_y, np.float32, order="C").reshape(x.shape)
            for i in reversed(range(len(backs))):
                by_y = backs[i](by_y, train, to_input or i > 0)
            return by_y

        return x, back


class Network:
    """The features extractor of one of SB3's networks, and a chain of its layers after that."""

    def __init__(self, network: Any, layers: nn.Module) -> None:
        self._features = Features(network.features_extractor, network)
        self._chain = Chain(layers)
        self.weights = [*self._features.weights, *self._chain.weights]

    def apply(self, obs: Nest) -> np.ndarray:
        return self._chain.apply(self._features.apply(obs))

    def __call__(self, obs: Nest) -> tuple[np.ndarray, Back]:
        """Give the output, and a `back(by_y)` that only sets the gradients of `weights`."""
        features, features_back = self._features(obs)
        y, chain_back = self._chain(features)
        to_input = bool(self._features.weights)
        return y, lambda by_y: features_back(chain_back(by_y, to_input=to_input))


def mode_setter(policy: BaseModel, *networks: nn.Module) -> Callable[[bool], None]:
    """Return a quick `policy.set_training_mode`, given the networks that this method reaches.

    The policy's own takes as long as a small update. All it does is set each module's flag, unless
    a module has a `train` of its own.
    """
    modules = [module for network in networks for module in network.modules()]
    if any(type(module).train is not nn.Module.train for module in modules):
        return policy.set_training_mode
    tables = [vars(module) for module in (policy, *modules)]

    def set_training_mode(mode: bool) -> None:
        for attributes in tables:
            attributes["training"] = mode

    return set_training_mode


def _layers_of(modules: Iterable[Any]) -> Iterator[nn.Module]:
    for module in modules:
        yield from _layers_of(module) if type(module) is nn.Sequential else [module]


def _parts_of(layers: list[Any]) -> Iterator[_Dense | _Autograd]:
    """Join each `Linear` to its activation, and all that lies between them into one traced call."""
    while layers:
        if _is_plain_linear(layers[0]):
            linear = layers.pop(0)
            curve = _CURVES.get(type(layers[0])) if layers else None
            joins = curve is not None and curve(layers[0])[1] >= 0
            yield _Dense(linear, layers.pop(0) if joins else nn.Identity())
        else:
            others = list(itertools.takewhile(lambda layer: not _is_plain_linear(layer), layers))
            del layers[: len(others)]
            yield _Autograd(nn.Sequential(*others))


def _is_plain_linear(layer: nn.Module) -> bool:
    """Whether it is a `Linear` whose weight and bias both learn."""
    return type(layer) is nn.Linear and sum(p.requires_grad for p in layer.parameters()) == 2
