"""Small vector envs with other libraries' conventions. An observation counts the steps."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

COUNT = spaces.Box(0, 99, (1,), np.float32)


class SameStep(VectorEnv):
    """Episodes last 5 steps. It declares no mode, and puts final observations under `key`."""

    num_envs = 2
    single_observation_space = COUNT
    single_action_space = spaces.Discrete(2)
    action_space = spaces.MultiDiscrete([2, 2])

    def __init__(self, key=None, as_list=False):
        self.key = key
        self.as_list = as_list

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros((2, 1), np.float32)
        return self.count, [{}, {}] if self.as_list else {}

    def step(self, actions):
        self.count += 1
        ended = self.count[:, 0] == 5
        info = {"count": self.count[:, 0].copy()}
        if ended.any() and self.key:
            info[self.key] = self.count.copy()
        if self.as_list:
            info = [{key: values[lane] for key, values in info.items()} for lane in range(2)]
        self.count[ended] = 0
        return self.count, np.ones(2), np.zeros(2, np.uint8), ended.astype(np.uint8), info


class SuperSuit(VectorEnv):
    """As `pettingzoo_env_to_vec_env_v1`: one lane's spaces, a list of infos, integer flags."""

    __module__ = "supersuit.vector.markov_vector_wrapper"
    num_envs = 2
    observation_space = COUNT
    action_space = spaces.Discrete(2)

    def __init__(self):
        game = SameStep("terminal_observation", as_list=True)
        self.reset = game.reset
        self.step = game.step


class EnvPool(VectorEnv):
    """Next-step, with one lane's spaces. A masked reset returns only the lanes that it reset."""

    __module__ = "envpool.python.gymnasium_envpool"
    num_envs = 2
    observation_space = single_observation_space = COUNT
    action_space = single_action_space = spaces.Discrete(2)

    def __init__(self, batch_size=2):
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.config = {"num_envs": 2, "batch_size": batch_size}
        self.lengths = np.array([3, 5])
        self.count = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        lanes = np.flatnonzero(options["reset_mask"]) if options else np.arange(2)
        self.count[lanes] = 0
        return self.count[lanes, None], {"env_id": lanes, "players": {"env_id": lanes}}

    def step(self, actions):
        assert actions.astype(np.int32).shape == (2,)
        filler = self.count == self.lengths
        self.count = np.where(filler, 0, self.count + 1)
        ended = self.count == self.lengths
        return self.count[:, None], 1.0 - filler, ended, np.zeros(2, bool), {"env_id": np.arange(2)}
