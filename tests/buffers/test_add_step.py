"""What both buffers make of single steps: gaps, and terminal observations."""

import numpy as np
import pytest
import torch

from envtools import Chunk, NStepBuffer, ReplayBuffer
from tests.buffers.replay_helpers import filled

OBSERVATIONS = {
    "number": float,
    "tensor": lambda i: torch.tensor([i, np.nan]),
    "nest": lambda i: {"same": np.zeros(2), "parts": (0, np.float32([i]))},
    "text": lambda i: {"same": 0, "words": f"room {i}"},
}


def windows(kind, steps, **options):
    """Return the transition at each step, whose action must be its number."""
    if kind is NStepBuffer:
        buffer = NStepBuffer(3, 0.5)
        batches = [buffer.add_step(*step, **options) for step in steps]
    else:
        buffer = filled(9, n=3)
        for step in steps:
            buffer.add_step(*step, **options)
        batches = [buffer.sample(99)]
    found = {action: (batch, i) for batch in batches for i, action in enumerate(batch.action)}
    return [found[t] for t in range(len(steps))]


@pytest.mark.parametrize("kind", [NStepBuffer, ReplayBuffer])
@pytest.mark.parametrize("name", OBSERVATIONS)
@pytest.mark.parametrize(
    ("options", "rewards"), [({}, [2, 2, 150, 100]), ({"reset": False}, [27, 77, 150, 100])]
)
def test_an_unexpected_obs_is_a_gap_unless_reset_is_given(kind, name, options, rewards):
    obs = OBSERVATIONS[name]
    rows = enumerate([(0, 1), (1, 2), (10, 100), (11, 100)])
    steps = [(obs(i), t, reward, obs(i + 1), t == 3, False) for t, (i, reward) in rows]
    found = windows(kind, steps, **options)
    assert [batch.reward[i] for batch, i in found] == rewards
    assert found[0][0].discount[found[0][1]] > 0


def test_sequences_stop_at_a_gap_but_not_at_an_ending():
    replay = filled(9)
    for obs in (0, 10, 20):
        replay.add_step(obs, 0, 0, obs + 1, obs == 0, False)
    chunk = replay.sample_sequences(50, 3)
    assert chunk.valid[:, chunk.index.argmin()].tolist() == [1, 1, 0]


@pytest.mark.parametrize("kind", [NStepBuffer, ReplayBuffer])
@pytest.mark.parametrize("final", [None, {"x": np.float32([1, np.nan])}, {"x": [np.inf, 1]}])
def test_a_terminal_observation_that_is_missing_or_not_finite_is_zeros(kind, final):
    ((batch, i),) = windows(kind, [({"x": np.float32([1, 1])}, 0, 1, final, True, False)])
    assert batch.next_obs["x"][i].tolist() == [0, 0]


@pytest.mark.parametrize("kind", [NStepBuffer, ReplayBuffer, Chunk])
@pytest.mark.parametrize("narrow", ["obs", "next_obs"])
def test_rounding_to_float32_is_no_gap(kind, narrow):
    values = np.random.default_rng(0).normal(size=(6, 2))
    obs, next_obs = values[[0, 1, 2, 4]], values[[1, 2, 3, 5]]  # a real gap follows step 2
    if narrow == "obs":
        obs = [obs[0], *obs[1:].astype(np.float32)]
    else:
        next_obs = next_obs.astype(np.float32)
    ends = np.arange(4) == 3
    if kind is Chunk:
        rest = {"action": ends, "reward": np.ones(4), "terminated": ends, "truncated": ends & False}
        chunk = Chunk.from_arrays(obs=np.array(obs), next_obs=next_obs, **rest)
        assert chunk.truncated[:, 0].tolist() == [False, False, True, False]
    else:
        found = windows(kind, [(obs[t], t, 1, next_obs[t], ends[t], False) for t in range(4)])
        assert [batch.num_steps[i] for batch, i in found] == [3, 2, 1, 1]
        assert [batch.obs[i].tolist() for batch, i in found] == np.array(obs).tolist()


def test_no_window_is_cut_short_however_many_streams_wait():
    buffer = NStepBuffer(2, 0.5)
    for _ in range(1030):
        episode = Chunk.from_episode([0, 1, 2], [0, 0], [1, 1], terminated=True)
        assert len(buffer.add(episode[:1]).reward) == 0
