"""Episodes to and from local Minari datasets."""

import numpy as np
import pytest
from gymnasium import spaces

from envtools import Chunk, Collector, batching, make_vec
from envtools._data import nest
from tests.strategies import assert_same

minari = pytest.importorskip("minari")

from envtools.minari import from_dataset, to_dataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author
NAME = "tests/data-v0"
SPACES = {"observation_space": spaces.Discrete(9), "action_space": spaces.Discrete(2)}


@pytest.fixture(autouse=True)
def local_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def two_steps(**extras):
    return Chunk.from_episode([0, 1, 2], [0, 1], [1, 4], terminated=True, extras=extras)


def assert_same_episodes(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same(a.flatten(), b.flatten())


def test_recorded_chunks_come_back_as_their_episodes():
    envs = make_vec("CartPole-v1", 2, autoreset_mode="NextStep", max_episode_steps=20)
    with Collector(envs, length=16, seed=0, total_steps=150) as collector:
        chunks = list(collector)
    dataset = to_dataset(chunks, NAME, env="CartPole-v1")
    assert dataset.total_steps == collector.steps
    episodes = list(batching.episodes(chunks))
    assert {bool(episode.terminated.any()) for episode in episodes} == {False, True}
    assert_same_episodes(from_dataset(NAME), episodes)
    assert_same_episodes(from_dataset(dataset), episodes)


def test_nests_text_and_images_come_back_exactly():
    space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        parts=spaces.Tuple([spaces.Discrete(5), spaces.Box(0, 1, (3,)), spaces.Text(8)]),
    )
    space.seed(0)

    def batch(count):
        samples = [space.sample() for _ in range(count)]
        return nest.apply(
            lambda *xs: np.array(xs, object if isinstance(xs[0], str) else None), *samples
        )

    episodes = [
        Chunk.from_episode(batch(size + 1), batch(size), np.arange(size), terminated=size == 1)
        for size in (3, 1)
    ]
    to_dataset(episodes, NAME, observation_space=space, action_space=space)
    assert_same_episodes(from_dataset(NAME), episodes)


@pytest.mark.parametrize(
    "value",
    [
        np.float32([[1, 2], [3, 4]]),
        np.array([True, False]),
        np.array(["left", "naïve"], object),
        {"inner": {"count": np.uint8([1, 2])}},
        tuple(np.array([i, -i]) for i in range(12)),
    ],
    ids=["floats", "flags", "text", "dict", "tuple"],
)
def test_extras_come_back(value):
    episode = two_steps(note=value)
    to_dataset(episode, NAME, **SPACES)
    assert_same_episodes(from_dataset(NAME), [episode])


def test_info_keys_choose_the_extras():
    dataset = to_dataset(two_steps(a=[1, 2], b=[3, 4]), NAME, **SPACES)
    assert dataset[0].infos["a"].tolist() == [0, 1, 2]
    assert list(next(from_dataset(NAME, info_keys=["b"])).extras) == ["b"]
    assert next(from_dataset(NAME, info_keys=[])).extras == {}
    with pytest.raises(KeyError, match=r"info_keys has \['c'\]"):
        next(from_dataset(NAME, info_keys=["c"]))


def test_a_dataset_that_minari_wrote():
    buffer = minari.data_collector.EpisodeBuffer(
        observations=[3, 4, 5],
        actions=[1, 0],
        rewards=[0.5, 2.0],
        terminations=[False, False],
        truncations=[False, False],
        infos={"with_reset": [7, 8, 9], "without": [8, 9], "other": [1, 2, 3, 4, 5], "scalar": 1},
    )
    minari.create_dataset_from_buffers(NAME, [buffer], **SPACES)
    extras = {"with_reset": [8, 9], "without": [8, 9]}
    expected = Chunk.from_episode([3, 4, 5], [1, 0], [0.5, 2], terminated=False, extras=extras)
    assert_same_episodes(from_dataset(NAME), [expected])


def test_what_minari_cannot_hold_is_refused_and_leaves_no_dataset():
    jump = Chunk.from_arrays(**{**two_steps().flatten(), "next_obs": [5, 2]})
    objects = two_steps(thing=np.array([None, None]))
    for episodes, kwargs, kind, message in [
        ([], SPACES, ValueError, "is empty"),
        ([two_steps()], {}, TypeError, "needs env="),
        ([two_steps(), jump], SPACES, ValueError, "next_obs is not the next row's obs"),
        ([objects], SPACES, TypeError, r"extras\['thing'\] has other objects"),
        ([two_steps(note=np.array(["a", "\0"], object))], SPACES, ValueError, "NULL"),  # in HDF5
    ]:
        with pytest.raises(kind, match=message):
            to_dataset(episodes, NAME, **kwargs)
    assert to_dataset(two_steps(), NAME, **SPACES).total_episodes == 1


def test_an_existing_dataset_is_kept():
    to_dataset(two_steps(), NAME, **SPACES)
    with pytest.raises(ValueError, match="already exists"):
        to_dataset([two_steps(), two_steps()], NAME, **SPACES)
    assert_same_episodes(from_dataset(NAME), [two_steps()])


def test_a_dataset_is_needed():
    with pytest.raises(TypeError, match="MinariDataset or its id"):
        from_dataset([two_steps()])


@pytest.mark.parametrize("data_format", ["arrow", "parquet", "hdf5"])
def test_extras_come_back_from_every_format(data_format):
    episode = two_steps(
        log_prob=np.float32([-0.5, -1]),
        flag=np.array([True, False]),
        word=np.array(["a", "bc"], object),
        grid=np.ones((2, 2, 3), np.int8),
        inner={"count": np.uint8([1, 2]), "pair": (np.float32([1, 2]), np.ones((2, 1)))},
    )
    to_dataset(episode, NAME, data_format=data_format, **SPACES)
    assert_same_episodes(from_dataset(NAME), [episode])


def written(*episodes):
    """Have Minari write episodes, each given as its steps, its observations and its infos."""
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=list(range(observations)),
            actions=[0] * steps,
            rewards=[1.0] * steps,
            terminations=[False] * (steps - 1) + [True],
            truncations=[False] * steps,
            infos=infos,
        )
        for steps, observations, infos in episodes
    ]
    return minari.create_dataset_from_buffers(NAME, buffers, **SPACES)


def test_an_episode_without_its_final_observation_is_named_and_can_be_left_out():
    dataset = written((2, 3, None), (3, 3, None), (1, 2, None))
    with pytest.raises(ValueError, match=r"episode 1 .* need 4 observations.*filter_episodes"):
        list(from_dataset(dataset))
    rest = from_dataset(dataset.filter_episodes(lambda episode: episode.id != 1))
    assert [episode.shape[0] for episode in rest] == [2, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_all_episodes_have_the_same_extras(order):
    fixed = {"pair": [1, 2], "triple": [1, 2, 3]}  # as long as an episode only by chance
    short = {**fixed, "rare": [0, 0], "wide": np.zeros((2, 2)), "cost": [0, 0, 1]}
    long = {**fixed, "wide": np.zeros((3, 5)), "cost": [0, 0.5, 1, 2]}
    dataset = written(*[(2, 3, short), (3, 4, long)][::order])
    extras = batching.pad(list(from_dataset(dataset))[::order]).flatten()["extras"]
    assert_same(extras, {"cost": np.array([0, 0.5, 1, 1, 2])})
