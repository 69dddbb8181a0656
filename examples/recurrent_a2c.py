"""A2C with an LSTM, on a CartPole whose velocities are hidden.

Position and angle alone do not tell which way the pole is moving, so the policy has to remember.
"""

import argparse
from contextlib import closing

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import envtools
from envtools import Collector, PolicyOutput, make_vec, returns
from envtools.torch import masked_mean, to_torch, unroll

NUM_ENVS, LENGTH, UNITS = 32, 16, 32
GAMMA, LAMBDA, LEARNING_RATE = 0.97, 0.9, 1e-2


def make_env():
    """Keep the cart's position and the pole's angle, each scaled to about unit size."""
    scale, space = np.float32([1, 20]), gym.spaces.Box(-10, 10, (2,))
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2] * scale, space)


class Agent(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent
        self.encoder = nn.Linear(2, UNITS)
        self.core = nn.LSTM(UNITS, UNITS) if recurrent else nn.Linear(UNITS, UNITS)
        self.head = nn.Sequential(nn.Linear(UNITS, UNITS), nn.Tanh(), nn.Linear(UNITS, 3))
        self.initial_state = torch.zeros(1, UNITS), torch.zeros(1, UNITS)  # one lane's (h, c)

    def forward(self, obs, reset, state):
        """Return the logits and values of `[T, N]` rows, and the state after them."""
        features = self.encoder(torch.as_tensor(obs))
        if self.recurrent:
            features, state = unroll(self.core, features, reset, state)
        else:
            features = self.core(features.tanh()).tanh()
        out = self.head(features)
        return out[..., :2], 10 * out[..., 2], state  # a scaled value reaches large returns sooner

    @torch.inference_mode()
    def step(self, obs, state):
        """Take one step from a state that the collector has already set back where needed."""
        logits, value, state = self(obs[None], None, state)
        return logits[0], value[0], state

    def act(self, obs, state):
        logits, _, state = self.step(obs, state)
        noise = torch.empty_like(logits).exponential_().log_()  # the Gumbel-max trick
        return PolicyOutput((logits - noise).argmax(-1), state=state)

    def best_action(self, obs, state):
        logits, _, state = self.step(obs, state)
        return PolicyOutput(logits.argmax(-1), state=state)


def train(steps, seed, recurrent=True, progress=True):
    """Return the agent, and the step and score of each episode that it finished."""
    torch.manual_seed(seed)
    agent, curve = Agent(recurrent), []
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    with Collector(
        make_vec(make_env, NUM_ENVS),
        agent.act,
        length=LENGTH,
        seed=seed,
        initial_state=agent.initial_state,
        total_steps=steps,
        progress=progress,
    ) as collector:
        for chunk in map(to_torch, collector):
            logits, value, _ = agent(chunk.obs, chunk.reset, chunk.state)
            next_value = chunk.next_value(value, lambda obs, state: agent.step(obs, state)[1])
            advantage, target = returns.gae(
                chunk, value=value, next_value=next_value, gamma=GAMMA, lam=LAMBDA
            )
            log_prob = Categorical(logits=logits, validate_args=False).log_prob(chunk.action)
            loss = -log_prob * advantage + 0.05 * (value - target) ** 2
            optimizer.zero_grad()
            masked_mean(loss, chunk.valid).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * max(0, 1 - collector.steps / steps)
            curve += [(collector.steps, episode.score) for episode in collector.pop_episodes()]
    return agent, curve


def evaluate(agent, seed, episodes=20):
    """Return the score of the first episode in each of `episodes` lanes."""
    with closing(make_vec(make_env, episodes)) as envs:
        played = envtools.evaluate(
            envs, agent.best_action, episodes=episodes, seed=seed, initial_state=agent.initial_state
        )
    return np.array([episode.score for episode in played])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--feed-forward", action="store_true", help="leave out the LSTM")
    args = parser.parse_args()
    torch.set_num_threads(1)  # more threads only slow down networks this small

    agent, _ = train(args.steps, args.seed, recurrent=not args.feed_forward)
    scores = evaluate(agent, args.seed + 1000)
    print(f"Mean score of {len(scores)} episodes: {scores.mean():.1f}")


if __name__ == "__main__":
    main()
