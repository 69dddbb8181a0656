"""An env that returns whatever a test tells it to. Workers import this, so it has no torch."""

import gymnasium
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(0, 9, (1,), np.float32)


class Three(gymnasium.Env):
    """Counts to three. `obs(t)` is its observation, and `edit(t, result)` changes any result."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=BOX, obs=lambda t: np.float32([t]), edit=lambda t, result: result):
        self.observation_space = space
        self.obs = obs
        self.edit = edit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.edit(0, (self.obs(0), {}))

    def step(self, action):
        self.t += 1
        return self.edit(self.t, (self.obs(self.t), 1.0, self.t == 3, False, {}))


def replacing(index, value, at=(1, 2, 3)):
    def edit(t, result):
        return (*result[:index], value, *result[index + 1 :]) if t in at else result

    return edit
