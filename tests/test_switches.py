"""Every argument that is True or False refuses what would only happen to count as one."""

import numpy as np
import pytest

import envtools
from envtools import batching, parallel, sb3, testing
from envtools.testing import strategies
from envtools.torch import unroll

CALLS = [
    ("progress", envtools.Collector, ["CartPole-v1"], {"length": 2}),
    ("progress", parallel.ActorPool, ["CartPole-v1", None], {"actors": 1, "length": 2}),
    ("progress", parallel.run_workers, [print], {"workers": 1, "total_steps": 1}),
    ("compress", envtools.ReplayBuffer, [9], {"gamma": 0.9}),
    ("life_loss", envtools.make_atari, ["pong", 1], {}),
    ("drop_unfinished", batching.episodes, [[]], {}),
    ("all_states", unroll, [lambda x, state: (x, state), [[1]], None, [0]], {}),
    ("prioritized", sb3.DQN, ["MlpPolicy", "CartPole-v1"], {}),
    ("batched", testing.check_gae, [lambda **arrays: None], {}),
    ("time_limits", testing.check_gae, [lambda **arrays: None], {}),
    ("time_limits", testing.check_replay, [print], {}),
    ("strict", testing.check_vector_env, [envtools.make_vec("CartPole-v1", 2)], {}),
    ("flags_only", strategies.steps, [], {}),
]


@pytest.mark.parametrize(("name", "fn", "args", "kwargs"), CALLS)
@pytest.mark.parametrize(("wrong", "error"), [("no", TypeError), (2, ValueError)])
def test_a_switch_refuses_other_values(name, fn, args, kwargs, wrong, error):
    with pytest.raises(error, match=f"{name} must be True or False, got {wrong!r}"):
        fn(*args, **kwargs, **{name: wrong})


@pytest.mark.parametrize("value", [True, False, 0, 1, np.True_, np.array(False)])
def test_a_switch_takes_any_form_of_true_and_false(value):
    running = envtools.Collector("CartPole-v1", length=2, seed=0).collect()
    assert len(list(batching.episodes(running, drop_unfinished=value))) == (not value)
