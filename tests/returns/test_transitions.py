"""`returns.transitions`, against a loop over rows and against a replay buffer."""

import numpy as np
import pytest
from hypothesis import given

from envtools import Chunk, ReplayBuffer, returns
from tests.strategies import assert_same, chunk_arrays, generators, nested_chunk, quick


@quick
@given(chunk_arrays(max_rows=6), generators)
def test_each_lane_is_folded_as_a_plain_loop_does(arrays, rng):
    arrays["valid"][0] = True
    chunk = Chunk.from_arrays(**arrays, extras={"tag": arrays["obs"]})
    rows, lanes = chunk.shape
    gamma, reward = rng.random((rows, lanes)), rng.normal(size=(rows, lanes, 2))
    gamma[~arrays["valid"]] = np.nan
    expected = []
    for n in range(lanes):
        total, discount = 0.0, 1.0
        for t in range(rows):
            total = total + discount * reward[t, n]
            discount *= 0 if arrays["terminated"][t, n] else gamma[t, n]
            if t + 1 == rows or arrays["reset"][t + 1, n] or not arrays["valid"][t + 1, n]:
                break
        reward[t + 1 :, n] = np.nan
        expected.append((total, discount, arrays["next_obs"][t, n], t + 1))
    total, discount, next_obs, num_steps = map(np.array, zip(*expected, strict=True))

    batch = returns.transitions(chunk, gamma=gamma, reward=reward)
    np.testing.assert_allclose(batch.reward, total, rtol=1e-6)
    np.testing.assert_allclose(batch.discount, discount, rtol=1e-6)
    assert batch.reward.dtype == batch.discount.dtype == np.float32
    assert_same((batch.next_obs, batch.num_steps), (next_obs, num_steps))
    first = arrays["obs"][0]
    assert_same((batch.obs, batch.action, batch.extras), (first, -first, {"tag": first}))


def test_nested_observations_and_tensors_are_folded():
    from envtools.torch import to_torch

    batch = returns.transitions(to_torch(nested_chunk()), gamma=0.5)
    assert batch.reward.numpy().tolist() == [3] and batch.discount.numpy().tolist() == [0.25]
    assert batch.next_obs["pixels"].numpy().tolist() == [[2, 2]]
    assert batch.next_obs["parts"][1].tolist() == ["s2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gamma": 1.5}, "gamma must be a number from 0 to 1"),
        ({"gamma": [[1], [np.nan], [1]]}, "gamma must hold numbers from 0 to 1, got nan"),
        ({"gamma": [1, 1, 1]}, r"gamma must have shape \(3, 1\)"),
        ({"gamma": 1, "reward": np.ones((3, 1, 1))}, r"reward must have shape \(3, 1\)"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        returns.transitions(nested_chunk(), **arguments)


def test_a_lane_with_no_first_step_is_refused_and_the_advice_works():
    zeros = np.zeros((1, 2))
    flags = {"terminated": zeros, "truncated": zeros, "valid": [[1, 0]]}
    chunk = Chunk.from_arrays(obs=zeros, action=zeros, reward=[[5, 6]], next_obs=zeros, **flags)
    with pytest.raises(ValueError, match=r"lane 1 .* chunk\[:, chunk.valid\[0\]\]"):
        returns.transitions(chunk, gamma=1)
    assert returns.transitions(chunk[:, chunk.valid[0]], gamma=1).reward.tolist() == [5]


@quick
@given(chunk_arrays())
def test_a_read_folds_into_what_replay_samples(arrays):
    arrays["valid"][0] = True
    replay = ReplayBuffer(100, gamma=0.9, n=3, seed=0)
    replay.add(Chunk.from_arrays(**arrays, extras={"tag": arrays["obs"]}))
    sample = replay.sample(16)
    batch = returns.transitions(replay.read(sample.index, 3), gamma=0.9)
    assert_same(batch.as_dict(), sample.as_dict())
    blind = returns.transitions(replay.read(sample.index, 3, obs=False), gamma=0.9)
    assert_same(blind.as_dict(), {**sample.as_dict(), "obs": {}, "next_obs": {}})
