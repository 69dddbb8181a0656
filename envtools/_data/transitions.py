"""`Transitions`: a flat batch of n-step windows."""

import dataclasses
from typing import Any, Generic

from envtools._data import nest
from envtools._data.arrays import Array
from envtools._data.saving import StablePickle, check_version

_PICKLE_VERSION = 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Transitions(StablePickle, Generic[Array]):
    """`B` windows of one to `n` steps. The target is always `reward + discount * V(next_obs)`.

    For `[B, Q]` values, the target is `reward[:, None] + discount[:, None] * next_value`. Extras
    are not summed, so for a vector reward over several steps, use `returns.transitions`.

    A termination has a `discount` of 0, and 0 times infinity is NaN. So keep `V` finite there:
    hide illegal actions with -1e9, and not with `-inf`, as a final state may allow none.

    To a type checker, plain `Transitions` hold NumPy arrays, and `to_torch` gives
    `Transitions[torch.Tensor]`. The types of `obs` and `action` depend on the env's spaces.

    They pickle as a dict of the fields with a format version, which later releases keep reading.

    Attributes:
        obs: `[B, ...]`, the observation at the window's first step.
        action: `[B, ...]`, the action taken there.
        reward: `[B]` float32, the discounted sum of the window's rewards.
        discount: `[B]` float32, `gamma**num_steps`, or 0 if the window ended by termination.
        next_obs: `[B, ...]`, the observation after the window's last step.
        num_steps: `[B]` int64, how many rewards were summed.
        extras: A dict of `[B, ...]`, from the window's first step.
        index: `[B]` int64, for `update_priorities`. None from an `NStepBuffer`.
        weight: `[B]` float32, importance weights, which are 1 without priorities. None likewise.
    """

    obs: Any
    action: Any
    reward: Array
    discount: Array
    next_obs: Any
    num_steps: Array
    extras: dict[str, Any]
    # `| Any` admits None, without making each user of a sample rule that out.
    index: Array | Any = None
    weight: Array | Any = None

    def __len__(self) -> int:
        """The number of windows, `B`."""
        return len(self.reward)  # type: ignore[arg-type]

    def as_dict(self) -> dict[str, Any]:
        """Give the fields in a form that `jax.jit` and `torch.compile` take.

        Returns:
            A dict of `[B, ...]`, with `index` and `weight` only if they are set.
        """
        return {name: value for name, value in vars(self).items() if value is not None}

    def __repr__(self) -> str:
        text = f"Transitions(len={len(self)}, obs={nest.describe(self.obs, 1)}"
        text += f", action={nest.describe(self.action, 1)}"
        if self.extras:
            text += f", extras={list(self.extras)}"
        return text + ")"

    def __getstate__(self) -> dict[str, Any]:
        """The pickle is a dict of the fields, and a version."""
        return {"version": _PICKLE_VERSION, **vars(self)}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        check_version("this pickle of Transitions", saved["version"], _PICKLE_VERSION)
        vars(self).update({field.name: saved.get(field.name) for field in dataclasses.fields(self)})
