"""`Pieces` against a plain loop over the pieces."""

import numpy as np
import torch
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from envtools.torch._fused import Pieces


def cut(lengths):
    return Pieces(np.concatenate([np.arange(n) == 0 for n in lengths]), torch.device("cpu"))


@seed(0)
@settings(max_examples=15, deadline=None, database=None)
@given(st.lists(st.integers(1, 4) | st.integers(1, 40), min_size=1, max_size=10), st.integers(1, 2))
@example([1] * 12 + [90] + [20] * 3, 2)
def test_outputs_and_gradients_equal_those_of_a_loop(lengths, layers):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(2, 3, layers).double()
    x = torch.randn(sum(lengths), 2, dtype=torch.float64, requires_grad=True)
    state = torch.randn(2, layers, len(lengths), 3, dtype=torch.float64, requires_grad=True)
    got = cut(lengths).run(lstm, x, tuple(state))
    expected = torch.cat(
        [lstm(piece, tuple(state[:, :, i]))[0] for i, piece in enumerate(x.split(lengths))]
    )
    torch.testing.assert_close(got, expected)
    inputs, direction = [x, state, *lstm.parameters()], torch.randn_like(got)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, direction) for y in (got, expected))
    )


def test_like_lengths_share_a_call():
    lengths, shapes = [2, 1] * 10 + [100, 98] + [2] * 10, []
    lstm = torch.nn.LSTM(1, 1)
    lstm.register_forward_hook(lambda _, inputs, output: shapes.append(inputs[0].shape[:2]))
    cut(lengths).run(lstm, torch.zeros(sum(lengths), 1), tuple(torch.zeros(2, 1, len(lengths), 1)))
    assert sorted(shapes) == [(2, 30), (100, 2)]
