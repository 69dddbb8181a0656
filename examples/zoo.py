"""Run rl-zoo3's training script with the algorithms of envtools. It takes the same flags.

pip install rl-zoo3
python examples/zoo.py --algo ppo --env CartPole-v1
"""

import rl_zoo3
from rl_zoo3.train import train

from envtools import sb3

if __name__ == "__main__":
    # Each algorithm that envtools has too, under the same class name, takes the place of stock's.
    rl_zoo3.ALGOS.update(
        {key: getattr(sb3, stock.__name__, stock) for key, stock in rl_zoo3.ALGOS.items()}
    )
    train()
