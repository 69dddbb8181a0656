"""The manual's recipes for a `Recorder`, on PettingZoo and EnvPool."""

from collections import defaultdict

import envpool
import numpy as np
import pettingzoo
import pytest
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from pettingzoo.utils import BaseParallelWrapper

from conformance import manual
from envtools import Collector, Recorder, batching, returns
from envtools.testing import assert_chunk


def summary(episode):
    """An episode's observations, the final one included, its rewards, and how it ended."""
    obs = [*episode.obs[:, 0], episode.next_obs[-1, 0]]
    return np.array(obs).tolist(), episode.reward[:, 0].tolist(), bool(episode.terminated[-1, 0])


def test_each_player_is_paid_the_result_on_its_own_turns():
    """With the loop of examples/self_play.py."""
    game, recorder = pettingzoo.make("aec", "classic/tictactoe-v3"), Recorder(64)
    game.reset(seed=0)
    for player in game.agent_iter():
        obs, reward, terminated, truncated, _ = game.last()
        action = None if terminated or truncated else obs["action_mask"].argmax()
        recorder.add(player, obs, reward, terminated, truncated, action)
        game.step(action)
    recorder.flush()
    results = {}
    for episode in batching.episodes(recorder.pop_chunks()):
        target = returns.td_lambda(episode, next_value=np.ones(episode.shape), gamma=1, lam=1)
        results[tuple(episode.action[:, 0])] = target[:, 0].tolist()
    assert results == {(0, 2, 4, 6): [1, 1, 1, 1], (1, 3, 5): [-1, -1, -1]}


class Lives(BaseParallelWrapper):
    """Keeps each agent's life as `summary` gives it, and crops observations to one size."""

    def __init__(self, game):
        super().__init__(game)
        self.seen, self.paid, self.died = defaultdict(list), defaultdict(list), {}

    def look(self, obs):
        obs = {agent: np.ravel(obs[agent])[:10] for agent in obs}
        for agent in obs:
            self.seen[agent].append(obs[agent].tolist())
        return obs

    def reset(self, seed=None, options=None):
        obs, info = self.env.reset(seed=seed)
        return self.look(obs), info

    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions)
        for agent in actions:
            self.paid[agent].append(reward[agent])
            self.died[agent] = terminated[agent]
        return self.look(obs), reward, terminated, truncated, info


class Births(generated_agents_parallel_v0.parallel_env):
    """PettingZoo's own game of agents that come and go, which by itself never counts its steps."""

    def step(self, actions):
        self.num_steps += 1
        return super().step(actions)


def zombies():
    """So many that some agents are killed before the game ends."""
    name = "butterfly/knights_archers_zombies-v11"
    return pettingzoo.make("parallel", name, spawn_delay=2, max_zombies=40)


@pytest.mark.parametrize("make", [zombies, Births])
def test_each_agents_life_is_an_episode(make):
    game, rng = Lives(make()), np.random.default_rng(0)
    chunks = manual.run_recipe(
        "Record agents that die and appear", game=game, policy=lambda obs: rng.integers(3)
    )
    lives = [(game.seen[agent], game.paid[agent], game.died[agent]) for agent in game.died]
    assert len({len(paid) for _, paid, _ in lives}) > 1
    assert sorted(map(summary, batching.episodes(chunks))) == sorted(lives)
    for chunk in chunks:
        assert_chunk(chunk)
        assert chunk.valid[: chunk.valid.sum()].all()  # only a flush pads, at the end


def test_an_async_pool_gives_the_episodes_of_lockstep():
    def policy(obs):
        return (obs[:, 2] > 0).astype(np.int32)

    def finished(chunks):
        episodes = map(summary, batching.episodes(chunks))
        return [(obs, paid, died) for obs, paid, died in episodes if died or len(paid) == 40]

    recorded = finished(manual.run_recipe("Record an async pool", policy=policy))
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=8, seed=0, max_episode_steps=40)
    with Collector(pool, policy, length=500) as collector:
        in_lockstep = finished(collector.collect())
    assert len(recorded) >= 500 * 3 // 41 - 8  # each env may be in mid-episode
    assert {died for _, _, died in recorded} == {False, True}
    for episode in recorded:
        in_lockstep.remove(episode)  # it raises if there is none, or none left
