"""`unroll` beside the masked step loop, forward and backward, on one thread."""

import torch
from torch import nn

from benchmarks.harness import speed_row
from envtools.torch import unroll

ROWS, LANES, UNITS, RESETS = 128, 16, 128, 0.03


def step_loop(rnn, x, reset):
    """The module one step at a time, with its state masked in between, as in CleanRL."""
    h = c = torch.zeros(1, LANES, UNITS)
    outputs = []
    for row, keep in zip(x, (~reset).float()[..., None], strict=True):
        if isinstance(rnn, nn.LSTM):
            out, (h, c) = rnn(row[None], (h * keep, c * keep))
        else:
            out, h = rnn(row[None], h * keep)
        outputs.append(out)
    return torch.cat(outputs)


def rows():
    torch.manual_seed(0)
    x = torch.randn(ROWS, LANES, UNITS, requires_grad=True)
    reset, direction = torch.rand(ROWS, LANES) < RESETS, torch.randn(ROWS, LANES, UNITS)
    lstm, gru = nn.LSTM(UNITS, UNITS), nn.GRU(UNITS, UNITS)
    learned = tuple(nn.Parameter(torch.zeros(1, UNITS)) for _ in "hc")

    def gradients(rnn, forward):
        return lambda: torch.autograd.grad(forward(rnn), [x, *rnn.parameters()], direction)

    for name, rnn, start, target in (
        ("LSTM", lstm, None, 3.5),
        ("LSTM, learned initial state", lstm, learned, None),
        ("GRU", gru, None, None),
    ):
        ours = gradients(
            rnn, lambda rnn, start=start: unroll(rnn, x, reset, initial_state=start)[0]
        )
        peer = gradients(rnn, lambda rnn: step_loop(rnn, x, reset))
        torch.testing.assert_close(ours(), peer(), atol=1e-3, rtol=1e-3)
        work = f"`unroll` and backward, [{ROWS}, {LANES}, {UNITS}], {name}"
        yield speed_row(work, "the masked step loop", ours, peer, target)
        if target:
            uncut = gradients(rnn, lambda rnn: rnn(x)[0])
            yield speed_row(work, "one `nn.LSTM` call that ignores resets", ours, uncut)


def run():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield from rows()
    finally:
        torch.set_num_threads(threads)
