"""Subclasses of SB3's rollout buffers, which change only the minibatches.

All of them leave the filler steps of a next-step env out of training. The recurrent ones also do
without padding, and may hold action masks.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples, RNNStates
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from envtools._data import nest
from envtools.torch._fused import Pieces

KEEPS_FILLER_IN = (
    "cannot leave out the filler steps of this next-step env; drop it, or use envtools.make_vec"
)
_TRAINED_ON = ("observations", "actions", "values", "log_probs", "advantages", "returns")


def rebuilt(buffer: Any, kind: type[RolloutBuffer]) -> RolloutBuffer:
    """Return an empty buffer of a subclass, with the settings of one that SB3 has built."""
    names = ["buffer_size", "observation_space", "action_space", "device", "gae_lambda", "gamma"]
    names += ["n_envs", "hidden_state_shape"]  # only a recurrent buffer has the last
    return kind(**{name: getattr(buffer, name) for name in names if hasattr(buffer, name)})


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
            raise ValueError(f"a collect_rollouts of your own, without super(), {KEEPS_FILLER_IN}")
        return np.ones(self.buffer_size * self.n_envs, bool)


class RealRowsBuffer(FillerAware):
    """Gives shuffled minibatches of the real steps."""

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        real = self.real_rows()
        if real.all():
            yield from super().get(batch_size)
            return
        if not self.generator_ready:
            for name in vars(self).keys() & {*_TRAINED_ON, "action_masks"}:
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
    """The same for Dict observations."""


class _MaskableBuffer(RealRowsBuffer, MaskableRolloutBuffer):
    """The same, with action masks."""


class _MaskableDictBuffer(RealRowsBuffer, MaskableDictRolloutBuffer):
    """The same, with both."""


FILLER_AWARE: dict[type[RolloutBuffer], type[FillerAware]] = {
    RolloutBuffer: RealRowsBuffer,
    DictRolloutBuffer: _DictBuffer,
    MaskableRolloutBuffer: _MaskableBuffer,
    MaskableDictRolloutBuffer: _MaskableDictBuffer,
}


class PieceStates(tuple[torch.Tensor, ...]):
    """The hidden and cell states at the start of each piece, with the pieces themselves.

    A policy hands its states on untouched, so the layout can travel with them.
    """

    pieces: Pieces


class MaskedStates(RNNStates):
    """A minibatch's LSTM states, with its masks.

    sb3-contrib's `train` has no place for masks, but hands the states to the policy untouched.
    """

    action_masks: torch.Tensor


class Unpadded(FillerAware):
    """Gives each minibatch as its real rows alone, cut into pieces at episode starts.

    The minibatches hold the same rows as sb3-contrib's, and start from the same stored states.

    Attributes:
        padded: Give sb3-contrib's own minibatches instead.
        action_masks: `[T, N, width]` as in `MaskablePPO`'s buffer, or None for a rollout without.
    """

    padded = True
    action_masks: Any = None

    def add(self, *args: Any, action_masks: np.ndarray | None = None, **kwargs: Any) -> None:
        if action_masks is None:
            self.action_masks = None
        else:
            if self.pos == 0:
                self.action_masks = np.ones((self.buffer_size, *action_masks.shape), np.float32)
            self.action_masks[self.pos] = action_masks
        super().add(*args, **kwargs)

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        return (batch for batch in super().get(batch_size) if batch is not None)

    def _get_samples(self, rows: np.ndarray, new_env: Any = None, env: Any = None) -> Any:  # type: ignore[override]
        """Return the minibatch of these rows of the flattened buffer, or None if all are filler."""
        if self.padded:
            return self._with_masks(super()._get_samples(rows, new_env), rows)
        rows = rows[self.real_rows()[rows]]
        if not len(rows):
            return None
        if len(rows) == 1:
            rows = rows.repeat(2)  # the deviation of one advantage is NaN, and that of twins is 0

        # A piece begins with an episode, with an env's rows, or after a gap that filler has left.
        resets = self.episode_starts[rows, 0]
        starts = (resets > 0) | (new_env[rows, 0] > 0) | (np.diff(rows, prepend=-2) != 1)
        pieces = Pieces(starts, self.device)
        # The buffer holds states as they were before an episode's start cleared them.
        keep = 1 - resets[pieces.first, None, None]

        def first_states(*names: str) -> PieceStates:
            stored = (getattr(self, name)[rows[pieces.first]] for name in names)
            states = PieceStates(self.to_torch(state * keep).transpose(0, 1) for state in stored)
            states.pieces = pieces
            return states

        batch = RecurrentRolloutBufferSamples(
            observations=nest.apply(self.to_torch, nest.take(self.observations, rows)),
            actions=self.to_torch(self.actions[rows].astype(np.float32)),
            old_values=self.to_torch(self.values[rows, 0]),
            old_log_prob=self.to_torch(self.log_probs[rows, 0]),
            advantages=self.to_torch(self.advantages[rows, 0]),
            returns=self.to_torch(self.returns[rows, 0]),
            lstm_states=RNNStates(
                first_states("hidden_states_pi", "cell_states_pi"),
                first_states("hidden_states_vf", "cell_states_vf"),
            ),
            episode_starts=self.to_torch(resets),
            mask=torch.ones(len(rows), device=self.device),
        )
        return self._with_masks(batch, rows)

    def _with_masks(self, batch: Any, rows: np.ndarray) -> RecurrentRolloutBufferSamples:
        """Attach to a minibatch the masks of its rows, if there are any."""
        if self.action_masks is None:
            return batch
        lanes, steps = np.divmod(rows, self.buffer_size)
        masks = self.action_masks[steps, lanes]
        states = MaskedStates(*batch.lstm_states)
        if self.padded:
            states.action_masks = self.pad(masks).flatten(0, 1)  # type: ignore[attr-defined]
        else:
            states.action_masks = self.to_torch(masks)
        return batch._replace(lstm_states=states)


class SequenceBuffer(Unpadded, RecurrentRolloutBuffer):
    """The buffer of `RecurrentPPO` and `MaskableRecurrentPPO`."""


class DictSequenceBuffer(Unpadded, RecurrentDictRolloutBuffer):  # type: ignore[misc]
    """The same for Dict observations."""
