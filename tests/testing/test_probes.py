"""The probe envs are proper Gymnasium envs, whose stated values are the true ones."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from envtools import Collector
from envtools.testing import ProbeEnv, reference

IDS = [name for name in gym.registry if name.startswith("envtools/Probe")]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("env_id", IDS)
def test_the_values_solve_the_bellman_equation_of_random_play(env_id):
    env = gym.make(env_id).unwrapped
    check_env(env, skip_render_check=True)
    assert isinstance(env.action_space, gym.spaces.Box) == ("Continuous" in env_id)
    envs = gym.make_vec(env_id, 2, "sync", {"autoreset_mode": "SameStep"})
    with Collector(envs, length=2520, seed=0) as collector:
        chunk = collector.collect()
    values = np.zeros(8)
    values[env.observations.argmax(1)] = env.values(0.9)
    for n in (1, 3, 100):
        targets = reference.nstep(
            chunk[:504], next_value=chunk[:504].next_obs @ values, gamma=0.9, n=n
        )
        for obs, value in zip(env.observations, env.values(0.9), strict=True):
            assert targets[chunk.obs[:504] @ obs == 1].mean() == pytest.approx(value, abs=0.02)
    assert (chunk.obs @ values).mean() == pytest.approx(env.mean_value(0.9), abs=0.01)


def test_a_script_that_never_imports_envtools_can_make_a_probe():
    code = "import gymnasium as gym; gym.make('envtools.testing:envtools/ProbeEndless-v0').reset()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_the_reference_has_each_probes_logged_value():
    page = inspect.getdoc(ProbeEnv)
    rows = re.findall(r"^\| `(\w+)` \|.*\| ([\d.]+) \| ([\d.]+) \|$", page, re.MULTILINE)
    assert 2 * len(rows) == len(IDS)
    for name, half, usual in rows:
        assert ProbeEnv(name).mean_value(0.5) == pytest.approx(float(half), abs=0.0051)
        assert ProbeEnv(name).mean_value(0.99) == pytest.approx(float(usual), abs=0.0051)


def test_a_second_reset_skips_no_episode_and_a_step_after_the_end_is_refused():
    env = ProbeEnv("Terminal")
    env.reset()
    env.step(0)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    assert env.reset()[0].argmax() == env.reset()[0].argmax() == 2


def test_an_unknown_probe_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'TimeLimit'.*got 'time_limit'"):
        ProbeEnv("time_limit")
