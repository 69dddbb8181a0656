"""Every observation carries the mask of its own state."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from envtools import Collector, ObserveInfo, ReplayBuffer, VectorObserveInfo, make_vec
from tests.recording.conversion_envs import BOX, Three

TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"
RULES = gym.make(TAXI).unwrapped
MASKS = np.array([RULES.action_mask(state) for state in range(500)])
MAKERS = {
    "sync": lambda fn, mode: SyncVectorEnv([fn] * 3, autoreset_mode=mode),
    "async": lambda fn, mode: AsyncVectorEnv([fn] * 3, autoreset_mode=mode),
    "make_vec": lambda fn, mode: make_vec(fn, 3, autoreset_mode=mode),
}


def taxi():
    return gym.make(TAXI, max_episode_steps=5)


class MaskMethod(gym.Wrapper):
    """Gives its mask as sb3-contrib's envs do."""

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}

    def action_masks(self):
        return MASKS[self.unwrapped.s].astype(bool).tolist()


class Fixed(gym.Env):
    observation_space = spaces.Dict(x=spaces.Discrete(2))

    def __init__(self, action_space, **info):
        self.action_space = action_space
        self.info = info

    def reset(self, *, seed=None, options=None):
        return {"x": 0}, self.info

    def step(self, action):
        return {"x": 1}, 0.0, True, False, self.info


def assert_own_masks(obs):
    np.testing.assert_array_equal(obs["action_mask"], MASKS[obs["observation"]])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("route", ["each", "vector", "each method", "vector method"])
def test_taxi_against_a_replay(route, maker, mode):
    make = (lambda: MaskMethod(taxi())) if "method" in route else taxi
    if "each" in route:
        envs = MAKERS[maker](lambda: ObserveInfo(make()), mode)
    else:
        envs = VectorObserveInfo(MAKERS[maker](make, mode))
    with Collector(envs, length=24, seed=0) as collector:
        if route == "vector method" and mode is AutoresetMode.SAME_STEP:
            with pytest.raises(ValueError, match="wrap each env in ObserveInfo"):
                collector.collect()
            return
        chunk = collector.collect()
    for lane in range(3):
        env = taxi()
        state, info = env.reset(seed=lane)
        for row in chunk.valid[:, lane].nonzero()[0]:
            at = (row, lane)
            assert chunk.obs["observation"][at] == state
            assert chunk.obs["action_mask"][at].tolist() == info["action_mask"].tolist()
            assert info["action_mask"][chunk.action[at]]
            state, _, terminated, truncated, info = env.step(chunk.action[at])
            assert chunk.next_obs["observation"][at] == state
            assert chunk.next_obs["action_mask"][at].tolist() == info["action_mask"].tolist()
            if terminated or truncated:
                state, info = env.reset()
    replay = ReplayBuffer(100, gamma=0.9, n=3, seed=0)
    replay.add(chunk)
    assert_own_masks(replay.sample(200).next_obs)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("maker", MAKERS)
def test_a_masked_reset_keeps_the_other_lanes(maker, mode):
    envs = VectorObserveInfo(MAKERS[maker](taxi, mode))
    first, _ = envs.reset(seed=0)
    for lane in [0, 1, 2, 1]:
        envs.step(np.array([0, 1, 2]))
        obs, _ = envs.reset(options={"reset_mask": np.arange(3) == lane})
        assert obs in envs.observation_space
        assert_own_masks(obs)
    assert_own_masks(first)
    envs.close()


def test_infos_as_a_list():
    envs = gym.wrappers.vector.DictInfoToList(make_vec(taxi, 2))
    with Collector(VectorObserveInfo(envs), length=12, seed=0) as collector:
        assert_own_masks(collector.collect().next_obs)


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (spaces.Discrete(3, start=-1), [True, False, True], {(-1,), (1,)}),
        (spaces.MultiDiscrete([2, 3], start=[1, 5]), [0, 1, 1, 0, 1], {(2, 5), (2, 7)}),
        (spaces.MultiDiscrete([2, 3]), (np.array([0, 1]), np.array([1, 0, 1])), {(1, 0), (1, 2)}),
        (spaces.MultiBinary(2), [0, 1, 1, 1], {(1, 0), (1, 1)}),
        (spaces.MultiBinary(3), np.array([0, 1, 2]), {(0, 1, 0), (0, 1, 1)}),
        (spaces.Discrete(2, start=4), [0, 0], {(4,)}),
    ],
)
def test_random_actions_are_all_those_allowed(space, mask, allowed):
    envs = VectorObserveInfo(make_vec(lambda: Fixed(space, action_mask=mask), 2))
    with Collector(envs, length=20, seed=0) as collector:
        assert set(map(tuple, collector.collect().action.reshape(40, -1).tolist())) == allowed


def test_random_actions_without_a_mask_are_the_spaces_own():
    space = spaces.MultiDiscrete([2])
    space.seed(int(np.random.SeedSequence(0, spawn_key=(1,)).generate_state(1)[0]))
    with Collector(Fixed(spaces.Discrete(2)), length=20, seed=0) as collector:
        assert collector.collect().action.tolist() == [space.sample().tolist() for _ in range(20)]


def test_a_dict_gains_keys_of_any_space():
    keys = {"lives": None, "goal": spaces.Box(0, 1, (2,)), "task": spaces.Text(4)}

    def make():
        return Fixed(spaces.Discrete(2), lives=3, goal=[0.5, 1], task="go")

    for env in ObserveInfo(make(), keys), VectorObserveInfo(make_vec(make, 1), keys):
        assert env.reset()[0] in env.observation_space
        with Collector(env, length=1) as collector:
            next_obs = collector.collect().next_obs
        found = {key: value.tolist()[0][0] for key, value in next_obs.items()}
        assert found == {"x": 1, "lives": 3, "goal": [0.5, 1], "task": "go"}


def test_the_spec_makes_the_env_again():
    env = ObserveInfo(taxi(), iter(["action_mask", "prob"]))
    again = gym.make(env.spec)
    assert again.observation_space == env.observation_space
    assert_own_masks(again.reset(seed=0)[0])


@pytest.mark.parametrize(
    ("keys", "info", "message"),
    [
        ([], {}, "keys must be"),
        ({"cost": 0.0}, {}, "keys must be"),
        ("x", {}, "has already"),
        ("action_mask", {}, r"reset\(\) has no 'action_mask'"),
        ("action_mask", {"action_mask": [1]}, "must be 2 flags"),
        ("action_mask", {"action_mask": [0, -np.inf]}, "must be 2 flags"),
        ("goal", {"goal": [1, 2]}, "the space of its values"),
        ({"level": spaces.Discrete(3)}, {"level": 0.5}, "the space of its values"),
    ],
)
def test_refusals(keys, info, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        ObserveInfo(Fixed(spaces.Discrete(2), **info), keys).reset()


def test_a_reset_info_never_stands_in_for_a_final_one():
    class NoLastMask(Fixed):
        def step(self, action):
            return *super().step(action)[:4], {}

    envs = VectorObserveInfo(make_vec(lambda: NoLastMask(spaces.Discrete(1), action_mask=[1]), 1))
    envs.reset()
    with pytest.raises(KeyError, match="final_info"):
        envs.step([0])


@pytest.mark.parametrize("space", [BOX, spaces.Dict(observation=BOX)])
def test_none_may_end_a_terminated_episode(space):
    def obs(t):
        if t == 3:
            return None
        return t if space is BOX else {"observation": t}

    env = Three(space, obs, lambda t, result: (*result[:-1], {"t": t}))
    next_obs = Collector(ObserveInfo(env, "t"), length=3).collect().next_obs
    assert next_obs["observation"].ravel().tolist() == [1, 2, 0]
    assert next_obs["t"].ravel().tolist() == [1, 2, 3]


def test_a_vector_reward_passes_on_to_be_scalarised():
    reward = np.ones(2)

    def edit(t, result):
        return (result[0], reward, False, False, {"t": t}) if t else (result[0], {"t": t})

    env = ObserveInfo(Three(edit=edit), "t")
    env.reset()
    assert env.step(0)[1] is reward


def test_four_values_are_refused_by_name():
    env = Three(edit=lambda t, result: result[:4] if t else (result[0], {"t": t}))
    with pytest.raises(ValueError, match="must return five values"):
        Collector(ObserveInfo(env, "t"), length=1).collect()


def masked(space, mask):
    env = Three()
    env.action_space = space
    env.action_masks = lambda: mask
    return env


@pytest.mark.parametrize("given", [None, spaces.MultiBinary(3)])
def test_booleans_say_which_bits_may_be_set(given):
    env = masked(spaces.MultiBinary(3), np.array([True, False, True]))
    action = Collector(ObserveInfo(env, {"action_mask": given}), length=40, seed=0).collect().action
    assert np.unique(action[:, 0], axis=0).tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize("is_given", [False, True])
def test_each_part_of_a_nested_action_has_its_mask(is_given):
    pair = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=5)])
    space = spaces.Dict(pair=pair, gear=spaces.Discrete(2), force=spaces.Box(-1, 1))
    mask = {"gear": np.int8([0, 1]), "pair": (np.int8([1, 0]), np.int8([0, 1, 1]))}
    flags = spaces.MultiBinary
    given = spaces.Dict(gear=flags(2), pair=spaces.Tuple([flags(2), flags(3)]))
    env = ObserveInfo(masked(space, mask), {"action_mask": given if is_given else None})
    action = Collector(env, length=20, seed=0).collect().action
    chosen = [set(leaf.ravel()) for leaf in (action["gear"], *action["pair"])]
    assert chosen == [{1}, {0}, {6, 7}] and action["force"].std() > 0


def test_random_actions_refuse_a_mask_that_they_cannot_read():
    env = masked(spaces.MultiDiscrete([3, 3]), np.ones(9, np.int8))
    with pytest.raises(ValueError, match="must be 6 flags"):
        Collector(ObserveInfo(env, {"action_mask": spaces.MultiBinary(9)}), length=1).collect()
