"""`make_atari` on the real emulator."""

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from envtools import Collector, make_atari
from tests.recording.helpers import DISABLED, NEXT, SAME
from tests.vector import helpers as h


@pytest.fixture(scope="module")
def breakout():
    with make_atari("breakout", 3) as envs:
        yield envs


@pytest.mark.parametrize(
    ("game", "mode", "sticky"), [("qbert", SAME, 0.0), ("ALE/Qbert-v5", NEXT, 0.25)]
)
def test_it_plays_as_bare_ale_does(game, mode, sticky):
    settings = {"autoreset_mode": mode, "max_num_frames_per_episode": 400}
    bare = AtariVectorEnv("qbert", 2, repeat_action_probability=sticky, **settings)
    envs = make_atari(game, 2, **settings)
    h.assert_same(envs.reset(seed=5), bare.reset(seed=5))
    cuts = best = 0
    for step, actions in enumerate(np.random.default_rng(0).integers(6, size=(150, 2))):
        if step == 20:  # so that the games end on different steps
            options = {"reset_mask": np.array([False, True])}
            h.assert_same(envs.reset(options=options), bare.reset(options=options))
        (*got, info), (obs, reward, *flags, want) = envs.step(actions), bare.step(actions)
        h.assert_same(got, [obs, reward.astype(np.float64), *flags])
        h.assert_same(info["lives"], want["lives"])
        h.assert_same(info["episode_frame_number"], want["episode_frame_number"])
        h.assert_same(info["game_over"], flags[0] | flags[1])
        assert ("final_obs" in info) == ("final_obs" in want)
        if "final_obs" in want:
            ended = info["game_over"]
            h.assert_same(info["_final_obs"], ended)
            h.assert_same(np.stack(info["final_obs"][ended]), want["final_obs"][ended])
            assert info["final_info"]["episode_frame_number"][ended].min() >= 400
            h.assert_same(info["final_info"]["game_over"], ended)
            h.assert_same(info["final_info"]["_lives"], ended)
        cuts, best = cuts + flags[1].sum(), max(best, info["raw_reward"].max())
    assert cuts == 2
    assert best >= 25


@pytest.mark.parametrize(("game", "lives"), [("asterix", 3), ("qbert", 4), ("space_invaders", 3)])
def test_a_lost_life_is_a_boundary_but_the_game_goes_on(game, lives):
    envs, keys = make_atari(game, 1, life_loss=True), ["lives", "raw_reward", "game_over"]
    with Collector(envs, length=480, seed=0, info_keys=keys) as collector:
        chunk, games = collector.collect(), collector.pop_episodes()

    bare = AtariVectorEnv(game, 1, reward_clipping=False)
    frames, rewards, left = [bare.reset(seed=0)[0]], [], []
    for action in chunk.action:
        obs, reward, over, _, info = bare.step(action.copy())
        frames.append(obs), rewards.append(reward[0]), left.append(info["lives"][0])
        if over[0]:
            break
    length = len(rewards)
    assert games[0] == (0, sum(rewards), length)
    assert max(rewards) > 1
    assert chunk.reward[:length, 0].tolist() == np.sign(rewards).tolist()
    assert chunk.extras["raw_reward"][:length, 0].tolist() == rewards
    assert chunk.extras["lives"][:length, 0].tolist() == left
    assert chunk.extras["game_over"].dtype == bool
    assert np.array_equal(chunk.obs[:length], frames[:-1])
    assert np.array_equal(chunk.next_obs[:length], frames[1:])

    ends = chunk.terminated[:length, 0].nonzero()[0]
    assert [left[end] for end in ends] == list(reversed(range(lives)))
    assert chunk.reset[: length + 1, 0].nonzero()[0].tolist() == [0, *(ends + 1)]
    assert chunk.extras["lives"][length, 0] == lives
    assert not chunk.obs[length, 0, 0].any()  # a new game's stack is padded with zeros


def test_both_modes_report_the_same_whole_games():
    def games(**settings):
        envs = make_atari("asterix", 1, max_num_frames_per_episode=400, **settings)
        with Collector(envs, lambda obs: [3], length=210, seed=1) as collector:
            return collector.collect(), collector.pop_episodes()

    (clipped, same), (unclipped, following) = (
        games(),
        games(autoreset_mode=NEXT, reward_clipping=False),
    )
    assert len(same) == 2
    assert same == following
    assert not clipped.terminated.any()
    assert (clipped.reward.max(), unclipped.reward.max()) == (1, 50)


@pytest.mark.usefixtures("working_dict_info_to_list")
def test_stock_wrappers_see_lives_as_episodes():
    envs = DictInfoToList(RecordEpisodeStatistics(make_atari("breakout", 2, life_loss=True)))
    envs.reset(seed=0)
    infos = [envs.step(np.ones(2, int))[4][1] for _ in range(70)]
    ends = [step for step, info in enumerate(infos, 1) if "episode" in info]
    assert [infos[end - 1]["final_info"]["lives"] for end in ends[:2]] == [4, 3]
    assert infos[ends[1] - 1]["episode"]["l"] == ends[1] - ends[0]


def test_seeds_of_any_size_and_kind(breakout):
    def start(seed):
        return breakout.reset(seed=seed)[1]["episode_frame_number"].tolist()

    assert start(np.int64(7)) == start([7, 8, 9]) == start(np.arange(7, 10)) != start(8)
    for seed in (2**31 - 2, 2**70):
        assert start(seed) == start([seed, seed + 1, seed + 2])


def test_a_masked_reset_seeds_by_lane_and_leaves_the_rest(breakout):
    first, first_info = breakout.reset(seed=7)
    for _ in range(5):
        last, *_ = breakout.step([2, 2, 2])
    h.assert_same(breakout.reset(options={"reset_mask": [0, 0, 0]})[0], last)
    obs, info = breakout.reset(seed=7, options={"reset_mask": [False, False, True]})
    h.assert_same(obs, np.stack([last[0], last[1], first[2]]))
    assert info["episode_frame_number"][2] == first_info["episode_frame_number"][2]


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("actions", [[0, 0, 4], [-1, 0, 0], [0, 0], [0.5, 0, 0], [2**32, 0, 0]])
def test_a_bad_action_is_refused_and_changes_nothing(breakout, actions):
    frames = breakout.reset(seed=0)[1]["episode_frame_number"]
    with pytest.raises(ValueError, match="action"):
        breakout.step(actions)
    assert (breakout.step([0, 0, 0])[4]["episode_frame_number"] == frames + 4).all()


def test_continuous_actions():
    envs, bare = make_atari("pong", 1, continuous=True), AtariVectorEnv("pong", 1, continuous=True)
    envs.reset(seed=0), bare.reset(seed=0)
    for actions in np.random.default_rng(0).random((20, 1, 3)):
        h.assert_same(envs.step(actions)[0], bare.step(actions.astype(np.float32))[0])


def test_metadata_stays_honest_and_calls_come_in_turn(breakout):
    VectorEnv.metadata.clear()
    with make_atari("pong", 1, autoreset_mode=NEXT) as envs, pytest.raises(ResetNeeded):
        envs.step([0])
    assert VectorEnv.metadata == {}
    assert (breakout.metadata["autoreset_mode"], envs.metadata["autoreset_mode"]) == (SAME, NEXT)
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"game": "Pong"}, "did you mean 'pong'"),
        ({"game": "CartPole-v1"}, "game must be"),
        ({"num_envs": 0}, "num_envs"),
        ({"num_envs": 4097, "game": "no such game"}, "num_envs.*4,?096"),
        ({"life_loss": 2}, "life_loss"),
        ({"life_loss": True, "autoreset_mode": NEXT}, "without life_loss"),
        ({"autoreset_mode": DISABLED}, "autoreset_mode"),
        ({"episodic_life": True}, "use life_loss=True"),
        ({"life_loss_info": True}, "use life_loss=True"),
        ({"batch_size": 1}, "batch_size"),
        ({"stack_num": 0}, "stack_num"),
        ({"img_height": 0}, "img_height"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_atari(**{"game": "pong", "num_envs": 2, **arguments})


@h.needs_fork
def test_a_fork_is_refused_and_can_exit(tmp_path):
    source = """
        import os, signal, sys
        from envtools import make_atari

        envs = make_atari("pong", 2)
        envs.reset()
        if not os.fork():
            signal.alarm(10)
            for call in (lambda: envs.step([0, 0]), envs.reset):
                try:
                    call()
                except RuntimeError as error:
                    print("forked" in str(error))
            envs.close()
            sys.exit()
        print(os.wait()[1], envs.step([0, 0])[0].shape)
    """
    assert h.run_script(tmp_path, source)[0] == ["True", "True", "0 (2, 4, 84, 84)"]
