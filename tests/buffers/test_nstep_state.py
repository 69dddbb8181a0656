"""`NStepBuffer.state_dict`: no held step is stranded, or joined across the break."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envtools import NStepBuffer
from tests.buffers.test_cuts import assert_windows, expected_windows, streams
from tests.strategies import assert_same, nested_chunk, quick
from tests.test_normalizer import through_a_file

SAVED = Path(__file__).parents[1] / "saved" / "nstep_buffer-format-1.json"


@quick
@given(streams(), st.sampled_from([1, 2, 5]), st.data())
def test_a_break_cuts_the_windows_and_loses_no_step(stream, n, data):
    chunk, parts = stream
    count = data.draw(st.integers(1, len(parts)))
    row = sum(part.shape[0] for part in parts[:count])
    expected = expected_windows(chunk[:row], n)
    if count < len(parts):
        expected |= expected_windows(chunk[row:], n)

    buffer = NStepBuffer(n, 0.5)
    batches = [buffer.add(part) for part in parts[:count]]
    resumed = NStepBuffer(n, 0.5)
    resumed.load_state_dict(through_a_file(buffer.state_dict()))
    batches += [resumed.add(part) for part in parts[count:]] or [resumed.flush()]
    for batch in batches:
        assert_windows(batch, expected)
    assert sorted(np.concatenate([batch.obs for batch in batches])) == sorted(expected)


def test_single_steps_are_not_joined_across_the_break():
    buffer = NStepBuffer(3, 0.5)
    buffer.add_step(0, 0, 1.0, 1, False, False)
    resumed = NStepBuffer(3, 0.5)
    resumed.load_state_dict(buffer.state_dict())
    assert resumed.add_step(1, 0, 100.0, 2, True, False).reward.tolist() == [1, 100]
    assert buffer.add_step(1, 0, 100.0, 2, True, False).reward.tolist() == [51, 100]


def held_nested_step():
    buffer = NStepBuffer(3, 0.5)
    buffer.add(nested_chunk()[:1])
    return buffer


def test_the_saved_state_of_version_1_opens():
    buffer = NStepBuffer(3, 0.5)
    buffer.load_state_dict(json.loads(SAVED.read_text()))
    assert_same(buffer.flush().as_dict(), held_nested_step().flush().as_dict())


def test_a_damaged_state_changes_nothing():
    buffer = held_nested_step()
    before = buffer.state_dict()
    with pytest.raises(ValueError, match="damaged"):
        buffer.load_state_dict(before | {"rows": 7})
    assert buffer.state_dict() == before


def test_steps_that_were_joined_despite_a_mismatch_stay_joined():
    buffer, resumed = NStepBuffer(3, 0.5), NStepBuffer(3, 0.5)
    buffer.add_step(0, 0, 1.0, 1, False, False)
    buffer.add_step(7, 0, 1.0, 8, False, False, reset=False)
    resumed.load_state_dict(buffer.state_dict())
    assert resumed.flush().num_steps.tolist() == [2, 1]
