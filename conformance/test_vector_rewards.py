"""MO-Gymnasium's vector reward is refused with a route, and the route keeps the vector."""

import gymnasium as gym
import mo_gymnasium
import numpy as np
import pytest

from conformance import entrances, manual
from conformance.reference import SEED, play, recorded_steps
from envtools import RecordChunks, make_vec
from envtools.parallel import WorkerError


def unscalarised():
    return mo_gymnasium.make("deep-sea-treasure-v0")


REFUSED = {
    "RecordChunks": lambda make: entrances.own_loop(RecordChunks(make(), 4), 4),
    "Collector": lambda make: entrances.collector(make(), 4),
    "make_vec": lambda make: entrances.collector(make_vec(make, 2), 4),
    "make_vec, workers": lambda make: entrances.collector(make_vec(make, 2, workers=1), 4),
    "MO-Gymnasium's vector env": lambda make: entrances.vector_record_chunks(
        mo_gymnasium.wrappers.vector.MOSyncVectorEnv([make] * 2), 4
    ),
    "PPO": lambda make: entrances.ppo(make(), 4),
}


@pytest.mark.parametrize("entrance", REFUSED)
def test_the_refusal_names_the_route(entrance):
    with pytest.raises((ValueError, WorkerError), match=r"(?s)reward.*info_keys"):
        REFUSED[entrance](unscalarised)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_the_vector_is_recorded_from_the_info(mode, workers):
    envs = make_vec(lambda: manual.make("MO-Gymnasium"), 2, workers=workers, autoreset_mode=mode)
    chunks = entrances.collector(envs, 64, info_keys=["vector_reward"])
    vectors = np.concatenate([chunk.extras["vector_reward"] for chunk in chunks])
    valid = np.concatenate([chunk.valid for chunk in chunks])

    for lane, steps in enumerate(recorded_steps(chunks)):
        played = play(unscalarised(), [step.action for step in steps], SEED + lane)
        assert any(step.terminated for step in played)
        expected = [step.reward for step in played]
        np.testing.assert_array_equal(vectors[valid[:, lane], lane], expected)
