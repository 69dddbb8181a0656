"""`Transitions`: a flat batch of n-step windows."""

import dataclasses
from typing import Any

from envtools._data import nest, pickling
from envtools._data.nest import Nest


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Transitions:
    """`B` windows of one to `n` steps. The target is always `reward + discount * V(next_obs)`.

    Attributes:
        obs: `[B, ...]`, the observation at the window's first step.
        action: `[B, ...]`, the action taken there.
        reward: `[B]` float32, the discounted sum of the window's rewards.
        discount: `[B]` float32, `gamma**num_steps`, or 0 if the window ended by termination.
        next_obs: `[B, ...]`, the observation after the window's last step.
        num_steps: `[B]` int64, how many rewards were summed.
        extras: A dict of `[B, ...]`, from the window's first step.
        index: `[B]` int64, for `update_priorities`. None unless sampled from a `ReplayBuffer`.
        weight: `[B]` float32, the importance weights of such a sample.
    """

    obs: Nest
    action: Nest
    reward: Any
    discount: Any
    next_obs: Nest
    num_steps: Any
    extras: dict[str, Nest]
    index: Any = None
    weight: Any = None

    def __len__(self) -> int:
        """The number of windows, `B`."""
        return len(self.reward)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as a dict, for `jax.jit` and `torch.compile`."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __repr__(self) -> str:
        extras = f", extras={list(self.extras)}" if self.extras else ""
        obs, action = nest.describe(self.obs, 1), nest.describe(self.action, 1)
        return f"Transitions(len={len(self)}, obs={obs}, action={action}{extras})"

    def __getstate__(self) -> dict[str, Any]:
        return pickling.dump_fields(self)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        pickling.load_fields(self, saved)
