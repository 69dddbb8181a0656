"""The policy's outputs: extras, recurrent state, and the bootstraps that use them."""

import numpy as np
import pytest
import torch

from envtools import Collector, PolicyOutput, RecordChunks, VectorRecordChunks
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h


def value_fn(obs, state):
    """With a state that counts the episode's steps, this is 101 times the step."""
    return 100 * state[:, 0] + obs[:, 1]


def counting_policy(obs, state):
    value = value_fn(obs, state)
    state += 1
    return PolicyOutput(np.zeros(len(obs), int), {"value": value}, state)


def assert_bootstraps(chunks):
    for chunk in chunks:
        first = chunk.valid[0]
        np.testing.assert_array_equal(chunk.state[first, 0], chunk.obs[0, first, 1])
        expected = np.where(chunk.valid & ~chunk.terminated, 101 * chunk.next_obs[..., 1], 0)
        np.testing.assert_array_equal(chunk.next_value(chunk.extras["value"], value_fn), expected)


@h.each_mode
@pytest.mark.parametrize(("length", "rows"), [(1, 1), (4, 4), (5, 3)])
def test_collector_state(mode, length, rows):
    collector = Collector(h.vector(mode), counting_policy, length=length, initial_state=np.zeros(1))
    assert_bootstraps([collector.collect(rows) for _ in range(8)])


@h.each_mode
@pytest.mark.parametrize("length", [1, 3, 20])
def test_wrapper_state_across_resets_and_flushes(mode, length):
    envs = VectorRecordChunks(h.vector(mode), length)
    obs, _ = envs.reset()
    for t in range(16):
        state = obs[:, 1:]
        envs.annotate({"value": value_fn(obs, state)}, state, state + 1)
        if t == 9:
            envs.flush()
        obs, _, terminated, truncated, _ = envs.step(h.zeros(envs))
        mask = ((terminated | truncated) & (mode is h.DISABLED)) | [t == 4, t in (4, 7), False]
        if t == 12 or mask.any():
            obs, _ = envs.reset(options=None if t == 12 else {"reset_mask": mask})
    envs.close()
    assert_bootstraps(envs.pop_chunks())


@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_single_env_annotations(shape):
    env = RecordChunks(ScriptedEnv(2, endings="truncated"), 4)
    env.reset()
    for t in range(2):
        extras = {"value": 101.0 * t, "logits": torch.ones(2, requires_grad=True), "tag": "ab"}
        env.annotate(extras, np.full(shape, t), np.full(shape, t + 1))
        env.step(0)
    env.close()
    (chunk,) = env.pop_chunks()
    assert (chunk.state.shape, chunk.extras["logits"].shape) == ((1, 3), (4, 1, 2))
    assert h.column([chunk], "tag") == ["ab", "ab"]
    assert_bootstraps([chunk])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_torch_state_stays_torch_for_the_policy(dtype):
    seen, one = [], torch.ones((), dtype=dtype, requires_grad=True)

    def policy(obs, state):
        assert state[0].dtype == state[1].dtype == dtype
        seen.append(state[1][:, 0].tolist())
        return PolicyOutput(torch.zeros(2, dtype=torch.long), state=(state[0], state[1] + one))

    initial = torch.zeros(2, dtype=dtype), torch.full((1,), 5, dtype=dtype)
    collector = Collector(h.vector(h.SAME, [[2], [3]]), policy, length=2, initial_state=initial)
    _, chunk = next(collector), next(collector)
    assert seen == [[5, 5], [6, 6], [5, 7], [6, 5]]
    assert chunk.state[1].tolist() == [[5], [7]]


GOOD = {"extras": {"v": [1.0, 2.0]}, "state": np.zeros((2, 3))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extras": {"w": [1.0, 2.0]}}, r"keys \['v'\].*\['w'\]"),
        ({"extras": {"v": [1.0]}}, r"extras\['v'\] must have shape \(2,\)"),
        ({"extras": None}, "extras must be given on every step"),
        ({"state": np.zeros((2, 4))}, r"state must have shape \(2, 3\)"),
        ({"next_state": np.zeros((2, 3))}, "next_state must be given on every step"),
        (None, "extras must be given on every step"),
    ],
)
@pytest.mark.parametrize("length", [1, 4])
def test_a_changed_annotation_is_refused_and_changes_nothing(change, message, length):
    envs = VectorRecordChunks(h.vector(h.SAME, [[3], [3]]), length)
    envs.reset()
    envs.annotate(**GOOD)
    envs.step([0, 0])
    with pytest.raises(ValueError, match=message):
        envs.step([0, 0]) if change is None else envs.annotate(**{**GOOD, **change})
    envs.annotate(**GOOD)
    envs.step([1, 1])
    envs.flush()
    chunks = envs.pop_chunks()
    h.assert_matches_logs(chunks, envs.env.get_attr("log"))
    assert h.column(chunks, "v", 1) == [2, 2]


@pytest.mark.parametrize(
    ("note", "error", "message"),
    [
        ({"extras": [1, 2, 3]}, TypeError, "extras must be a dict"),
        ({"extras": {"v": 1.0}}, ValueError, r"begins with \(3,\)"),
        ({"extras": {"step": [1, 2, 3]}}, ValueError, "both have"),
        ({"state": np.zeros((1, 3, 8))}, ValueError, r"state.*begins with \(3,\)"),
        ({"next_state": np.zeros(3)}, ValueError, "without state"),
    ],
)
def test_a_bad_first_annotation_is_forgotten(note, error, message):
    envs = VectorRecordChunks(h.vector(h.SAME), 1, info_keys=["step"])
    envs.reset()
    with pytest.raises(error, match=message):
        envs.annotate(**note)
    envs.step([0, 0, 0])
    assert list(envs.pop_chunks()[0].extras) == ["step"]


@pytest.mark.parametrize(
    ("output", "initial", "message"),
    [
        ([0], np.zeros(2), "must return PolicyOutput"),
        (PolicyOutput([0], state=np.zeros(2)), np.zeros(2), r"must have shape \(1, 2\)"),
        (PolicyOutput([0], state=np.zeros((1, 2))), None, "pass initial_state"),
    ],
)
def test_a_wrong_state_from_the_policy(output, initial, message):
    with pytest.raises(ValueError, match=message):
        Collector(ScriptedEnv(2), lambda *_: output, length=2, initial_state=initial).collect()
