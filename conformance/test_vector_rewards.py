"""MO-Gymnasium's vector reward is refused with a route, and the route keeps the vector."""

import gymnasium as gym
import mo_gymnasium
import numpy as np
import pytest

from conformance import entrances, manual
from conformance.reference import SEED, play, recorded_steps
from envtools import RecordChunks, make_vec, returns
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


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_the_recorded_vector_gives_a_return_for_each_objective(mode):
    def critic(obs):
        return obs @ np.array([[1.0, -2.0], [3.0, 0.5]])

    envs = make_vec(lambda: manual.make("MO-Gymnasium"), 2, autoreset_mode=mode)
    chunk = entrances.collector(envs, 64, info_keys=["vector_reward"])[0]
    next_value = chunk.next_value(critic(chunk.obs), critic)
    reward = chunk.extras["vector_reward"]
    target = returns.td_lambda(chunk, reward=reward, next_value=next_value, gamma=0.9, lam=1)

    assert chunk.terminated.any()
    assert not target[~chunk.valid].any()
    for lane, steps in enumerate(recorded_steps([chunk])):
        played = play(unscalarised(), [step.action for step in steps], SEED + lane)
        expected = []
        for step in reversed(played):
            if step.terminated:
                ahead = 0
            elif step.truncated or not expected:
                ahead = critic(step.next_obs)
            else:
                ahead = expected[-1]
            expected.append(step.reward + 0.9 * ahead)
        np.testing.assert_allclose(target[chunk.valid[:, lane], lane], expected[::-1], 1e-5, 1e-5)
