"""Dicts whose keys are NumPy's, as from a loop over `np.arange(agents)`, can be saved."""

import json

import numpy as np
import pytest

from envtools import Chunk, NStepBuffer, ReplayBuffer
from envtools.datasets import ChunkWriter, Dataset


def episode(key):
    return Chunk.from_episode({key: np.array([4.0, 5.0])}, [0], [1.0], terminated=False)


def through_a_replay_file(chunk, folder):
    replay = ReplayBuffer(4, gamma=0.5)
    replay.add(chunk)
    replay.save(folder / "saved")
    loaded = ReplayBuffer.load(folder / "saved")
    loaded.add(chunk)
    return loaded.sample(1)


def through_a_dataset(chunk, folder):
    for _ in range(2):
        with ChunkWriter(folder) as writer:
            writer.add(chunk)
    return Dataset(folder).sample(1, gamma=0.5)


def through_a_state_dict(chunk, folder):
    buffer = NStepBuffer(3, 0.5)
    buffer.add_step(chunk.flatten()["obs"], 0, 1.0, chunk.flatten()["next_obs"], False, False)
    buffer.load_state_dict(json.loads(json.dumps(buffer.state_dict())))
    return buffer.flush()


@pytest.mark.parametrize("key", [np.int64(3), np.uint8(3), np.str_("left")])
@pytest.mark.parametrize("saved", [through_a_replay_file, through_a_dataset, through_a_state_dict])
def test_numpy_keys_come_back_as_pythons(saved, key, tmp_path):
    batch = saved(episode(key), tmp_path)
    assert [type(found) for found in batch.obs] == [type(key.item())]
    assert (batch.obs[key].item(), batch.next_obs[key].item()) == (4.0, 5.0)


def test_a_key_that_a_file_cannot_hold_is_refused(tmp_path):
    with pytest.raises(TypeError, match="keys of its dicts must be strings or integers"):
        through_a_replay_file(episode((1, 2)), tmp_path)
