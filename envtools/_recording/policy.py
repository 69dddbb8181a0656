"""Calling a policy: its outputs, and its recurrent state across episodes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from numpy.typing import ArrayLike

from envtools._data import arrays, checks, nest
from envtools._data.nest import Nest
from envtools._data.saving import StablePickle
from envtools._data.spec import owned_nest, spec_of
from envtools._envs.spaces import MASK_KEY, MaskLayout, is_maskable, leaf_spaces

# Arrays or tensors, alone or in dicts and tuples, as a user may hand them in.
Arrays: TypeAlias = ArrayLike | Mapping[str, Any] | Sequence[Any]


@dataclasses.dataclass
class PolicyOutput(StablePickle):
    """What a policy returns when it has more than actions. Arrays and tensors both work.

    Attributes:
        action: The batch of actions.
        extras: A dict of `[N, ...]` values to record, such as log-probabilities.
        state: The recurrent state after this step, `[N, ...]`.
    """

    action: Arrays
    extras: Mapping[str, object] | None = None
    state: Arrays | None = None


# The arguments are `Any` so that a policy can declare the types of its own observations and state.
Policy: TypeAlias = Callable[[Any], Arrays | PolicyOutput]
RecurrentPolicy: TypeAlias = Callable[[Any, Any], PolicyOutput]


class RandomPolicy:
    """Samples from a private copy of the action space, apart from the env's random numbers.

    Where there is an `obs["action_mask"]`, it draws only what that allows.
    """

    def __init__(self, env: VectorEnv, seed: int | None) -> None:
        self._space = deepcopy(env.action_space)
        self._mask_layout = None
        observed = env.single_observation_space
        has_mask = isinstance(observed, spaces.Dict) and MASK_KEY in observed.spaces
        if has_mask and is_maskable(env.single_action_space):
            self._mask_layout = MaskLayout(env.single_action_space)
            # A MultiBinary's int8 stand for booleans, and not for Gymnasium's 0, 1 and 2.
            leaves = leaf_spaces(observed[MASK_KEY])  # type: ignore[index]
            self._is_binary = all(isinstance(leaf, spaces.MultiBinary) for leaf in leaves)
        self._seed = seed
        self._process: int | None = None

    def __call__(self, obs: Any) -> Arrays:
        # Without a seed, each forked process draws actions of its own.
        if self._process is None or (self._seed is None and self._process != os.getpid()):
            seeds = np.random.SeedSequence(self._seed, spawn_key=(1,))
            self._space.seed(int(seeds.generate_state(1)[0]))
            self._process = os.getpid()
        if self._mask_layout is None:
            return self._space.sample()
        masks = nest.apply(np.bool_, obs[MASK_KEY]) if self._is_binary else obs[MASK_KEY]
        return self._mask_layout.sample(self._mask_layout.allowed(masks), self._space)


class RecurrentState:
    """The state of every lane, held as arrays and handed out in `initial_state`'s library.

    Attributes:
        current: `[N, ...]`, the state that the coming step is given. Replace it only once the
            step has been recorded, so that a step that fails leaves it as it was.
        spec: Checks and copies the state that the policy gives back.
    """

    def __init__(self, initial_state: Arrays, num_lanes: int) -> None:
        for name, leaf in nest.named_leaves(initial_state, "initial_state"):
            if isinstance(leaf, list) and any(getattr(item, "ndim", 0) for item in leaf):
                raise TypeError(
                    f"{name} must be an array, or a tuple or dict of arrays, "
                    f"got the list {checks.brief(leaf)}"
                )
        self._model = initial_state
        initial = owned_nest("initial_state", initial_state, ())
        self._initial_spec = spec_of("initial_state", initial, ())
        self.current = nest.apply(lambda x: np.repeat(x[None], num_lanes, axis=0), initial)
        self.spec = spec_of("the policy's state", self.current, (num_lanes,))

    def for_policy(self, episode_starts: np.ndarray) -> Nest:
        """Set back the lanes that begin an episode, and return a copy for the policy to change."""
        if episode_starts.any():  # read anew, as an optimizer may have changed it
            nest.put(self.current, episode_starts, self._initial_spec.convert(self._model))
        return nest.apply(_copy_like, self.current, self._model)


def _copy_like(leaf: np.ndarray, model: Any) -> Any:
    result = arrays.like(leaf.copy(), model)
    return result.to(model.dtype) if arrays.is_tensor(model) else result  # NumPy has no bfloat16
