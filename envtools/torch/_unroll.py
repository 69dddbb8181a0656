"""`unroll`: its argument checks, and the plain step loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor, nn

from envtools._data import checks, nest
from envtools._data.checks import Numbers
from envtools.torch._fused import State, as_tuple, call, for_torch, restarted, run_fused, swapped
from envtools.torch._tensors import to_torch

# Dicts and tuples of tensors, whose structure only the user's network knows.
Tensors: TypeAlias = Any
Cell: TypeAlias = Callable[[Any, Any], tuple[Tensors, Tensors]]
StockRNN: TypeAlias = nn.RNNBase | nn.RNNCellBase

_STOCK = {kind.forward for kind in (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@overload
def unroll(
    rnn: StockRNN, x: Tensors, reset: Numbers | None, state: Tensors = None, *,
    initial_state: Tensors = None, all_states: bool = False,
) -> tuple[Tensor, Tensors]: ...  # fmt: skip
@overload
def unroll(
    rnn: Cell, x: Tensors, reset: Numbers | None, state: Tensors = None, *,
    initial_state: Tensors = None, all_states: bool = False,
) -> tuple[Tensors, Tensors]: ...  # fmt: skip
def unroll(
    rnn: StockRNN | Cell, x: Tensors, reset: Numbers | None, state: Tensors = None, *,
    initial_state: Tensors = None, all_states: bool = False,
) -> tuple[Tensors, Tensors]:  # fmt: skip
    """Run `rnn` over time, starting each episode from `initial_state`.

    The results and their gradients are those of this loop:

        for t in range(T):
            state = where(reset[t], initial_state, state)
            out[t], state = rnn(x[t], state)

    Arguments may be tensors, arrays or lists. For a torch module they take its dtype and device,
    and a bidirectional one is refused. A function needs `state` or `initial_state`, to give the
    state its shape. Its `x` and outputs may be tuples and dicts too, and arrays keep their dtypes.

    Invalid rows are run like any others, so leave them out of the loss. A NaN in the state or the
    input does not pass a reset. But in an `nn.LSTM` on the CPU that starts episodes from fixed
    zeros, a NaN in an output's gradient can reach that of `x` in the lane's earlier episodes.

    Args:
        rnn: An `nn.LSTM`, `GRU` or `RNN`, one of their cells such as `nn.GRUCell`, or a function
            `cell(x_t, state) -> (out_t, state)` whose state is a nest of `[N, ...]`.
        x: `[T, N, F]`, time first even if `rnn` is `batch_first`.
        reset: `[T, N]`, set where `x[t]` is the first of its episode. None means nowhere.
        state: The state on entering row 0, lanes first, as in `chunk.state`: `[N, layers, H]`, or
            `[N, H]` for a torch cell, and a tuple `(h, c)` for an LSTM. With `proj_size`, `h` has
            that width. None is `initial_state`.
        initial_state: One lane's state, which may be a learned parameter. None is zeros.
        all_states: Return the state after every row, `[T, N, ...]`, as `Chunk.next_value` takes
            it. The network then runs one step at a time.

    Returns:
        The `[T, N, ...]` outputs, and the state after the last row.

    Examples:
        >>> def running_sum(x, total):
        ...     return total + x, total + x
        >>> unroll(running_sum, [[1], [2], [3], [4]], [[0], [0], [1], [0]], [5])[0].flatten()
        tensor([6, 8, 3, 7])
    """
    all_states = checks.flag("all_states", all_states)
    if isinstance(rnn, (nn.RNNBase, nn.RNNCellBase)):
        return _unroll_module(rnn, x, reset, state, initial_state, all_states)
    if not callable(rnn) or isinstance(rnn, type):
        kinds = "nn.LSTM, GRU or RNN or of their cells, or a function cell(x_t, state)"
        raise TypeError(f"rnn must be an instance of {kinds}, got {checks.brief(rnn)}")
    x = _tensors("x", x)
    flags = _checked_reset(reset, x)
    first: Tensors = nest.leaves(x)[0]
    state, initial_state = _cell_states(state, initial_state, flags.shape[1], first.device)
    return _loop(rnn, x, flags, state, initial_state, all_states)


def _unroll_module(
    rnn: StockRNN, x: Tensor, reset: object, state: Tensors, initial: Tensors, all_states: bool
) -> tuple[Tensor, Tensor | State]:
    """Do `unroll` for one of torch's modules, whose sizes tell what shape the state must have."""
    if getattr(rnn, "bidirectional", False):
        raise ValueError("rnn must have bidirectional=False, since a policy cannot see later steps")
    weight = next(rnn.parameters())
    x = _tensor("x", x)
    # The fused ways may bypass `forward`, so they are only for a module that runs torch's own code.
    hooked = any(getattr(rnn, name, None) for name in _HOOKS)
    stock = getattr(rnn.forward, "__func__", None) in _STOCK and not hooked
    if stock and (x.ndim != 3 or x.shape[2] != rnn.input_size):
        hint = "; for a single step, pass x[None] and reset[None]" if x.ndim == 2 else ""
        raise ValueError(f"x must have shape (T, N, {rnn.input_size}), got {tuple(x.shape)}{hint}")
    if stock or x.is_floating_point():
        x = x.to(weight.dtype)
    x = x.to(weight.device)  # only now, as Apple's MPS has no float64
    reset = _checked_reset(reset, x, allow_no_rows=stock and not all_states)
    initial = _module_state("initial_state", initial, rnn, (), weight)
    if state is None:
        state = tuple(part.expand(x.shape[1], *part.shape) for part in initial)
    else:
        state = _module_state("state", state, rnn, (x.shape[1],), weight)

    if not len(x):  # as in a burn-in of no rows
        out = x.new_zeros(0, x.shape[1], state[0].shape[-1])
    elif isinstance(rnn, nn.RNNCellBase) or all_states or not stock:
        out, state = _loop(partial(_module_step, rnn), x, reset, state, initial, all_states)
    else:
        state = swapped(restarted(state, reset[0], initial))
        out, state = run_fused(rnn, x, reset, state, initial)
        state = swapped(state)
    return out, for_torch(state)


def _loop(
    cell: Cell, x: Tensors, reset: np.ndarray, state: Tensors, initial: Tensors, all_states: bool
) -> tuple[Tensors, Tensors]:
    """Run the loop in `unroll`'s docstring."""
    outputs = []
    # Indexing row by row would make a gradient of the whole of `x` for each row.
    steps = nest.apply(lambda leaf: list(leaf.unbind()), x)
    for t, flags in enumerate(reset):
        row = nest.apply(lambda leaf, t=t: leaf[t], steps)
        result = cell(row, restarted(state, flags, initial))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"rnn must return (out, state), got {checks.brief(result)}")
        if _shapes(result[1]) != _shapes(state):
            shapes = f"{_shapes(state)}, got {_shapes(result[1])}"
            raise ValueError(f"rnn must return a state shaped like the one it was given, {shapes}")
        out, state = result
        outputs.append((out, state) if all_states else out)
    stacked = nest.apply(lambda *rows: torch.stack(rows), *outputs)
    return stacked if all_states else (stacked, state)


def _module_step(rnn: StockRNN, x: Tensor, state: State) -> tuple[Tensor, State]:
    """Take one step with a module, as a cell function would."""
    if isinstance(rnn, nn.RNNCellBase):
        state = as_tuple(rnn(x, for_torch(state)))
        return state[0], state
    out, state = call(rnn, x[None], swapped(state))
    return out[0], swapped(state)


def _tensor(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Convert a list or an array. Arrays keep their dtype, and Python's floats take torch's."""
    if not isinstance(value, Tensor):
        if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
            raise TypeError(f"{name} must be one tensor or array, got {checks.brief(value)}")
        array = checks.numeric(name, value)
        if array.dtype.kind == "f" and not hasattr(value, "dtype"):  # Python floats
            return torch.tensor(array, dtype=torch.get_default_dtype(), device=device)
        value = to_torch(array)
    return value if device is None else value.to(device)


def _tensors(name: str, value: Tensors, device: torch.device | None = None) -> Tensors:
    names = (leaf_name for leaf_name, _ in nest.named_leaves(value, name))
    return nest.apply(lambda leaf: _tensor(next(names), leaf, device), value)


def _shapes(state: object) -> object:
    return nest.apply(lambda x: list(x.shape) if isinstance(x, Tensor) else type(x), state)


def _checked_reset(reset: object, x: Tensors, allow_no_rows: bool = False) -> np.ndarray:
    """Return `reset` as `[T, N]` flags, where all of `x` must agree on `T` and `N`."""
    shapes = {tuple(leaf.shape[:2]) for leaf in nest.leaves(x)}
    shape = shapes.pop() if len(shapes) == 1 else ()
    if len(shape) != 2 or shape[1] == 0 or (shape[0] == 0 and not allow_no_rows):
        raise ValueError(f"x must have shape [T, N, ...] with T, N >= 1, got {_shapes(x)}")
    return np.zeros(shape, bool) if reset is None else checks.flags("reset", reset, shape)


def _module_state(
    name: str, value: object, rnn: StockRNN, lanes: tuple[int, ...], like: Tensor
) -> State:
    """Check a torch module's state, or one lane's if `lanes` is empty. None gives zeros."""
    layers = (rnn.num_layers,) if isinstance(rnn, nn.RNNBase) else ()
    sizes = [getattr(rnn, "proj_size", 0) or rnn.hidden_size]
    if isinstance(rnn, (nn.LSTM, nn.LSTMCell)):
        sizes.append(rnn.hidden_size)
    shapes = [(*lanes, *layers, size) for size in sizes]
    if value is None:
        return tuple(like.new_zeros(shape) for shape in shapes)
    named = {name: value}
    if len(sizes) == 2:
        if not isinstance(value, tuple) or len(value) != 2:
            wanted = f"a tuple (h, c) of shapes {shapes[0]} and {shapes[1]}"
            raise TypeError(f"{name} must be {wanted}, got {checks.brief(value)}")
        named = {f"{name}[0]": value[0], f"{name}[1]": value[1]}
    parts = tuple(_tensor(*item).to(like) for item in named.items())
    for label, part, shape in zip(named, parts, shapes, strict=True):
        if part.shape != shape:
            axes = ", ".join(["N"] * len(lanes) + ["layers"] * len(layers) + ["H"])
            wanted = f"{shape}, that is [{axes}]"
            raise ValueError(f"{label} must have shape {wanted}, got {tuple(part.shape)}")
    return parts


def _cell_states(
    state: Tensors, initial: Tensors, lanes: int, device: torch.device
) -> tuple[Tensors, Tensors]:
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
        shapes = f"{_shapes(zeros)}, got {_shapes(initial)}"
        raise ValueError(f"initial_state must be shaped like one lane of state, {shapes}")
    return state, zeros if initial is None else initial
