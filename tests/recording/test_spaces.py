"""Every kind of space, as observation and as action, and envs written for the old gym."""

import copy
import pickle

import gym
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv

from envtools import Collector, RecordChunks, VectorRecordChunks
from tests.recording import helpers as h

BOX = spaces.Box(-1, 1, (3,), np.float32)
SPACES = {
    "box": BOX,
    "scalar-box": spaces.Box(-1, 1, (), np.float64),
    "discrete": spaces.Discrete(3, start=5),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [1, 1]]),
    "multi-binary": spaces.MultiBinary([2, 8]),
    "text": spaces.Text(6),
    "sequence": spaces.Sequence(spaces.Discrete(9)),
    "stacked-sequence": spaces.Sequence(BOX, stack=True),
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "one-of": spaces.OneOf([spaces.Discrete(3), BOX]),
    "nested": spaces.Dict(
        a=spaces.Box(0, 255, (2,), np.uint8), b=spaces.Tuple([spaces.Discrete(4), BOX])
    ),
    "nested-objects": spaces.Tuple([spaces.Dict(text=spaces.Text(4)), spaces.Sequence(BOX)]),
}


class Sampling(gymnasium.Env):
    """Observes samples of a space, in episodes of two steps, and logs them."""

    def __init__(self, space, seed=0):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)
        self.observation_space.seed(seed)
        self.log = []

    def reset(self, *, seed=None, options=None):
        self.obs, self.t = self.observation_space.sample(), 0
        return self.obs, {}

    def step(self, action):
        before, self.obs, self.t = self.obs, self.observation_space.sample(), self.t + 1
        self.log.append(copy.deepcopy((before, action, self.obs)))
        return self.obs, 0.0, self.t == 2, False, {}


def assert_cell(space, stored, index, expected):
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        is_dict = isinstance(space, spaces.Dict)
        assert type(stored) is (dict if is_dict else tuple) and len(stored) == len(space)
        for key in space.keys() if is_dict else range(len(space)):
            assert_cell(space[key], stored[key], index, expected[key])
    elif isinstance(space, (spaces.Text, spaces.Sequence, spaces.Graph, spaces.OneOf)):
        assert stored.dtype == object and stored.ndim == 2
        assert data_equivalence(stored[index], expected, exact=True)
    else:
        assert stored.dtype == space.dtype
        np.testing.assert_array_equal(stored[index], expected)


def assert_recorded(space, chunks, logs):
    chunks = pickle.loads(pickle.dumps(chunks))
    for lane, log in enumerate(logs):
        cells = [(c, t) for c in chunks for t in np.flatnonzero(c.valid[:, lane])]
        assert len(cells) == len(log) > 4
        for (chunk, t), logged in zip(cells, log, strict=True):
            for stored, value in zip(
                (chunk.obs, chunk.action, chunk.next_obs), logged, strict=True
            ):
                assert_cell(space, stored, (t, lane), value)


@pytest.mark.parametrize("name", SPACES)
def test_single_env(name):
    env = RecordChunks(Sampling(SPACES[name]), 3)
    assert_recorded(SPACES[name], h.run_single(env, 7), [env.env.log])


@h.each_mode
@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("driver", ["wrapper", "collector"])
def test_vector_env(name, mode, driver):
    envs = h.sync(mode, Sampling(SPACES[name], 0), Sampling(SPACES[name], 1))
    if driver == "wrapper":
        chunks = h.run(VectorRecordChunks(envs, 3), 7)
    else:
        chunks = list(Collector(envs, length=3, total_steps=14, seed=0))
    assert_recorded(SPACES[name], chunks, envs.get_attr("log"))


@pytest.mark.parametrize("name", ["text", "one-of", "graph", "nested-objects"])
def test_async_pipes(name):
    fns = [lambda: Sampling(SPACES[name])] * 2
    envs = AsyncVectorEnv(fns, shared_memory=False, autoreset_mode=h.SAME)
    recording = VectorRecordChunks(envs, 3)  # in Gymnasium 1.1, dropping a wrapper closes its env
    assert_recorded(SPACES[name], h.run(recording, 7), envs.get_attr("log"))
    envs.close()


@pytest.mark.parametrize("space", [SPACES["one-of"], spaces.Dict(text=SPACES["text"])])
def test_spaces_that_shared_memory_corrupts_are_refused(space):
    envs = AsyncVectorEnv([lambda: Sampling(space)])
    with pytest.raises(ValueError, match="shared_memory=False"):
        VectorRecordChunks(envs, 3)
    envs.close()


@pytest.mark.parametrize("steps", [1, 2])
def test_padding_lies_inside_the_space(steps):
    (chunk,) = h.run_single(RecordChunks(Sampling(SPACES["discrete"]), 6), steps)
    assert min(chunk.obs.min(), chunk.action.min(), chunk.next_obs.min()) >= 5


def test_objects_are_copied():
    env, action = RecordChunks(Sampling(SPACES["stacked-sequence"]), 1), np.ones((2, 3))
    env.reset()
    obs = env.step(action)[0]
    action[:], obs[:] = 7, 7
    (chunk,) = env.pop_chunks()
    assert chunk.action[0, 0].max() == 1 and chunk.next_obs[0, 0].max() <= 1


class FourValues(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

    def reset(self):
        self.t = 0
        return 0

    def step(self, action):
        self.t += 1
        return self.t, 1.0, self.t == 2, {"TimeLimit.truncated": True} if self.t == 2 else {}


class FourValuesSeeded(FourValues):
    def seed(self, seed=None):
        self.seeded = seed


class FiveValues(FourValues):
    def reset(self, *, seed=None, options=None):
        return super().reset(), {}

    def step(self, action):
        obs, reward, done, _ = super().step(action)
        return obs, reward, False, done, {}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [FourValues, FourValuesSeeded, FiveValues])
@pytest.mark.parametrize(
    "record",
    [
        lambda env: h.run_single(RecordChunks(env, 4), 4),
        lambda env: [Collector(env, length=4, seed=0).collect()],
    ],
    ids=["wrapper", "collector"],
)
def test_old_gym_env(kind, record):
    env = kind()
    chunks = record(env)
    assert h.column(chunks, "next_obs") == [1, 2, 1, 2]
    assert h.column(chunks, "truncated") == [0, 1, 0, 1]
    assert h.column(chunks, "terminated") == [0, 0, 0, 0]
    assert getattr(env, "seeded", None) == (0 if kind is FourValuesSeeded else None)
