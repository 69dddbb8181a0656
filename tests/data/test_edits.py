"""Changing a chunk: `map_obs`, `replace` and `dataclasses.replace`; and reading one cheaply."""

import dataclasses
import inspect
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given

import envtools
from envtools import Chunk, NStepBuffer, ReplayBuffer, batching
from envtools.torch import to_torch
from tests.strategies import assert_same, chunk_arrays, nested_chunk, quick

CONSUMERS = {
    "nstep": lambda chunk: NStepBuffer(3, 0.5).add(chunk).reward,
    "replay": lambda chunk: filled(chunk).sample(20).reward,
    "episodes": lambda chunk: next(batching.episodes(chunk)).reward,
    "pad": lambda chunk: batching.pad([chunk]).reward,
    "pack": lambda chunk: next(batching.pack([chunk], length=128, batch_size=1)).reward,
}


def filled(chunk):
    replay = ReplayBuffer(200, gamma=0.5, n=3, seed=0)
    replay.add(chunk)
    return replay


def episode(length=128):
    return Chunk.from_episode(np.arange(length + 1), [0] * length, [1] * length, terminated=True)


@quick
@given(chunk_arrays())
def test_map_obs_changes_obs_and_next_obs_alike(arrays):
    def halve_in_place(obs):
        obs *= 2
        return {"half": obs / 4}

    chunk = Chunk.from_arrays(**arrays)
    for source in (chunk, to_torch(chunk)):
        mapped = source.map_obs(halve_in_place).flatten()
        for name in ("obs", "next_obs"):
            assert mapped[name]["half"].tolist() == (arrays[name][chunk.valid] / 2).tolist()
    assert_same(chunk.obs, arrays["obs"])


def test_map_obs_takes_nests_with_text_and_keeps_gradients():
    chunk = nested_chunk().map_obs(lambda obs: obs["parts"][1] + "!")
    assert chunk.next_obs[:, 0].tolist() == ["s1!", "s2!", "s11!"]
    scale = torch.ones((), requires_grad=True)
    to_torch(episode(3)).map_obs(lambda obs: obs * scale).next_obs.sum().backward()
    assert scale.grad == 1 + 2 + 3


def test_map_obs_refuses_a_result_of_another_length():
    with pytest.raises(ValueError, match=r"fn's result must have a shape that begins with \(4,\)"):
        episode(3).map_obs(lambda obs: obs[1:])


def test_changed_chunks_keep_their_place_in_the_stream():
    chunk, buffer = episode(2), NStepBuffer(2, 0.5)
    parts = [chunk[t].map_obs(np.negative).replace(action=[[[t, 7]]]) for t in range(2)]
    done = [buffer.add(part) for part in parts][1]
    assert done.next_obs.tolist() == [-2, -2]
    assert done.action.tolist() == [[0, 7], [1, 7]]
    with pytest.raises(ValueError, match="action must have a shape that begins with"):
        chunk.replace(action=[0, 1])


@quick
@given(chunk_arrays())
def test_continues(arrays):
    chunk = Chunk.from_arrays(**arrays)
    for t, j in np.ndindex(chunk.shape):
        ended = chunk.terminated[t, j] or chunk.truncated[t, j] or t + 1 == chunk.shape[0]
        expected = not ended and chunk.valid[t : t + 2, j].all() and not chunk.reset[t + 1, j]
        assert chunk.continues[t, j] == expected
    assert torch.equal(to_torch(chunk).continues, torch.from_numpy(chunk.continues))


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("shape", [(128, 128), (64, 1), (129, 1)])
@pytest.mark.parametrize("field", ["reward", "terminated", "truncated", "reset", "valid", "action"])
def test_a_field_of_the_wrong_shape_is_named(consumer, shape, field):
    chunk = episode()
    broken = dataclasses.replace(chunk, **{field: np.ones(shape, getattr(chunk, field).dtype)})
    with pytest.raises(ValueError, match=f"the chunk's {field} must"):
        CONSUMERS[consumer](broken)


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_extras_that_were_edited_to_the_wrong_shape_are_named(consumer):
    chunk = episode()
    chunk.extras["value"] = np.zeros(128)
    with pytest.raises(ValueError, match=r"the chunk's extras\['value'\] must"):
        CONSUMERS[consumer](chunk)


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_fields_in_other_dtypes_and_layouts_are_converted(consumer):
    chunk = episode()
    strided = np.ones((256, 1))[::2]
    changed = dataclasses.replace(chunk, reward=strided, terminated=chunk.terminated.astype(int))
    assert_same(CONSUMERS[consumer](changed), CONSUMERS[consumer](chunk))


def test_replacing_obs_alone_is_refused():
    chunk = episode(3)
    for source in (chunk, chunk[1:], next(batching.episodes(chunk)), to_torch(chunk)):
        with pytest.raises(ValueError, match="map_obs"):
            dataclasses.replace(source, obs=source.obs / 100)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("convert", [lambda chunk: chunk, to_torch])
@pytest.mark.parametrize("item", [(), (40, 40)])
def test_an_edit_in_place_is_refused_wherever_next_obs_is_needed(nested, convert, item):
    obs = np.multiply.outer(np.arange(9.0), np.ones(item)).astype(">f4")
    obs = {"a": (obs, obs)} if nested else obs
    chunk = convert(Chunk.from_episode(obs, [0] * 8, [1] * 8, terminated=False))
    part = chunk[2:]
    assert len(part.flatten()["reward"]) == 6
    (chunk.obs["a"][1] if nested else chunk.obs)[:] /= 100
    uses = [
        *CONSUMERS.values(),
        lambda chunk: chunk.next_obs,
        lambda chunk: chunk[1:].next_obs,
        lambda chunk: chunk.map_obs(lambda obs: obs),
        lambda chunk: chunk.replace(reward=chunk.reward).as_dict(),
        lambda chunk: chunk.next_value(chunk.reward, len),
        lambda chunk: to_torch(chunk).flatten(),
        lambda chunk: pickle.loads(pickle.dumps(chunk)).next_obs,
    ]
    for use in uses:
        for edited in (chunk, part):
            with pytest.raises(ValueError, match="map_obs"):
                use(edited)


def test_a_next_obs_unlike_the_next_obs_is_a_gap_unless_reset_is_given():
    arrays = {
        "obs": [0, np.nan, 10, 11],
        "next_obs": [np.nan, 2, 11, 12],
        "action": [0] * 4,
        "reward": [1, 2, 100, 100],
        "terminated": [0, 0, 0, 1],
        "truncated": [0] * 4,
    }
    chunk = Chunk.from_arrays(**arrays)
    assert chunk.truncated.ravel().tolist() == [0, 1, 0, 0]
    assert chunk.reset.ravel().tolist() == [1, 0, 1, 0]
    assert CONSUMERS["nstep"](chunk).tolist() == [2, 2, 150, 100]
    joined = Chunk.from_arrays(**arrays, reset=[1, 0, 0, 0])
    assert CONSUMERS["nstep"](joined).tolist() == [27, 77, 150, 100]


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_terminal_observation_that_is_not_finite_is_stored_as_zeros(bad):
    obs = {"x": np.array([[1, 1], [bad, 2], [bad, 3]]), "n": np.array([1, 2, 3])}
    ended, cut = (Chunk.from_episode(obs, [0, 0], [1, 1], terminated=t) for t in (True, False))
    np.testing.assert_equal(ended.flatten()["next_obs"], {"x": [[bad, 2], [0, 0]], "n": [2, 0]})
    np.testing.assert_equal(cut.flatten()["next_obs"]["x"], obs["x"][1:])


def test_a_slice_does_no_work_on_the_rows_before_it():
    chunk = episode(100_000)
    chunk[1]
    tracemalloc.start()
    try:
        last = chunk[99_999]
        assert tracemalloc.get_traced_memory()[1] < 20_000  # summing the masks buffers far more
    finally:
        tracemalloc.stop()
    assert last.obs.tolist() == [[99_999]]


@pytest.mark.parametrize("name", ["Chunk", "Transitions", "ReplayBuffer", "EpisodeScore"])
def test_the_source_of_a_saved_class_can_be_found(name):
    assert f"class {name}(" in inspect.getsource(getattr(envtools, name))
