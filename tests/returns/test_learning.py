"""A critic learns the true value only if time limits are bootstrapped from the right place."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from envtools import Collector, NStepBuffer, returns
from envtools.testing import ScriptedEnv

GAMMA = 0.8


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("source", ["gae", "buffer"])
@pytest.mark.parametrize("time_limit", [True, False])
def test_a_critic_learns_the_true_value(mode, source, time_limit):
    def make_env():
        return gymnasium.wrappers.TimeLimit(ScriptedEnv(1000), 4) if time_limit else ScriptedEnv(4)

    def state(obs):
        return obs[..., 1].astype(int) % 4

    table, buffer = np.zeros(4), NStepBuffer(3, GAMMA)
    envs = SyncVectorEnv([make_env] * 2, autoreset_mode=mode)
    with Collector(envs, length=7, seed=0, total_steps=1000) as collector:
        for chunk in collector:
            if source == "gae":
                value = table[state(chunk.obs)]
                next_value = chunk.next_value(value, lambda obs: table[state(obs)])
                _, target = returns.gae(
                    chunk, value=value, next_value=next_value, gamma=GAMMA, lam=0.9
                )
                obs, target = chunk.obs[chunk.valid], target[chunk.valid]
            else:
                batch = buffer.add(chunk)
                obs = batch.obs
                target = batch.reward + batch.discount * table[state(batch.next_obs)]
            for index, goal in zip(state(obs), target, strict=True):
                table[index] += 0.3 * (goal - table[index])
    steps_left = np.inf if time_limit else np.arange(4, 0, -1)
    np.testing.assert_allclose(table, (1 - GAMMA**steps_left) / (1 - GAMMA), atol=1e-3)
