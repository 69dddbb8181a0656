"""Info keys recorded as extras."""

import numpy as np
import pytest
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics
from gymnasium.wrappers import vector as stock

from envtools import RecordChunks, VectorRecordChunks
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h


@pytest.fixture(params=[(None, False)] + [(m, wrap) for m in h.MODES for wrap in (False, True)])
def record(request):
    """Record at least four steps of an env, alone or as the second lane of a vector env."""
    mode, as_list = request.param

    def record(make, info_keys, field):
        if mode is None:
            return h.column(h.run_single(RecordChunks(make(), 3, info_keys=info_keys), 4), field)
        envs = h.sync(mode, make(), make())
        envs = stock.DictInfoToList(envs) if as_list else envs
        return h.column(h.run(VectorRecordChunks(envs, 3, info_keys=info_keys), 5), field, 1)[:4]

    return record


CASES = {
    "number": (lambda t: {"x": t}, ["x"], [1, 2]),
    "flag": (lambda t: {"x": np.bool_(t == 2)}, ["x"], [False, True]),
    "array": (lambda t: {"x": np.full(2, t)}, ["x"], [[1, 1], [2, 2]]),
    "text": (lambda t: {"x": "ab"[:t]}, ["x"], ["a", "ab"]),
    "only at the end": (lambda t: {"x": 0.5} if t == 2 else {}, {"x": -1}, [-1, 0.5]),
    "never at the end": (lambda t: {"x": 0.5} if t == 1 else {}, {"x": -1}, [0.5, -1]),
    "int then float": (lambda t: {"x": [0, 0.7][t - 1]}, ["x"], [0, 0.7]),
    "bool then int": (lambda t: {"x": [True, 5][t - 1]}, ["x"], [1, 5]),
    "narrow then wide": (lambda t: {"x": [np.int8(1), 1000][t - 1]}, ["x"], [1, 1000]),
}


@pytest.mark.parametrize("name", CASES)
def test_values(record, name):
    make_info, keys, expected = CASES[name]
    assert record(lambda: h.with_info(make_info), keys, "x") == expected * 2


def test_nested(record):
    def make():
        return h.with_info(lambda t: {"x": {"a": {"b": t}, "c": 0}})

    assert record(make, ["x"], lambda chunk: chunk.extras["x"]["a"]["b"]) == [1, 2, 1, 2]


def test_a_default_never_gives_way_to_the_reset_info(record):
    assert record(lambda: h.with_info(lambda t: {}), {"step": -1}, "step") == [-1] * 4


def test_a_nested_default_chooses_the_inner_keys(record):
    def make():
        return RecordEpisodeStatistics(ScriptedEnv(2, rewards=3))

    scores = record(make, {"episode": {"r": 0.0}}, lambda chunk: chunk.extras["episode"]["r"])
    assert scores == [0, 6, 0, 6]


@h.each_mode
def test_a_key_that_a_vector_wrapper_adds(mode, monkeypatch):
    monkeypatch.setattr("gymnasium.__version__", "1.4.0")  # earlier ones get one episode right
    envs = stock.RecordEpisodeStatistics(h.sync(mode, ScriptedEnv(2)))
    envs = VectorRecordChunks(envs, 2, info_keys={"episode": {"r": 0.0, "l": 0, "t": 0.0}})
    assert h.run(envs, 2)[0].extras["episode"]["l"].tolist() == [[0], [2]]


@h.each_mode
def test_a_key_that_a_third_party_vector_wrapper_adds(mode):
    class Bonus(VectorWrapper):
        def step(self, actions):
            *result, info = self.env.step(actions)
            return *result, {**info, "bonus": result[1] * 2}

    envs = VectorRecordChunks(Bonus(h.sync(mode, ScriptedEnv(2))), 2, info_keys=["bonus", "step"])
    chunks = h.run(envs, 2)
    assert (h.column(chunks, "bonus"), h.column(chunks, "step")) == ([2, 2], [1, 2])


@pytest.mark.parametrize(
    ("make_info", "error", "message"),
    [
        (lambda t: {}, KeyError, r"info\['x'\] is missing.*give a default"),
        (lambda t: {"x": 1} if t == 1 else {}, KeyError, r"info\['x'\] is missing"),
        (lambda t: {"x": np.zeros(t)}, ValueError, r"must keep its shape \(1,\), got \(2,\)"),
        (lambda t: {"x": {str(t): 0}}, ValueError, "was not there on earlier steps"),
    ],
)
def test_errors(record, make_info, error, message):
    with pytest.raises(error, match=message):
        record(lambda: h.with_info(make_info), ["x"], "x")
