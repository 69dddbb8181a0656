"""The recording wrappers as Gymnasium wrappers, and how they meet bad input."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence

from envtools import RecordChunks, VectorRecordChunks
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_check_env(name):
    check_env(RecordChunks(gymnasium.make(name), 4), skip_render_check=True)


def test_a_rebuilt_env_feeds_the_same_callback():
    class Sink(list):
        def add(self, chunk):
            self.append(chunk)

    sink = Sink()
    env = RecordChunks(gymnasium.make("CartPole-v1"), 3, on_chunk=sink.add, info_keys={"x": 2})
    rebuilt = gymnasium.make(env.spec)
    h.run_single(rebuilt, 3)
    assert rebuilt.spec.additional_wrappers == env.spec.additional_wrappers
    assert h.column(sink, "x") == [2, 2, 2]


def test_the_spec_survives_json():
    env = RecordChunks(gymnasium.make("FrozenLake-v1"), np.int64(3), info_keys=iter(["prob"]))
    rebuilt = gymnasium.make(type(env.spec).from_json(env.spec.to_json()))
    assert h.run_single(rebuilt, 1)[0].extras["prob"].shape == (3, 1)


def test_the_single_wrapper_is_transparent():
    returned = []
    env = RecordChunks(h.Edited(ScriptedEnv(2), lambda *r: returned.append(r) or r), 1)
    assert data_equivalence(env.reset(seed=1), ScriptedEnv(2).reset(seed=1))
    assert env.step(0) is returned[0] and env.step(0) is returned[1]


@h.each_mode
def test_the_vector_wrapper_is_transparent(mode):
    plain, envs = h.vector(mode), VectorRecordChunks(h.vector(mode), 3, info_keys=["step"])
    assert data_equivalence(envs.reset(seed=1), plain.reset(seed=1), exact=True)
    for _ in range(8):
        assert data_equivalence(h.step(envs, [0, 1, 0]), h.step(plain, [0, 1, 0]), exact=True)


@pytest.fixture(params=["single", "vector"])
def wrap(request):
    """Wrap one env either way. Return the wrapper, and a function that batches an action."""

    def wrap(env, *args, **kwargs):
        if request.param == "single":
            return RecordChunks(env, *args, **kwargs), lambda action: action
        return VectorRecordChunks(h.sync(h.DISABLED, env), *args, **kwargs), lambda a: [a]

    return wrap


@pytest.mark.parametrize(
    ("kwargs", "error"),
    [
        ({"length": 0}, ValueError),
        ({"length": -1}, ValueError),
        ({"length": 2.5}, ValueError),
        ({"length": None}, TypeError),
        ({"on_chunk": []}, TypeError),
        ({"info_keys": "lives"}, TypeError),
        ({"info_keys": [1]}, TypeError),
    ],
)
def test_bad_arguments(wrap, kwargs, error):
    with pytest.raises(error, match=f"{next(iter(kwargs))} must be"):
        wrap(ScriptedEnv(2), **{"length": 4, **kwargs})


def test_the_wrong_wrapper_names_the_right_one():
    with pytest.raises(TypeError, match="use VectorRecordChunks"):
        RecordChunks(h.vector(h.SAME), 4)
    with pytest.raises(TypeError, match="use RecordChunks"):
        VectorRecordChunks(ScriptedEnv(2), 4)


def test_stepping_needs_a_reset(wrap):
    env, batch = wrap(gymnasium.wrappers.TimeLimit(ScriptedEnv(9), 1), 1)
    for _ in range(2):
        with pytest.raises(ResetNeeded, match="reset"):
            env.step(batch(0))
        env.reset()
        env.step(batch(0))
    assert h.column(env.pop_chunks(), "obs") == [[0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("action", "error"), [([0, 1], ValueError), (0.5, ValueError), ("a", TypeError)]
)
def test_a_bad_action_never_reaches_the_env(wrap, action, error):
    inner = h.logged([5])
    env, batch = wrap(inner, 2)
    env.reset()
    env.step(batch(np.int32(1)))
    with pytest.raises(error, match="action must"):
        env.step(batch(action))
    env.step(batch(0))
    h.assert_matches_logs(env.pop_chunks(), [inner.log])


def test_a_bad_reset_mask_changes_nothing():
    envs = VectorRecordChunks(h.vector(h.SAME), 2)
    with pytest.raises(ResetNeeded, match="all lanes"):
        envs.reset(options={"reset_mask": np.array([True, False, False])})
    envs.reset()
    for mask in (np.ones(2, bool), np.zeros(3, bool)):
        with pytest.raises((ValueError, AssertionError), match="reset_mask"):
            envs.reset(options={"reset_mask": mask})
        envs.step([0, 0, 0])
    h.assert_matches_logs(envs.pop_chunks(), envs.env.get_attr("log"))


def test_reset_options_need_no_mask():
    envs = VectorRecordChunks(gymnasium.make_vec("CartPole-v1", 2, "sync"), 1)
    envs.reset(options={"low": 0.125, "high": 0.125})
    envs.step([0, 0])
    assert (envs.pop_chunks()[0].obs == 0.125).all()


@pytest.mark.parametrize("error", [ValueError, OSError])
@pytest.mark.parametrize("mask", [None, [True, True, False]])
def test_a_reset_that_fails_half_way_must_be_done_again(mask, error):
    class Fragile(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            if options:
                raise error("the env broke")
            return self.env.reset(seed=seed)

    inner = h.sync(h.SAME, ScriptedEnv(9), Fragile(ScriptedEnv(9)), ScriptedEnv(9))
    envs = VectorRecordChunks(inner, 4)
    envs.reset()
    with pytest.raises(error, match="the env broke"):
        envs.reset(options={"fail": True} | ({"reset_mask": np.array(mask)} if mask else {}))
    with pytest.raises(ResetNeeded):
        envs.step([0, 0, 0])


@pytest.mark.parametrize("go_on", [False, True])
def test_a_failing_env_loses_nothing(wrap, go_on):
    env, batch = wrap(h.failing_once(ScriptedEnv(9), 3), 8)
    env.reset()
    with pytest.raises(OSError, match="the env broke"):
        for _ in range(3):
            env.step(batch(0))
    if go_on:
        with pytest.raises(ResetNeeded):
            env.step(batch(0))
        env.reset()
        env.step(batch(0))
    env.close()
    chunks = env.pop_chunks()
    assert h.column(chunks, "next_obs") == [[0, 1], [0, 2]] + [[1, 1]] * go_on
    assert h.column(chunks, "truncated")[1] == go_on


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda obs, *rest: (obs[:1], *rest), r"observation must have shape \(2,\), got \(1,\)"),
        (
            lambda obs, _, *rest: (obs, np.ones(2), *rest),
            r"reward must be a real number.*scalarise",
        ),
    ],
)
def test_a_malformed_result_is_refused(edit, message):
    env = RecordChunks(h.Edited(ScriptedEnv(9), lambda *r: edit(*r) if r[0][1] == 2 else r), 2)
    with pytest.raises(ValueError, match=message):
        h.run_single(env, 2)
    env.close()
    assert h.column(env.pop_chunks(), "next_obs") == [[0, 1]]


def test_a_chunk_that_the_callback_refuses_can_be_popped(wrap):
    env, batch = wrap(ScriptedEnv(9), 1, on_chunk=lambda chunk: 1 / int(chunk.obs[0, 0, 1]))
    env.reset()
    with pytest.raises(ZeroDivisionError):
        env.step(batch(0))
    env.step(batch(0))
    assert h.column(env.pop_chunks(), "obs") == [[0, 0]]


@pytest.mark.parametrize(("size", "count"), [(1, 1024), (2**22, 31)])
def test_chunks_that_pile_up_bring_a_warning(size, count):
    space = spaces.Box(0, 1, (size,), np.uint8)
    inner = gymnasium.wrappers.TransformObservation(ScriptedEnv(9), lambda _: space.low, space)
    env = RecordChunks(inner, 1)
    assert len(h.run_single(env, count - 1)) == count - 1
    with pytest.warns(RuntimeWarning, match=f"{count} recorded chunks.*pop_chunks"):
        assert len(h.run_single(env, count)) == count
