"""`evaluate`, and the scores that an env reports by itself."""

import functools
import gc
import pickle
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import (
    ClipReward,
    NormalizeReward,
    RecordEpisodeStatistics,
    TimeLimit,
    TransformReward,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import Collector, PolicyOutput, evaluate, make_atari, make_vec
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h


class Lives(gymnasium.Wrapper):
    """Ends an episode on every second step of a game, as SB3's `EpisodicLifeEnv` would."""

    was_real_done = True

    def step(self, action):
        self._obs, reward, terminated, truncated, info = self.env.step(action)
        self.was_real_done = terminated or truncated
        lost = info["step"] % 2 == 0 and not self.was_real_done
        return self._obs, reward, terminated or lost, truncated, info

    def reset(self, **kwargs):
        if self.was_real_done:
            self._obs, _ = self.env.reset(**kwargs)
        return self._obs, {}


def pay(episode, step):
    return 10.0 * episode + step + 1


def plain(lengths):
    return ScriptedEnv(lengths, endings=h.ENDINGS, rewards=pay)


def scaled(lengths):
    return TransformReward(RecordEpisodeStatistics(plain(lengths)), lambda reward: reward / 7)


def with_lives(lengths):
    return Lives(scaled(lengths))


def played(lane, lengths, count):
    """Play a lane's first episodes in a plain loop."""
    env = plain(lengths)
    episodes = []
    for _ in range(count):
        env.reset()
        rewards = []
        done = False
        while not done:
            _, reward, terminated, truncated, _ = env.step(0)
            rewards.append(reward)
            done = terminated or truncated
        episodes.append((lane, sum(rewards), len(rewards)))
    return episodes


def shared_out(scripts, episodes):
    dealt = [number % len(scripts) for number in range(episodes)]
    return [row for i, script in enumerate(scripts) for row in played(i, script, dealt.count(i))]


def factories(make, scripts=h.SCRIPTS):
    return [functools.partial(make, script) for script in scripts]


scripts = st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=3), min_size=1, max_size=4)
makers = st.sampled_from([plain, scaled, with_lives])
modes = st.sampled_from(h.MODES)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(scripts, st.integers(1, 9), makers, modes, st.booleans())
def test_each_lane_plays_its_share_as_a_plain_loop_would(scripts, episodes, make, mode, ours):
    fns = factories(make, scripts)
    if ours:
        envs = make_vec(fns, len(fns), autoreset_mode=mode)
    else:
        envs = SyncVectorEnv(fns, autoreset_mode=mode)
    for _ in range(2):  # the second time, the lanes were left in mid-game
        assert evaluate(envs, None, episodes=episodes, seed=0) == shared_out(scripts, episodes)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(scripts, st.sampled_from([scaled, with_lives]), modes, st.sampled_from(["auto", "info"]))
def test_a_collector_takes_scores_from_the_info(scripts, make, mode, scores):
    envs = make_vec(factories(make, scripts), len(scripts), autoreset_mode=mode)
    collector = Collector(envs, length=16, seed=0, scores=scores)
    collector.collect()
    episodes = collector.pop_episodes()
    for lane, script in enumerate(scripts):
        own = [episode for episode in episodes if episode.lane == lane]
        assert own == played(lane, script, len(envs.get_attr("return_queue")[lane]))


def sb3(wrap):
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.monitor import Monitor

    if wrap == "Monitor":
        return vec_env.DummyVecEnv(factories(lambda script: Lives(Monitor(plain(script)))))
    envs = vec_env.DummyVecEnv(factories(plain))
    for name in wrap.split():
        envs = getattr(vec_env, name)(envs)
    return envs


def vector_wrapped(mode):
    wrappers = gymnasium.wrappers.vector
    envs = wrappers.RecordEpisodeStatistics(SyncVectorEnv(factories(plain), autoreset_mode=mode))
    return wrappers.TransformReward(envs, lambda reward: reward / 7)


def under_another_key(lengths):
    return Lives(NormalizeReward(RecordEpisodeStatistics(plain(lengths), stats_key="game")))


KINDS = {
    "Monitor": lambda: sb3("Monitor"),
    "VecMonitor": lambda: sb3("VecMonitor VecNormalize"),
    "VecNormalize alone": lambda: sb3("VecNormalize"),
    "VecMonitor outside": lambda: sb3("VecNormalize VecMonitor"),
    "another key": lambda: SyncVectorEnv(factories(under_another_key)),
    "vector wrappers": lambda: vector_wrapped(h.NEXT),
    "list of infos": lambda: gymnasium.wrappers.vector.DictInfoToList(vector_wrapped(h.NEXT)),
    "workers": lambda: make_vec(factories(with_lives), 3, workers=1),
    "async pipes": lambda: AsyncVectorEnv(factories(scaled), shared_memory=False),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", KINDS)
def test_reports_are_read_in_every_dialect(kind):
    if kind == "list of infos" and gymnasium.__version__.startswith("1.1."):
        pytest.skip("this version's DictInfoToList raises on its own episode statistics")
    envs = KINDS[kind]()
    assert evaluate(envs, None, episodes=7, seed=0) == shared_out(h.SCRIPTS, 7)
    envs.close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_autoreset_left_pending_is_not_counted_as_a_step():
    envs = AsyncVectorEnv([functools.partial(ScriptedEnv, 3)], shared_memory=False)
    for _ in range(3):
        assert evaluate(envs, None, episodes=1) == [(0, 3, 3)]
    envs.close()


def test_rewards_are_summed_if_asked():
    assert evaluate(scaled(1), None, episodes=1, scores="reward") == [(0, 1 / 7, 1)]


def own_reporter():
    def report(obs, reward, terminated, truncated, info):
        if terminated:
            info = {**info, "episode": {"r": np.array([50.0])}}
        return obs, reward, terminated, truncated, info

    return Lives(h.Edited(ScriptedEnv(5), report))


def test_a_reporter_of_ones_own():
    found = evaluate(own_reporter(), None, episodes=3, scores="info")
    assert [episode.score for episode in found] == [50] * 3
    collector = Collector(own_reporter(), length=10, scores="info")
    with pytest.warns(RuntimeWarning, match="it has no score"):  # a life, before the first report
        collector.collect()
    assert [episode.score for episode in collector.pop_episodes()] == [50, 50]


@pytest.mark.parametrize("value", [7, "one", {"id": 2}, {"r": "7"}, {"r": None}, {"r": np.ones(2)}])
def test_an_info_of_that_name_may_be_no_report(value):
    env = h.with_info(lambda step: {"episode": value}, lengths=3)
    assert evaluate(env, None, episodes=1) == [(0, 3, 3)]
    collector = Collector(env, length=3)
    collector.collect()
    assert collector.pop_episodes() == [(0, 3, 3)]


class Halved(TransformReward):
    def __init__(self, env):
        super().__init__(env, lambda reward: reward / 2)


def normalized_by_a_local_class():
    class Local(NormalizeReward):
        pass

    return Local(plain(2))


@pytest.mark.parametrize(
    "make",
    [
        normalized_by_a_local_class,
        lambda: RecordEpisodeStatistics(Halved(plain(2))),
        lambda: TransformReward(gymnasium.make("CartPole-v1", 3), lambda reward: reward / 100),
        lambda: gymnasium.wrappers.vector.TransformReward(h.vector(h.NEXT), np.sign),
        lambda: NormalizeReward(plain(2)),
        lambda: RecordEpisodeStatistics(ClipReward(plain(2), 0, 1)),
        lambda: gymnasium.wrappers.vector.NormalizeReward(SyncVectorEnv(factories(plain))),
    ],
)
def test_scores_that_a_wrapper_hides_are_refused_where_they_are_read(make):
    with pytest.raises(ValueError, match="hides the game's scores"):
        evaluate(make(), None, episodes=1)
    collector = Collector(make(), length=8)
    collector.collect()
    assert collector.state_dict()["finished"] == []
    with pytest.raises(ValueError, match="hides the game's scores"):
        collector.pop_episodes()
    assert len(evaluate(make(), None, episodes=1, scores="reward")) == 1


def test_a_subclass_that_only_a_worker_knows_hides_scores_too():
    def make():
        return type("InWorker", (NormalizeReward,), {})(ScriptedEnv(2))

    with make_vec(make, 1, workers=1) as envs, pytest.raises(ValueError, match="hides the game's"):
        evaluate(envs, None, episodes=1)


@pytest.mark.parametrize(
    "definition",
    [
        {"entry_point": lambda: Halved(ScriptedEnv(4))},
        {
            "entry_point": lambda: ScriptedEnv(4),
            "additional_wrappers": (TransformReward.wrapper_spec(func=lambda reward: reward / 2),),
        },
    ],
)
def test_a_registered_env_may_define_its_rewards_by_a_transform(definition, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", disable_env_checker=True, **definition)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    half = evaluate(ScriptedEnv(4), None, episodes=1)[0].score / 2
    assert evaluate(spec.id, None, episodes=1) == [(0, half, 4)]
    with pytest.raises(ValueError, match="TransformReward hides"):
        evaluate(Halved(gymnasium.make(spec.id)), None, episodes=1)


def end_at_3(env):
    return h.Edited(env, lambda *r: (*r[:2], r[2] or r[4]["step"] == 3, *r[3:]))


@pytest.mark.parametrize("cut", [functools.partial(TimeLimit, max_episode_steps=3), end_at_3])
@pytest.mark.parametrize(("lengths", "expected"), [([9, 2], [3, 2, 3]), ([9], [3, 3, 3])])
def test_episodes_that_an_outer_wrapper_ends_still_count(cut, lengths, expected):
    env = cut(RecordEpisodeStatistics(ScriptedEnv(lengths)))
    with pytest.warns(RuntimeWarning, match="rewards were summed"):
        assert [episode.score for episode in evaluate(env, None, episodes=3)] == expected


def test_a_collector_warns_if_nothing_is_reported():
    collector = Collector(ScriptedEnv(2), length=8, scores="info")
    with pytest.warns(RuntimeWarning, match="RecordEpisodeStatistics") as caught:
        collector.collect()
    assert [warning.filename for warning in caught] == [__file__]
    assert collector.pop_episodes() == []


def test_atari_scores_are_those_of_whole_games():
    pytest.importorskip("ale_py")
    with make_atari("breakout", 1, life_loss=True) as envs:
        found = evaluate(envs, None, episodes=1, seed=0)
        for scores in ("reward", "info"):
            collector = Collector(envs, length=found[0].length, seed=0, scores=scores)
            assert collector.collect().terminated.sum() == 5
            assert collector.pop_episodes() == found


@h.each_mode
def test_a_recurrent_policy_begins_each_episode_afresh(mode):
    def policy(obs, state):
        seen.extend(zip(obs[:, 1].tolist(), state.tolist(), strict=True))
        return PolicyOutput(np.zeros(3, int), state=state + 1)

    seen = []
    evaluate(h.vector(mode), policy, episodes=9, initial_state=0.0)
    assert len(seen) > 20
    assert all(step == state for step, state in seen)


def test_only_an_env_that_it_made_is_closed(monkeypatch):
    closed = []
    gc.collect()
    monkeypatch.setattr(CartPoleEnv, "close", lambda self: closed.append(self))
    envs = [gymnasium.make("CartPole-v1"), make_vec("CartPole-v1", 2)]
    for env in envs:
        evaluate(env, None, episodes=1)
    gc.collect()
    assert not closed
    with pytest.raises(ZeroDivisionError):
        evaluate("CartPole-v1", lambda obs: 1 / 0)
    assert len(closed) == 1


@pytest.mark.parametrize("through", ["the env", "collector.env"])
def test_a_collector_whose_env_was_evaluated_records_no_false_step(through):
    env = ScriptedEnv(9)
    collector = Collector(env, length=2)
    collector.collect()
    evaluate(env if through == "the env" else collector.env, None, episodes=1)
    chunk = collector.collect()
    assert chunk.reset[0, 0]
    assert (chunk.next_obs - chunk.obs == [0, 1]).all()


def test_a_policy_cannot_evaluate_on_the_env_that_it_is_acting_in():
    env = ScriptedEnv(9)
    collector = Collector(env, lambda obs: evaluate(env, None, episodes=1) and [0], length=2)
    with pytest.raises(RuntimeError, match="an env of its own"):
        collector.collect()
    assert collector.flush() is None


def test_observations_do_not_pile_up():
    space = gymnasium.spaces.Box(0, 1, (100_000,), np.uint8)
    env = gymnasium.wrappers.TransformObservation(ScriptedEnv(500), lambda _: space.low, space)
    tracemalloc.start()
    evaluate(env, None, episodes=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 100_000


def test_the_bar_counts_episodes(capsys):
    evaluate(ScriptedEnv([2, 4]), None, episodes=4, progress=True)
    shown = capsys.readouterr().err
    assert "4/4" in shown
    assert "score=3.0" in shown


@pytest.mark.parametrize("bad", [{"episodes": 0}, {"scores": "best"}, {"seed": -1}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        evaluate("CartPole-v1", None, **bad)
    with pytest.raises(ValueError, match="scores must be"):
        Collector("CartPole-v1", length=1, scores="best")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("make", [plain, with_lives])
def test_info_keys_give_the_values_of_each_episodes_last_step(make, mode):
    envs = SyncVectorEnv([lambda: make([3, 5]), lambda: make([1, 4])], autoreset_mode=mode)
    episodes = evaluate(envs, None, episodes=4, info_keys={"step": -1, "won": False})
    assert episodes == played(0, [3, 5], 2) + played(1, [1, 4], 2)
    expected = [{"step": length, "won": False} for _, _, length in episodes]
    assert [episode.info for episode in episodes] == expected
    assert [episode.info for episode in pickle.loads(pickle.dumps(episodes))] == expected
    assert evaluate(envs, None, episodes=1)[0].info == {}
    with pytest.raises(KeyError, match=r"'won'.* lane 0.* default"):
        evaluate(envs, None, episodes=1, info_keys=["won"])
