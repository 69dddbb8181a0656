"""Recording ale-py's native vector env."""

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers.vector import DictInfoToList, TransformAction

from envtools import Collector, VectorRecordChunks
from tests.recording import helpers as h

both_modes = pytest.mark.parametrize("mode", [h.NEXT, h.SAME], ids=lambda mode: mode.value)


def breakout(mode=h.NEXT, num_envs=2, **kwargs):
    kwargs = {"noop_max": 0, "num_threads": 1, "img_height": 42, "img_width": 42, **kwargs}
    return ale_py.AtariVectorEnv("breakout", num_envs, autoreset_mode=mode, **kwargs)


def test_modes_agree_when_games_end_apart_and_the_metadata_lies():
    inner = [breakout(mode, max_num_frames_per_episode=40) for mode in (h.NEXT, h.SAME)]
    assert inner[0].metadata["autoreset_mode"] is h.SAME
    results = []
    for env in inner:
        envs = VectorRecordChunks(env, 50)
        envs.reset(seed=0)
        for t in range(36):
            if t == 3:
                envs.reset(options={"reset_mask": np.array([False, True])})
            envs.step(np.array([2, 3]))
        envs.close()
        results.append(envs.pop_chunks())
    ends = results[1][0].truncated
    assert ends.sum() > 4 and not ends.all(axis=1).any()
    assert not results[0][0].valid[:36].all()
    for lane in range(2):
        next_step, same_step = (h.rows(chunks, lane)[:28] for chunks in results)
        assert next_step == same_step


@both_modes
@pytest.mark.usefixtures("working_dict_info_to_list")
def test_lanes_are_separate_under_dict_info_to_list(mode):
    plain, listed = (
        Collector(wrap(breakout(mode, max_num_frames_per_episode=20)), length=12, seed=0).collect()
        for wrap in (lambda env: env, DictInfoToList)
    )
    assert plain.truncated.any()
    np.testing.assert_array_equal(plain.next_obs, listed.next_obs)


@both_modes
def test_life_loss_info_is_caught_before_a_row_is_wrong(mode):
    collector = Collector(breakout(mode, 1, life_loss_info=True), lambda obs: [1], length=200)
    with pytest.raises(ValueError, match="life_loss_info"):
        collector.collect()
    chunk = collector.flush()
    assert chunk.reset.sum() == 1 and chunk.valid.sum() > 5


@both_modes
def test_episodic_life_is_not_taken_for_life_loss_info(mode):
    collector = Collector(breakout(mode, 1, episodic_life=True), lambda obs: [1], length=120)
    assert collector.collect().terminated.sum() >= 2


@pytest.mark.parametrize(
    ("make", "info_keys", "message"),
    [
        (lambda: breakout(batch_size=1), (), "batch_size=1 with num_envs=2"),
        (lambda: gymnasium.make_vec("ALE/Breakout-v5", life_loss_info=True), (), "life_loss_info"),
        (lambda: breakout(h.SAME, 1), ["lives"], "lives.*NEXT_STEP"),
    ],
)
def test_refused_at_construction(make, info_keys, message):
    with pytest.raises(ValueError, match=message):
        VectorRecordChunks(make(), 4, info_keys=info_keys)


def test_a_large_seed_integer_rewards_and_unmasked_info():
    envs = breakout()
    chunk = Collector(envs, length=3, seed=np.int64(2**31 + 5), info_keys=["lives"]).collect()
    assert chunk.extras["lives"].tolist() == [[5, 5]] * 3
    assert (chunk.reward.dtype, chunk.obs.dtype) == (np.float32, np.uint8)


@pytest.mark.timeout(60, method="thread")
def test_an_action_out_of_range_raises_instead_of_hanging():
    envs = VectorRecordChunks(breakout(), 1)
    envs.reset()
    for action in ([0, 4], [-1, 0]):
        with pytest.raises(ValueError, match=r"action must lie in Discrete\(4\)"):
            envs.step(np.array(action))
    envs.step(np.array([0, 3]))
    assert [chunk.action.tolist() for chunk in envs.pop_chunks()] == [[[0, 3]]]


def test_actions_are_checked_against_the_space_of_an_action_wrapper():
    space = gymnasium.spaces.Discrete(4, start=10)
    inner = TransformAction(breakout(num_envs=1), lambda a: a - 10, single_action_space=space)
    envs = VectorRecordChunks(inner, 1)
    envs.reset()
    envs.step(np.array([13]))
    assert envs.pop_chunks()[0].action.tolist() == [[13]]
