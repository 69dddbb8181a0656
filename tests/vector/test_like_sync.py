"""`make_vec` gives what `SyncVectorEnv` gives."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import make_vec
from tests.recording.helpers import DISABLED, NEXT, SAME, each_mode
from tests.vector.envs import Echo, Noisy
from tests.vector.helpers import assert_same, each_place

BOX = spaces.Box(-1, 1, (2, 3))
ARRAYS = {
    "box": BOX,
    "scalar": spaces.Box(0, 1, (), np.float64),
    "image": spaces.Box(0, 255, (3, 3), np.uint8),
    "discrete": spaces.Discrete(3, start=5),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "multi-binary": spaces.MultiBinary(3),
}
OBJECTS = {
    "text": spaces.Text(5),
    "sequence": spaces.Sequence(spaces.Discrete(4)),
    "stacked": spaces.Sequence(BOX, stack=True),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    "one-of": spaces.OneOf([spaces.Discrete(2), BOX]),
}
NESTS = {
    "array-nest": spaces.Dict(z=spaces.Tuple(ARRAYS.values()), a=spaces.Dict(ARRAYS)),
    "mixed-nest": spaces.Tuple([spaces.Dict(OBJECTS), BOX]),
}
SPACES = {**ARRAYS, **OBJECTS, **NESTS}


def play(envs, steps=6):
    """Keep every result until the end, so that memory which is used again shows."""
    envs.action_space.seed(0)
    results = [envs.reset(seed=3)]
    return results + [envs.step(envs.action_space.sample()) for _ in range(steps)]


@each_mode
@pytest.mark.parametrize("workers", [0, 3])
def test_any_sequence_of_steps_and_resets(mode, workers):
    seeds = st.none() | st.integers(0, 2**40) | st.lists(st.integers(0, 9), min_size=5, max_size=5)
    masks = st.none() | st.lists(st.booleans(), min_size=5, max_size=5).filter(any)
    resets = st.tuples(seeds, masks, st.sampled_from([{}, {"hard": 1}]))
    steps = st.sampled_from([np.float32, np.float64])
    sync = SyncVectorEnv([Noisy] * 5, autoreset_mode=mode)

    def reset(seed, mask, options):
        if mask is not None:
            options = {**options, "reset_mask": np.array(mask)}
        return [e.reset(seed=seed, options=dict(options) or None) for e in (envs, sync)]

    @settings(derandomize=True, deadline=None, max_examples=30, database=None)
    @given(st.integers(0, 999), st.lists(st.tuples(st.lists(steps, max_size=6), resets)))
    def check(seed, rounds):
        rng, pairs = np.random.default_rng(seed), [reset(seed, None, {})]
        for dtypes, arguments in rounds:
            for dtype in dtypes:
                actions = rng.uniform(-1, 1, (5, 2)).astype(dtype)
                pairs.append([envs.step(actions), sync.step(actions)])
                ended = pairs[-1][1][2] | pairs[-1][1][3]
                if mode is DISABLED and ended.any():
                    pairs.append(reset(None, ended, {}))
            pairs.append(reset(*arguments))
        for got, want in pairs:
            assert_same(got, want)

    with make_vec(Noisy, 5, workers=workers, autoreset_mode=mode) as envs:
        for name in ("metadata", "observation_space", "action_space", "render_mode", "num_envs"):
            assert getattr(envs, name) == getattr(sync, name)
        check()


@pytest.mark.parametrize(
    ("name", "workers"),
    [(name, 0) for name in SPACES] + [(name, 2) for name in ("scalar", "text", *NESTS)],
)
def test_spaces_as_observation_and_action(name, workers):
    make = functools.partial(Echo, SPACES[name])
    with make_vec(make, 3, workers=workers) as envs:
        assert_same(play(envs), play(SyncVectorEnv([make] * 3, autoreset_mode=SAME)))


@each_place
@pytest.mark.usefixtures("working_dict_info_to_list")
def test_an_id_with_keywords_under_stock_wrappers(workers):
    def wrapped(envs):
        envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
        results = play(wrappers.DictInfoToList(wrappers.NormalizeReward(envs)), 12)
        episodes = [info["episode"] for *_, infos in results for info in infos if info]
        assert [episode["l"] for episode in episodes] == [4] * 6
        for episode in episodes:
            del episode["t"]
        return results

    sync = SyncVectorEnv([lambda: gymnasium.make("CartPole-v1", max_episode_steps=4)] * 3)
    with make_vec(
        "CartPole-v1", 3, workers=workers, autoreset_mode=NEXT, max_episode_steps=4
    ) as envs:
        assert_same(wrapped(envs), wrapped(sync))


@each_place
def test_call_attributes_and_render(workers):
    with make_vec(lambda: gymnasium.Wrapper(Noisy()), 3, workers=workers) as envs:
        envs.reset(seed=4)
        assert envs.np_random_seed == (4, 5, 6)
        envs.set_attr("level", 7)
        assert envs.get_attr("level") == (7, 7, 7)
        envs.set_attr("level", [1, 2, 3])
        assert envs.call("scaled", 10, name=5) == (15, 25, 35)
        assert_same(envs.render(), tuple(np.full((2, 2, 3), n, np.uint8) for n in (1, 2, 3)))
        with pytest.raises(AttributeError, match="missing"):
            envs.get_attr("missing")
        with pytest.raises(ValueError, match="list of 3"):
            envs.set_attr("level", [1, 2])
        assert envs.get_attr("level") == (1, 2, 3)
        assert envs.step(np.zeros((3, 2), np.float32))[0].shape == (3, 2)
