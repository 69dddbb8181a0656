"""`ScriptedEnv` plays its script."""

import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

from envtools.testing import ScriptedEnv


def play(env, seed=None):
    obs, _ = env.reset(seed=seed)
    steps = []
    while not steps or not any(steps[-1][2:]):
        next_obs, reward, terminated, truncated, info = env.step(0)
        assert next_obs.tolist() == [obs[0], obs[1] + 1] == [obs[0], info["step"]]
        steps.append((obs.tolist(), reward, terminated, truncated))
        obs = next_obs
    return steps


def test_the_script_repeats_and_a_seed_rewinds_it():
    env = ScriptedEnv([2, 1], endings=["truncated", "terminated", "both"], rewards=[[1, 4], [9]])
    first = [([0, 0], 1, False, False), ([0, 1], 4, False, True)]
    assert play(env) == first
    assert play(env) == [([1, 0], 9, True, False)]
    assert play(env) == [([2, 0], 1, False, False), ([2, 1], 4, True, True)]
    assert play(env, seed=7) == first


@pytest.mark.parametrize(("rewards", "paid"), [(3, [3, 3]), (lambda e, t: 10 * e + t, [10, 11])])
def test_rewards(rewards, paid):
    env = ScriptedEnv(2, rewards=rewards)
    env.reset()
    assert [step[1] for step in play(env)] == paid


def test_a_step_needs_a_running_episode():
    env = ScriptedEnv(1)
    for _ in range(2):
        with pytest.raises(ResetNeeded):
            env.step(0)
        play(env)


def test_gymnasium_accepts_it():
    check_env(ScriptedEnv(5), skip_render_check=True)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("lengths", [2, 0], "0"),
        ("lengths", 2.5, "2.5"),
        ("lengths", [], r"\[\]"),
        ("endings", "done", "'done'"),
        ("endings", None, "None"),
        ("endings", [["both"]], r"\[\['both'\]\]"),
        ("rewards", [[1]], r"\[\[1\]\]"),
        ("rewards", None, "None"),
    ],
)
def test_bad_scripts(name, value, shown):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must.*got {shown}"):
        ScriptedEnv(**{"lengths": 2, name: value})
