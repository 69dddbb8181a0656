"""Running a recurrent network over a chunk, with its state set back wherever an episode begins.

Inside this file, the state of a torch RNN is a tuple of `[layers, N, H]`: `(h, c)`, or `(h,)`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from envtools._data import checks, nest
from envtools._data.nest import Nest
from envtools.torch._pieces import Pieces
from envtools.torch._tensors import to_torch

_State: TypeAlias = tuple[Tensor, ...]

_STOCK = {kind.forward for kind in (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# The sigmoid of this is exactly 1, and of its negative exactly 0, in every float type.
_SATURATED = 3e4


def unroll(
    rnn: Callable[..., Any], x: Any, reset: Any, state: Nest = None, *, initial_state: Nest = None
) -> tuple[Any, Nest]:
    """Run `rnn` over time, starting each episode from `initial_state`.

    The results and their gradients are those of this loop:

        for t in range(T):
            state = where(reset[t], initial_state, state)
            out[t], state = rnn(x[t], state)

    Args:
        rnn: An `nn.LSTM`, `GRU` or `RNN`, one of their cells such as `nn.GRUCell`, or a function
            `cell(x_t, state) -> (out_t, state)` whose state is a nest of `[N, ...]`.
        x: `[T, N, F]`, time first even if `rnn` is `batch_first`.
        reset: `[T, N]`, set where `x[t]` is the first of its episode.
        state: The state on entering row 0, lanes first, as in `chunk.state`: `[N, layers, H]`, or
            `[N, H]` for a torch cell, and a tuple `(h, c)` for an LSTM. None is `initial_state`.
        initial_state: One lane's state, which may be a learned parameter. None is zeros.

    Returns:
        The `[T, N, ...]` outputs, and the state after the last row.

    >>> def running_sum(x, total):
    ...     return total + x, total + x
    >>> unroll(running_sum, [[1], [2], [3], [4]], [[0], [0], [1], [0]], [5])[0].flatten()
    tensor([6, 8, 3, 7])
    """
    if isinstance(rnn, (nn.RNNBase, nn.RNNCellBase)):
        return _unroll_module(rnn, x, reset, state, initial_state)
    if not callable(rnn) or isinstance(rnn, type):
        raise TypeError(
            "rnn must be an instance of nn.LSTM, GRU or RNN or of their cells, or a function "
            f"cell(x_t, state) -> (out_t, state), got {checks.brief(rnn)}"
        )
    x = _tensors("x", x)
    reset = _checked_reset(reset, x)
    device = nest.leaves(x)[0].device
    return _loop(rnn, x, reset, *_cell_states(state, initial_state, reset.shape[1], device))


def _unroll_module(
    rnn: nn.RNNBase | nn.RNNCellBase, x: Any, reset: Any, state: Nest, initial: Nest
) -> tuple[Any, Nest]:
    if getattr(rnn, "bidirectional", False):
        raise ValueError(
            "rnn must have bidirectional=False, since a policy cannot see later steps, "
            f"got {checks.brief(rnn)}"
        )
    weight = next(rnn.parameters())
    x, stock = _tensor("x", x, weight.device), _is_stock(rnn)
    if stock and (x.ndim != 3 or x.shape[2] != rnn.input_size):
        hint = "; for a single step, pass x[None] and reset[None]" if x.ndim == 2 else ""
        raise ValueError(f"x must have shape (T, N, {rnn.input_size}), got {tuple(x.shape)}{hint}")
    if stock or x.is_floating_point():
        x = x.to(weight.dtype)
    reset = _checked_reset(reset, x)
    initial = _module_state("initial_state", initial, rnn, (), weight)
    if state is None:
        state = tuple(part.expand(x.shape[1], *part.shape) for part in initial)
    else:
        state = _module_state("state", state, rnn, (x.shape[1],), weight)

    if isinstance(rnn, nn.RNNCellBase):
        out, state = _loop(partial(_cell_step, rnn), x, reset, state, initial)
    elif not stock:
        out, state = _loop(partial(_module_step, rnn), x, reset, state, initial)
    else:
        state = _swapped(_restarted(state, reset[0], initial))
        out, state = _fused(rnn, x, reset, state, initial)
        state = _swapped(state)
    return out, _for_torch(state)


def _is_stock(rnn: nn.Module) -> bool:
    """Tell whether calling `rnn` runs torch's own code and nothing else."""
    forward = getattr(rnn.forward, "__func__", None)
    return forward in _STOCK and not any(getattr(rnn, name, None) for name in _HOOKS)


def _loop(cell: Any, x: Nest, reset: np.ndarray, state: Nest, initial: Nest) -> tuple[Nest, Nest]:
    outputs, steps = [], nest.apply(lambda leaf: list(leaf.unbind()), x)
    for t, flags in enumerate(reset):
        row = nest.apply(lambda leaf, t=t: leaf[t], steps)
        result = cell(row, _restarted(state, flags, initial))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"rnn must return (out, state), got {checks.brief(result)}")
        if _shapes(result[1]) != _shapes(state):
            raise ValueError(
                f"rnn must return a state shaped like the one it was given, {_shapes(state)}, "
                f"got {_shapes(result[1])}"
            )
        out, state = result
        outputs.append(out)
    return nest.apply(lambda *rows: torch.stack(rows), *outputs), state


def _cell_step(cell: nn.RNNCellBase, x: Tensor, state: _State) -> tuple[Tensor, _State]:
    state = _as_tuple(cell(x, _for_torch(state)))
    return state[0], state


def _module_step(rnn: nn.RNNBase, x: Tensor, state: _State) -> tuple[Tensor, _State]:
    out, state = _call(rnn, x[None], _swapped(state))
    return out[0], _swapped(state)


def _restarted(state: Nest, reset: np.ndarray, initial: Nest) -> Nest:
    """Set back the lanes of a lanes-first state that `reset` marks."""
    if not reset.any():
        return state

    def select(leaf: Tensor, start: Tensor) -> Tensor:
        mask = torch.tensor(reset.reshape(-1, *[1] * start.ndim), device=leaf.device)
        return torch.where(mask, start.to(leaf.dtype) if leaf.is_floating_point() else start, leaf)

    return nest.apply(select, state, initial)


def _fused(
    rnn: nn.RNNBase, x: Tensor, reset: np.ndarray, state: _State, initial: _State
) -> tuple[Tensor, _State]:
    """Take the quickest way through torch's kernels. `state` has row 0's resets applied."""
    cpu_lstm = rnn.mode == "LSTM" and x.is_cpu and not rnn.proj_size
    if cpu_lstm and len(x) == 1:
        return _lstm_step(rnn, x[0], state)
    if not reset[1:].any():
        return _call(rnn, x, state)
    if cpu_lstm and not any(part.requires_grad or part.any() for part in initial):
        out, final = _lstm_with_spacers(rnn, x, reset, state)
        if final[1].isfinite().all():  # a shut gate multiplies, so it lets a NaN through
            return out, final
    if x.is_cpu and not (cpu_lstm and x.dtype == torch.float32):
        return _in_stretches(rnn, x, reset, state, initial)
    return _in_pieces(rnn, x, reset, state, initial)


def _lstm_step(lstm: Any, x: Tensor, state: _State) -> tuple[Tensor, _State]:
    """Take one step with the cell function, which spares the fused kernel's set-up."""
    hidden, cell = [], []
    for layer, weights in enumerate(lstm.all_weights):
        if layer:
            x = torch.dropout(x, lstm.dropout, lstm.training)
        x, memory = torch.lstm_cell(x, (state[0][layer], state[1][layer]), *weights)
        hidden.append(x)
        cell.append(memory)
    return x[None], (torch.stack(hidden), torch.stack(cell))


def _lstm_with_spacers(
    lstm: Any, x: Tensor, reset: np.ndarray, state: _State
) -> tuple[Tensor, _State]:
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

    place, hidden, cell = torch.from_numpy(cells), [], []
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
    rnn: nn.RNNBase, x: Tensor, reset: np.ndarray, state: _State, initial: _State
) -> tuple[Tensor, _State]:
    """Run all lanes together, from each row that has a reset to the next.

    With no fused kernel, the time goes by the number of steps, which pieces would add to.
    """
    cuts, outputs = np.flatnonzero(reset[1:].any(1)) + 1, []
    for row, stretch in zip([0, *cuts], x.split(np.diff([0, *cuts, len(x)]).tolist()), strict=True):
        if row:
            state = _swapped(_restarted(_swapped(state), reset[row], initial))
        out, state = _call(rnn, stretch, state)
        outputs.append(out)
    return torch.cat(outputs), state


def _in_pieces(
    rnn: nn.RNNBase, x: Tensor, reset: np.ndarray, state: _State, initial: _State
) -> tuple[Tensor, _State]:
    """Lay the lanes end to end, cut them at the resets, and run each piece from its own state."""
    steps, lanes = reset.shape
    starts = reset.T.copy()
    starts[:, 0] = True
    pieces = Pieces(starts.ravel(), x.device)
    lane, row = np.divmod(pieces.first, steps)
    last = np.flatnonzero(np.diff(lane, append=lanes))
    source = np.where(row == 0, lane, lanes)
    state = tuple(
        torch.cat([part, start[:, None]], 1)[:, source]
        for part, start in zip(state, initial, strict=True)
    )
    x = x.transpose(0, 1).flatten(0, 1)

    def run_packed(chosen: np.ndarray) -> tuple[np.ndarray, Tensor, _State]:
        rows, sizes, order = pieces.packed(chosen)
        data = PackedSequence(x[rows], torch.from_numpy(sizes), torch.tensor(order).to(x.device))
        out, final = rnn(data, _for_torch(tuple(part[:, chosen].contiguous() for part in state)))
        return rows, out.data, _as_tuple(final)

    # Padding spoils a piece's final state, and a PackedSequence is slow on the CPU, above all
    # backwards. So there it only repeats each lane's last piece, unless dropout would differ.
    if not x.is_cpu or (rnn.dropout and rnn.training):
        rows, out, final = run_packed(np.arange(len(lane)))
        out, final = out[rows.argsort()], tuple(part[:, last] for part in final)
    else:
        out = pieces.run(partial(_call, rnn), x, state)
        final = run_packed(last)[2]
    return out.unflatten(0, (lanes, steps)).transpose(0, 1).contiguous(), final


def _call(rnn: nn.RNNBase, x: Tensor, state: _State) -> tuple[Tensor, _State]:
    """Call the module on a time-first `x`."""
    given = _for_torch(tuple(part.contiguous() for part in state))
    out, final = rnn(x.transpose(0, 1) if rnn.batch_first else x, given)
    return out.transpose(0, 1).contiguous() if rnn.batch_first else out, _as_tuple(final)


def _swapped(state: _State) -> _State:
    return tuple(part.transpose(0, 1) for part in state)


def _as_tuple(state: Any) -> _State:
    return state if isinstance(state, tuple) else (state,)


def _for_torch(state: _State) -> Any:
    return state[0] if len(state) == 1 else state


def _tensor(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
            raise TypeError(f"{name} must be one tensor or array, got {checks.brief(value)}")
        array = checks.numeric(name, value)
        if array.dtype.kind == "f" and not hasattr(value, "dtype"):  # Python floats
            return torch.tensor(array, dtype=torch.get_default_dtype(), device=device)
        value = to_torch(array)
    return value if device is None else value.to(device)


def _tensors(name: str, value: Nest, device: torch.device | None = None) -> Nest:
    names = (leaf_name for leaf_name, _ in nest.named_leaves(value, name))
    return nest.apply(lambda leaf: _tensor(next(names), leaf, device), value)


def _shapes(state: Nest) -> Any:
    return nest.apply(lambda x: list(x.shape) if isinstance(x, Tensor) else type(x), state)


def _checked_reset(reset: Any, x: Nest) -> np.ndarray:
    shapes = {tuple(leaf.shape[:2]) for leaf in nest.leaves(x)}
    shape = shapes.pop() if len(shapes) == 1 else ()
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"x must have shape [T, N, ...] with T, N >= 1, got {_shapes(x)}")
    return checks.flags("reset", reset, shape)


def _module_state(name: str, value: Nest, rnn: Any, lanes: tuple[int, ...], like: Tensor) -> _State:
    """Check a torch module's state, or one lane's if `lanes` is empty. None gives zeros."""
    layers = (rnn.num_layers,) if isinstance(rnn, nn.RNNBase) else ()
    sizes = [getattr(rnn, "proj_size", 0) or rnn.hidden_size]
    if isinstance(rnn, (nn.LSTM, nn.LSTMCell)):
        sizes.append(rnn.hidden_size)
    shapes = [(*lanes, *layers, size) for size in sizes]
    if value is None:
        return tuple(like.new_zeros(shape) for shape in shapes)
    if len(sizes) == 1:
        named = [(name, value)]
    elif isinstance(value, tuple) and len(value) == 2:
        named = [(f"{name}[0]", value[0]), (f"{name}[1]", value[1])]
    else:
        raise TypeError(
            f"{name} must be a tuple (h, c) of shapes {shapes[0]} and {shapes[1]}, "
            f"got {checks.brief(value)}"
        )
    parts = tuple(_tensor(*item).to(like) for item in named)
    for (label, _), part, shape in zip(named, parts, shapes, strict=True):
        if part.shape != shape:
            axes = ", ".join(["N"] * len(lanes) + ["layers"] * len(layers) + ["H"])
            raise ValueError(
                f"{label} must have shape {shape}, that is [{axes}], got {tuple(part.shape)}"
            )
    return parts


def _cell_states(state: Nest, initial: Nest, lanes: int, device: torch.device) -> tuple[Nest, Nest]:
    """Check the state and the initial state of a cell function, and fill in the missing one."""
    if state is None and initial is None:
        raise ValueError("a cell function needs state or initial_state, got None for both")
    if initial is not None:
        initial = _tensors("initial_state", initial, device)
    if state is None:
        return nest.apply(lambda x: x.expand(lanes, *x.shape).clone(), initial), initial
    state = _tensors("state", state, device)
    for name, leaf in nest.named_leaves(state, "state"):
        if leaf.shape[:1] != (lanes,):
            raise ValueError(f"{name} must have shape ({lanes}, ...), got {tuple(leaf.shape)}")
    zeros = nest.apply(lambda x: x.new_zeros(x.shape[1:]), state)
    if initial is not None and _shapes(initial) != _shapes(zeros):
        raise ValueError(
            f"initial_state must be shaped like one lane of state, {_shapes(zeros)}, "
            f"got {_shapes(initial)}"
        )
    return state, zeros if initial is None else initial
