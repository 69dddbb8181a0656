"""`as_vector_env`, and the places that apply it by themselves."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers import vector as stock
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

from envtools import Collector, VectorRecordChunks, as_vector_env, evaluate, make_vec
from envtools.sb3 import DQN, PPO, to_vec_env
from envtools.testing import ScriptedEnv, check_vector_env
from tests.vector.foreign import EnvPool, SameStep, SuperSuit

SAME = AutoresetMode.SAME_STEP
NEXT = AutoresetMode.NEXT_STEP
SCRIPTS = [partial(ScriptedEnv, 2, endings="truncated"), partial(ScriptedEnv, 3)]
ZEROS = np.zeros(2, np.int64)


def assert_three_episodes_of_five(collector):
    chunk = collector.collect()
    assert chunk.valid.all()
    assert chunk.obs[:, 0, 0].tolist() == [0, 1, 2, 3, 4] * 3
    assert chunk.next_obs[:, 0, 0].tolist() == [1, 2, 3, 4, 5] * 3
    assert chunk.truncated[4::5].all() and not chunk.terminated.any()
    assert [episode.length for episode in collector.pop_episodes()] == [5] * 6
    return chunk


@pytest.mark.parametrize("adapt", [as_vector_env, lambda envs: envs])
@pytest.mark.parametrize(
    "make",
    [
        SuperSuit,
        partial(SameStep, "final_observation"),
        partial(SameStep, "terminal_observation"),
        partial(SameStep, "final_observation", as_list=True),
    ],
)
def test_other_names_and_forms(make, adapt):
    chunk = assert_three_episodes_of_five(Collector(adapt(make()), length=15, info_keys=["count"]))
    np.testing.assert_array_equal(chunk.extras["count"], chunk.next_obs[..., 0])


def test_the_result_keeps_gymnasiums_conventions():
    envs = as_vector_env(SuperSuit())
    assert as_vector_env(envs) is envs
    assert envs.reset(seed=0)[0] in envs.observation_space
    for _ in range(5):
        _, _, _, truncated, info = envs.step(envs.action_space.sample())
    assert truncated.dtype == bool and "terminal_observation" not in info
    assert info["final_obs"][1] == [5] and info["final_info"]["count"].tolist() == [5, 5]
    assert check_vector_env(envs).observed_mode is SAME


def test_supersuit_keeps_its_own_mode():
    with pytest.warns(RuntimeWarning, match="always runs in AutoresetMode.SAME_STEP"):
        assert_three_episodes_of_five(Collector(SuperSuit(), length=15, autoreset_mode=NEXT))
    with pytest.raises(TypeError, match="as_vector_env"):
        VectorRecordChunks(SuperSuit(), 4)


@pytest.mark.parametrize(
    ("key", "evidence"), [("terminal_observation", "final observation"), (None, "gave a reward")]
)
def test_evidence_against_next_step_is_refused(key, evidence):
    with pytest.raises(ValueError, match=evidence):
        Collector(SameStep(key), length=15, autoreset_mode=NEXT).collect()


def test_evidence_against_same_step_warns():
    source = VectorWrapper(make_vec(SCRIPTS, 2, autoreset_mode=NEXT))
    envs = as_vector_env(source, autoreset_mode=SAME, missing_final_obs="previous")
    with pytest.warns(RuntimeWarning, match="reward is 0 on just the steps"):
        Collector(envs, length=15).collect()


class Forgetful(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        *result, infos = self.venv.step_wait()
        return *result, [{"TimeLimit.truncated": True} for _ in infos]


@pytest.mark.parametrize("make", [SameStep, lambda: Forgetful(DummyVecEnv(SCRIPTS))])
def test_a_stand_in_must_be_asked_for(make):
    with pytest.raises(ValueError, match="missing_final_obs='previous'"):
        Collector(make(), length=15).collect()
    chunk = Collector(as_vector_env(make(), missing_final_obs="previous"), length=15).collect()
    assert chunk.truncated.any()
    Collector(
        as_vector_env(as_vector_env(make()), missing_final_obs="previous"), length=9
    ).collect()
    np.testing.assert_array_equal(chunk.next_obs[chunk.truncated], chunk.obs[chunk.truncated])


def test_a_vec_env_gives_the_chunks_of_make_vec():
    got = Collector(DummyVecEnv(SCRIPTS), length=9, seed=0, info_keys=["step"]).collect()
    expected = Collector(make_vec(SCRIPTS, 2), length=9, seed=0, info_keys=["step"]).collect()
    for name in ("obs", "next_obs", "action", "terminated", "truncated", "extras"):
        np.testing.assert_equal(getattr(got, name), getattr(expected, name), name)


def test_envpool():
    collector = Collector(EnvPool(), length=8)
    chunk = collector.collect()
    assert (chunk.next_obs == chunk.obs + 1)[chunk.valid].all()
    assert collector.pop_episodes() == [(0, 3, 3), (1, 5, 5), (0, 3, 3)]
    report = check_vector_env(EnvPool())
    assert (report.observed_mode, report.reset_mask) == (NEXT, "honoured")
    with pytest.raises(ValueError, match="batch_size=1"):
        as_vector_env(EnvPool(batch_size=1))


def test_envpool_may_pay_on_filler():
    class Repeats(EnvPool):  # as its dm_control tasks do
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, np.ones(2), *rest

    chunk = Collector(Repeats(), length=8).collect()  # a warning would be an error
    assert not chunk.valid.all()
    assert (chunk.reward == chunk.valid).all()


@pytest.mark.parametrize(("make", "lengths"), [(EnvPool, {3, 5}), (SuperSuit, {5})])
def test_sb3_trains_on_it(make, lengths):
    ppo = PPO("MlpPolicy", as_vector_env(make()), n_steps=8, batch_size=16, n_epochs=1)
    for model in (ppo, DQN("MlpPolicy", make(), buffer_size=64)):
        assert {info["l"] for info in model.learn(24).ep_info_buffer} == lengths


class Simulator(gym.Env):
    """A whole batch in one `Env`, in tensors, as GPU simulators have it."""

    num_envs = 2
    single_observation_space = SameStep.single_observation_space
    single_action_space = SameStep.single_action_space

    def __init__(self):
        self.inner = SameStep("final_observation")

    def reset(self, *, seed=None, options=None):
        return torch.from_numpy(self.inner.reset()[0]), {}

    def step(self, actions):
        *arrays, info = self.inner.step(actions.to("cpu"))
        return *map(torch.from_numpy, arrays), {k: torch.from_numpy(v) for k, v in info.items()}


def test_a_simulator_gets_tensors(monkeypatch):
    monkeypatch.setitem(
        gym.Env.metadata, "autoreset_mode", "NextStep"
    )  # as Gymnasium 1.1 leaves it
    assert_three_episodes_of_five(Collector(gym.Wrapper(Simulator()), length=15))


class Columns(SameStep):
    def step(self, actions):
        obs, *rows, info = super().step(actions)
        return obs, *(row[:, None] for row in rows), info


def test_rewards_and_flags_may_be_columns():
    assert_three_episodes_of_five(Collector(Columns("final_observation"), length=15))


class OnDevice(torch.Tensor):
    """As a tensor on a GPU, it does not let NumPy convert it."""

    def __array__(self, *args, **kwargs):
        raise TypeError("can't convert this device's tensor to numpy")


class Reporting(SameStep):
    """It declares its mode, and so is read with no adapter."""

    autoreset_mode = SAME

    def step(self, actions):
        *arrays, info = super().step(actions)
        report = {"r": torch.full((2,), 0.5), "l": torch.tensor(info["count"])}
        ended = torch.tensor(arrays[-1] > 0).as_subclass(OnDevice)
        return *arrays, {**info, "episode": report, "_episode": ended}


def test_the_masks_of_an_info_may_be_on_a_device():
    assert evaluate(Reporting("final_obs"), None, episodes=2) == [(0, 0.5, 5), (1, 0.5, 5)]


class NumpyToTorch(VectorWrapper):
    """Rebuilds the options as Gymnasium's does, which needs a further package."""

    def reset(self, *, seed=None, options=None):
        if options:
            options = type(options)(**{key: value.numpy() for key, value in options.items()})
        obs, info = self.env.reset(seed=seed, options=options)
        return torch.from_numpy(obs), info

    def step(self, actions):
        *arrays, info = self.env.step(actions.to("cpu").numpy())
        return *map(torch.from_numpy, arrays), info


@pytest.mark.parametrize("adapt", [as_vector_env, lambda envs: envs])
def test_tensors_with_a_masked_reset(adapt):
    envs = adapt(NumpyToTorch(gym.vector.SyncVectorEnv(SCRIPTS, autoreset_mode="Disabled")))
    assert check_vector_env(envs).reset_mask == "honoured"
    chunk = Collector(envs, length=6).collect()
    assert chunk.next_obs[..., 1].T.tolist() == [[1, 2] * 3, [1, 2, 3] * 2]


class OldStatistics(stock.RecordEpisodeStatistics):
    """Counts as Gymnasium 1.1 to 1.3 do, whatever the env's mode."""

    def __init__(self, env):
        super().__init__(env)
        self._autoreset_mode = NEXT


def test_miscounted_statistics_reach_nobody_in_silence(monkeypatch):
    monkeypatch.setattr(gym, "__version__", "1.2.0")
    venv = to_vec_env(OldStatistics(make_vec(SCRIPTS, 2)))
    venv.reset()
    infos = [venv.step(ZEROS)[3][1] for _ in range(9)]
    assert [info["episode"]["l"] for info in infos if "episode" in info] == [3, 3, 3]
    with pytest.raises(ValueError, match="before Gymnasium 1"):
        Collector(OldStatistics(make_vec(SCRIPTS, 2)), length=4, info_keys={"episode": {"l": 0}})


def test_refusals():
    class Game:
        possible_agents = ("a", "b")

    for entrance in (as_vector_env, partial(Collector, length=4)):
        with pytest.raises(TypeError, match="pettingzoo_env_to_vec_env_v1"):
            entrance(Game())
    with pytest.raises(TypeError, match="make_vec"):
        as_vector_env(ScriptedEnv(2))
    with pytest.raises(ValueError, match="missing_final_obs must be"):
        as_vector_env(SameStep(), missing_final_obs="last")
    with pytest.raises(ValueError, match=r"runs in AutoresetMode\.SAME_STEP"):
        as_vector_env(make_vec(SCRIPTS, 2), autoreset_mode=NEXT)
    with pytest.raises(ValueError, match="reset_mask"):
        Collector("CartPole-v1", length=4, reset_options={"reset_mask": [True]})


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("build", [partial(make_vec, num_envs=2), gym.vector.SyncVectorEnv])
def test_every_episode_begins_with_the_reset_options(build, mode):
    fns = [partial(gym.make, "CartPole-v1")] * 2
    env = "CartPole-v1" if mode is None else build(fns, autoreset_mode=mode)
    options = {"low": 0.125, "high": 0.125}
    collector = Collector(env, length=60, seed=0, reset_options=options)
    chunk = collector.collect()
    assert chunk.valid.all() and chunk.reset[1:].any(axis=0).all()
    assert (chunk.obs[chunk.reset] == 0.125).all()
    assert not chunk.truncated.any() and (chunk.reset[1:] == chunk.terminated[:-1]).all()
    assert all(score == length > 1 for _, score, length in collector.pop_episodes())


@pytest.mark.parametrize("kind", ["sync", "vector_entry_point"])
def test_reset_options_reach_every_episode_through_vector_wrappers(kind):
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 2, kind))
    collector = Collector(envs, length=60, seed=0, reset_options={"low": 0.125, "high": 0.125})
    chunk = collector.collect()
    assert chunk.reset[1:].any(axis=0).all() and (chunk.obs[chunk.reset] == 0.125).all()
    assert sum(episode.length for episode in collector.pop_episodes()) > 60


def test_reset_options_that_cannot_reach_every_episode_are_refused():
    normalized = gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 2, "sync"))
    for envs in (DummyVecEnv(SCRIPTS), normalized):
        with pytest.raises(ValueError, match="only the first episodes"):
            Collector(envs, length=4, reset_options={"level": 1})
