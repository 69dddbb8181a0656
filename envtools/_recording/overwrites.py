"""Noticing final observations that a same-step reset has overwritten."""

from __future__ import annotations

import warnings

from envtools._data import arrays, nest
from envtools._data.nest import Nest


class OverwriteWatch:
    """Warns if the final observations seem to have been overwritten by the reset.

    That happens when an env reuses its array, and the true value is gone by then. A leaf is
    cleared for good by one final observation that differs from the reset one.

    Attributes:
        suspects: The leaves that are still watched. A scalar cannot be overwritten.
    """

    def __init__(self, batch: Nest) -> None:
        self.suspects = {i for i, leaf in enumerate(nest.leaves(batch)) if leaf.ndim > 1}

    def check(self, before: Nest, final: Nest, after: Nest) -> None:
        """Compare final observations with the ones before them, and the first ones after."""
        triples = zip(nest.leaves(before), nest.leaves(final), nest.leaves(after), strict=True)
        for i, (old, last, new) in enumerate(triples):
            if i not in self.suspects:
                continue
            if arrays.differs(last, new, 1).any():
                self.suspects.discard(i)
            elif arrays.differs(last, old, 1).any():
                self.suspects.clear()
                warnings.warn(
                    "a final observation equals the first one of the next episode. If the env "
                    "reuses its observation array, Gymnasium's same-step mode has overwritten the "
                    "true one: use envtools.make_vec, or return a copy from the env",
                    RuntimeWarning,
                    stacklevel=5,
                )
