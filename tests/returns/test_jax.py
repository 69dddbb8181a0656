"""JAX arrays go in. The checks run in a process of their own, as JAX's threads make fork unsafe."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from envtools import Chunk, Collector, Normalizer, PolicyOutput, Steps, batching, make_vec, returns
from envtools.buffers import ReplayBuffer


def float32(array):
    return np.asarray(array).astype(np.float32)


def check_estimators(convert):
    rng = np.random.default_rng(0)
    flags = {key: rng.random((5, 2)) < 0.2 for key in ("terminated", "truncated")}
    wide = rng.integers(-8, 8, (5, 2, 3))

    def estimate(convert):
        steps = Steps(convert(wide[..., 0]), **{key: convert(x) for key, x in flags.items()})
        shared = {"next_value": convert(wide), "gamma": convert(0.5), "reward": convert(-wide)}
        traces = {**shared, "lam": convert(0.75)}
        log_rho = convert(wide[..., 1] / 8)
        return [
            returns.nstep(steps, next_value=convert(wide), gamma=0.5, n=convert(2)),
            returns.td_lambda(steps, **traces),
            *returns.gae(steps, value=convert(wide + 1), **traces),
            *returns.vtrace(steps, value=convert(wide + 1), log_rho=log_rho, **traces),
            returns.retrace(steps, q=convert(wide + 1), log_rho=log_rho, **traces),
        ]

    for result, expected in zip(estimate(convert), estimate(float32), strict=True):
        assert type(result) is np.ndarray
        assert_array_equal(result, expected, strict=True)


def check_chunks(convert):
    chunk = Chunk.from_episode(
        convert([1, 2, 4]), convert([0, 1]), convert([1, 1]), terminated=False
    )
    assert_array_equal(chunk.next_obs, float32([[2], [4]]), strict=True)
    column = convert([[3], [5]])
    changed = chunk.replace(reward=column, extras={"x": column}).map_obs(convert)
    for array in (changed.reward, changed.extras["x"]):
        assert_array_equal(array, float32(column), strict=True)
    assert changed.obs.dtype == np.float32

    result = chunk.next_value(column, lambda obs, state: state, next_state=column * 2, pad_to=4)
    assert_array_equal(result, float32([[5], [10]]), strict=True)
    (batch,) = batching.minibatches(chunk, 2, x=column)
    assert sorted(batch["x"].tolist()) == [3, 5]


def check_recording_and_replay(convert):
    def policy(obs, state):
        action = convert(np.full((2, 1), 0.5))
        return PolicyOutput(action, extras={"value": convert([1, 2])}, state=convert(state + 1))

    envs = make_vec("Pendulum-v1", 2)
    with Collector(envs, policy, length=3, seed=0, initial_state=convert([0])) as collector:
        collector.collect()
        chunk = collector.collect()
    assert_array_equal(chunk.action, np.full((3, 2, 1), 0.5, np.float32), strict=True)
    assert_array_equal(chunk.extras["value"], float32([[1, 2]] * 3), strict=True)
    assert_array_equal(chunk.state, float32([[3], [3]]), strict=True)

    with make_vec("Pendulum-v1", 2) as envs:
        seen = []
        for kind in (convert, float32):
            envs.reset(seed=0)
            seen.append(envs.step(kind([[0.3125], [1.5]]))[0].copy())
        assert_array_equal(*seen)

    normalizer = Normalizer()
    normalizer.update(chunk)
    obs = convert(chunk.obs[0])
    assert_array_equal(normalizer.obs(obs), normalizer.obs(float32(obs)), strict=True)

    weights = []
    for kind in (convert, float32):
        replay = ReplayBuffer(16, gamma=0.5, alpha=1.0, seed=0)
        replay.add(chunk, priority=kind([[1, 2]] * 3))
        replay.update_priorities(replay.sample(2).index, kind([4, 4]))
        weights.append(replay.sample(8).weight)
    assert_array_equal(*weights)


def check_to_torch(convert):
    from envtools.torch import to_torch

    assert to_torch(convert([1, 2])).tolist() == [1, 2]


def check_discrete_actions(convert):
    with make_vec("FrozenLake-v1", 2, is_slippery=False) as envs:  # it looks actions up in a dict
        envs.reset(seed=0)
        assert envs.step(convert([1, 2]))[0].tolist() == [4, 1]


def main():
    import jax.numpy as jnp

    check_discrete_actions(jnp.asarray)
    for convert in (
        lambda x: jnp.asarray(x, jnp.float32),
        lambda x: jnp.asarray(x, jnp.bfloat16),
        lambda x: np.asarray(x, jnp.bfloat16),  # as from jax.device_get
    ):
        check_estimators(convert)
        check_chunks(convert)
        check_recording_and_replay(convert)
        if importlib.util.find_spec("torch"):
            check_to_torch(convert)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_arrays_go_in():
    code = "from tests.returns.test_jax import main; main()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
