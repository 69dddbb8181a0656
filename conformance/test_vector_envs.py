"""Vector envs with conventions of their own give the true steps through each entrance."""

from copy import deepcopy

import envpool
import numpy as np
import pettingzoo
import pytest
import supersuit
from gymnasium import spaces

from conformance import entrances, manual
from conformance.reference import SEED, Step, assert_same_steps, clipped, play, recorded_steps
from conformance.round_trip import assert_round_trip
from envtools import Collector

STEPS = 192


def unadapted(family):
    """Run a family's line without its `as_vector_env`."""
    return manual.make(family, as_vector_env=lambda envs: envs)


class PoolOfOne:
    """One lane of the manual's pool, as a single env that is reset by hand."""

    def __init__(self, lane):
        self.pool = envpool.make_gymnasium("CartPole-v1", seed=lane, max_episode_steps=20)
        self.action_space = self.pool.action_space
        self.close = self.pool.close

    def reset(self, seed=None):
        obs, info = self.pool.reset()
        return obs[0], info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.pool.step(np.array([action], np.int32))
        return obs[0], reward[0], terminated[0], truncated[0], info


def play_pool(actions):
    return [play(PoolOfOne(lane), actions[lane], None) for lane in range(len(actions))]


def play_game(actions):
    """Play the game by PettingZoo's parallel API, with no SuperSuit. Each agent is a lane."""
    game = unadapted("PettingZoo").par_env
    lanes = {agent: [] for agent in game.possible_agents}
    obs = deepcopy(game.reset(seed=SEED)[0])
    reset = True
    for row in zip(*actions, strict=True):
        chosen = dict(zip(lanes, row, strict=True))
        given = {agent: clipped(chosen[agent], game.action_space(agent)) for agent in lanes}
        next_obs, reward, terminated, truncated, _ = deepcopy(game.step(given))
        for agent, steps in lanes.items():
            fields = (obs, chosen, reward, next_obs, terminated, truncated)
            steps.append(Step(*(field[agent] for field in fields), reset=reset))
        obs = next_obs
        reset = not game.agents
        if reset:
            obs = deepcopy(game.reset()[0])
    return list(lanes.values())


PLAYERS = {"EnvPool": play_pool, "PettingZoo": play_game}


def assert_true_steps(family, chunks, folder):
    recorded = recorded_steps(chunks)
    played = PLAYERS[family]([[step.action for step in steps] for steps in recorded])
    space = unadapted(family).observation_space  # both libraries give one lane's
    assert_same_steps(recorded, played, space)
    assert_round_trip(chunks, played, space, folder)


@pytest.mark.parametrize(
    "entrance", [entrances.vector_record_chunks, entrances.collector, entrances.ppo]
)
@pytest.mark.parametrize("family", manual.VECTOR_ENVS)
def test_steps_are_the_envs_own(family, entrance, tmp_path):
    assert_true_steps(family, entrance(manual.make(family), STEPS), tmp_path)


@pytest.mark.parametrize("family", manual.VECTOR_ENVS)
def test_a_collector_adapts_them_by_itself(family, tmp_path):
    assert_true_steps(family, entrances.collector(unadapted(family), STEPS), tmp_path)


def test_the_refusal_of_a_bare_game_names_supersuit():
    with pytest.raises((TypeError, ValueError), match=r"(?i)supersuit"):
        Collector(unadapted("PettingZoo").par_env, length=4)


def test_a_reward_on_envpools_filler_is_no_cause_for_a_warning():
    pool = envpool.make_gymnasium("WalkerWalk-v1", max_episode_steps=3)
    [chunk] = entrances.collector(pool, entrances.LENGTH)  # a RuntimeWarning would be an error
    assert chunk.valid[:, 0].tolist() == [True, True, True, False] * 4
    assert not chunk.reward[~chunk.valid].any()


def test_black_death_hides_time_limits_as_the_manual_says():
    game = pettingzoo.make("parallel", "sisl/multiwalker-v10", max_cycles=5)
    envs = supersuit.pettingzoo_env_to_vec_env_v1(supersuit.black_death_v3(game))
    [chunk] = entrances.collector(envs, entrances.LENGTH)
    assert np.flatnonzero(chunk.terminated[:, 0]).tolist() == [5, 11]  # not truncated on row 4


class OneInfo(pettingzoo.ParallelEnv):
    """Gives all agents one info dict, which its reset has a key of too."""

    metadata, render_mode, possible_agents = {}, None, ["a", "b"]

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = -1, ["a", "b"]
        obs, *_, infos = self.step({})
        return obs, infos

    def step(self, actions):
        self.t += 1
        obs = {"a": np.float32([self.t]), "b": np.float32([10 + self.t])}
        return obs, *(dict.fromkeys(obs, x) for x in (1.0, False, self.t == 2, {"t": self.t}))


def test_agents_that_share_an_info_keep_their_own_last_steps():
    game = supersuit.pettingzoo_env_to_vec_env_v1(OneInfo())
    chunk = Collector(supersuit.concat_vec_envs_v1(game, 2), length=2, info_keys=["t"]).collect()
    assert chunk.next_obs[1, :, 0].tolist() == [2, 12, 2, 12]
    assert chunk.extras["t"][1].tolist() == [2] * 4
    workers = supersuit.concat_vec_envs_v1(game, 2, num_cpus=2)
    with Collector(workers, length=2) as collector, pytest.raises(ValueError, match="one info"):
        collector.collect()
