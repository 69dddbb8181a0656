"""Stacked and compressed frames come back exactly, and take little memory."""

import gc
import tracemalloc

import numpy as np
import pytest

from envtools import Chunk, Collector
from envtools._data import nest
from tests.buffers.replay_helpers import STACKINGS, counting, filled, stack_chunks
from tests.strategies import assert_same

OPTIONS = [{"frame_stack": 4}, {"compress": True}, {"frame_stack": 4, "compress": True}]


def feed(replay, chunks, by_step):
    for chunk in chunks:
        if not by_step:
            replay.add(chunk)
            continue
        rows = chunk.flatten()
        for i in range(len(rows["reward"])):
            names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
            replay.add_step(*(nest.take(rows[name], i) for name in names))
    return replay


def assert_holds(replay, chunks):
    rows = nest.concatenate([chunk.flatten() for chunk in chunks])
    batch = replay.sample(15 * len(replay))
    assert len(set(batch.index)) == len(replay)
    assert_same(batch.obs, nest.take(rows["obs"], batch.index))
    assert_same(batch.next_obs, nest.take(rows["next_obs"], batch.index))


def saved_size(replay, folder):
    replay.save(folder / "replay")
    return (folder / "replay").stat().st_size


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("stacking", STACKINGS)
def test_every_stack_equals_the_recorded_one(stacking, options, by_step):
    chunks = stack_chunks([1, 2, 3, 8], stacking, length=5, count=12, nested=True)
    replay = filled(13, **options)
    for i, chunk in enumerate(chunks):
        assert_holds(feed(replay, [chunk], by_step), chunks[: i + 1])


def test_an_odd_image_and_objects_beside_a_stack():
    stack = np.arange(3 * 4 * 33, dtype=np.uint16).reshape(3, 4, 33)
    obs = {"stack": stack, "odd": np.uint8(stack[:, :3]), "objects": stack.astype(object)}
    chunk = Chunk.from_episode(obs, [0, 0], [0, 0], terminated=True)
    replay = filled(2, chunk, frame_stack=4, compress=True)
    assert_holds(replay, [chunk])


def test_a_long_chunk_of_stacks():
    chunks = stack_chunks([30], length=70, count=1)
    assert_holds(filled(70, *chunks, frame_stack=4), chunks)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("shape", "dtype"), [((4, 3, 5, 3), "f4"), ((4, 33), "?"), ((4, 2), "u1")])
def test_other_shapes_and_dtypes(shape, dtype, options):
    obs = np.random.default_rng(0).integers(0, 2, (9, *shape)).astype(dtype)
    chunk = Chunk.from_episode(obs, np.zeros(8), np.zeros(8), terminated=True)
    assert_holds(filled(8, chunk, **options), [chunk])


@pytest.mark.parametrize(("compress", "most"), [(False, 8500), (True, 1000)])
def test_atari_frames(compress, most, tmp_path):
    vector_env = pytest.importorskip("ale_py.vector_env")
    envs = vector_env.AtariVectorEnv("breakout", 2, episodic_life=True)
    with Collector(envs, length=50, seed=0) as collector:
        chunks = [collector.collect() for _ in range(3)]
    assert any((chunk.terminated | chunk.truncated).any() for chunk in chunks)
    parts = [chunk[t : t + 10] for chunk in chunks for t in range(0, 50, 10)]
    assert_holds(filled(40, *parts, frame_stack=4, compress=compress), chunks)
    replay = filled(300, *chunks, frame_stack=4, compress=compress)
    assert saved_size(replay, tmp_path) < most * len(replay)


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize(("compress", "most"), [(False, 1250), (True, 200)])
def test_each_frame_is_stored_once(compress, most, by_step, tmp_path):
    chunks = stack_chunks([50], "repeat", length=4, count=100, side=32, nested=True)
    replay = feed(filled(400, frame_stack=4, compress=compress), chunks, by_step)
    assert saved_size(replay, tmp_path) < most * 400


def test_images_are_compressed_without_frame_stack(tmp_path):
    chunks = stack_chunks([50], length=50, count=1, side=32)
    assert saved_size(filled(50, *chunks, compress=True), tmp_path) < 1024 * 50


def test_single_steps_of_a_bare_stack_take_one_uncompressed_frame_each(tmp_path):
    chunks = stack_chunks([50], "repeat", length=50, count=1, side=32)
    replay = feed(filled(50, frame_stack=4), chunks, by_step=True)
    assert 1024 < saved_size(replay, tmp_path) / 50 < 1300


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
def test_nothing_piles_up_over_many_wraps(options, by_step, tmp_path):
    chunks = stack_chunks([1, 2, 3, 8], length=7, count=8, recurrent=True)
    replay = filled(20, **options)
    early = saved_size(feed(replay, 2 * chunks, by_step), tmp_path)
    assert saved_size(feed(replay, 20 * chunks, by_step), tmp_path) < early + 300


def test_streams_that_have_stopped_are_forgotten():
    replay = filled(10, counting(0, 3)[:2])
    tracemalloc.start()
    try:
        for _ in range(400):
            replay.add(counting(0, 3)[:2])
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 40_000
    finally:
        tracemalloc.stop()
