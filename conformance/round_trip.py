"""Holds what a ReplayBuffer gives, before and after saving, against steps that were played."""

import numpy as np
import pytest

from conformance.reference import assert_same_obs, pick
from envtools import ReplayBuffer

GAMMA = 0.9
N = 3


def numbered(chunks):
    """Give each valid row its lane and its step number as extras, to trace a sample back."""
    taken = 0
    for chunk in chunks:
        lane = np.indices(chunk.shape)[1]
        time = taken + chunk.valid.cumsum(axis=0) - 1
        taken = taken + chunk.valid.sum(axis=0)
        yield chunk.replace(extras={"lane": lane, "time": time})


def window(steps, start):
    """Return up to N steps from `start`, within one episode."""
    result = []
    for step in steps[start : start + N]:
        result.append(step)
        if step.terminated or step.truncated:
            break
    return result


def assert_right_samples(replay, played, space):
    total = sum(len(steps) for steps in played)
    assert len(replay) == total
    batch = replay.sample(20 * total)  # enough to draw every step
    places = zip(batch.extras["lane"], batch.extras["time"], strict=True)
    rows = {place: row for row, place in enumerate(places)}
    assert len(rows) == total
    for (lane, time), row in rows.items():
        where = f"lane {lane}, window from step {time}"
        steps = window(played[lane], time)
        reward = sum(GAMMA**k * step.reward for k, step in enumerate(steps))
        discount = 0.0 if steps[-1].terminated else GAMMA ** len(steps)
        assert_same_obs(pick(batch.obs, row), steps[0].obs, space, f"{where}: obs")
        assert_same_obs(pick(batch.next_obs, row), steps[-1].next_obs, space, f"{where}: next_obs")
        assert np.array_equal(batch.action[row], steps[0].action), where
        assert batch.reward[row] == pytest.approx(reward, rel=1e-5, abs=1e-5), where
        assert batch.discount[row] == pytest.approx(discount), where


def assert_round_trip(chunks, played, space, folder):
    replay = ReplayBuffer(10_000, gamma=GAMMA, n=N, seed=0)
    for chunk in numbered(chunks):
        replay.add(chunk)
    assert_right_samples(replay, played, space)
    replay.save(folder / "steps.replay")
    assert_right_samples(ReplayBuffer.load(folder / "steps.replay"), played, space)
