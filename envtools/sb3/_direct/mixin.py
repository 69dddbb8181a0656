"""The mixin that holds a model's learner."""

from __future__ import annotations

from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm

from envtools._data import checks
from envtools.sb3._direct.build import build
from envtools.sb3._direct.nets import Unsupported


class UpdatePath(NamedTuple):
    """How a model acts and trains."""

    direct: bool
    reason: str


class DirectMixin(BaseAlgorithm):
    """Gives an algorithm `direct=`, `update_path` and the direct `train`."""

    direct: bool = True
    _held: Any = None

    def __init__(self, *args: Any, direct: bool = True, **kwargs: Any) -> None:
        self.direct = checks.flag("direct", direct)
        super().__init__(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_held"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_held"}

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Do as SB3 does."""
        self._held = None
        super().set_parameters(*args, **kwargs)

    def update_path(self) -> UpdatePath:
        """Say whether the model takes the direct path, and why."""
        if not self.direct:
            return UpdatePath(False, "direct is False")
        try:
            self._held = self._held or build(self)
        except Unsupported as obstacle:
            return UpdatePath(False, str(obstacle))
        return UpdatePath(True, "the model is supported")

    def _learner(self) -> Any:
        """Return the current learner, or None if the model takes SB3's own code."""
        return self._held if self.update_path().direct else None

    def train(self, *args: Any, **kwargs: Any) -> None:
        """Do as SB3 does."""
        if learner := self._learner():
            learner.update(*args, **kwargs)
        else:
            super().train(*args, **kwargs)  # type: ignore[misc]
