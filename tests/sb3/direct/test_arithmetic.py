"""The direct path's network and optimizers against torch's."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from envtools.sb3._direct.mlp import Mlp
from envtools.sb3._direct.old_optimizer import Stepper
from tests.strategies import quick


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
@settings(quick, max_examples=15)
@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=4),
    st.sampled_from([nn.Tanh, nn.ReLU]),
    st.sampled_from([0.05, 100.0]),
    st.integers(1, 6),
)
def test_three_updates_equal_torchs(kind, sizes, activation, max_norm, batch_size):
    torch.manual_seed(0)
    pairs = zip(sizes, sizes[1:], strict=False)  # noqa: RUF007
    theirs = nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), activation())][:-1])
    ours = copy.deepcopy(theirs)
    optimizers = [kind(net.parameters(), lr=0.01, eps=1e-5) for net in (ours, theirs)]
    mlp, stepper = Mlp(ours), Stepper(optimizers[0])
    for _ in range(3):
        x, gradient = torch.randn(batch_size, sizes[0]), torch.randn(batch_size, sizes[-1])
        output = theirs(x)
        optimizers[1].zero_grad()
        output.backward(gradient)
        nn.utils.clip_grad_norm_(theirs.parameters(), max_norm)
        optimizers[1].step()

        torch.testing.assert_close(torch.from_numpy(mlp(x.numpy())), output.detach())
        mlp.backward(gradient.numpy())
        stepper.step(max_norm)
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close((a, a.grad), (b, b.grad))
        torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
