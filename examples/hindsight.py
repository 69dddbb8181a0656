"""Hindsight replay with n-step returns, which learns to flip 20 bits into a given pattern.

Random play almost never meets one pattern in a million, so with --no-hindsight nothing is learnt.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from envtools import Collector, ReplayBuffer, evaluate, make_vec, returns
from envtools.torch import to_torch

BITS = 20
NUM_ENVS = 16
BATCH_SIZE = 256
EPSILON = 0.1
GAMMA = 0.9
N_STEPS = 3


class FlipBits(gym.Env):
    """An action flips one bit. Meeting the goal pays 1, and an episode has at most BITS steps."""

    def __init__(self):
        self.action_space = gym.spaces.Discrete(BITS)
        self.observation_space = gym.spaces.Dict(
            bits=gym.spaces.MultiBinary(BITS), goal=gym.spaces.MultiBinary(BITS)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, BITS), dtype=np.int8)
        self.steps = 0
        return {"bits": self.bits.copy(), "goal": self.goal.copy()}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        met = np.array_equal(self.bits, self.goal)
        obs = {"bits": self.bits.copy(), "goal": self.goal.copy()}
        # Success is no termination: under another goal, the last state still has a value.
        return obs, float(met), False, met or self.steps == BITS, {}


def sample(replay, rng, relabelled):
    """Draw n-step transitions and their goals. A share get a goal that was met later on."""
    index = replay.sample(BATCH_SIZE).index
    window = replay.read(index, N_STEPS)
    _, after = replay.extent(index)
    later = replay.read(index, start=rng.integers(after + 1)).next_obs["bits"][0]
    goal = np.where(rng.random((BATCH_SIZE, 1)) < relabelled, later, window.obs["goal"][0])
    met = (window.next_obs["bits"] == goal).all(axis=-1)  # [N_STEPS, BATCH_SIZE]
    # A discount of 0 ends the return at the step that meets the goal.
    return returns.transitions(window, gamma=GAMMA * ~met, reward=1.0 * met), goal


def values(q, bits, goal):
    return q(torch.as_tensor(bits ^ goal, dtype=torch.float32))


@torch.inference_mode()
def greedy(q, obs):
    return values(q, obs["bits"], obs["goal"]).argmax(1)


def train(steps, relabelled, seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = nn.Sequential(nn.Linear(BITS, 128), nn.ReLU(), nn.Linear(128, BITS))
    optimizer = torch.optim.Adam(q.parameters(), 2e-3, fused=True)
    replay = ReplayBuffer(20_000, gamma=GAMMA, seed=seed)

    def explore(obs):
        at_random = rng.random(NUM_ENVS) < EPSILON
        return np.where(at_random, rng.integers(BITS, size=NUM_ENVS), greedy(q, obs))

    envs = make_vec(FlipBits, NUM_ENVS)
    with Collector(envs, explore, length=1, seed=seed, total_steps=steps) as collector:
        for chunk in collector:
            replay.add(chunk)
            batch, goal = sample(replay, rng, relabelled)
            batch, goal = to_torch(batch), to_torch(goal)
            with torch.no_grad():
                next_value = values(q, batch.next_obs["bits"], goal).amax(1).clamp(0, 1)
            target = batch.reward + batch.discount * next_value
            value = values(q, batch.obs["bits"], goal).gather(1, batch.action[:, None]).squeeze(1)
            optimizer.zero_grad()
            ((value - target) ** 2).mean().backward()
            optimizer.step()
    return q


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-hindsight", action="store_true", help="keep every step's own goal")
    args = parser.parse_args()
    torch.set_num_threads(1)  # more threads only slow down a network this small

    q = train(args.steps, 0.0 if args.no_hindsight else 0.8, args.seed)
    played = evaluate(FlipBits(), lambda obs: greedy(q, obs), episodes=100, seed=args.seed + 1000)
    print(f"Mean score of 100 episodes: {np.mean([episode.score for episode in played]):.2f}")


if __name__ == "__main__":
    main()
