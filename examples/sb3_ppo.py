"""An SB3 script with one import changed. It now takes a Gymnasium vector env, and shows chunks."""

import argparse

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from envtools.sb3 import PPO  # was: from stable_baselines3 import PPO


class ShowChunk(BaseCallback):
    def _on_step(self):
        return True

    def _on_training_end(self):
        print("The last rollout:", self.model.last_chunk)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50_000)
steps = parser.parse_args().steps

envs = gym.make_vec("CartPole-v1", 8)  # native and next-step, which stock SB3 cannot take
model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
model.learn(steps, callback=ShowChunk())
score, _ = evaluate_policy(model, Monitor(gym.make("CartPole-v1")))
print(f"Mean score of 10 episodes: {score:.1f}")
