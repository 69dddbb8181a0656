"""A mean and a variance that do not depend on how the data was cut into batches."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from envtools._data.state import StateDict

_EPSILON = 1e-8  # added to the variance, as Gymnasium and SB3 do


@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """The statistics of `count` items, in float64 arrays of one item's shape."""

    count: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, name: str, batch: np.ndarray) -> Moments:
        """Measure `[B, ...]` numbers. One NaN would spoil the statistics for good, so it raises."""
        values = batch.astype(np.float64, copy=False)
        with np.errstate(all="ignore"):
            mean = values.mean(axis=0)
            variance = values.var(axis=0)
        if not np.isfinite(variance).all():
            worst = values.flat[np.abs(values).argmax()]
            raise ValueError(f"{name} must hold finite numbers to be normalised, got {worst}")
        return cls(len(values), np.asarray(mean), np.asarray(variance))

    def merged(self, earlier: Moments | None) -> Moments:
        """Return the statistics of both sets of items."""
        if earlier is None:
            return self
        count = self.count + earlier.count
        share = self.count / count
        shift = self.mean - earlier.mean
        within = share * self.variance + (1 - share) * earlier.variance
        between = share * (1 - share) * shift**2
        return Moments(
            count, np.asarray(earlier.mean + share * shift), np.asarray(within + between)
        )

    @functools.cached_property
    def std(self) -> np.ndarray:
        return np.asarray(np.sqrt(self.variance + _EPSILON))

    def to_plain(self) -> StateDict:
        return {"count": self.count, "mean": self.mean.tolist(), "variance": self.variance.tolist()}

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> Moments:
        mean = np.array(saved["mean"], np.float64)
        variance = np.array(saved["variance"], np.float64).reshape(mean.shape)
        if not (
            saved["count"] > 0 and np.isfinite(mean + variance).all() and (variance >= 0).all()
        ):
            raise ValueError("a mean, variance or count is out of range")
        return cls(int(saved["count"]), mean, variance)
