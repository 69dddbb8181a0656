"""How long `check_agent` takes."""

import stable_baselines3
import torch

from benchmarks.harness import named, take_turns, verdict
from envtools import sb3
from envtools.testing import check_agent
from tests.testing.agents import vector_q_learning


def ppo(library):
    def train(make_env, gamma):
        model = library.PPO("MlpPolicy", make_env(), gamma=gamma, n_steps=256, device="cpu")
        return sb3.value_function(model.learn(1024))

    return train


def run():
    torch.set_num_threads(1)
    for work, train, limit in (
        ("tabular Q-learning, 2,000 steps a probe", vector_q_learning, 10),
        ("`PPO`, 1,024 steps a probe", ppo(sb3), 60),
        (named("stable-baselines3", "`PPO`, 1,024 steps a probe"), ppo(stable_baselines3), 60),
    ):
        seconds = take_turns([lambda train=train: check_agent(train)], 1).item()
        goal = verdict(f"{limit} s", seconds < limit)
        yield f"`check_agent` on {work}", "", "", "", f"{seconds:.1f} s", goal
