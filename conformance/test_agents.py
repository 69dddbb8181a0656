"""`check_agent` passes the examples, each SB3 class of envtools, stock SB3, and 20 seeds."""

import copy
import tempfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.envs.registration import EnvSpec
from sb3_contrib.common.wrappers import ActionMasker

from envtools import Chunk, sb3
from envtools.testing import check_agent
from examples import a2c, a3c, dqn, impala, offline, ppo, recurrent_a2c
from tests.testing.agents import FAULTS, Network, Table, agent

SMALL = {"policy_kwargs": {"net_arch": [32, 32]}, "batch_size": 64, "learning_rate": 2e-3}
ACTOR_CRITIC = SMALL | {"tau": 0.05, "train_freq": 2}
Q_LEARNING = SMALL | {"target_update_interval": 100, "n_steps": 3, "learning_rate": 1e-3}
LSTM = {"n_steps": 256, "policy_kwargs": {"lstm_hidden_size": 32, "enable_critic_lstm": False}}
ALGORITHMS = {
    "A2C": (4000, {}),
    "PPO": (1024, {"n_steps": 256}),
    "TRPO": (1024, {"n_steps": 256}),
    "MaskablePPO": (1024, {"n_steps": 256}),
    "RecurrentPPO": (1024, LSTM),
    "MaskableRecurrentPPO": (1024, LSTM),
    "DQN": (3000, Q_LEARNING),
    "QRDQN": (3000, Q_LEARNING | {"policy_kwargs": {"n_quantiles": 10}}),
    "DDPG": (800, ACTOR_CRITIC),
    "TD3": (800, ACTOR_CRITIC),
    "SAC": (800, ACTOR_CRITIC | {"ent_coef": 0.0}),
    "TQC": (800, ACTOR_CRITIC | {"ent_coef": 0.0}),
    "CrossQ": (
        1600,
        SMALL | {"ent_coef": 0.0, "train_freq": 2, "learning_rate": lambda left: 2e-3 * left},
    ),
}
CLASSES = {name: getattr(sb3, name) for name in ALGORITHMS}
CLASSES |= {
    f"stock {name}": getattr(stable_baselines3, name) for name in ("A2C", "PPO", "DQN", "SAC")
}


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize("label", CLASSES)
def test_sb3(label):
    name = label.split()[-1]
    steps, options = ALGORITHMS[name]
    policy = "MlpLstmPolicy" if "Recurrent" in name else "MlpPolicy"

    def train(make_env, gamma):
        env = make_env()
        if "Maskable" in name:
            env = ActionMasker(env, lambda env: [True, True])
        model = CLASSES[label](policy, env, gamma=gamma, seed=0, **copy.deepcopy(options))
        return sb3.value_function(model.learn(steps))

    check_agent(train, continuous="train_freq" in options)


@pytest.mark.parametrize("model", [Table, Network])
@pytest.mark.parametrize("seed", range(20))
def test_no_seed_fails_a_right_agent_or_misnames_a_fault(model, seed):
    for targets in ({"lam": 0.95}, {"lam": 0}, {"lam": 1}, {"n": 3}):
        check_agent(agent(model, seed=seed, **targets))
    fault = list(FAULTS)[seed % len(FAULTS)]
    with pytest.raises(
        AssertionError, match=f"^The agent is wrong: [^;\n]*{FAULTS[fault]}[^;\n]*\n"
    ):
        check_agent(agent(model, fault, seed=seed))


def train_a2c(env_id, gamma, patch):
    patch(a2c, "VECTORS", a2c.VECTORS._replace(gamma=gamma))
    learned, _ = a2c.train(env_id, 50_000, 0, progress=False)
    return learned.value


def train_dqn(env_id, gamma, patch):
    patch(dqn, "GAMMA", gamma)
    return dqn.train(env_id, 4000, 0, progress=False)


def train_ppo(env_id, gamma, patch):
    patch(ppo, "GAMMA", gamma)
    learned = ppo.train(env_id, 8192, 0, progress=False)
    one = Chunk.from_episode(torch.zeros(2, 8), [0], [1.0], terminated=True)
    scale = learned.normalizer(one).reward.item()  # its critic learns scaled rewards
    return lambda obs: learned.value(learned.normalizer.obs(obs)) / scale


def train_impala(env_id, gamma, patch):
    patch(impala, "GAMMA", gamma)
    learned, _ = impala.train(env_id, 1, "process", 50_000, 0, progress=False)
    return learned.value


def train_a3c(env_id, gamma, patch):
    learned = a3c.Agent(env_id)
    a3c.train(learned, env_id, 1, 50_000, 0, envs=4, progress=False)
    return learned.value


@pytest.mark.parametrize("example", [train_a2c, train_dqn, train_ppo, train_impala, train_a3c])
def test_examples(example, monkeypatch):
    def train(make_env, gamma):
        spec = EnvSpec("Probe-v0", entry_point=make_env)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        critic = example(spec.id, gamma, monkeypatch.setattr)
        return lambda obs: critic(torch.as_tensor(obs))

    # A3C's workers import its settings afresh, so it keeps its own discount.
    check_agent(train, gamma=a3c.VECTORS.gamma if example is train_a3c else 0.5)


def test_recurrent_example(monkeypatch):
    class Agent(recurrent_a2c.Agent):
        """The example's policy, beside a critic without memory."""

        def __init__(self, recurrent):
            super().__init__(recurrent)
            self.encoder = torch.nn.Linear(8, recurrent_a2c.UNITS)
            self.critic = torch.nn.Linear(8, 1, bias=False)
            torch.nn.init.zeros_(self.critic.weight)

        def forward(self, obs, reset, state):
            logits, _, state = super().forward(obs, reset, state)
            return logits, self.value(obs), state

        def value(self, obs):
            return 10 * self.critic(torch.as_tensor(obs))[..., 0]

    def train(make_env, gamma):
        monkeypatch.setattr(recurrent_a2c, "make_env", make_env)
        monkeypatch.setattr(recurrent_a2c, "GAMMA", gamma)
        learned, _ = recurrent_a2c.train(50_000, 0, progress=False)
        return learned.value

    monkeypatch.setattr(recurrent_a2c, "Agent", Agent)
    check_agent(train)


def test_offline_example(monkeypatch, tmp_path):
    codes = np.float32([*np.eye(4), *-np.eye(4)])  # its network takes four numbers
    space = gym.spaces.Box(-1, 1, (4,))

    def train(make_env, gamma):
        def make_narrow_env():
            return gym.wrappers.TransformObservation(make_env(), lambda obs: obs @ codes, space)

        monkeypatch.setattr(offline, "ENV_ID", make_narrow_env)
        path = tempfile.mkdtemp(dir=tmp_path)
        offline.record(path, 4096, 0)
        q = offline.train(path, 600, 0)
        return lambda obs: q(torch.as_tensor(obs @ codes))

    check_agent(train, gamma=0.98)  # which the example has built in
