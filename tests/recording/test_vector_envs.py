"""Recording Gymnasium's vector envs, its vector wrappers, and third-party vector envs."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as stock

from envtools import Collector, VectorRecordChunks
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h


@h.each_mode
@pytest.mark.parametrize("kind", h.KINDS)
def test_sync_and_async(mode, kind):
    envs = VectorRecordChunks(h.vector(mode, **h.KINDS[kind]), 4, info_keys=["step"])
    chunks = h.run(envs, 15)
    h.assert_matches_logs(chunks, envs.env.get_attr("log"))
    assert h.column(chunks, "step", 1)[:4] == [1, 2, 3, 1]
    envs.close()


@pytest.mark.parametrize("kind", ["sync", "async", "async-pipes"])
@pytest.mark.parametrize("mask", [None, [True, False, False], [False, False, True]])
@pytest.mark.parametrize("length", [2, 8])
def test_reset_while_an_autoreset_is_pending(kind, mask, length):
    envs = VectorRecordChunks(h.vector(h.NEXT, [[2], [2], [9]], **h.KINDS[kind]), length)
    envs.reset()
    for t in range(5):
        if t == 2:
            envs.reset(options=mask and {"reset_mask": np.array(mask)})
        envs.step(h.zeros(envs))
    logs = envs.env.get_attr("log")
    logs[2][1]["truncated"] = length > 2 and logs[2][1].get("abandoned", False)
    envs.close()
    h.assert_matches_logs(envs.pop_chunks(), logs)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_stepping_a_finished_lane_is_refused_when_autoreset_is_disabled(kind):
    envs = VectorRecordChunks(h.vector(h.DISABLED, [[3], [1]], **h.KINDS[kind]), 4)
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(ResetNeeded, match=r"lanes \[1\].*reset_mask"):
        envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([False, True])})
    envs.step([1, 1])
    envs.flush()
    h.assert_matches_logs(envs.pop_chunks(), envs.env.get_attr("log"))
    envs.close()


def test_resetting_some_finished_lanes_leaves_the_others_waiting():
    envs = VectorRecordChunks(h.vector(h.DISABLED, [[1], [1]]), 4)
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    with pytest.raises(ResetNeeded, match=r"lanes \[1\]"):
        envs.step([0, 0])


ANY_MODE = {
    "ClipReward": lambda e: stock.ClipReward(e, 0.2, 0.8),
    "TransformReward": lambda e: stock.TransformReward(e, lambda r: r - 1),
    "NormalizeReward": stock.NormalizeReward,
    "RecordEpisodeStatistics": stock.RecordEpisodeStatistics,
    "DictInfoToList": stock.DictInfoToList,
    "TransformAction": lambda e: stock.TransformAction(e, lambda a: 1 - a),
}


@h.each_mode
@pytest.mark.parametrize("name", ANY_MODE)
def test_under_a_stock_wrapper(mode, name):
    inner = h.vector(mode)
    envs = VectorRecordChunks(ANY_MODE[name](inner), 16, info_keys=["step"])
    envs.reset()
    paid = np.float32([h.step(envs, h.zeros(envs))[1] for _ in range(16)])
    (chunk,) = envs.pop_chunks()
    logs = inner.get_attr("log")
    for lane, log in enumerate(logs):
        assert h.column([chunk], "step", lane) == [row["next_obs"][1] for row in log]
        for row, reward in zip(log, paid[chunk.valid[:, lane], lane], strict=True):
            row.update(action=0, reward=reward)
    h.assert_matches_logs([chunk], logs)


OBSERVATION = {
    "Transform": lambda e: stock.TransformObservation(e, lambda obs: obs * 2),
    "Flatten": stock.FlattenObservation,
    "Dtype": lambda e: stock.DtypeObservation(e, np.int32),
    "Reshape": lambda e: stock.ReshapeObservation(e, (2, 1)),
    "Rescale": lambda e: stock.RescaleObservation(e, np.float32(0), np.float32(1)),
    "Normalize": stock.NormalizeObservation,
}


@pytest.mark.parametrize(
    ("name", "mode"),
    [(n, m) for n in OBSERVATION for m in (h.NEXT, h.DISABLED) if n != "Normalize" or m is h.NEXT],
)
def test_under_an_observation_wrapper(name, mode):
    envs = VectorRecordChunks(OBSERVATION[name](h.vector(mode)), 8)
    envs.reset()
    returned = np.stack([h.step(envs, h.zeros(envs))[0].copy() for _ in range(8)])
    (chunk,) = envs.pop_chunks()
    assert chunk.obs.dtype == envs.single_observation_space.dtype
    np.testing.assert_allclose(chunk.next_obs[chunk.valid], returned[chunk.valid], rtol=1e-6)


def test_an_observation_wrapper_that_misses_final_observations_is_refused():
    inner = h.vector(h.SAME)
    inner.metadata = {"autoreset_mode": h.NEXT}
    with pytest.raises(ValueError, match="TransformObservation does not transform the final"):
        VectorRecordChunks(OBSERVATION["Transform"](inner), 4)


def test_masked_resets_by_the_collector_keep_gymnasiums_episode_statistics():
    envs = stock.RecordEpisodeStatistics(h.vector(h.DISABLED, [[2], [5]]))
    Collector(envs, length=5).collect()
    assert list(envs.length_queue) == [2, 2, 5]


class ReusedArray(gymnasium.ObservationWrapper):
    def observation(self, obs):
        self.array = getattr(self, "array", obs)
        self.array[:] = obs
        return self.array


@h.each_mode
def test_an_env_that_reuses_its_observation_array(mode):
    envs = VectorRecordChunks(h.sync(mode, ReusedArray(ScriptedEnv(2))), 4)
    assert h.column(h.run(envs, 2), "next_obs")[:2] == [[0, 1], [0, 2]]


@pytest.mark.filterwarnings("error")
def test_a_scalar_observation_may_end_where_it_starts():
    env = gymnasium.wrappers.TransformObservation(
        ScriptedEnv(2), lambda obs: int(obs[1]) % 2, spaces.Discrete(2)
    )
    chunks = h.run(VectorRecordChunks(h.sync(h.SAME, env), 4), 4)
    assert h.column(chunks, "next_obs") == [1, 0, 1, 0]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_final_observations_get_the_dtype_of_the_space():
    env = h.Edited(ScriptedEnv(2), lambda obs, *rest: (obs.astype(np.float64), *rest))
    (chunk,) = h.run(VectorRecordChunks(h.sync(h.SAME, env), 2), 2)
    assert chunk.next_obs.dtype == np.float32
    assert h.column([chunk], "next_obs") == [[0, 1], [0, 2]]


def test_native_cartpole_follows_the_physics_of_the_plain_one():
    chunks = list(
        Collector(gymnasium.make_vec("CartPole-v1", 3), length=7, total_steps=200, seed=1)
    )
    plain = gymnasium.make("CartPole-v1").unwrapped
    for lane in range(3):
        rows = h.rows(chunks, lane)
        assert [r["reset"] for r in rows] == [True] + [r["terminated"] for r in rows[:-1]]
        assert any(row["terminated"] for row in rows)
        for row in rows:
            plain.state, plain.steps_beyond_terminated = np.array(row["obs"]), None
            obs, reward, terminated, *_ = plain.step(row["action"])
            np.testing.assert_allclose(row["next_obs"], obs, atol=1e-5)
            assert (row["reward"], row["terminated"]) == (reward, terminated)


def test_native_cartpole_resets_every_lane_whatever_the_mask():
    envs = VectorRecordChunks(gymnasium.make_vec("CartPole-v1", 2), 2)
    envs.reset(seed=0)
    before = envs.step(h.zeros(envs))[0].copy()
    after = envs.reset(options={"reset_mask": np.array([True, False])})[0].copy()
    envs.step(h.zeros(envs))
    (chunk,) = envs.pop_chunks()
    assert chunk.truncated[0].all() and chunk.reset[1].all()
    np.testing.assert_array_equal([chunk.next_obs[0], chunk.obs[1]], [before, after])


class Counting(VectorEnv):
    """A same-step env with two lanes, of 2 and 3 steps, that declares no mode."""

    num_envs = 2
    single_observation_space, single_action_space = spaces.Discrete(9), spaces.Discrete(2)
    observation_space, action_space = spaces.MultiDiscrete([9, 9]), spaces.MultiDiscrete([2, 2])

    def __init__(self, final=lambda t: {"final_obs": t}):
        self.final = final

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros(2, np.int32)
        return self.t, {}

    def step(self, actions):
        self.t += 1
        done = self.t == [2, 3]
        info = self.final(self.t.copy()) if done.any() else {}
        self.t[done] = 0
        return self.t, [1, 2], done.astype(int), [False, False], info


@pytest.mark.parametrize("final", [np.asarray, list, lambda t: t.astype(object)])
@pytest.mark.parametrize("declared", ["argument", "string", "metadata", "attribute"])
def test_a_third_party_env(final, declared):
    env = Counting(lambda t: {"final_obs": final(t)})
    if declared == "metadata":
        env.metadata = {"autoreset_mode": h.SAME}
    if declared == "attribute":
        env.metadata, env.autoreset_mode = {"autoreset_mode": h.NEXT}, h.SAME
    mode = {"argument": h.SAME, "string": "SameStep"}.get(declared)
    collector = Collector(env, length=4, autoreset_mode=mode)
    chunk = collector.collect()
    assert chunk.obs.T.tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]
    assert chunk.next_obs.T.tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    assert collector.pop_episodes() == [(0, 2, 2), (1, 6, 3), (0, 2, 2)]


def test_the_shared_metadata_dict_is_neither_trusted_nor_changed(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", h.NEXT)
    with pytest.raises(ValueError, match="cannot tell the autoreset mode"):
        VectorRecordChunks(stock.ClipReward(Counting(), 0, 1), 4)
    envs = VectorRecordChunks(Counting(), 4, autoreset_mode=h.SAME)
    assert envs.metadata["autoreset_mode"] is h.SAME
    assert VectorEnv.metadata["autoreset_mode"] is h.NEXT


@pytest.mark.parametrize(
    ("make", "mode", "message", "kept"),
    [
        (Counting, h.NEXT, "pass autoreset_mode=AutoresetMode.SAME_STEP", 2),
        (lambda: Counting(lambda t: {}), h.SAME, "pass autoreset_mode=AutoresetMode.NEXT_STEP", 2),
    ],
)
def test_a_wrong_mode_is_caught_at_the_first_ending(make, mode, message, kept):
    collector = Collector(make(), length=4, autoreset_mode=mode)
    with pytest.raises(ValueError, match=message):
        collector.collect()
    assert collector.flush().valid.sum() == kept


def test_a_missing_final_observation_names_its_lane():
    env = Counting(lambda t: {"final_obs": [None, t[1]]})
    with pytest.raises(ValueError, match="an episode ended in lane 0"):
        Collector(env, length=4, autoreset_mode=h.SAME).collect()


@pytest.mark.usefixtures("working_dict_info_to_list")
def test_a_wrong_mode_is_caught_in_a_list_of_infos():
    env = stock.DictInfoToList(Counting())
    with pytest.raises(ValueError, match=r"pass autoreset_mode=AutoresetMode\.SAME_STEP"):
        Collector(env, length=4, autoreset_mode=h.NEXT).collect()


def test_one_reward_for_all_lanes_is_refused():
    envs = VectorRecordChunks(stock.TransformReward(h.vector(h.SAME), lambda _: 1.0), 4)
    with pytest.raises(ValueError, match=r"reward must have shape \(3,\)"):
        h.run(envs, 1)


@pytest.mark.parametrize("wrap", [lambda envs: envs, stock.RecordEpisodeStatistics])
def test_a_mode_that_contradicts_a_stock_env_is_refused(wrap):
    with pytest.raises(ValueError, match=r"runs in AutoresetMode\.NEXT_STEP"):
        VectorRecordChunks(wrap(h.vector(h.NEXT)), 4, autoreset_mode=h.DISABLED)


def test_a_failed_async_worker_loses_no_rows():
    fns = [lambda: h.failing_once(ScriptedEnv(9), 3), lambda: ScriptedEnv(9)]
    envs = VectorRecordChunks(gymnasium.vector.AsyncVectorEnv(fns), 8)
    with pytest.warns(UserWarning), pytest.raises(OSError, match="the env broke"):
        h.run(envs, 3)
    envs.close(terminate=True)
    assert h.column(envs.pop_chunks(), "next_obs", 1) == [[0, 1], [0, 2]]


class LosesAStep(VectorWrapper):
    """Raises KeyboardInterrupt once the env has taken its step number `at`."""

    def __init__(self, env, at):
        super().__init__(env)
        self.left = at

    def step(self, actions):
        result = self.env.step(actions)
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt
        return result


class CountsTo(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(9)

    def __init__(self, last):
        self.last = last

    def reset(self, **_):
        self.count = 0
        return 0, {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, self.count == self.last, False, {}


@pytest.mark.parametrize("by_hand", range(4))
def test_async_pipes_give_right_rows_after_steps_that_nobody_recorded(by_hand):
    fns = [lambda last=last: CountsTo(last) for last in (1, 2, 3)]
    envs = LosesAStep(AsyncVectorEnv(fns, shared_memory=False, autoreset_mode=h.NEXT), 2)
    with Collector(envs, length=8) as collector:
        with pytest.raises(KeyboardInterrupt):
            collector.collect()
        for _ in range(by_hand):
            envs.unwrapped.step(np.zeros(3, int))
        chunks = [collector.collect(), collector.collect()]
        assert {(e.lane, e.score, e.length) for e in collector.pop_episodes()} == {
            (lane, lane + 1, lane + 1) for lane in range(3)
        }
    for chunk in chunks:
        np.testing.assert_array_equal((chunk.next_obs - chunk.obs)[chunk.valid], 1)
