"""SB3's DQN on Atari, with 3-step prioritized replay of a million steps in under 1 GB."""

import argparse

from envtools import make_atari
from envtools.sb3 import DQN  # was: from stable_baselines3 import DQN

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--game", default="pong")
parser.add_argument("--steps", type=int, default=1_000_000)
args = parser.parse_args()

model = DQN(
    "CnnPolicy",
    make_atari(args.game, 4, life_loss=True),
    buffer_size=1_000_000,
    learning_starts=args.steps // 20,
    n_steps=3,
    prioritized=True,
    replay_buffer_kwargs={"frame_stack": 4, "compress": True},
    verbose=1,
)
model.learn(args.steps)
model.save("dqn_atari")  # stock SB3 can load this
print(model.replay_buffer.replay)
