"""`Chunk.from_arrays` without `next_obs`, against a loop over rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from envtools import Chunk, ReplayBuffer, batching, returns
from envtools.testing import assert_chunk
from tests.strategies import chunk_arrays, quick


def plain_targets(arrays):
    """Give each usable row's 2-step target, by its observation, for gamma 0.5 and V(x) = x."""
    obs, valid, terminated = arrays["obs"], arrays["valid"], arrays["terminated"]

    def target(t, n, steps):
        if terminated[t, n]:
            return arrays["reward"][t, n]
        if t + 1 == len(obs) or arrays["truncated"][t, n] or not valid[t + 1, n]:
            return None
        if "reset" in arrays and arrays["reset"][t + 1, n]:
            return None
        rest = target(t + 1, n, steps - 1) if steps > 1 else None
        return arrays["reward"][t, n] + 0.5 * (obs[t + 1, n] if rest is None else rest)

    targets = {obs[t, n]: target(t, n, 2) for t, n in np.argwhere(valid)}
    return {key: value for key, value in targets.items() if value is not None}


@quick
@given(chunk_arrays(), st.booleans())
def test_every_row_that_is_kept_bootstraps_from_its_own_episode(arrays, with_reset):
    del arrays["next_obs"]
    if not with_reset:
        del arrays["reset"]
    expected = plain_targets(arrays)
    chunk = Chunk.from_arrays(**arrays)
    assert chunk.obs[chunk.valid].tolist() == list(expected)
    if not expected:
        return
    assert_chunk(chunk)
    next_value = chunk.next_value(chunk.obs, lambda obs: obs)
    target = returns.nstep(chunk, next_value=next_value, gamma=0.5, n=2)
    np.testing.assert_allclose(target[chunk.valid], list(expected.values()), atol=1e-4)

    replay = ReplayBuffer(100, gamma=0.5, n=2, seed=0)
    replay.add(chunk)
    batch = replay.sample(64)
    target = batch.reward + batch.discount * batch.next_obs
    np.testing.assert_allclose(target, [expected[obs] for obs in batch.obs], atol=1e-4)


def test_a_time_limit_moves_to_the_row_before_it():
    chunk = Chunk.from_arrays(
        obs={"x": [0, 1, 2, 10, 11]},
        action=np.zeros(5),
        reward=np.ones(5),
        terminated=[0, 0, 0, 0, 1],
        truncated=[0, 0, 1, 0, 0],
    )
    assert chunk.truncated[:, 0].tolist() == [0, 1, 0, 0, 0]
    finals = [episode.next_obs["x"][:, 0].tolist() for episode in batching.episodes([chunk])]
    assert finals == [[1, 2], [11, 11]]
