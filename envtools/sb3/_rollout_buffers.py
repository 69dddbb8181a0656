"""SB3's rollout buffers, made to leave the filler steps of a next-step env out of training."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from envtools._data import nest

_TRAINED_ON = ("observations", "actions", "values", "log_probs", "advantages", "returns")


class FillerAware(RolloutBuffer):
    """A buffer that is filled as SB3's is, and is then told which of its rows are real steps.

    SB3's own advantages need no change: a filler row and the row after it are both marked as
    episode starts, so nothing passes between filler and a real step.

    Attributes:
        expects_filler: The env has filler steps, so training without `valid` would be wrong.
        valid: `[T, N]`, once the rollout is complete.
    """

    expects_filler = False
    valid: np.ndarray | None = None

    def reset(self) -> None:
        super().reset()
        self.valid = None

    def real_rows(self) -> np.ndarray:
        """Return a mask of the real steps, `[N * T]`, in the order in which SB3 flattens rows."""
        if self.valid is not None:
            return self.valid.T.ravel()
        if self.expects_filler:
            raise ValueError(
                "a collect_rollouts of your own cannot leave out the filler steps of this "
                "next-step env; have it call super().collect_rollouts, or use envtools.make_vec"
            )
        return np.ones(self.buffer_size * self.n_envs, bool)


class RealRowsBuffer(FillerAware):
    """Gives shuffled minibatches of the real steps."""

    _trained_on: tuple[str, ...] = _TRAINED_ON

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        real = self.real_rows()
        if real.all():
            yield from super().get(batch_size)
            return
        if not self.generator_ready:
            for name in self._trained_on:
                flat = nest.apply(self.swap_and_flatten, getattr(self, name))
                setattr(self, name, nest.take(flat, np.flatnonzero(real)))
            self.generator_ready = True
        order = np.random.permutation(len(self.values))
        if len(order) == 1:
            order = order.repeat(2)  # the deviation of one advantage is NaN, and that of twins is 0
        size = batch_size or len(order)
        # Equal shares, so that the filler does not leave a last minibatch of a row or two.
        for part in np.array_split(order, max(1, round(len(order) / size))):
            yield self._get_samples(part)


class _DictBuffer(RealRowsBuffer, DictRolloutBuffer):
    pass


class _MaskableBuffer(RealRowsBuffer, MaskableRolloutBuffer):
    _trained_on = (*_TRAINED_ON, "action_masks")


class _MaskableDictBuffer(RealRowsBuffer, MaskableDictRolloutBuffer):
    _trained_on = (*_TRAINED_ON, "action_masks")


FILLER_AWARE: dict[type[RolloutBuffer], type[FillerAware]] = {
    RolloutBuffer: RealRowsBuffer,
    DictRolloutBuffer: _DictBuffer,
    MaskableRolloutBuffer: _MaskableBuffer,
    MaskableDictRolloutBuffer: _MaskableDictBuffer,
}
