"""A chain of torch's `Linear`, `Tanh` and `ReLU` layers, with its gradient written out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

from envtools._data.nest import Nest

# What SB3's `FlattenExtractor` and `CombinedExtractor` make of observations.


def features_of(obs: Nest, space: spaces.Space[Any]) -> np.ndarray:
    """Turn a batch of observations that are not images into `[B, features]` float32."""
    if type(space) is spaces.Box:
        return np.asarray(obs, np.float32).reshape(len(obs), -1)
    if isinstance(space, spaces.Dict):
        assert isinstance(obs, Mapping)
        return np.hstack([features_of(obs[key], part) for key, part in space.items()])
    encoded = preprocess_obs(torch.as_tensor(obs), space)  # which refuses a choice out of range
    assert isinstance(encoded, torch.Tensor)
    return encoded.numpy().reshape(len(obs), -1)


LAYER_TYPES = (nn.Linear, nn.Tanh, nn.ReLU)


def values_of(parameter: Tensor) -> np.ndarray:
    """View a parameter's memory."""
    return parameter.detach().numpy()


def gradient_of(parameter: Tensor) -> np.ndarray:
    """View the memory of a parameter's `grad`, which it is given if it has none."""
    gradient = parameter.grad
    if gradient is None:
        gradient = parameter.grad = parameter.new_zeros(parameter.shape)
    return gradient.numpy()


class Mlp:
    """Runs layers on views of their parameters, which stay the only copy.

    A view is stale once a parameter gets other memory, as by `model.to(...)`, so keep one of these
    only while that is known not to have happened.
    """

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._layers = [_LAYERS[type(layer)](layer) for layer in layers]
        self._values: list[np.ndarray] = []  # each layer's input, and then the last one's output

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Map `[B, inputs]` float32 to `[B, outputs]`, and keep what `backward` needs."""
        self._values = [x]
        for layer in self._layers:
            x = layer.forward(x)
            self._values.append(x)
        return x

    def backward(self, gradient: np.ndarray) -> None:
        """Set each parameter's `grad`, given the loss's gradient by the last call's result."""
        for i in reversed(range(len(self._layers))):
            layer = self._layers[i]
            layer.set_gradients(self._values[i], gradient)
            if i > 0:
                gradient = layer.backward(self._values[i + 1], gradient)

    def forget_gradients(self) -> None:
        """Look each parameter's `grad` up again, as it may have been replaced."""
        for layer in self._layers:
            layer.gradients = None


class _Layer:
    gradients: tuple[np.ndarray, ...] | None = None  # acting needs none

    def __init__(self, module: nn.Module) -> None:
        pass

    def forward(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def backward(self, output: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Turn the gradient by this layer's output into that by its input."""
        raise NotImplementedError

    def set_gradients(self, x: np.ndarray, gradient: np.ndarray) -> None:
        pass


class _Linear(_Layer):
    def __init__(self, module: nn.Linear) -> None:
        self._parameters = module.weight, module.bias
        self._weight = values_of(module.weight)
        self._transposed = self._weight.T
        self._bias = values_of(module.bias)

    def forward(self, x: np.ndarray) -> np.ndarray:
        output = x.dot(self._transposed)
        output += self._bias
        return output

    def backward(self, output: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient.dot(self._weight)

    def set_gradients(self, x: np.ndarray, gradient: np.ndarray) -> None:
        if self.gradients is None:
            self.gradients = tuple(map(gradient_of, self._parameters))
        by_weight, by_bias = self.gradients
        np.dot(gradient.T, x, out=by_weight)
        np.add.reduce(gradient, axis=0, out=by_bias)


class _Tanh(_Layer):
    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def backward(self, output: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient * (1 - output * output)


class _ReLU(_Layer):
    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    def backward(self, output: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient * (output > 0)


_LAYERS: dict[type, type[_Layer]] = {nn.Linear: _Linear, nn.Tanh: _Tanh, nn.ReLU: _ReLU}
