"""`to_vec_env`: the steps, infos and refusals that SB3 sees."""

import sys
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, vector
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, VecVideoRecorder

from envtools import make_vec
from envtools.sb3 import A2C, DQN, to_vec_env
from envtools.testing import ScriptedEnv
from tests.sb3.on_helpers import (
    MIXED,
    MODES,
    NEXT,
    Noise,
    Unfamiliar,
    assert_same_weights,
    scripts,
    tiny,
)
from tests.vector import foreign

ZEROS = np.zeros(2, np.int64)


def bridge(factories, mode):
    return to_vec_env(SyncVectorEnv(factories, autoreset_mode=mode))


def episodes(venv, steps):
    venv.reset()
    rows = [venv.step(ZEROS)[3] for _ in range(steps)]
    found = [[row[lane]["episode"] for row in rows if "episode" in row[lane]] for lane in (0, 1)]
    return [[(episode["r"], episode["l"]) for episode in lane] for lane in found]


def train(kind, venv):
    if kind is not sb3.DQN:
        return tiny(kind, venv).learn(72)
    options = {"learning_starts": 12, "batch_size": 8, "buffer_size": 200, "train_freq": 2}
    return kind("MlpPolicy", venv, seed=3, policy_kwargs={"net_arch": [8]}, **options).learn(72)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [sb3.A2C, sb3.PPO, sb3.DQN])
def test_stock_models_reach_identical_weights(kind, mode):
    stock = train(kind, DummyVecEnv([Noise] * 3))
    assert_same_weights(train(kind, bridge([Noise] * 3, mode)), stock, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_vec_normalize_on_top_of_make_vec(mode):
    stock = train(sb3.PPO, VecNormalize(DummyVecEnv([Noise] * 3)))
    ours = train(sb3.PPO, VecNormalize(to_vec_env(make_vec(Noise, 3, autoreset_mode=mode))))
    assert_same_weights(ours, stock, atol=0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "factories",
    [
        scripts(2, [3, 1], endings=["truncated", "both", "terminated"]),
        [partial(Noise, MIXED)] * 2,
        [partial(Noise, spaces.Discrete(9))] * 2,
    ],
    ids=["scripted", "dict", "discrete"],
)
def test_steps_and_infos_equal_those_of_dummy_vec_env(factories, mode):
    ours, stock = bridge(factories, mode), DummyVecEnv(factories)
    ours.seed(1), stock.seed(1)
    np.testing.assert_equal(ours.reset(), plain(stock.reset()))
    for _ in range(12):
        got, expected = ours.step(ZEROS), stock.step(ZEROS)
        for info in got[3]:
            info.pop("episode", None)
        np.testing.assert_equal(got, (plain(expected[0]), *expected[1:]))
        assert ours.reset_infos == stock.reset_infos


def plain(obs):
    return dict(obs) if isinstance(obs, dict) else obs


class FromTen(gym.Env):
    """Counts 0, 1, 2 in one reused array, pays integers, is truncated, and restarts at 10."""

    observation_space, action_space = spaces.Box(0, 99, (1,), np.float32), spaces.Discrete(2)
    start = -10

    def reset(self, *, seed=None, options=None):
        self.start += 10
        self.obs = np.full(1, self.start, np.float32)
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        return self.obs, 2, False, bool(self.obs[0] == self.start + 2), {}


@pytest.mark.parametrize("mode", MODES)
def test_a_truncation_with_integer_rewards_and_reused_arrays(mode):
    venv = to_vec_env(SyncVectorEnv([FromTen] * 2, copy=False, autoreset_mode=mode))
    first, second = venv.reset(), venv.step(ZEROS)[0]
    obs, rewards, dones, infos = venv.step(ZEROS)
    venv.step(ZEROS)
    assert [x[0, 0] for x in (first, second, obs)] == [0, 1, 10]
    assert dones.all() and infos[0]["terminal_observation"] == 2
    assert infos[0]["TimeLimit.truncated"] is True
    rewards[0] += 0.75
    assert rewards.tolist() == [2.75, 2]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: gym.make_vec("CartPole-v1", 3), "ignores reset_mask"),
        (lambda: AsyncVectorEnv([Noise] * 2, shared_memory=False), "shared_memory"),
        (lambda: vector.NormalizeObservation(SyncVectorEnv([Noise] * 2)), "NormalizeObservation"),
    ],
)
def test_envs_without_a_working_mask_are_refused(make, reason):
    envs = make()
    with pytest.raises(ValueError, match=rf"{reason}.*envtools\.sb3\.PPO"):
        to_vec_env(envs)
    envs.close()


def test_an_unfamiliar_env_with_a_working_mask_is_accepted():
    assert episodes(to_vec_env(Unfamiliar(scripts(2, 3))), 4) == [[(2, 2), (2, 2)], [(3, 3)]]


def test_a_single_env_is_refused():
    with pytest.raises(TypeError, match="VectorEnv"):
        to_vec_env(Noise())


@pytest.mark.parametrize("mode", MODES)
def test_discrete_spaces_count_from_zero(mode):
    space = spaces.Discrete(2, start=5)
    with pytest.warns(UserWarning, match="SB3 counts from 0"):
        venv = bridge([partial(Noise, space, space)] * 2, mode)
    assert venv.observation_space == venv.action_space == spaces.Discrete(2)
    venv.seed(0)
    seen, finals = set(venv.reset().tolist()), set()
    for _ in range(30):
        obs, _, dones, infos = venv.step(np.array([0, 1]))
        seen.update(obs.tolist())
        finals.update(int(infos[lane]["terminal_observation"]) for lane in dones.nonzero()[0])
    assert seen == finals == {0, 1}
    assert venv.get_attr("action") == [5, 6]
    tiny(sb3.A2C, venv).learn(16)


def test_seeds_and_options_last_for_one_reset():
    venv, stock = bridge([Noise] * 2, NEXT), DummyVecEnv([Noise] * 2)
    venv.seed(2**32 - 5), stock.seed(2**32 - 5)
    venv.set_options({"level": 2})
    np.testing.assert_array_equal(venv.reset(), stock.reset())
    assert venv.get_attr("options") == [{"level": 2}] * 2
    np.testing.assert_array_equal(venv.reset(), stock.reset())
    assert venv.get_attr("options") == [None] * 2
    venv.set_options([{"level": 1}, {"level": 2}])
    venv.reset()
    assert venv.get_attr("options") == [{"level": 1}, {"level": 2}]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrap", [gym.Wrapper, Monitor, RecordEpisodeStatistics])
def test_episode_statistics(wrap, mode):
    venv = bridge([lambda n=n: wrap(ScriptedEnv(n, rewards=0.5)) for n in (2, 3)], mode)
    assert episodes(venv, 7) == [[(1, 2)] * 3, [(1.5, 3)] * 2]
    assert episodes(venv, 3) == [[(1, 2)], [(1.5, 3)]]


def test_statistics_of_a_vector_wrapper_survive_masked_resets():
    venv = to_vec_env(vector.RecordEpisodeStatistics(SyncVectorEnv(scripts(2, 3))))
    assert episodes(venv, 6) == [[(2, 2)] * 3, [(3, 3)] * 2]


class Lives(gym.Wrapper):
    """Ends a learning episode on every step, while the game inside plays on."""

    over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.over else (self.obs, {})

    def step(self, action):
        self.obs, reward, self.over, _, info = self.env.step(action)
        return self.obs, reward, True, False, info


@pytest.mark.parametrize("wrap", [Monitor, RecordEpisodeStatistics])
def test_whole_games_reported_inside_are_not_mixed_with_lives(wrap):
    venv = bridge([lambda: Lives(wrap(ScriptedEnv(3)))] * 2, NEXT)
    assert episodes(venv, 6) == [[(3, 3)] * 2] * 2


def test_statistics_under_another_key_do_not_count():
    venv = bridge([lambda: RecordEpisodeStatistics(ScriptedEnv(2), stats_key="other")] * 2, NEXT)
    assert episodes(venv, 2) == [[(2, 2)]] * 2


def test_a_monitor_on_one_env_does_not_silence_the_others():
    venv = bridge([lambda: Monitor(ScriptedEnv(2)), lambda: ScriptedEnv(3)], NEXT)
    assert episodes(venv, 3) == [[(2, 2)], [(3, 3)]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_evaluate_policy_finds_the_episodes():
    venv = to_vec_env(make_vec(scripts(2, 3, rewards=2.0), 2))
    result = evaluate_policy(tiny(sb3.A2C, venv), venv, 2, return_episode_rewards=True)
    assert result == ([4, 6], [2, 3])


class Dial(Noise):
    level = 0

    def turn(self, by, times=1):
        self.level += by * times
        return self.level


def timed_dial():
    return gym.wrappers.TimeLimit(Dial(), 9)


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_attributes_and_methods_by_index(workers):
    sync = workers is None
    envs = SyncVectorEnv([timed_dial] * 3) if sync else make_vec(timed_dial, 3, workers=workers)
    venv = to_vec_env(envs)
    venv.set_attr("level", 1)
    venv.set_attr("level", 5, indices=1)
    assert venv.env_method("turn", 2, times=3, indices=[-1, 1]) == [7, 11]
    assert venv.get_attr("level") == [1, 11, 7]
    assert venv.get_attr("level", [2, 0]) == [7, 1]
    assert not venv.has_attr("missing") and venv.has_attr("level")
    assert venv.env_is_wrapped(gym.wrappers.TimeLimit, [0, 2]) == [True, True]
    assert venv.env_is_wrapped(gym.wrappers.ClipAction) == [False] * 3
    venv.close()
    assert envs.closed


def test_async_envs_survive_what_they_cannot_do():
    venv = to_vec_env(AsyncVectorEnv([Dial] * 2))
    assert not venv.has_attr("missing")
    with pytest.raises(NotImplementedError, match="make_vec"):
        venv.env_method("turn", 1, indices=0)
    assert venv.env_method("turn", 2) == [2, 2]
    venv.close()


class Painted(Noise):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012
    render_mode = "rgb_array"

    def render(self):
        return np.full((4, 4, 3), self.np_random_seed, np.uint8)


def test_render_tiles_the_frames():
    ours, stock = to_vec_env(make_vec(Painted, 2)), DummyVecEnv([Painted] * 2)
    for venv in (ours, stock):
        venv.seed(7)
        venv.reset()
    assert set(ours.render().ravel().tolist()) == {7, 8}
    np.testing.assert_array_equal(ours.render(), stock.render())


@pytest.mark.parametrize("mode", MODES)
def test_a_video_has_the_envs_frame_rate(mode, tmp_path, monkeypatch):
    venv = to_vec_env(make_vec(Painted, 2, autoreset_mode=mode))
    assert venv.metadata == DummyVecEnv([Painted] * 2).metadata
    monkeypatch.setitem(sys.modules, "moviepy", object())  # only writing the file needs it
    assert VecVideoRecorder(venv, str(tmp_path), lambda step: False).frames_per_sec == 50


class Levels(Noise):
    """Counts its resets, and cannot be pickled."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        self.lock = threading.Lock()
        return super().reset(seed=seed)[0], dict(options or {})

    def action_masks(self):
        return np.array([False, True])


@pytest.mark.parametrize("make", [SyncVectorEnv, AsyncVectorEnv, partial(make_vec, num_envs=3)])
def test_each_env_gets_its_own_options_in_one_reset(make):
    ours, stock = to_vec_env(make([Levels] * 3)), DummyVecEnv([Levels] * 3)
    for venv in (ours, stock):
        venv.seed(1)
        venv.set_options([{"level": 1}, {}, {"level": 3}])
    np.testing.assert_array_equal(ours.reset(), stock.reset())
    assert ours.reset_infos == stock.reset_infos
    assert ours.get_attr("resets") == [1, 1, 1]
    assert ours.has_attr("action_masks") and ours.has_attr("lock")  # neither can be shipped
    ours.close()


def test_options_that_cannot_reach_their_envs_are_refused():
    venv = to_vec_env(foreign.EnvPool())
    venv.set_options([{"level": 1}, {"level": 2}])
    with pytest.raises(ValueError, match="one options dict"):
        venv.reset()
    venv.set_options([{}] * 3)
    with pytest.raises(ValueError, match="a list of 2"):
        venv.reset()


@pytest.mark.parametrize("name", ["observation", "action"])
@pytest.mark.parametrize(
    "space", [spaces.Discrete(3, start=25), spaces.MultiDiscrete([2, 3], start=[0, -1])]
)
def test_set_up_warns_that_predict_counts_from_zero(name, space):
    envs = make_vec(Noise, 2, **{f"{name}_space": space})
    with pytest.warns(UserWarning, match=rf"{name} space.*predict"):
        A2C("MlpPolicy", to_vec_env(envs))


class Batched:
    """A vector env that is no subclass of Gymnasium's."""

    def __init__(self):
        self.inner = foreign.SameStep("final_observation")

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("kind", [A2C, DQN])
@pytest.mark.parametrize(
    ("make", "lengths"),
    [
        (foreign.EnvPool, {3, 5}),
        (foreign.SuperSuit, {5}),
        (partial(foreign.SameStep, "final_obs"), {5}),
        (Batched, {5}),
    ],
)
def test_algorithms_adapt_what_a_collector_adapts(kind, make, lengths):
    model = kind("MlpPolicy", make(), policy_kwargs={"net_arch": [8]}).learn(30)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {
        (length, length) for length in lengths
    }
