"""The quickest ways to take a stock torch RNN across resets. `run_fused` chooses among them.

Torch's kernels run a whole sequence in one call, but know nothing of resets. There are three ways
round that, and each is the quickest for some network or device:

    spacers     extra rows that wipe an LSTM's state inside the kernel
    stretches   all lanes together, stopping at each row that has a reset
    pieces      each episode as a sequence of its own

Here a `State` is in torch's order: a tuple of `[layers, N, H]`, either `(h, c)` or `(h,)`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from envtools._data import nest
from envtools._data.nest import SomeNest

State: TypeAlias = tuple[Tensor, ...]

# The sigmoid of this is exactly 1, and of its negative exactly 0, in every float type.
_SATURATED = 3e4
# Another call to the kernel costs about as much as this many padded cells, plus one a time step.
_CALL_CELLS = 96


class Pieces:
    """Rows `0..B-1`, cut into consecutive pieces that begin where `starts` is True.

    Pieces of like length are padded together, and each group takes one call.
    """

    def __init__(self, starts: np.ndarray, device: torch.device) -> None:
        self.first = np.flatnonzero(starts)
        self.lengths = lengths = np.diff(self.first, append=len(starts))
        # Each group's `[K]` pieces, and `[longest, K]` rows. Padding repeats a piece's last row.
        self._groups: list[list[Tensor]] = []
        place = np.empty(len(starts), np.int64)  # of each row, among all the groups' outputs
        offset = 0
        for pieces in _grouped(lengths):
            steps = np.arange(lengths[pieces[0]])[:, None]
            rows = self.first[pieces] + np.minimum(steps, lengths[pieces] - 1)
            real = np.flatnonzero(steps < lengths[pieces])
            place[rows.ravel()[real]] = offset + real
            offset += rows.size
            self._groups.append([torch.as_tensor(x, device=device) for x in (pieces, rows)])
        self._place = torch.as_tensor(place, device=device)

    def run(self, rnn: Callable[..., tuple[Tensor, object]], x: Tensor, state: State) -> Tensor:
        """Return the `[B, H]` outputs for `[B, F]` inputs, from `[layers, pieces, H]` states."""
        outputs = []
        for pieces, rows in self._groups:
            out, _ = rnn(x[rows], tuple(part.index_select(1, pieces) for part in state))
            outputs.append(out.flatten(0, 1))
        padded = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return padded.index_select(0, self._place)

    def run_packed(
        self, rnn: nn.RNNBase, x: Tensor, state: State, pieces: np.ndarray
    ) -> tuple[np.ndarray, Tensor, State]:
        """Run some pieces as one `PackedSequence`. Return rows, their outputs, and final states."""
        order = np.argsort(-self.lengths[pieces], kind="stable")
        first = self.first[pieces[order]]
        lengths = self.lengths[pieces[order]]
        steps = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        rows = (np.repeat(first, lengths) + steps)[np.argsort(steps, kind="stable")]
        sizes = torch.from_numpy(np.bincount(steps))
        data = PackedSequence(x[rows], sizes, torch.tensor(order).to(x.device))
        out, final = rnn(data, for_torch(tuple(part[:, pieces].contiguous() for part in state)))
        return rows, out.data, as_tuple(final)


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


def restarted(state: SomeNest, reset: np.ndarray, initial: SomeNest) -> SomeNest:
    """Set back the lanes of a lanes-first state that `reset` marks."""
    if not reset.any():
        return state

    def select(leaf: Tensor, start: Tensor) -> Tensor:
        mask = torch.tensor(reset.reshape(-1, *[1] * start.ndim), device=leaf.device)
        return torch.where(mask, start.to(leaf.dtype) if leaf.is_floating_point() else start, leaf)

    return nest.apply(select, state, initial)


def run_fused(
    rnn: nn.RNNBase, x: Tensor, reset: np.ndarray, state: State, initial: State
) -> tuple[Tensor, State]:
    """Take the quickest way through torch's kernels. `state` has row 0's resets applied."""
    cpu_lstm = rnn.mode == "LSTM" and x.is_cpu and not rnn.proj_size
    if cpu_lstm and len(x) == 1:
        return _lstm_step(rnn, x[0], state)
    if not reset[1:].any():
        return call(rnn, x, state)
    if cpu_lstm and not any(part.requires_grad or part.any() for part in initial):
        out, final = _lstm_with_spacers(rnn, x, reset, state)
        if final[1].isfinite().all():  # a shut gate multiplies, so it lets a NaN through
            return out, final
    if x.is_cpu and not (cpu_lstm and x.dtype == torch.float32):
        return _in_stretches(rnn, x, reset, state, initial)
    return _in_pieces(rnn, x, reset, state, initial)


def _lstm_step(lstm: nn.RNNBase, x: Tensor, state: State) -> tuple[Tensor, State]:
    """Take one step with the cell function, which spares the fused kernel's set-up."""
    hidden = []
    cell = []
    for layer, weights in enumerate(lstm.all_weights):
        if layer:
            x = torch.dropout(x, lstm.dropout, lstm.training)
        x, memory = torch.lstm_cell(x, (state[0][layer], state[1][layer]), *weights)
        hidden.append(x)
        cell.append(memory)
    return x[None], (torch.stack(hidden), torch.stack(cell))


def _lstm_with_spacers(
    lstm: nn.RNNBase, x: Tensor, reset: np.ndarray, state: State
) -> tuple[Tensor, State]:
    """Reset to zeros inside the fused kernel, so that each layer takes one call.

    A spacer goes before each reset row. There, an extra input shuts the input and forget gates,
    which leaves `c` and so `h` at 0. Lanes with fewer spacers are padded at the end, where a
    second extra input shuts the input gate and opens the forget gate, which holds `c`.

        resets at rows 2 and 4:   0  1  wipe  2     3  wipe  4
        a reset at row 3:         0  1  2     wipe  3  4     hold
    """
    steps, lanes = reset.shape
    rows = np.arange(steps)[:, None] + reset.cumsum(0) - reset[0]
    length = int(rows[-1].max()) + 1
    cells = (rows * lanes + np.arange(lanes)).ravel()
    hold = np.arange(length)[:, None] > rows[-1]
    wipe = ~hold
    wipe.flat[cells] = False
    marks = torch.from_numpy(np.stack([wipe, hold], -1)).to(x.dtype)
    gates = x.new_tensor([[-1, -1], [-1, 1], [0, 0], [0, 0]]) * _SATURATED  # i, f, g, o
    gates = gates.repeat_interleave(lstm.hidden_size, 0)

    place = torch.from_numpy(cells).long()  # NumPy 1 on Windows counts in 32 bits
    hidden = []
    cell = []
    x = x.new_zeros(length * lanes, x.shape[2]).index_copy_(0, place, x.flatten(0, 1))
    x = x.unflatten(0, (length, lanes))
    for layer, (input_weight, *others) in enumerate(lstm.all_weights):
        if layer:
            x = torch.dropout(x, lstm.dropout, lstm.training)
        x, _, memory = torch.lstm(
            torch.cat([x, marks], 2),
            [part[layer : layer + 1].contiguous() for part in state],
            [torch.cat([input_weight, gates], 1), *others],
            has_biases=lstm.bias,
            num_layers=1,
            dropout=0.0,
            train=lstm.training,
            bidirectional=False,
            batch_first=False,
        )
        hidden.append(x.flatten(0, 1).index_select(0, place[-lanes:]))
        cell.append(memory)
    out = x.flatten(0, 1).index_select(0, place).unflatten(0, (steps, lanes))
    return out, (torch.stack(hidden), torch.cat(cell))


def _in_stretches(
    rnn: nn.RNNBase, x: Tensor, reset: np.ndarray, state: State, initial: State
) -> tuple[Tensor, State]:
    """Run all lanes together, from each row that has a reset to the next.

    With no fused kernel, the time goes by the number of steps, which pieces would add to.
    """
    cuts = np.flatnonzero(reset[1:].any(1)) + 1
    outputs = []
    for row, stretch in zip([0, *cuts], x.split(np.diff([0, *cuts, len(x)]).tolist()), strict=True):
        if row:
            state = swapped(restarted(swapped(state), reset[row], initial))
        out, state = call(rnn, stretch, state)
        outputs.append(out)
    return torch.cat(outputs), state


def _in_pieces(
    rnn: nn.RNNBase, x: Tensor, reset: np.ndarray, state: State, initial: State
) -> tuple[Tensor, State]:
    """Lay the lanes end to end, cut them at the resets, and run each piece from its own state."""
    steps, lanes = reset.shape
    starts = reset.T.copy()
    starts[:, 0] = True
    pieces = Pieces(starts.ravel(), x.device)
    lane, row = np.divmod(pieces.first, steps)
    last = np.flatnonzero(np.diff(lane, append=lanes))  # each lane's last piece
    # A lane's first piece starts from its state, and the others from `initial`, put after those.
    source = np.where(row == 0, lane, lanes)
    state = tuple(
        torch.cat([part, start[:, None]], 1)[:, source]
        for part, start in zip(state, initial, strict=True)
    )
    x = x.transpose(0, 1).flatten(0, 1)

    # Padding spoils a piece's final state, and a PackedSequence is slow on the CPU, above all
    # backwards. So there it only repeats each lane's last piece, unless dropout would differ.
    if not x.is_cpu or (rnn.dropout and rnn.training):
        rows, out, final = pieces.run_packed(rnn, x, state, np.arange(len(lane)))
        out = out[rows.argsort()]
        final = tuple(part[:, last] for part in final)
    else:
        out = pieces.run(partial(call, rnn), x, state)
        final = pieces.run_packed(rnn, x, state, last)[2]
    return out.unflatten(0, (lanes, steps)).transpose(0, 1).contiguous(), final


def call(rnn: nn.RNNBase, x: Tensor, state: State) -> tuple[Tensor, State]:
    """Call the module on a time-first `x`."""
    given = for_torch(tuple(part.contiguous() for part in state))
    if rnn.batch_first:
        out, final = rnn(x.transpose(0, 1), given)
        return out.transpose(0, 1).contiguous(), as_tuple(final)
    out, final = rnn(x, given)
    return out, as_tuple(final)


def swapped(state: State) -> State:
    """Turn a lanes-first state into torch's order, or back."""
    return tuple(part.transpose(0, 1) for part in state)


def as_tuple(state: Tensor | State) -> State:
    return state if isinstance(state, tuple) else (state,)


def for_torch(state: State) -> Tensor | State:
    """Undo `as_tuple`: torch takes a tuple only for an LSTM."""
    return state[0] if len(state) == 1 else state
