"""One seed gives stock's weights, logs and random draws, for each algorithm, option and script."""

import copy
import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

from envtools import make_vec, sb3
from tests.sb3.off_helpers import stock_class
from tests.sb3.on_helpers import (
    MIXED,
    MODES,
    TWO,
    VECTOR,
    Centring,
    Hook,
    Masked,
    Noise,
    tiny,
    weights,
)

ON_POLICY = ["A2C", "PPO", "TRPO", "MaskablePPO", "RecurrentPPO"]
OFF_POLICY = ["DQN", "QRDQN", "SAC", "TD3", "DDPG", "TQC", "CrossQ"]
DIRECT = ["A2C", "PPO", "MaskablePPO", "DQN", "QRDQN", "SAC", "TD3", "DDPG", "TQC"]
BOX = spaces.Box(-0.5, 1.5, (2,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
GOALS = spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR)


# Scripts. Each gets a new model and a function that makes its env anew, and returns the model.


def learn(model, make_env):
    return model.learn(32)


def learn_twice(model, make_env, reset=True):
    return model.learn(16).learn(16, reset_num_timesteps=reset)


def set_env(model, make_env):
    model.learn(16).set_env(make_env())
    model.get_env().seed(9)
    return model.learn(16, reset_num_timesteps=False)


def resume(model, make_env, env=None, **options):
    file = io.BytesIO()
    model.learn(16).save(file)
    file.seek(0)
    loaded = type(model).load(file, make_env(count=3) if env else model.get_env(), **options)
    loaded.set_logger(model.logger)
    return loaded.learn(16, reset_num_timesteps=False)


def edit_the_rollout(model, make_env):
    def step(hook):
        buffer = hook.model.rollout_buffer
        buffer.rewards[: buffer.pos] *= 1.5
        buffer.values[: buffer.pos] += 0.1
        buffer.observations[: buffer.pos] *= 0.9
        hook.locals["log_probs"] -= 0.05
        hook.locals["rewards"] -= 1

    def end(hook):
        buffer = hook.locals["rollout_buffer"]
        buffer.rewards += buffer.observations[..., 0]
        buffer.compute_returns_and_advantage(hook.locals["values"], hook.locals["dones"])
        buffer.advantages[0] *= -1

    return model.learn(32, Hook(step, end))


def change_the_policy(change, model, make_env):
    change(model.policy)
    return model.learn(32)


# Code of the user's, to put into a model.


class Goals(Noise):
    def __init__(self, action_space=BOX):
        super().__init__(GOALS, action_space)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, features_dim=5)
        self.layer = nn.Linear(space.shape[0], 5)

    def forward(self, obs):
        return torch.sin(self.layer(obs))


class Doubling(RolloutBuffer):
    def add(self, obs, action, reward, *rest):
        super().add(obs, action, 2 * reward, *rest)


class Gru(nn.Module):
    """A GRU in the LSTM's place."""

    input_size = 3

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 5)

    def forward(self, x, state):
        output, hidden = self.gru(x, state[0])
        return output, (hidden, hidden)


def tripled(lstm, inputs, outputs):
    return 3 * outputs[0], outputs[1]


class LoudLstm(nn.LSTM):
    def forward(self, *inputs):
        return tripled(self, inputs, super().forward(*inputs))


def jitter(module, inputs, output):
    return output + torch.randn_like(output)


CHANGES = {
    "extractor": lambda policy: setattr(policy.features_extractor, "__class__", Centring),
    "gru": lambda policy: setattr(policy, "lstm_actor", Gru()),
    "lstm-subclass": lambda policy: setattr(policy.lstm_critic, "__class__", LoudLstm),
    "lstm-hook": lambda policy: policy.lstm_critic.register_forward_hook(tripled),
    "hook": lambda policy: policy.value_net.register_forward_hook(jitter),
    "method": lambda policy: setattr(policy, "extract_features", lambda obs: obs - obs.mean(0)),
    "loop": lambda policy: setattr(policy, "_process_sequence", MlpLstmPolicy._process_sequence),
    "random-layer": lambda policy: policy.mlp_extractor.value_net.append(nn.RReLU()),
}


class Case(NamedTuple):
    """Stock always gets a `DummyVecEnv` of `env`, and ours gets one from `vector`.

    `direct` is the path that each algorithm in `DIRECT` must take.
    """

    env: Callable = Noise
    options: dict = {}  # noqa: RUF012
    script: Callable = learn
    vector: Callable = lambda envs: make_vec(envs, len(envs))
    wrap: Callable | None = None
    direct: bool = True


def between(observations, actions, **options):
    return Case(partial(Noise, observations, actions), options)


def of_policy(**keywords):
    return {"policy_kwargs": keywords}


# With its default `eps`, Adam turns the rounding in a gradient of almost 0 into a whole step.
CNN = of_policy(features_extractor_kwargs={"features_dim": 4}, optimizer_kwargs={"eps": 1e-5})
CNN["learning_rate"] = 5e-4
SDE = {"use_sde": True, "sde_sample_freq": 3}
SAVING = {"optimize_memory_usage": True}
SAVING["replay_buffer_kwargs"] = {"handle_timeout_termination": False}
STACK = partial(VecFrameStack, n_stack=2)
CONTINUOUS = partial(Noise, VECTOR, BOX)
AC, LSTM = ["A2C", "PPO"], ["RecurrentPPO"]
Q, SOFT = ["DQN", "QRDQN"], ["SAC", "TQC"]
ADAMW = of_policy(optimizer_class=torch.optim.AdamW, optimizer_kwargs={"weight_decay": 0.5})
DECAY = of_policy(optimizer_kwargs={"weight_decay": 0.5})
SGD = of_policy(optimizer_class=torch.optim.SGD) | {"learning_rate": 0.01}
OWN = of_policy(features_extractor_class=Extractor)
SHARED, APART = (
    of_policy(features_extractor_class=Extractor, share_features_extractor=share)
    for share in (True, False)
)
HER = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 40}
NOISE = {"action_noise": NormalActionNoise(np.zeros(2), np.full(2, 0.1))}

# Each row is the algorithms, and the case that they run.
MATRIX = {
    "discrete": (AC, Case(options={"gae_lambda": 0.8, "normalize_advantage": True})),
    "box": (AC + LSTM, Case(CONTINUOUS)),
    "clipped": (["PPO", "MaskablePPO"], Case(Masked, {"clip_range_vf": 0.01, "clip_range": 0.01})),
    "stopped-early": (["PPO"], Case(options={"target_kl": 1e-5, "ent_coef": 0.1})),
    "sgd": (["PPO", "DQN"], Case(options=SGD, direct=False)),
    "sgd-box": (["A2C", "SAC"], Case(CONTINUOUS, SGD, direct=False)),
    "adamw": (["PPO", "DQN"], Case(options=ADAMW)),
    "adamw-box": (["SAC", "TD3"], Case(CONTINUOUS, ADAMW)),
    "decay": (["A2C", "QRDQN"], Case(options=DECAY)),
    "elu": (["PPO", "DQN"], Case(options=of_policy(activation_fn=nn.ELU))),
    "gelu": (["A2C", "SAC"], Case(CONTINUOUS, of_policy(activation_fn=nn.GELU))),
    "leaky": (["TD3"], Case(CONTINUOUS, of_policy(activation_fn=nn.LeakyReLU))),
    "no-layers": (["PPO", "SAC"], Case(CONTINUOUS, of_policy(net_arch=[]))),
    "extractor": (Q, Case(options=OWN)),
    "shared-extractor": (["PPO", "SAC", "TD3"], Case(CONTINUOUS, SHARED)),
    "two-extractors": (["A2C", "TQC", "DDPG"], Case(CONTINUOUS, APART)),
    "float64": (["A2C"], between(*(spaces.Box(-1, 1, (n,), np.float64) for n in (3, 2)))),
    "integer-box": (["PPO"], between(VECTOR, spaces.Box(-3, 3, (2,), np.int64))),
    "gsde": (AC + SOFT, Case(CONTINUOUS, SDE)),
    "gsde-expln": (["PPO", "SAC"], Case(CONTINUOUS, SDE | of_policy(use_expln=True))),
    "squashed": (["PPO", "TRPO"], Case(CONTINUOUS, SDE | of_policy(squash_output=True))),
    "multi-discrete": (["A2C"], between(*map(spaces.MultiDiscrete, ([2, 3], [3, 2])))),
    "multi-binary": (["PPO"], between(spaces.MultiBinary(3), spaces.MultiBinary(2))),
    "masked-parts": (["MaskablePPO"], Case(partial(Masked, VECTOR, spaces.MultiDiscrete([3, 2])))),
    "discrete-obs": (["PPO", *LSTM], between(spaces.Discrete(4), spaces.MultiDiscrete([2, 3]))),
    "dict": (["A2C", *LSTM], between(MIXED, TWO)),
    "image": (["PPO", "DQN"], between(IMAGE, TWO, policy="CnnPolicy", **CNN)),
    "image-box": (["SAC"], between(IMAGE, BOX, policy="CnnPolicy", **CNN)),
    "own-buffer": (["A2C"], Case(options={"rollout_buffer_class": Doubling})),
    "normalised": (ON_POLICY, Case(Masked, wrap=VecNormalize)),
    "edited": (ON_POLICY, Case(Masked, script=edit_the_rollout, vector=DummyVecEnv)),
    "twice": (["A2C", *LSTM], Case(script=learn_twice)),
    "twice-stacked": (["PPO"], Case(script=learn_twice, wrap=STACK)),
    "carried-on": (["PPO"], Case(script=partial(learn_twice, reset=False))),
    "carried-on-stacked": (["A2C"], Case(script=partial(learn_twice, reset=False), wrap=STACK)),
    "set-env": (["PPO"], Case(script=set_env)),
    "resumed": (["A2C"], Case(script=resume, vector=DummyVecEnv)),
    "resumed-in-place": (["PPO"], Case(script=partial(resume, force_reset=False))),
    "resumed-on-more-envs": (LSTM, Case(script=partial(resume, env="new"))),
    "layers": (LSTM, Case(options=of_policy(n_lstm_layers=3))),
    "dropout": (LSTM, Case(options=of_policy(n_lstm_layers=2, lstm_kwargs={"dropout": 0.5}))),
    "shared": (LSTM, Case(options=of_policy(shared_lstm=True, enable_critic_lstm=False))),
    "no-critic-lstm": (LSTM, Case(options=of_policy(enable_critic_lstm=False))),
    "no-bias": (LSTM, Case(options=of_policy(lstm_kwargs={"bias": False}))),
    "n-step": (Q, Case(options={"n_steps": 3, "target_update_interval": 4, "tau": 0.5})),
    "n-step-box": (OFF_POLICY[2:], Case(CONTINUOUS, {"n_steps": 3})),
    "n-step-normalised": (["DQN"], Case(options={"n_steps": 2}, wrap=VecNormalize)),
    "memory-saving": (["DQN"], Case(options=SAVING)),
    "dict-box": (["SAC"], between(MIXED, BOX)),
    "her": (["DQN"], Case(partial(Goals, TWO), HER)),
    "her-box": (["TQC", "DDPG"], Case(Goals, HER)),
    "normalised-box": (["SAC", "TD3"], Case(CONTINUOUS, wrap=VecNormalize)),
    "fixed-entropy": (SOFT, Case(CONTINUOUS, {"ent_coef": 0.3, "gradient_steps": 3})),
    "three-critics": (["SAC", "TD3"], Case(CONTINUOUS, of_policy(n_critics=3))),
    "action-noise": (["TD3"], Case(CONTINUOUS, NOISE | {"policy_delay": 3})),
    "resumed-box": (["SAC"], Case(CONTINUOUS, {"learning_starts": 4}, resume, DummyVecEnv)),
}
for mode in MODES:
    vector = partial(SyncVectorEnv, autoreset_mode=mode)
    MATRIX[mode.value] = (["A2C", "MaskablePPO"], Case(Masked, vector=vector))
for label, change in CHANGES.items():
    MATRIX[f"own-{label}"] = (LSTM, Case(script=partial(change_the_policy, change)))


def run(kind, case, vector):
    def make_env(count=2):
        env = vector([case.env] * count)
        if case.wrap:
            env = case.wrap(env if vector is DummyVecEnv else sb3.to_vec_env(env))
        return env

    options = copy.deepcopy(case.options)
    policy = "MultiInput" if isinstance(case.env().observation_space, spaces.Dict) else "Mlp"
    if kind.__name__ in OFF_POLICY:
        sizes = {"buffer_size": 15, "learning_starts": 18, "batch_size": 8, "train_freq": 1}
        usual = sizes | {"policy": policy + "Policy", "gamma": 0.5, "seed": 0, "device": "cpu"}
        options["policy_kwargs"] = {"net_arch": [8]} | options.get("policy_kwargs", {})
        model = kind(env=make_env(), **usual | options)
    else:
        if kind.__name__ in LSTM:
            policy += "Lstm"
            options.setdefault("policy_kwargs", {})["lstm_hidden_size"] = 5
        model = tiny(kind, make_env(), **{"policy": policy + "Policy"} | options)
    model.set_logger(Logger(None, []))
    before = weights(model)
    model = case.script(model, make_env)
    after = weights(model)
    assert after.shape != before.shape or (after - before).abs().max() > 2e-4
    return model, (np.random.random(), torch.rand(1).item())


@pytest.mark.parametrize(
    ("label", "name"), [(label, name) for label, (names, _) in MATRIX.items() for name in names]
)
def test_a_run_equals_stocks(label, name):
    case = MATRIX[label][1]
    ours, our_draws = run(getattr(sb3, name), case, case.vector)
    stock, stock_draws = run(stock_class(name), case, DummyVecEnv)

    path = ours.update_path()
    assert path.direct == (name in DIRECT and case.direct), path.reason
    assert (ours.num_timesteps, our_draws) == (stock.num_timesteps, stock_draws)
    tolerance = {"atol": 1e-4, "rtol": 0} if name in ON_POLICY else {"atol": 1e-5, "rtol": 1e-4}
    torch.testing.assert_close(weights(ours), weights(stock), **tolerance)
    assert "train/n_updates" in stock.logger.name_to_value
    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, 1e-3, 1e-4)
    if optimizer := getattr(stock.policy, "optimizer", None):  # its settings are left as they were
        groups = ours.policy.optimizer.state_dict()["param_groups"]
        assert groups == optimizer.state_dict()["param_groups"]
    if name in AC:
        np.testing.assert_array_equal(ours.last_chunk.reset, stock.rollout_buffer.episode_starts)
