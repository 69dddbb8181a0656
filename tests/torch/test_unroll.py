"""`unroll` against the masked step loop."""

import functools
import re

import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from envtools import Collector, PolicyOutput, make_vec
from envtools._data import nest
from envtools.torch import _fused, to_torch, unroll

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

MODULES = {
    "LSTM": lambda: nn.LSTM(2, 3),
    "deep LSTM": lambda: nn.LSTM(2, 3, 2, bias=False, batch_first=True),
    "projected LSTM": lambda: nn.LSTM(2, 3, 2, proj_size=1),
    "float64 LSTM": lambda: nn.LSTM(2, 3, 2).double(),
    "GRU": lambda: nn.GRU(2, 3, 2, batch_first=True),
    "RNN": lambda: nn.RNN(2, 3, nonlinearity="relu"),
    "LSTMCell": lambda: nn.LSTMCell(2, 3),
    "GRUCell": lambda: nn.GRUCell(2, 3),
    "RNNCell": lambda: nn.RNNCell(2, 3),
}


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def swap(state):
    return nest.apply(lambda part: part.transpose(0, 1), state)


def step(rnn, x, state):
    if isinstance(rnn, nn.RNNCellBase):
        state = rnn(x, state)
        return nest.leaves(state)[0], state
    axis = int(rnn.batch_first)
    out, state = rnn(x.unsqueeze(axis), swap(state))
    return out.squeeze(axis), swap(state)


def loop(rnn, x, reset, state, initial=None):
    initial = nest.apply(lambda s: torch.zeros_like(s[0]), state) if initial is None else initial
    outputs = []
    for row, flags in zip(x, reset, strict=True):
        state = nest.apply(
            lambda s, i, flags=flags: torch.where(flags.view(-1, *[1] * i.ndim), i, s),
            state,
            initial,
        )
        out, state = step(rnn, row, state)
        outputs.append(out)
    return torch.stack(outputs), state


def random_state(rnn, *lanes):
    layers = [rnn.num_layers] if isinstance(rnn, nn.RNNBase) else []
    dtype = next(rnn.parameters()).dtype
    h, c = (
        torch.randn(*lanes, *layers, size, dtype=dtype, requires_grad=True)
        for size in (getattr(rnn, "proj_size", 0) or 3, 3)
    )
    return (h, c) if isinstance(rnn, (nn.LSTM, nn.LSTMCell)) else h


def problem(rnn, steps=9, lanes=4, rate=0.3):
    x = torch.randn(steps, lanes, 2, dtype=next(rnn.parameters()).dtype, requires_grad=True)
    return x, torch.rand(steps, lanes) < rate, random_state(rnn, lanes)


def assert_same_with_gradients(got, expected, inputs):
    assert_close(got, expected)
    inputs = [leaf for leaf in nest.leaves(inputs) if leaf is not None]
    directions = [torch.randn_like(leaf) for leaf in nest.leaves(got)]
    gradients = (
        torch.autograd.grad(nest.leaves(y), inputs, directions, materialize_grads=True)
        for y in (got, expected)
    )
    assert_close(*gradients)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("name", MODULES)
@seed(0)
@settings(max_examples=8, deadline=None, database=None)
@given(st.integers(1, 10), st.integers(1, 4), st.sampled_from([0.2, 0.5, 0, 1]))
def test_results_and_gradients_equal_the_loops(name, learned, steps, lanes, rate):
    torch.manual_seed(steps)
    rnn = MODULES[name]()
    x, reset, state = problem(rnn, steps, lanes, rate)
    initial = random_state(rnn) if learned else None
    assert_same_with_gradients(
        unroll(rnn, x, reset, state, initial_state=initial),
        loop(rnn, x, reset, state, initial),
        (x, state, initial, *rnn.parameters()),
    )


@pytest.mark.parametrize("learned", [False, True])
def test_long_lanes_with_no_reset_or_many(learned):
    rnn = nn.LSTM(2, 3, 2)
    x, _, _ = problem(rnn, 60, 4)
    reset = torch.rand(60, 4) < torch.tensor([0, 0.05, 0.5, 1])
    initial = torch.zeros(2, 3, requires_grad=learned), torch.zeros(2, 3, requires_grad=learned)
    state = nest.apply(lambda part: part.expand(4, 2, 3), initial)
    assert_same_with_gradients(
        unroll(rnn, x, reset, initial_state=initial),
        loop(rnn, x, reset, state, initial),
        (x, initial if learned else None),
    )


def test_a_running_sum_restarts_at_the_reset():
    x, reset = [[1], [2], [3], [4]], [[0], [0], [1], [0]]
    out, state = unroll(lambda x, total: (total + x, total + x), x, reset, [5])
    assert out.flatten().tolist() == [6, 8, 3, 7]
    assert state.tolist() == [7]


def test_a_cell_function_takes_nests():
    def cell(x, state):
        total, count = state["total"] + x["gain"], state["count"][0] + 1
        return (total, count), {"total": total, "count": (count,)}

    start = torch.tensor([10.0, 20.0], requires_grad=True)
    x, reset = {"gain": np.ones((3, 2, 2), np.float32)}, np.array([[0, 1], [1, 0], [0, 0]])
    (total, count), state = unroll(cell, x, reset, initial_state={"total": start, "count": (0,)})
    assert total[..., 1].tolist() == [[21, 21], [21, 22], [22, 23]]
    assert count.tolist() == [[1, 1], [1, 2], [2, 3]]
    assert torch.autograd.grad(state["total"].sum(), start)[0].tolist() == [2, 2]


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell"])
def test_a_nan_stops_at_a_reset(name):
    rnn = MODULES[name]()
    x, _, state = problem(rnn, 5, 2)
    state = nest.apply(lambda part: torch.full_like(part, torch.nan), state)
    reset = torch.tensor([[1, 1], [0, 0], [0, 1], [0, 0], [0, 0]]).bool()
    out, _ = unroll(rnn, x, reset, state)
    assert all(g.isfinite().all() for g in torch.autograd.grad(out.sum(), [x, *rnn.parameters()]))
    reset[0, 1] = False
    got = unroll(rnn, x, reset, state)
    assert got[0][2:].isfinite().all()
    assert_close(got, loop(rnn, x, reset, state), equal_nan=True)


@pytest.mark.parametrize("name", ["deep LSTM", "GRU"])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_training_sees_what_acting_saw(name, mode):
    rnn = MODULES[name]()
    initial = nest.apply(torch.Tensor.detach, random_state(rnn))

    @torch.no_grad()
    def policy(obs, state):
        out, state = unroll(rnn, obs[None, :, :2], np.zeros((1, 3)), state)
        return PolicyOutput(np.ones(3, int), extras={"out": out[0]}, state=state)

    envs = make_vec("CartPole-v1", 3, autoreset_mode=mode)
    with Collector(envs, policy, length=16, seed=0, initial_state=initial) as collector:
        for chunk in collector.collect(), collector.collect():
            assert chunk.reset[1:].any()
            out, _ = unroll(
                rnn, chunk.obs[..., :2], chunk.reset, chunk.state, initial_state=initial
            )
            assert_close(out[chunk.valid], to_torch(chunk).extras["out"][chunk.valid])


def test_lists_and_read_only_float64_arrays_work():
    rnn = nn.LSTM(2, 3)
    x, reset, state = problem(rnn)
    arrays = nest.apply(lambda t: t.detach().double().numpy(), (x, state))
    for array in nest.leaves(arrays):
        array.flags.writeable = False
    got = unroll(rnn, arrays[0], reset.int().tolist(), arrays[1])
    assert_close(got, loop(rnn, x, reset, state))


class Doubled(nn.LSTM):
    def forward(self, x, state):
        out, (h, c) = super().forward(x, state)
        return 2 * out, (h, c / 2)


def hooked():
    rnn = nn.LSTM(2, 3)
    rnn.register_forward_hook(lambda _, inputs, result: (result[0] + 1, result[1]))
    return rnn


def parametrized():
    return nn.utils.parametrizations.weight_norm(nn.LSTM(2, 3), "weight_ih_l0")


@pytest.mark.parametrize("make", [lambda: Doubled(2, 3, batch_first=True), hooked, parametrized])
def test_changes_to_the_module_are_honoured(make):
    rnn = make()
    args = problem(rnn)
    assert_same_with_gradients(unroll(rnn, *args), loop(rnn, *args), tuple(rnn.parameters()))


@pytest.mark.parametrize(("steps", "learned"), [(1, False), (9, False), (9, True)])
def test_dropout_acts_in_training_only(steps, learned):
    rnn = nn.LSTM(2, 3, 2, dropout=1.0)
    args, initial = problem(rnn, steps), random_state(rnn) if learned else None
    for training in True, False:
        rnn.train(training)
        assert_close(unroll(rnn, *args, initial_state=initial), loop(rnn, *args, initial))
    rnn.train().dropout = 0.5
    out, (h, _) = unroll(rnn, *args, initial_state=initial)
    assert_close(out[-1], h[:, -1])


@pytest.mark.parametrize("name", ["projected LSTM", "GRU"])
def test_the_packed_pieces_that_other_devices_use(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.delattr(_fused.Pieces, "run")
    rnn = MODULES[name]()
    args, initial = problem(rnn), random_state(rnn)
    got, expected = unroll(rnn, *args, initial_state=initial), loop(rnn, *args, initial)
    assert_same_with_gradients(got, expected, (args[0], args[2], initial))


def test_an_lstm_layer_takes_one_call_to_the_kernel(monkeypatch):
    calls, kernel = [], torch.lstm
    monkeypatch.setattr(torch, "lstm", lambda *a, **k: calls.append(1) or kernel(*a, **k))
    monkeypatch.delattr(_fused, "Pieces")
    rnn = nn.LSTM(2, 3, 2)
    x, reset, state = problem(rnn)
    unroll(rnn, x, reset, state, initial_state=(np.zeros((2, 3)), np.zeros((2, 3))))
    assert len(calls) == 2


def add(x, state):
    return x, state + 1


H = torch.zeros(4, 1, 3)
ERRORS = [
    ({"rnn": "lstm"}, TypeError, "rnn must be an instance of nn.LSTM"),
    ({"rnn": nn.LSTM}, TypeError, "rnn must be an instance of nn.LSTM"),
    ({"rnn": nn.GRU(2, 3, bidirectional=True)}, ValueError, "must have bidirectional=False"),
    ({"x": torch.zeros(4, 2)}, ValueError, "got (4, 2); for a single step, pass x[None]"),
    ({"x": torch.zeros(5, 4, 7)}, ValueError, "x must have shape (T, N, 2), got (5, 4, 7)"),
    ({"x": torch.zeros(4, 0, 2)}, ValueError, "with T, N >= 1, got [4, 0, 2]"),
    ({"reset": np.zeros((4, 5))}, ValueError, "reset must have shape (5, 4), got (4, 5)"),
    ({"reset": np.full((5, 4), 0.5)}, ValueError, "reset must hold True, False, 0 or 1"),
    ({"state": H}, TypeError, "state must be a tuple (h, c) of shapes (4, 1, 3)"),
    ({"state": swap((H, H))}, ValueError, "(4, 1, 3), that is [N, layers, H], got (1, 4, 3)"),
    ({"initial_state": (H, H)}, ValueError, "initial_state[0] must have shape (1, 3)"),
    ({"rnn": nn.GRU(2, 3), "state": (H, H)}, TypeError, "state must be one tensor or array"),
    ({"rnn": add}, ValueError, "needs state or initial_state"),
    ({"rnn": add, "state": {"a": H[0]}}, ValueError, "state['a'] must have shape (4, ...)"),
    ({"rnn": add, "state": H, "initial_state": H}, ValueError, "one lane of state, [1, 3]"),
    ({"rnn": lambda x, s: s, "state": H}, TypeError, "rnn must return (out, state)"),
    ({"rnn": lambda x, s: (x, x), "state": H}, ValueError, "given, [4, 1, 3], got [4, 2]"),
]


@pytest.mark.parametrize(("change", "kind", "message"), ERRORS)
def test_a_wrong_argument_is_named(change, kind, message):
    arguments = {"rnn": nn.LSTM(2, 3), "x": torch.zeros(5, 4, 2), "reset": np.zeros((5, 4))}
    with pytest.raises(kind, match=re.escape(message)):
        unroll(**arguments | change)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell])
def test_all_states_are_the_final_states_of_ever_longer_runs(kind):
    rnn, x, reset = kind(2, 3), torch.randn(4, 2, 2), [[0, 1], [1, 0], [0, 0], [0, 1]]
    out, states = unroll(rnn, x, reset, all_states=True)
    assert_close(out, unroll(rnn, x, reset)[0])
    for t in range(4):
        after = tuple(part[t] for part in states) if isinstance(states, tuple) else states[t]
        assert_close(after, unroll(rnn, x[: t + 1], reset[: t + 1])[1])


def test_no_reset_mask_means_no_resets_and_no_rows_leave_the_state():
    gru, x, state = nn.GRU(2, 3), torch.randn(4, 2, 2), torch.randn(2, 1, 3)
    assert_close(unroll(gru, x, None, state)[0], gru(x, state.transpose(0, 1))[0])
    out, after = unroll(gru, x[:0], np.zeros((0, 2), bool), state)
    assert out.shape == (0, 2, 3) and torch.equal(after, state)


def test_an_lstm_takes_numpys_32_bit_integers_on_windows(monkeypatch):
    class Narrow(np.ndarray):
        def cumsum(self, axis):
            return np.asarray(self).cumsum(axis, dtype=np.int32)

    lstm = nn.LSTM(2, 3)
    x = torch.randn(4, 1, 2)
    reset = np.array([[0], [0], [1], [0]], bool)
    expected, _ = unroll(lstm, x, reset)
    monkeypatch.setattr(np, "arange", functools.partial(np.arange, dtype=np.int32))
    zeros = (torch.zeros(1, 1, 3),) * 2
    out, _ = _fused.run_fused(lstm, x, reset.view(Narrow), zeros, zeros)
    torch.testing.assert_close(out, expected)


def test_float64_never_reaches_a_device_that_may_lack_it():
    class LikeMps(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                assert result.dtype != torch.float64
            return result

    lstm = nn.LSTM(2, 3, device="meta")
    state = (np.zeros((1, 1, 3)),) * 2
    with LikeMps():
        out, _ = unroll(lstm, np.zeros((4, 1, 2)), None, state)
    assert out.dtype == torch.float32
