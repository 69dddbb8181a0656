"""`check_agent` passes right agents, names each fault, and does not blame a slow learner."""

import functools
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from envtools.testing import check_agent
from tests.testing.agents import (
    FAULTS,
    Network,
    Table,
    agent,
    batch_agent,
    queue_agent,
    vector_q_learning,
)

TARGETS = {"gae": {"lam": 0.95}, "td": {"lam": 0}, "monte carlo": {"lam": 1}, "n-step": {"n": 3}}


def failure(train, **options):
    with pytest.raises(AssertionError) as caught:
        check_agent(train, **options)
    return str(caught.value)


def named(train, **options):
    headline = failure(train, **options).splitlines()[0]
    assert headline.startswith("The agent is wrong: ")
    return headline.split("; and ")


@pytest.mark.parametrize("model", [Table, Network])
@pytest.mark.parametrize("targets", TARGETS)
def test_right_agents_pass(model, targets):
    check_agent(agent(model, **TARGETS[targets]), continuous=targets == "gae")


@pytest.mark.parametrize("model", [Table, Network])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_gets_its_name_and_no_other(model, fault):
    (name,) = named(agent(model, fault))
    assert FAULTS[fault] in name


@pytest.mark.parametrize("gamma", [0.3, 0.99])
def test_other_discounts(gamma):
    check_agent(agent(), gamma=gamma)
    (name,) = named(agent(Table, "merged flags"), gamma=gamma)
    assert "time limit" in name


def test_three_faults_are_all_named():
    faults = "gamma 0.9", "merged flags", "terminal bootstrap"
    names = named(agent(Table, *faults))
    assert all(FAULTS[fault] in name for fault, name in zip(faults, names, strict=True))


@pytest.mark.parametrize("model", [Table, Network])
@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("updates", [0, 1, 2, 4])
def test_too_little_training_is_not_taken_for_a_fault(model, targets, updates):
    text = failure(agent(model, updates=updates, seed=1, **TARGETS[targets]))
    assert text.startswith("The agent has not converged")


@pytest.mark.parametrize(
    ("fault", "n", "words"),
    [
        ("no last step", 1, "dropped tail"),
        ("no truncated step", 1, "the step at a time limit is never learned from"),
        ("no flush", 2, "dropped tail"),
        ("no flush", 5, "dropped tail"),
        ("gamma**n", 2, "gamma**n where"),
        ("gamma**n", 5, "gamma**n where"),
        ("late flags", 1, "a step too late"),
        ("stale obs", 1, "first step"),
        ("overwritten obs", 1, "step after its own"),
    ],
)
def test_faults_of_a_loop_over_single_steps(fault, n, words):
    check_agent(queue_agent(n=n))
    (name,) = named(queue_agent(fault, n=n))
    assert words in name


@pytest.mark.parametrize("start", [-1.0, 0.5, 1.0, 2.0])
@pytest.mark.parametrize("steps", [10, 50, 100, 150])
def test_starting_values_are_not_taken_for_a_fault(start, steps):
    assert failure(queue_agent(start=start, steps=steps)).startswith("The agent has not converged")


@pytest.mark.parametrize("gamma", [0.5, 0.99])
@pytest.mark.parametrize("targets", [*TARGETS.values(), {"lam": 0.7}, {"in_order": True}], ids=str)
def test_targets_that_are_computed_once_are_not_taken_for_a_fault(targets, gamma):
    assert failure(batch_agent(**targets), gamma=gamma).startswith("The agent has not converged")


@pytest.mark.parametrize("n", [1, 3])
def test_an_agent_that_replays_all_its_steps_is_told_of_time_limits(n):
    check_agent(batch_agent(passes=8, n=n))
    (name,) = named(batch_agent(merged=True, passes=8, n=n))
    assert FAULTS["merged flags"] in name


def test_a_networks_guess_at_a_skipped_step_is_not_taken_for_a_leak():
    (name,) = named(agent(Network, "no truncated step", seed=10))
    assert "the step at a time limit is never learned from" in name


def test_q_learning_on_gymnasiums_vector_envs():
    check_agent(vector_q_learning)
    (name,) = named(functools.partial(vector_q_learning, skip_filler=False))
    assert "filler" in name
    (name,) = named(functools.partial(vector_q_learning, mode="SameStep"))
    assert "reset observation" in name


def test_a_loop_that_seeds_every_reset_sees_every_episode():
    def train(make_env, gamma):
        env = make_env()
        values = {}
        for _ in range(400):
            obs, _ = env.reset(seed=0)
            done = False
            while not done:
                after, reward, terminated, truncated, _ = env.step(0)
                future = 0 if terminated else values.get(after.tobytes(), 0)
                values[obs.tobytes()] = reward + gamma * future
                obs = after
                done = terminated or truncated
        return lambda batch: torch.tensor([[values[obs.tobytes()]] for obs in batch])

    check_agent(train)


def test_values_that_are_not_numbers_fail():
    assert "nan" in failure(lambda make_env, gamma: lambda obs: np.full(len(obs), np.nan))


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (None, {}, "train must be a function"),
        (lambda make_env, gamma: None, {}, "train must return a function"),
        (lambda make_env, gamma: np.sum, {}, r"must give \[7\] values"),
        (agent(), {"gamma": 0.0}, "gamma must be a number from 0.3"),
    ],
)
def test_bad_input(train, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_agent(train, **options)


def test_the_manuals_cleanrl_loop():
    """Run the page's own code, with only the env, its size and the discount swapped."""
    page = (Path(__file__).parents[2] / "docs" / "examples.md").read_text()
    code = "".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    code = code.replace("Linear(4,", "Linear(8,").replace("gamma=0.99", "gamma=gamma")
    envs = 'gym.make_vec("CartPole-v1", 4, "sync")'
    code = code.replace(envs, "gym.vector.SyncVectorEnv([make_env] * 4)")

    def train(make_env, gamma):
        torch.manual_seed(0)
        names = {"make_env": make_env, "gamma": gamma}
        exec(code, names)
        return lambda obs: names["critic"](torch.as_tensor(obs))

    check_agent(train)


def test_a_loop_with_one_done_flag_has_the_two_faults_that_the_manual_names():
    def train(make_env, gamma):
        envs = gym.vector.SyncVectorEnv([make_env] * 4)
        obs, _ = envs.reset(seed=0)
        weights = np.zeros(obs.shape[1])
        for _ in range(2000):
            after, reward, terminated, truncated, _ = envs.step(np.zeros(4, int))
            done = terminated | truncated
            error = reward + gamma * ~done * (after @ weights) - obs @ weights
            weights += 0.01 * error @ obs
            obs = after
        return lambda batch: batch @ weights

    limit, filler = named(train)
    assert "a time limit is treated as an ending" in limit
    assert "filler" in filler
