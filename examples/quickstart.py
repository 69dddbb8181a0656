"""From an environment to n-step targets, with nothing but the required dependencies."""

import gymnasium as gym
import numpy as np

from envtools import Collector, NStepBuffer, RecordChunks, returns

# Wrap an environment, and keep your own loop.
env = RecordChunks(gym.make("CartPole-v1"), length=64)
env.reset(seed=0)
env.action_space.seed(0)
for _ in range(100):
    _, _, terminated, truncated, _ = env.step(env.action_space.sample())
    if terminated or truncated:
        env.reset()
env.close()
for chunk in env.pop_chunks():
    print(chunk)

# Or let a collector run the loop, here with random actions in 4 lanes.
buffer = NStepBuffer(n=3, gamma=0.99)
count = 0
with Collector(gym.make_vec("CartPole-v1", 4), length=32, seed=0, total_steps=1000) as collector:
    for chunk in collector:
        count += len(buffer.add(chunk))
    count += len(buffer.flush())
print(f"{collector.steps} steps gave {count} three-step transitions")


# Advantages need a critic. This one believes that a pole is worth more the straighter it stands.
def critic(obs):
    return 20 - 80 * np.abs(obs[..., 2])


value = critic(chunk.obs)
advantage, target = returns.gae(
    chunk, value=value, next_value=chunk.next_value(value, critic), gamma=0.99, lam=0.95
)
print(f"mean advantage in the last chunk: {advantage[chunk.valid].mean():.2f}")
