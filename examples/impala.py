"""IMPALA: actors stream chunks to one learner, and V-trace corrects for their older policy."""

import argparse
import functools

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from envtools import PolicyOutput, make_vec, returns
from envtools.parallel import ActorPool
from envtools.torch import masked_mean, to_torch

ENVS, LENGTH, GAMMA, LEARNING_RATE = 16, 32, 0.98, 1e-3


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.actor, self.critic = mlp(inputs, actions), mlp(inputs, 1)

    def policy(self, obs):
        return Categorical(logits=self.actor(obs.float()), validate_args=False)

    def value(self, obs):
        return 10 * self.critic(obs.float()).squeeze(-1)  # a scaled output reaches returns sooner

    @torch.inference_mode()
    def forward(self, obs):
        """Act. A module serves as an actor's policy, as it has `load_state_dict`."""
        policy = self.policy(torch.as_tensor(obs))
        action = policy.sample()
        return PolicyOutput(action, extras={"log_prob": policy.log_prob(action)})


def train(env_id, actors, backend, steps, seed, progress=True, compress=False):
    """Return the agent, and the score of each episode that the actors finished."""
    torch.manual_seed(seed)
    with make_vec(env_id, 1) as env:
        sizes = env.single_observation_space.shape[0], env.single_action_space.n
    agent, scores = Agent(*sizes), []
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    with ActorPool(
        functools.partial(make_vec, env_id, ENVS),
        functools.partial(Agent, *sizes),
        actors=actors,
        length=LENGTH,
        backend=backend,
        seed=seed,
        total_steps=steps,
        progress=progress,
        queue_size=0,  # the shorter the queue, the newer the policy behind each chunk
        on_failure="replace",
        compress=compress,
    ) as pool:
        pool.publish(agent.state_dict())
        for chunk in map(to_torch, pool):
            log_prob, value = agent.policy(chunk.obs).log_prob(chunk.action), agent.value(chunk.obs)
            advantage, target = returns.vtrace(
                chunk,
                value=value,
                next_value=chunk.next_value(value, agent.value),
                log_rho=log_prob - chunk.extras["log_prob"],
                gamma=GAMMA,
            )
            optimizer.zero_grad()
            masked_mean(-log_prob * advantage + 0.5 * (value - target) ** 2, chunk.valid).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * max(0, 1 - pool.steps / steps)
            pool.publish(agent.state_dict())
            scores += [episode.score for episode in pool.pop_episodes()]
    return agent, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1", help="an id with discrete actions")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--backend", choices=["process", "ray"], default="process")
    parser.add_argument("--compress", action="store_true", help="send less over a network")
    parser.add_argument("--steps", type=int, default=400_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", default="impala.pt", help="where to write the model")
    args = parser.parse_args()
    torch.set_num_threads(1)

    agent, scores = train(
        args.env, args.actors, args.backend, args.steps, args.seed, compress=args.compress
    )
    torch.save(agent.state_dict(), args.save)
    print(f"Saved {args.save}. Mean score of the last episodes: {np.mean(scores[-50:]):.1f}")


if __name__ == "__main__":
    main()
