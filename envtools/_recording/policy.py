"""Calling a policy: its outputs, and its recurrent state across episodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envtools._data import arrays, checks, nest
from envtools._data.nest import Nest
from envtools._data.spec import owned_nest, spec_of


@dataclasses.dataclass
class PolicyOutput:
    """What a policy returns when it has more than actions. Arrays and tensors both work.

    Attributes:
        action: The batch of actions.
        extras: A dict of `[N, ...]` values to record, such as log-probabilities.
        state: The recurrent state after this step, `[N, ...]`.
    """

    action: Any
    extras: Mapping[str, Any] | None = None
    state: Any = None


def random_policy(env: VectorEnv, seed: int | None) -> Callable[..., Any]:
    """Sample from a private copy of the action space, apart from the env's own random numbers."""
    space = deepcopy(env.action_space)
    space.seed(int(np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(1)[0]))
    return lambda obs: space.sample()


class RecurrentState:
    """The state of every lane, held as arrays and handed out in `initial_state`'s library."""

    def __init__(self, initial_state: Any, num_lanes: int) -> None:
        for name, leaf in nest.named_leaves(initial_state, "initial_state"):
            if isinstance(leaf, list) and any(getattr(item, "ndim", 0) for item in leaf):
                raise TypeError(
                    f"{name} must be an array, or a tuple or dict of arrays, "
                    f"got the list {checks.brief(leaf)}"
                )
        self._model = initial_state
        self._initial = owned_nest("initial_state", initial_state, ())
        self._state = nest.apply(lambda x: np.repeat(x[None], num_lanes, axis=0), self._initial)
        self._spec = spec_of("the policy's state", self._state, (num_lanes,))

    def entering(self, reset: np.ndarray) -> Nest:
        """Return the state for this step, after setting back the lanes that begin an episode."""
        if reset.any():
            nest.put(self._state, reset, self._initial)
        return self._state

    def for_policy(self) -> Nest:
        """Return a copy, which the policy may change in place."""
        return nest.apply(self._handed_out, self._state, self._model)

    @staticmethod
    def _handed_out(leaf: np.ndarray, model: Any) -> Any:
        result = arrays.like(leaf.copy(), model)
        return result.to(model.dtype) if arrays.is_tensor(model) else result

    def checked(self, state: Any) -> Nest:
        """Return a copy of the state that the policy gave back."""
        if state is None:
            raise ValueError(
                "initial_state was given, so the policy must return PolicyOutput(action, state=...)"
            )
        return self._spec.copy(state)

    def advance(self, state: Nest) -> None:
        self._state = state
