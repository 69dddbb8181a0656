"""Reading the final observations that a same-step vector env puts into its info."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envtools._data import arrays, nest
from envtools._data.nest import Nest
from envtools._recording.spaces import space_spec


class FinalObservations:
    """Copies the final observations of the lanes that ended, in the space's dtypes."""

    def __init__(self, space: spaces.Space[Any], num_lanes: int) -> None:
        self._one = space_spec("info['final_obs']", space, ())
        self._dense = space_spec("info['final_obs']", space, (num_lanes,))

    def read(self, info: Any, lanes: np.ndarray) -> Nest:
        if isinstance(info, (dict, Mapping)):
            finals = info.get("final_obs")
        else:
            finals = [item.get("final_obs") for item in info]
        if isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype.hasobject):
            result = self._one.zeros(len(lanes))
            for i, lane in enumerate(lanes.tolist()):
                if finals[lane] is None:
                    raise _missing(lane)
                self._one.write(result, i, finals[lane])
            return result
        if finals is None:
            raise _missing(lanes[0])
        # A whole batch, as from ALE. The rows of the lanes that go on hold junk.
        return nest.take(self._dense.convert(finals), lanes)


def _missing(lane: int) -> ValueError:
    return ValueError(
        f"an episode ended in lane {lane} of a same-step env, but info['final_obs'] has nothing "
        "for it; if the env resets on the next step, pass autoreset_mode=AutoresetMode.NEXT_STEP"
    )


class OverwriteWatch:
    """Warns if Gymnasium's final observations seem to have been overwritten by the reset.

    That happens when an env reuses its array, and the true value is gone by then. A leaf is
    cleared for good by one final observation that differs from the reset one.
    """

    def __init__(self, sample: Nest) -> None:
        self.suspects = {i for i, leaf in enumerate(nest.leaves(sample)) if leaf.ndim > 1}

    def check(self, before: Nest, final: Nest, after: Nest) -> None:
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
