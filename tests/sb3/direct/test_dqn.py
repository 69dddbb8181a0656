"""The direct path of DQN and QRDQN, held against stock SB3 and against the ordinary path."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from envtools.sb3 import DQN, QRDQN
from tests.sb3.off_helpers import build, weights

VECTOR = spaces.Box(-3, 3, (3,), np.float32)
SPACES = {
    "vector": VECTOR,
    "matrix": spaces.Box(-3, 3, (2, 2), np.float64),
    "discrete": spaces.Discrete(5),
    "choices": spaces.MultiDiscrete([2, 3]),
    "bits": spaces.MultiBinary(4),
    "dict": spaces.Dict([("z", VECTOR), ("a", spaces.Discrete(3))]),  # pairs are not sorted
}


class Noise(gym.Env):
    """Random observations, and rewards on both sides of the Huber loss's bend."""

    def __init__(self, space=VECTOR):
        self.observation_space = copy.deepcopy(space)
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward = float(action * self.np_random.normal())
        end = self.np_random.random()
        return self.observation_space.sample(), reward, end < 0.1, end > 0.9, {}


def make(algorithm=DQN, space="vector", envs=1, normalize=False, env=None, **options):
    env = DummyVecEnv([env or (lambda: Noise(SPACES[space]))] * envs)
    if normalize:
        env = VecNormalize(env, norm_obs=space == "vector")
    defaults = {"learning_starts": 6, "target_update_interval": 7, "exploration_final_eps": 0.3}
    return build(env, algorithm, **defaults | {"learning_rate": 1e-3} | copy.deepcopy(options))


def outcome(model):
    """All that training leaves behind. The next random draws show that as many were taken."""
    logged = {k: v for k, v in model.logger.name_to_value.items() if not k.startswith("time/")}
    return {
        "weights": weights(model),
        "gradients": [parameter.grad for parameter in model.policy.parameters()],
        "state": model.policy.optimizer.state_dict()["state"],
        "logged": logged,
        "modes": [module.training for module in model.policy.modules()],
        "actions": model.replay_buffer.actions.copy(),
        "draws": [np.random.random(), torch.rand(1), int(model.action_space.sample())],
    }


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=5e-6)


@st.composite
def options(draw):
    space = draw(st.sampled_from(list(SPACES)))
    normalize = space != "discrete" and draw(st.booleans())  # SB3 fails on the two together
    policy = {
        "net_arch": draw(st.lists(st.integers(1, 12), max_size=3)),
        "activation_fn": draw(st.sampled_from([nn.ReLU, nn.Tanh])),
        "optimizer_class": draw(st.sampled_from([torch.optim.Adam, torch.optim.RMSprop])),
        "optimizer_kwargs": {"eps": 1e-5},  # a smaller one magnifies the rounding of a zero
    }
    return {
        "space": space,
        "normalize": normalize,
        "policy_kwargs": policy,
        "envs": draw(st.sampled_from([1, 3])),
        "n_steps": 1 if space == "dict" else draw(st.sampled_from([1, 3])),  # stock's limit
        "batch_size": draw(st.sampled_from([1, 8])),
        "max_grad_norm": draw(st.sampled_from([0.05, 10])),
        "gamma": draw(st.sampled_from([0.5, 0.99])),
        "tau": draw(st.sampled_from([0.3, 1.0])),
        "learning_rate": draw(st.sampled_from([1e-3, lambda left: 1e-4 + 1e-3 * left])),
        "seed": draw(st.integers(0, 99)),
    }


@settings(max_examples=14, derandomize=True, deadline=None)
@given(options())
def test_one_update_is_stocks(options):
    results = []
    for algorithm in (DQN, sb3.DQN):
        model = make(algorithm, **options, learning_starts=10**6).learn(24)
        model.train(1, model.batch_size)
        results.append(outcome(model))
        assert algorithm is sb3.DQN or model.update_path().direct
    assert {"train/loss", "train/n_updates", "train/learning_rate"} <= set(results[0]["logged"])
    assert_same(*results)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(options(), st.sampled_from([1, 4]), st.sampled_from([1, 2]))
def test_a_whole_run_is_stocks(options, train_freq, gradient_steps):
    options |= {"train_freq": train_freq, "gradient_steps": gradient_steps}
    assert_same(*(outcome(make(kind, **options).learn(48)) for kind in (DQN, sb3.DQN)))


@settings(max_examples=3, derandomize=True, deadline=None)
@given(options())
def test_a_prioritized_run_is_that_of_the_ordinary_path(options):
    results = []
    for direct in (True, False):
        model = make(**options | {"n_steps": 3}, prioritized=True, direct=direct).learn(40)
        assert model.update_path().direct == direct
        results.append((outcome(model), model.replay_buffer.sample(50).weights))
    assert_same(*results)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.layers = nn.Sequential(nn.Linear(3, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.2))

    def forward(self, obs):
        return self.layers(obs)


class FixedStatistics(Extractor):
    def train(self, mode=True):
        super().train(mode)
        self.layers[1].eval()
        return self


@pytest.mark.parametrize(
    "options",
    [
        {"n_steps": 3, "max_grad_norm": 0.5},
        {"policy_kwargs": {"features_extractor_class": Extractor, "n_quantiles": 7}},
        {"policy_kwargs": {"features_extractor_class": FixedStatistics, "n_quantiles": 1}},
        {"replay_buffer_class": ReplayBuffer},
        {
            "env": lambda: BitFlippingEnv(3, max_steps=3),
            "replay_buffer_class": sb3.HerReplayBuffer,
        },
    ],
)
def test_qrdqn_is_stocks_with_any_extractor_and_buffer(options):
    results = []
    for kind in (QRDQN, sb3_contrib.QRDQN):
        model = make(kind, **options).learn(32)
        assert kind is not QRDQN or model.update_path().direct
        results.append(outcome(model))
    assert_same(*results)


def test_a_stored_action_outside_the_space_is_refused():
    model = make().learn(10)
    model.replay_buffer.actions[...] = -1
    with pytest.raises(ValueError, match="actions must be from 0 to 2"):
        model.train(1, 8)


def test_the_direct_path_runs_none_of_torchs_layers():
    model = make().learn(10)
    with torch.profiler.profile() as profile:
        model.learn(20, reset_num_timesteps=False)
    assert "aten::linear" not in {event.name for event in profile.events()}


def new_memory(model):
    noise = torch.linspace(-1, 1, len(weights(model)))
    nn.utils.vector_to_parameters(noise, model.policy.parameters())


def new_head(model):
    model.q_net_target.q_net[-1] = nn.Linear(8, 3)


def new_state(model):
    optimizer = model.policy.optimizer
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def new_optimizer(model):
    model.policy.optimizer = torch.optim.RMSprop(model.q_net.parameters(), eps=1e-5)


CHANGES = {
    "memory": new_memory,
    "head": new_head,
    "state": new_state,
    "optimizer": new_optimizer,
    "no state": lambda model: model.policy.optimizer.state.clear(),
    "no gradients": lambda model: model.policy.optimizer.zero_grad(),
    "frozen": lambda model: model.q_net.q_net[0].requires_grad_(False),
    "hook": lambda model: model.q_net.register_forward_hook(lambda module, x, out: -out),
    "predict": lambda model: setattr(model, "predict", lambda *a, **k: (np.array([2]), None)),
}


class Change(BaseCallback):
    def __init__(self, change, step):
        super().__init__()
        self.change = change
        self.step = step

    def _on_step(self):
        if self.n_calls == self.step:
            self.change(self.model)
        return True


@pytest.mark.parametrize("step", [10, 17])  # before the second update, and later
@pytest.mark.parametrize("change", CHANGES)
def test_a_callbacks_change_counts_from_the_next_step(change, step):
    results = []
    for kind in (DQN, sb3.DQN):
        model = make(kind, train_freq=8).learn(32, Change(CHANGES[change], step))
        results.append(outcome(model))
    assert_same(*results)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_its_own_weights(duplicate):
    model = make().learn(10)
    model.set_logger(Logger(None, []))
    before = weights(model).clone()
    twin = duplicate(model)
    twin.train(1, 8)
    assert torch.equal(weights(model), before)
    assert not torch.equal(weights(twin), before)


def test_stock_goes_on_from_a_saved_model(tmp_path):
    make().learn(20).save(tmp_path / "model")
    results = []
    for kind in (DQN, sb3.DQN):
        model = kind.load(tmp_path / "model", DummyVecEnv([Noise]))
        results.append(outcome(model.learn(20)))
    assert_same(*results)
