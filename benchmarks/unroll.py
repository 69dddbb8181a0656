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


def run():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.randn(ROWS, LANES, UNITS, requires_grad=True)
    reset, direction = torch.rand(ROWS, LANES) < RESETS, torch.randn(ROWS, LANES, UNITS)
    lstm, gru = nn.LSTM(UNITS, UNITS), nn.GRU(UNITS, UNITS)

    def gradients(rnn, forward):
        return lambda: torch.autograd.grad(forward(rnn), [x, *rnn.parameters()], direction)

    for name, rnn, target in (("LSTM", lstm, 3.5), ("GRU", gru, None)):
        ours = gradients(rnn, lambda rnn: unroll(rnn, x, reset)[0])
        peer = gradients(rnn, lambda rnn: step_loop(rnn, x, reset))
        torch.testing.assert_close(ours(), peer(), atol=1e-3, rtol=1e-3)
        yield speed_row(name, "A masked step loop", ours, peer, target)
        if target:
            yield speed_row(name, "Ignoring resets", ours, gradients(rnn, lambda rnn: rnn(x)[0]))
