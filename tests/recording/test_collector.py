"""`Collector`: what it takes, when it steps, and what it keeps when something raises."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from envtools import Collector, PolicyOutput, make_vec
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h


@pytest.mark.parametrize(
    ("make", "lanes"),
    [
        (lambda: "CartPole-v1", 1),
        (lambda: gymnasium.make("CartPole-v1"), 1),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), 2),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "sync"), 2),
    ],
)
def test_a_seed_fixes_the_env_and_the_random_actions(make, lanes):
    a, b, c = (Collector(make(), length=80, seed=s).collect() for s in (3, np.int64(3), 4))
    assert a.shape == (80, lanes)
    assert h.rows([a]) == h.rows([b])
    assert (a.obs[0] != c.obs[0]).any() and (a.action != c.action).any()
    starts = a.obs[a.reset]
    assert len(np.unique(starts, axis=0)) == len(starts) > lanes


@h.each_mode
def test_it_never_runs_ahead(mode):
    seen = []
    envs = h.vector(mode)
    collector = Collector(envs, lambda obs: seen.append(obs.copy()) or [0, 1, 0], length=4)
    assert not seen
    chunks = [next(collector), collector.collect(2), collector.collect()]
    assert [chunk.shape for chunk in chunks] == [(4, 3)] * 3
    assert not chunks[1].valid[2:].any()
    np.testing.assert_array_equal(seen, [*chunks[0].obs, *chunks[1].obs[:2], *chunks[2].obs])
    h.assert_matches_logs(chunks, envs.get_attr("log"))


@h.each_mode
@pytest.mark.parametrize("total", [1, 12, 13, 25])
def test_total_steps(mode, total):
    envs = h.vector(mode)
    collector = Collector(envs, length=4, total_steps=total)
    chunks = list(collector)
    counts = [n for chunk in chunks for n in chunk.valid.sum(axis=1) if n]
    assert sum(counts[:-1]) < total <= sum(counts) == collector.steps
    h.assert_matches_logs(chunks, envs.get_attr("log"))
    with pytest.raises(RuntimeError, match="total_steps"):
        collector.collect()


def test_only_the_envs_copy_of_an_action_is_clipped():
    received = []
    space = spaces.Dict(a=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)]))
    env = gymnasium.wrappers.TransformAction(ScriptedEnv(3), received.append, space)
    chunk = Collector(env, lambda obs: {"a": ([[5.0, -0.5]], [2])}, length=1).collect()
    assert chunk.action["a"][0].tolist() == [[[5, -0.5]]]
    assert received[0]["a"][0].tolist() == [1, -0.5]


def test_a_policy_may_overwrite_its_observations():
    envs = h.vector(h.DISABLED, copy=False)
    chunk = Collector(envs, lambda obs: obs.fill(-1) or [0, 0, 0], length=8).collect()
    h.assert_matches_logs([chunk], envs.get_attr("log"))


def test_a_single_env_is_reset_without_options():
    seen = []

    class Watched(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            seen.append((seed, options))
            return super().reset(seed=seed)

    Collector(Watched(ScriptedEnv(1)), length=3, seed=7).collect()
    assert seen == [(7, None), (None, None), (None, None)]


@h.each_mode
def test_episodes_leave_out_the_filler(mode):
    envs = gymnasium.wrappers.vector.TransformReward(h.vector(mode, [[2], [3]]), lambda r: r - 1)
    collector = Collector(envs, length=2, scores="reward")
    for _ in range(3):
        collector.collect()
    episodes = collector.pop_episodes()
    assert episodes[:3] == [(0, 1, 2), (1, 3, 3), (0, 21, 2)]
    assert (episodes[1].lane, episodes[1].score, episodes[1].length) == (1, 3, 3)
    assert collector.pop_episodes() == []


def test_unread_episodes_are_all_kept():
    envs = gymnasium.make_vec("CartPole-v1", 1000, max_episode_steps=1)
    collector = Collector(envs, length=2, total_steps=12_000)
    list(collector)
    assert len(collector.pop_episodes()) == 12_000


@pytest.mark.parametrize("progress", [False, True])
def test_progress_bar(progress, capsys):
    list(Collector(ScriptedEnv(4, rewards=2), length=50, total_steps=120, progress=progress))
    shown = capsys.readouterr().err
    assert ("120/120" in shown and "score=8.0" in shown) if progress else not shown


def test_the_context_manager_closes_the_env():
    with Collector(h.vector(h.SAME), length=2) as collector:
        assert not collector.env.closed
    assert collector.env.closed
    with pytest.raises(RuntimeError, match="closed"):
        collector.collect()


@h.each_mode
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (KeyboardInterrupt, KeyboardInterrupt),
        (StopIteration, RuntimeError),
        ([0, 0], ValueError),
        ([0.5, 0, 0], ValueError),
    ],
)
def test_a_failing_policy_loses_nothing(mode, fault, error):
    outputs = [[1, 0, 1]] * 2 + [fault] + [[0, 1, 0]] * 4

    def policy(obs):
        if isinstance(output := outputs.pop(0), type):
            raise output
        return output

    envs = h.vector(mode)
    collector = Collector(envs, policy, length=6)
    with pytest.raises(error):
        next(collector)
    h.assert_matches_logs([next(collector)], envs.get_attr("log"))
    assert collector.flush() is None


@h.each_mode
def test_after_a_failing_env_every_lane_starts_again(mode):
    envs = h.sync(mode, ScriptedEnv(3), h.failing_once(ScriptedEnv(3), 3))
    collector = Collector(envs, length=5)
    with pytest.raises(OSError, match="the env broke"):
        collector.collect()
    chunk = collector.collect()
    assert chunk.next_obs[..., 1].T.tolist() == [[1, 2, 1, 2, 3]] * 2
    assert chunk.truncated[1].all() and chunk.reset[2].all()
    assert collector.pop_episodes() == [(0, 3, 3), (1, 3, 3)]


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"env": ScriptedEnv}, TypeError, "env must be an env id"),
        ({"policy": 3}, TypeError, "policy"),
        ({"length": 0}, ValueError, "length"),
        ({"seed": -1}, ValueError, "seed"),
        ({"total_steps": 0}, ValueError, "total_steps"),
        ({"initial_state": np.zeros(2)}, ValueError, "without a policy"),
        ({"policy": print, "initial_state": [np.zeros(2)] * 2}, TypeError, "tuple or dict"),
        ({"autoreset_mode": "same_step"}, ValueError, "SameStep.*'same_step'"),
    ],
)
def test_bad_arguments(kwargs, error, message):
    with pytest.raises(error, match=message):
        Collector(**{"env": ScriptedEnv(2), "length": 4, **kwargs})


@pytest.mark.parametrize("rows", [0, 5, 1.5])
def test_bad_rows(rows):
    with pytest.raises(ValueError, match="rows must be an integer from 1 to 4"):
        Collector(ScriptedEnv(2), length=4).collect(rows)


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize(
    "output",
    [
        lambda actions: (actions, np.zeros(len(actions))),
        lambda actions: (actions, None),
        lambda actions: (torch.tensor(actions), torch.zeros(len(actions), requires_grad=True)),
    ],
    ids=["log_prob", "as predict", "with a gradient"],
)
def test_a_policy_that_returns_a_pair_is_told_of_policy_output(lanes, output):
    envs = make_vec("CartPole-v1", lanes)
    collector = Collector(envs, lambda obs: output(np.zeros(lanes, int)), length=2)
    with pytest.raises(ValueError, match=r"a tuple of 2.*PolicyOutput\(action, extras="):
        collector.collect()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_episodes_begin_from_the_initial_state_as_it_is_then(library):
    start = np.zeros(1, np.float32)
    given = start
    if library == "torch":
        torch = pytest.importorskip("torch")
        given = torch.nn.Parameter(torch.from_numpy(start))

    def policy(obs, state):
        return PolicyOutput([0], state={"h": state["h"] + 1})

    collector = Collector(ScriptedEnv(2), policy, length=1, initial_state={"h": given})
    states = [collector.collect().state["h"].item()]
    start += 5
    states += [collector.collect().state["h"].item() for _ in range(2)]
    assert states == [0, 1, 5]
