"""Most of rl-zoo3's tuned set-ups take the direct path."""

import json
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import rl_zoo3
import yaml
from gymnasium import spaces
from rl_zoo3 import exp_manager

from envtools import sb3

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (4, 36, 36), np.uint8)
GOALS = spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR)
DISCRETE = "atari", "Acrobot", "CartPole", "MiniGrid", "MountainCar-", "MountainCarNoVel"
DISCRETE += "LunarLander-", "LunarLanderNoVel"

# The settings that say what a model is made of. The others are numbers, or are about its env.
STRUCTURE = "policy", "policy_kwargs", "use_sde", "use_rms_prop", "replay_buffer_class"
PYTHON = "policy_kwargs", "replay_buffer_class"  # which the zoo evaluates


class StandIn(gym.Env):
    """Has the kinds of spaces that a set-up is for. Most of the real envs need other packages."""

    def __init__(self, policy, is_discrete):
        kinds = {"Cnn": IMAGE, "Mul": GOALS}
        self.observation_space = kinds.get(policy[:3], VECTOR)
        self.action_space = spaces.Discrete(3) if is_discrete else VECTOR


def setups():
    """Yield the algorithm, whether its actions are discrete, and its structure as JSON."""
    for path in sorted((Path(rl_zoo3.__file__).parent / "hyperparams").glob("*.yml")):
        for env_id, settings in yaml.safe_load(path.read_text()).items():
            if env_id == "default":
                continue
            algo = path.stem
            if algo == "her":  # this file is from the time when HER was an algorithm
                algo = settings["model_class"]
                settings |= {"policy": "MultiInputPolicy", "replay_buffer_class": "HerReplayBuffer"}
            structure = {key: settings[key] for key in STRUCTURE if key in settings}
            yield rl_zoo3.ALGOS[algo].__name__, env_id.startswith(DISCRETE), json.dumps(structure)


def reason_against(name, is_discrete, structure):
    """Return why a set-up does not take the direct path, or None if it does."""
    if not hasattr(sb3, name):
        return f"envtools has no {name}"
    settings = json.loads(structure)
    for key in settings.keys() & PYTHON:
        settings[key] = eval(settings[key], dict(vars(exp_manager)))
    kind = getattr(sb3, name)
    if issubclass(kind, sb3.ReplayMixin):
        settings["buffer_size"] = 100
    path = kind(
        env=StandIn(settings["policy"], is_discrete), device="cpu", **settings
    ).update_path()
    return None if path.direct else f"{name}: {path.reason}"


def test_most_setups_take_the_direct_path(capsys):
    reasons = Counter()
    for setup, count in Counter(setups()).items():
        reasons[reason_against(*setup)] += count
    total, direct = reasons.total(), reasons.pop(None, 0)
    with capsys.disabled():
        others = [f"{count} x {reason}" for reason, count in reasons.most_common()]
        print(f"\nrl-zoo3: {direct} of {total} set-ups take the direct path", *others, sep="\n  ")
    assert total == 271
    assert direct >= 170
