"""`to_torch`, `masked_mean`, and tensors as arguments elsewhere."""

import pickle

import numpy as np
import pytest
import torch

from envtools import Chunk, NStepBuffer, Steps, returns
from envtools.torch import masked_mean, to_torch
from tests.strategies import assert_same, nested_chunk, recurrent_chunks


def from_torch(data):
    """Undo `to_torch` on a nest, and fail on any numbers that it left as arrays."""
    if isinstance(data, dict):
        return {key: from_torch(item) for key, item in data.items()}
    if isinstance(data, tuple):
        return tuple(map(from_torch, data))
    return data if data is None or data.dtype == object else data.numpy()


VIEWS = {
    "as_dict": lambda chunk: chunk.as_dict(),
    "flatten": lambda chunk: chunk.flatten(),
    "slice": lambda chunk: chunk[:2, [0, 0]].as_dict(),
    "pickle": lambda chunk: pickle.loads(pickle.dumps(chunk)).as_dict(),
    "reward": lambda chunk: chunk.replace(reward=chunk.reward * 2).as_dict(),
    "extras": lambda chunk: chunk.replace(extras={"n": [[1]] * 3, "s": [["a"]] * 3}).as_dict(),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("make", [nested_chunk, lambda: recurrent_chunks(3).collect()])
def test_a_torch_chunk_has_the_same_data_and_methods(view, make):
    chunk = make()
    assert_same(from_torch(VIEWS[view](to_torch(chunk))), VIEWS[view](chunk))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "u2", "u4", "u8", "f2", "f8"])
def test_next_obs_keeps_every_dtype(dtype):
    chunk = Chunk.from_episode(np.array([0, 0, 1], dtype), [0, 0], [1, 1], terminated=True)
    assert_same(to_torch(chunk).next_obs.numpy(), chunk.next_obs)


def test_transitions_convert_and_the_buffer_takes_torch_chunks():
    expected = NStepBuffer(2, 0.5).add(nested_chunk())
    assert_same(from_torch(to_torch(expected).as_dict()), expected.as_dict())
    assert_same(NStepBuffer(2, 0.5).add(to_torch(nested_chunk())).as_dict(), expected.as_dict())


def test_device():
    chunk = to_torch(recurrent_chunks(3).collect(), "meta")
    assert {x.device.type for x in (chunk.obs, chunk.valid, chunk.state)} == {"meta"}


@pytest.mark.filterwarnings("error")
def test_arrays_that_torch_cannot_share_are_copied():
    column = np.ones(3, [("flag", "u1"), ("x", "f4")])["x"]
    arrays = np.arange(3)[::-1], np.broadcast_to(7, 3), np.arange(3).astype(">f4"), column
    assert [x.tolist() for x in to_torch(arrays)] == [x.tolist() for x in arrays]


def test_to_torch_refuses_other_things():
    with pytest.raises(TypeError, match=r"data must be a Chunk.*'text'"):
        to_torch("text")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("source", ["chunk", "torch chunk", "steps"])
def test_torch_values_give_detached_torch_results(dtype, source):
    chunk = Chunk.from_episode([2.0, 2.0, 10.0], [0, 0], [1, 1], terminated=False)
    tensors = to_torch(chunk)
    steps = Steps(tensors.reward, terminated=tensors.terminated, truncated=tensors.truncated)
    weight = torch.ones((), dtype=dtype, requires_grad=True)
    value = weight * tensors.obs.to(dtype)
    next_value = tensors.next_value(value, lambda obs: weight * obs)
    first = {"chunk": chunk, "torch chunk": tensors, "steps": steps}[source]
    results = returns.gae(first, value=value, next_value=next_value, gamma=torch.tensor(0.5), lam=1)
    assert [x[:, 0].tolist() for x in results] == [[2, 4], [4, 6]]
    for result in (next_value, *results):
        assert not result.requires_grad
        assert result.dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, torch.BoolTensor])
@pytest.mark.parametrize(
    ("valid", "mean", "grad"), [([1, 1, 0, 0], 3, [0.5, 0.5, 0, 0]), ([0] * 4, 0, [0] * 4)]
)
def test_padding_reaches_neither_mean_nor_gradient(form, valid, mean, grad):
    x = torch.tensor([2, 4, torch.nan, torch.nan], requires_grad=True)
    result = masked_mean(x, form(valid))
    result.backward()
    assert (result.item(), x.grad.tolist()) == (mean, grad)


def test_the_mask_covers_leading_axes():
    assert masked_mean(torch.tensor([[1, 2], [30, 40]]), [1, 0]) == 1.5


def test_a_half_precision_sum_does_not_overflow():
    result = masked_mean(torch.full((1000,), 100, dtype=torch.float16), np.ones(1000, bool))
    assert (result.item(), result.dtype) == (100, torch.float16)


@pytest.mark.parametrize(("valid", "got"), [([1, 1, 1], r"\(3,\)"), ([0.5, 1], "0.5")])
def test_bad_masks(valid, got):
    with pytest.raises(ValueError, match=f"valid must.*got {got}"):
        masked_mean(torch.ones(2, 3), valid)
