"""A double DQN with n-step targets and prioritized replay, which solves CartPole-v1."""

import argparse
import copy

import numpy as np
import torch
from torch import nn

import envtools
from envtools import Collector, ReplayBuffer, make_vec
from envtools.torch import to_torch

NUM_ENVS = 4
BATCH_SIZE = 128
WARM_UP = 1000
TARGET_EVERY = 100
LEARNING_RATE = 1e-3
GAMMA = 0.995
N_STEPS = 24


def train(env_id, steps, seed, progress=True):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    envs = make_vec(env_id, NUM_ENVS)
    inputs, actions = envs.single_observation_space.shape[0], envs.single_action_space.n
    q = nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, actions)
    )
    target_q = copy.deepcopy(q).requires_grad_(False)
    optimizer = torch.optim.Adam(q.parameters(), LEARNING_RATE, fused=True)
    replay = ReplayBuffer(100_000, gamma=GAMMA, n=N_STEPS, alpha=0.6, seed=seed)

    def explore(obs):
        epsilon = max(0.02, 1 - collector.steps / (0.2 * steps))
        at_random = rng.random(len(obs)) < epsilon
        return np.where(at_random, rng.integers(actions, size=len(obs)), greedy(q, obs))

    with Collector(
        envs, explore, length=2, seed=seed, total_steps=steps, progress=progress
    ) as collector:
        for update, chunk in enumerate(collector):
            replay.add(chunk)
            if len(replay) < WARM_UP:
                continue
            done = min(1, collector.steps / steps)
            batch = to_torch(replay.sample(BATCH_SIZE, beta=0.4 + 0.6 * done))
            with torch.no_grad():
                best = q(batch.next_obs).argmax(1, keepdim=True)
                next_value = target_q(batch.next_obs).gather(1, best).squeeze(1)
            target = batch.reward + batch.discount * next_value  # no flags: discount has them
            error = q(batch.obs).gather(1, batch.action[:, None]).squeeze(1) - target
            optimizer.zero_grad()
            (batch.weight * error**2).mean().backward()
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done)
            optimizer.step()
            replay.update_priorities(batch.index, error.abs())
            if update % TARGET_EVERY == 0:
                target_q.load_state_dict(q.state_dict())
    return q


@torch.inference_mode()
def greedy(q, obs):
    return q(torch.as_tensor(obs)).argmax(1)


def evaluate(env_id, q, seed, episodes=20):
    played = envtools.evaluate(env_id, lambda obs: greedy(q, obs), episodes=episodes, seed=seed)
    return np.array([episode.score for episode in played])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", default="dqn.pt", help="where to write the model")
    args = parser.parse_args()
    torch.set_num_threads(1)  # more threads only slow down a network this small

    q = train(args.env, args.steps, args.seed)
    torch.save(q.state_dict(), args.save)
    scores = evaluate(args.env, q, args.seed + 1000)
    print(f"Saved {args.save}. Mean score of {len(scores)} episodes: {scores.mean():.1f}")


if __name__ == "__main__":
    main()
