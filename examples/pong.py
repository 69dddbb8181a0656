"""Solve Pong on a CPU, with PPO and a small CNN on small frames.

It needs the `atari` and `torch` extras, and Pillow. Stop it with Ctrl-C at any time, and carry on
with --resume.
"""

import argparse
import os
import sys

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.distributions import Categorical

from envtools import Collector, PolicyOutput, evaluate, make_atari, returns
from envtools.batching import minibatches
from envtools.torch import to_torch

NUM_ENVS = 16
LENGTH = 64
BATCH_SIZE = 256
EPOCHS = 3
LEARNING_RATE = 1e-3
GAMMA = 0.99
LAM = 0.95
CLIP = 0.2
ENTROPY = 0.01
HEIGHT = 42  # a frame is a fifth of the screen each way
WIDTH = 32
COURT = slice(7, 39)  # the rows between the walls, which leaves out the score


def make_games(count):
    # Nothing flickers in Pong, so there is no need to merge pairs of frames.
    return make_atari("pong", count, img_height=HEIGHT, img_width=WIDTH, maxpool=False)


def convolution(inputs, outputs, size, stride):
    """A 1-D convolution and a ReLU. Torch's 2-D one is the quicker on a CPU."""
    layer = nn.Conv2d(inputs, outputs, (1, size), stride, padding=(0, size // 2))
    return nn.Sequential(layer, nn.ReLU())


class Agent(nn.Module):
    """A CNN that slides only up and down, with a channel for each column of each frame.

    The same shot works at any height, but it matters very much how far across the ball is.
    """

    def __init__(self, num_actions):
        super().__init__()
        self.body = nn.Sequential(
            convolution(4 * WIDTH, 32, size=3, stride=1),
            convolution(32, 32, size=5, stride=2),
            convolution(32, 64, size=5, stride=2),
            convolution(64, 64, size=5, stride=2),
            nn.Flatten(),
            nn.Linear(64 * 4, 128),
            nn.LayerNorm(128),
            nn.ReLU(),
        )
        self.actor = nn.Linear(128, num_actions)
        self.critic = nn.Linear(128, 1)
        nn.init.zeros_(self.actor.weight)  # so that all actions are tried at first
        nn.init.zeros_(self.critic.weight)
        self.to(memory_format=torch.channels_last)

    def forward(self, frames):
        """Return the logits `[B, actions]` and the values `[B]` of frames `[B, 4, 42, 32]`."""
        court = frames[:, :, COURT]
        court = court - court.amin(-1, keepdim=True)  # only the ball and the paddles are left
        rows = court.transpose(1, 2).flatten(2).float() / 16  # [B, rows, channels]
        features = self.body(rows.unsqueeze(1).permute(0, 3, 1, 2))
        return self.actor(features), self.critic(features).squeeze(-1)

    @torch.no_grad()
    def value(self, frames):
        return self(frames)[1]

    @torch.inference_mode()
    def act(self, frames):
        logits, value = self(torch.as_tensor(frames))
        log_probs = logits.log_softmax(-1)
        action = torch.multinomial(log_probs.exp(), 1)
        log_prob = log_probs.gather(1, action).squeeze(-1)
        return PolicyOutput(action.squeeze(-1), extras={"log_prob": log_prob, "value": value})


def learn(agent, optimizer, chunk, rng):
    """Train on a chunk of tensors that the agent has just played."""
    value = chunk.extras["value"]
    next_value = chunk.next_value(value, agent.value)
    advantage, target = returns.gae(chunk, value=value, next_value=next_value, gamma=GAMMA, lam=LAM)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    arrays = {"log_prob": chunk.extras["log_prob"], "advantage": advantage, "target": target}
    for _ in range(EPOCHS):
        for batch in minibatches(chunk, BATCH_SIZE, seed=rng, **arrays):
            logits, value = agent(batch["obs"])
            policy = Categorical(logits=logits, validate_args=False)
            ratio = (policy.log_prob(batch["action"]) - batch["log_prob"]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * batch["advantage"], clipped * batch["advantage"]).mean()
            value_loss = nn.functional.mse_loss(value, batch["target"])
            optimizer.zero_grad()
            (value_loss - gain - ENTROPY * policy.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
            optimizer.step()


def train(steps, seed, save, resume=False, progress=True):
    """Return the agent after `steps` steps in all. Its checkpoint also holds each game's score."""
    torch.manual_seed(seed)
    games = make_games(NUM_ENVS)
    agent = Agent(games.single_action_space.n)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    curve = []
    with Collector(
        games, agent.act, length=LENGTH, seed=seed, total_steps=steps, progress=progress
    ) as collector:
        run = {"agent": agent, "adam": optimizer, "collector": collector}
        if resume:
            checkpoint = torch.load(save)
            for name, part in run.items():
                part.load_state_dict(checkpoint[name])
            curve = checkpoint["curve"]
            torch.manual_seed(seed + collector.steps)  # do not replay the first run's noise
        rng = np.random.default_rng([seed, collector.steps])
        for chunk in collector:
            # The rate falls to 0 over the second half of the run, which steadies the final score.
            left = max(0.0, 1 - collector.steps / steps)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1.0, 2 * left)
            learn(agent, optimizer, to_torch(chunk), rng)
            curve += [(collector.steps, game.score) for game in collector.pop_episodes()]
            checkpoint = {name: part.state_dict() for name, part in run.items()}
            torch.save({**checkpoint, "curve": curve}, f"{save}.tmp")
            os.replace(f"{save}.tmp", save)  # atomic: Ctrl-C or a kill leaves a whole checkpoint
    return agent


def write_gif(agent, path, seed):
    """Film one game. A second emulator, with the same seed and actions, shows it in colour."""
    screen = make_atari("pong", 1, grayscale=False, img_height=210, img_width=160, stack_num=1)
    with make_games(1) as game, screen:
        frames, _ = game.reset(seed=seed)
        picture, _ = screen.reset(seed=seed)
        pictures = []
        over = False
        while not over:
            pictures.append(Image.fromarray(picture[0, 0]))
            action = agent.act(frames).action.numpy()
            frames, *_, info = game.step(action)
            picture, *_ = screen.step(action)
            over = info["game_over"][0]
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=30, loop=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_200_000, help="earlier runs included")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", default="pong.pt", help="where to write the checkpoint")
    parser.add_argument("--resume", action="store_true", help="carry on from that checkpoint")
    parser.add_argument("--games", type=int, default=20, help="how many to evaluate on")
    parser.add_argument("--gif", help="where to write a film of one game")
    args = parser.parse_args()
    if os.path.exists(args.save) and not args.resume:
        parser.error(f"{args.save} exists: add --resume to carry on, or choose another --save")
    torch.set_num_threads(1)  # idle threads of torch would take the cores from the emulators

    try:
        agent = train(args.steps, args.seed, args.save, args.resume)
    except KeyboardInterrupt:
        sys.exit("Stopped. Add --resume to carry on from the last update.")
    with make_games(args.games) as games:
        played = evaluate(games, agent.act, episodes=args.games, seed=args.seed + 1000)
    mean = np.mean([game.score for game in played])
    print(f"Saved {args.save}. Mean score of {len(played)} games: {mean:.1f}")
    if args.gif:
        write_gif(agent, args.gif, args.seed + 2000)


if __name__ == "__main__":
    main()
