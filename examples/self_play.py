"""Q-learning by self-play on PettingZoo's tic-tac-toe. It needs pettingzoo and pygame-ce.

Each player is a lane. Its step runs from one of its turns to the next, so the other's reply is a
part of the env, and the loser is paid for a move that was not its own.
"""

import argparse

import numpy as np
import pettingzoo

from envtools import Recorder, ReplayBuffer

EPSILON = 0.4  # a random player goes where a good one never would, so explore widely
LEARNING_RATE = 0.1
GAMMA = 0.95
PLACES = 3 ** np.arange(9)


def boards_after(obs):
    """Number the board that each of the 9 moves would leave, in base 3: empty, ours or theirs.

    The table is indexed by these, so that moves which lead to one board share what is learnt.
    """
    squares = obs["observation"] @ np.array([1, 2])
    board = squares.reshape(*squares.shape[:-2], 9) @ PLACES
    return board[..., None] + PLACES * obs["action_mask"]


def legal_values(q, obs):
    return np.where(obs["action_mask"], q[boards_after(obs)], -1e9)


def choose(q, obs, epsilon, rng):
    if rng.random() < epsilon:
        return rng.choice(np.flatnonzero(obs["action_mask"]))
    return legal_values(q, obs).argmax()


def train(game, games, rng):
    q = np.zeros(3**9)
    recorder = Recorder(32)
    replay = ReplayBuffer(100_000, gamma=GAMMA, seed=int(rng.integers(2**32)))
    for _ in range(games):
        game.reset()
        for player in game.agent_iter():
            obs, reward, terminated, truncated, _ = game.last()
            action = None if terminated or truncated else choose(q, obs, EPSILON, rng)
            recorder.add(player, obs, reward, terminated, truncated, action)
            game.step(action)
        for chunk in recorder.pop_chunks():
            replay.add(chunk)
            batch = replay.sample(1024)
            target = batch.reward + batch.discount * legal_values(q, batch.next_obs).max(axis=1)
            board = boards_after(batch.obs)[np.arange(len(batch)), batch.action]
            q[board] += LEARNING_RATE * (target - q[board])
    return q


def play_against_random(game, q, side, rng):
    """Return 1 if the table wins a game as `side`, -1 if it loses, and 0 for a draw."""
    game.reset()
    for player in game.agent_iter():
        obs, reward, terminated, truncated, _ = game.last()
        if player == side:
            result = reward
        epsilon = 0 if player == side else 1
        game.step(None if terminated or truncated else choose(q, obs, epsilon, rng))
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    game = pettingzoo.make("aec", "classic/tictactoe-v3")

    q = train(game, args.games, rng)
    results = np.array([play_against_random(game, q, s, rng) for s in game.possible_agents * 500])
    won, lost = np.mean(results > 0), np.mean(results < 0)
    print(f"Of {len(results)} games against a random player, won {won:.1%} and lost {lost:.1%}")


if __name__ == "__main__":
    main()
