"""Running pieces of sequences of mixed lengths through a fused RNN kernel, with little padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

# Another call to the kernel costs about as much as this many padded cells, plus one a time step.
_CALL_CELLS = 96


class _Group(NamedTuple):
    pieces: torch.Tensor  # [K]
    rows: torch.Tensor  # [longest, K]: the row of each cell; padding repeats a piece's last row


class Pieces:
    """Rows `0..B-1`, cut into consecutive pieces that begin where `starts` is True.

    Pieces of like length are padded together, and each group takes one call.
    """

    def __init__(self, starts: np.ndarray, device: torch.device) -> None:
        self.first = np.flatnonzero(starts)
        self.lengths = lengths = np.diff(self.first, append=len(starts))
        self._groups: list[_Group] = []
        place = np.empty(len(starts), np.int64)
        offset = 0
        for pieces in _grouped(lengths):
            steps = np.arange(lengths[pieces[0]])[:, None]
            rows = self.first[pieces] + np.minimum(steps, lengths[pieces] - 1)
            real = np.flatnonzero(steps < lengths[pieces])
            place[rows.ravel()[real]] = offset + real
            offset += rows.size
            self._groups.append(
                _Group(*(torch.as_tensor(x, device=device) for x in (pieces, rows)))
            )
        self._place = torch.as_tensor(place, device=device)

    def run(
        self,
        rnn: Callable[..., tuple[torch.Tensor, object]],
        x: torch.Tensor,
        state: tuple[torch.Tensor, ...],
    ) -> torch.Tensor:
        """Return the `[B, H]` outputs for `[B, F]` inputs, from `[layers, pieces, H]` states."""
        outputs = []
        for pieces, rows in self._groups:
            out, _ = rnn(x[rows], tuple(part.index_select(1, pieces) for part in state))
            outputs.append(out.flatten(0, 1))
        padded = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return padded.index_select(0, self._place)

    def packed(self, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Lay some pieces out as a `PackedSequence`: its rows, batch sizes and sorted indices."""
        order = np.argsort(-self.lengths[pieces], kind="stable")
        first = self.first[pieces[order]]
        lengths = self.lengths[pieces[order]]
        steps = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        rows = np.repeat(first, lengths) + steps
        return rows[np.argsort(steps, kind="stable")], np.bincount(steps), order


def _grouped(lengths: np.ndarray) -> list[np.ndarray]:
    """Sort the pieces longest first, and split them wherever that saves more than it costs."""
    order = np.argsort(-lengths, kind="stable")
    todo = [order]
    groups = []
    while todo:
        pieces = todo.pop()
        sizes = lengths[pieces]
        saved = (sizes[0] - sizes) * np.arange(len(sizes), 0, -1) - sizes
        cut = int(saved.argmax())
        if saved[cut] > _CALL_CELLS:
            todo += [pieces[cut:], pieces[:cut]]
        else:
            groups.append(pieces)
    return groups
