"""The direct path of PPO and A2C against stock SB3."""

import copy
from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import envtools.sb3
from tests.sb3.on_helpers import (
    MIXED,
    NEXT,
    TWO,
    VECTOR,
    Hook,
    Noise,
    Unfamiliar,
    assert_same_weights,
    tiny,
    weights,
)
from tests.strategies import quick

BOX = spaces.Box(-1, 1, (2,), np.float32)
PARTS = spaces.MultiDiscrete([3, 2, 4])
OBSERVATIONS = [VECTOR, spaces.Box(-9, 9, (2, 3), np.float64), spaces.Discrete(5), PARTS, MIXED]
ACTIONS = [TWO, spaces.Discrete(19), PARTS, BOX, spaces.Box(-1, 1, (3, 3), np.float64)]
both = pytest.mark.parametrize("name", ["PPO", "A2C"])


def build(library, name, obs=VECTOR, action=TWO, num_envs=2, normalize=False, **options):
    env = DummyVecEnv([partial(Noise, obs, action)] * num_envs)
    if normalize and isinstance(obs, spaces.Box):
        env = VecNormalize(env)
    policy = "MultiInputPolicy" if isinstance(obs, spaces.Dict) else "MlpPolicy"
    return tiny(getattr(library, name), env, policy, **options)


def pair(name, steps, callback=lambda: None, **options):
    """Train ours and then stock's. Each also notes where it left the random generators."""
    models = []
    for library in (envtools.sb3, sb3):
        model = build(library, name, **options).learn(steps, callback())
        model.next_draws = (torch.rand(1).item(), np.random.rand())
        models.append(model)
    return models


@pytest.fixture
def layer_calls(monkeypatch):
    """Count the calls of torch's layers, by a means that leaves the gate open."""
    calls = []
    linear = torch.nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *a: calls.append(1) or linear(*a))
    return calls


@st.composite
def configurations(draw, name):
    def one(*choices):
        return draw(st.sampled_from(choices))

    widths = st.lists(st.integers(1, 9), max_size=3)
    options = {
        "obs": one(*OBSERVATIONS),
        "action": one(*ACTIONS),
        "num_envs": one(2, 1, 3),
        "normalize": one(False, True),
        "seed": draw(st.integers(0, 99)),
        "learning_rate": one(3e-3, lambda progress: 1e-3 + 3e-3 * progress),
        "ent_coef": one(0.3, 0),
        "vf_coef": one(0.5, 2),
        "max_grad_norm": one(0.5, 100),
        "normalize_advantage": one(True, False),
        "policy_kwargs": {
            "net_arch": draw(widths | st.fixed_dictionaries({"pi": widths, "vf": widths})),
            "activation_fn": one(nn.Tanh, nn.ReLU),
            "share_features_extractor": one(True, False),
            "ortho_init": one(False, True),
            "log_std_init": one(-0.7, 0),
        },
    }
    if name == "A2C":
        return options | {"use_rms_prop": one(True, False)}
    return options | {
        "batch_size": one(8, 7, 64),
        "clip_range": one(0.01, 0.2, lambda progress: 0.02 + 0.1 * progress),
        "clip_range_vf": one(0.005, None, lambda progress: 0.01 + progress),
        "target_kl": one(None, 1e-4),
    }


@both
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@settings(quick, max_examples=15)
@given(data=st.data())
def test_updates_equal_stocks(name, data):
    options = data.draw(configurations(name))
    rollouts = data.draw(st.sampled_from([1, 3]))
    ours, stock = pair(name, rollouts * 8 * options["num_envs"], **options)
    assert ours.update_path().direct
    assert_same_weights(ours, stock)
    assert (ours._n_updates, ours.next_draws) == (stock._n_updates, stock.next_draws)

    close = partial(torch.testing.assert_close, atol=3e-5, rtol=1e-3)
    close(*([p.grad for p in model.policy.parameters()] for model in (ours, stock)))
    saved, expected = (model.policy.optimizer.state_dict() for model in (ours, stock))
    close(saved["state"], expected["state"])
    assert saved["param_groups"] == expected["param_groups"]
    assert [m.training for m in ours.policy.modules()] == [True] * len([*stock.policy.modules()])
    for field in ("actions", "values", "log_probs", "advantages", "returns", "rewards"):
        close(getattr(ours.rollout_buffer, field), getattr(stock.rollout_buffer, field))

    logged, expected = ours.logger.name_to_value, stock.logger.name_to_value
    assert [(k, type(v)) for k, v in logged.items()] == [(k, type(v)) for k, v in expected.items()]
    assert logged == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert ours.logger.name_to_excluded == stock.logger.name_to_excluded


@both
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_whole_runs_equal_stocks_and_never_call_torchs_layers(name, env, layer_calls):
    options = {"seed": 0, "device": "cpu"}
    if name == "PPO":
        options |= {"n_steps": 128, "n_epochs": 3}
    ours = getattr(envtools.sb3, name)("MlpPolicy", env, **options).learn(256)
    assert not layer_calls
    assert_same_weights(ours, getattr(sb3, name)("MlpPolicy", env, **options).learn(256))
    assert layer_calls


@both
def test_filler_is_left_out_as_on_the_ordinary_path(name):
    def run(direct):
        env = Unfamiliar([Noise] * 3, autoreset_mode=NEXT)
        return tiny(getattr(envtools.sb3, name), env, direct=direct).learn(60)

    ours = run(True)
    assert ours.update_path().direct
    assert not ours.last_chunk.valid.all()
    assert_same_weights(ours, run(False))


@pytest.mark.parametrize("action", [TWO, PARTS, BOX])
def test_callbacks_see_what_stock_shows_them(action):
    seen = []

    def look(hook):
        latest = hook.model.policy.action_dist
        names = ("obs_tensor", "actions", "clipped_actions", "values", "log_probs", "rewards")
        found = {name: hook.locals[name] for name in names}
        seen.append(copy.deepcopy({**found, "entropy": latest.entropy(), "mode": latest.mode()}))
        assert not hook.model.policy.value_net.training

    pair("A2C", 32, lambda: Hook(look), action=action)
    torch.testing.assert_close(seen[:16], seen[16:])
    assert list(map(type, seen[0].values())) == list(map(type, seen[16].values()))


def test_gradients_that_a_callback_kept_do_not_change():
    kept = []
    pair("A2C", 64, lambda: Hook(end=lambda h: kept.append(h.model.policy.value_net.weight.grad)))
    torch.testing.assert_close(kept[1:4], kept[5:])


def scale_weights(model):
    model.policy.action_net.weight.data *= 50


def move_weights(model):
    nn.utils.vector_to_parameters(2 * weights(model), model.policy.parameters())


def replace_parameter(model):
    model.policy.value_net.bias = nn.Parameter(torch.ones(1))


def replace_layer(model):
    model.policy.mlp_extractor.value_net[1] = nn.ReLU()


def add_hook(model):
    model.policy.value_net.register_forward_hook(lambda module, inputs, output: output + 1)


def replace_method(model):
    model.policy.forward = partial(model.policy.forward, deterministic=True)


def freeze(model):
    model.policy.action_net.requires_grad_(False)


def reload_optimizer(model):
    state = copy.deepcopy(model.policy.optimizer.state_dict())
    model.policy.optimizer.load_state_dict(state)


def reset_optimizer(model):
    model.policy.optimizer = torch.optim.Adam(model.policy.parameters(), eps=1e-3)


def edit_buffer(model):
    model.rollout_buffer.rewards[0] += 5
    model.rollout_buffer.observations[1] *= -1


@pytest.mark.parametrize(
    "change",
    [
        scale_weights, move_weights, replace_parameter, replace_layer, add_hook, replace_method,
        freeze, reload_optimizer, reset_optimizer, edit_buffer,
    ],
)  # fmt: skip
def test_a_callback_may_change_the_model_in_mid_rollout(change):
    def callback():
        return Hook(lambda hook: hook.n_calls == 11 and change(hook.model))

    assert_same_weights(*pair("PPO", 48, callback))


def test_a_callback_may_patch_a_class_in_mid_rollout(monkeypatch):
    calls = []

    def patch(hook):
        if hook.n_calls == 3:
            monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: calls.append(1) or x.tanh())

    build(envtools.sb3, "PPO").learn(16, Hook(patch, stop_at=4))
    assert len(calls) == 2  # the actor's and the critic's


def spoil_weight(hook):
    hook.model.policy.action_net.weight.data[0, 0] = np.nan


def spoil_reward(hook):
    hook.locals["rewards"][0] = np.nan


def spoil_stored_obs(hook):
    hook.model.rollout_buffer.observations[0] = np.nan


def spoil_stored_action(hook):
    hook.model.rollout_buffer.actions[0] = 7


@both
@pytest.mark.parametrize(
    ("action", "spoil"),
    [(a, s) for a in (TWO, PARTS, BOX) for s in (spoil_weight, spoil_reward, spoil_stored_obs)]
    + [(TWO, spoil_stored_action), (PARTS, spoil_stored_action)],
)
def test_bad_numbers_raise_when_they_do_in_stock(name, action, spoil):
    progress = []
    for library in (envtools.sb3, sb3):
        model = build(library, name, action=action)
        with pytest.raises(ValueError, match="Expected"):
            model.learn(48, Hook(spoil))
        progress.append((model.num_timesteps, model._n_updates))
    assert progress[0] == progress[1]


def test_a_choice_that_a_bias_rules_out_trains_as_in_stock():
    def rule_out(hook):
        hook.model.policy.action_net.bias.data[0] = -1e30

    assert_same_weights(*pair("PPO", 32, lambda: Hook(rule_out), action=PARTS, ent_coef=0.1))


@both
def test_stock_carries_on_from_a_saved_model_as_we_do(name, tmp_path):
    build(envtools.sb3, name).learn(32).save(tmp_path / "model")
    models = []
    for library in (envtools.sb3, sb3):
        model = getattr(library, name).load(tmp_path / "model", DummyVecEnv([Noise] * 3), "cpu")
        assert "_network" not in vars(model)
        models.append(model.learn(48))
    assert_same_weights(*models)


def test_a_copy_of_a_model_trains_its_own_weights():
    model = build(envtools.sb3, "A2C").learn(16)
    before = weights(model)
    model._logger = None  # which holds a file
    twin = copy.deepcopy(model).learn(16)
    assert torch.equal(weights(model), before)
    assert not torch.equal(weights(twin), before)


class OwnBuffer(RolloutBuffer):
    def _get_samples(self, *args):
        samples = super()._get_samples(*args)
        return samples._replace(advantages=-samples.advantages)


@both
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"action": BOX, "use_sde": True}, "gSDE"),
        ({"action": spaces.MultiBinary(3)}, "Bernoulli"),
        ({"rollout_buffer_class": OwnBuffer}, "OwnBuffer._get_samples"),
        ({"policy_kwargs": {"activation_fn": nn.ELU}}, "ELU"),
    ],
)
def test_other_models_take_the_ordinary_path(name, options, reason):
    ours, stock = pair(name, 32, **options)
    assert not ours.update_path().direct
    assert reason in ours.update_path().reason
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("name", ["TRPO", "MaskablePPO", "RecurrentPPO", "MaskableRecurrentPPO"])
def test_other_algorithms_have_no_direct_path(name):
    assert not hasattr(getattr(envtools.sb3, name), "update_path")


def test_an_update_under_ours_among_the_bases_is_called():
    class Idle(sb3.PPO):
        def train(self):
            self.was_called = True

    class IdlePPO(envtools.sb3.PPO, Idle):
        pass

    model = tiny(IdlePPO, Noise()).learn(8)
    assert model.was_called
    assert "Idle.train" in model.update_path().reason


def test_switching_it_off_in_mid_rollout_counts_at_once(layer_calls):
    model = build(envtools.sb3, "PPO")
    model.learn(16, Hook(lambda hook: setattr(model, "direct", False), stop_at=2))
    assert layer_calls


class Doubling(RolloutBuffer):
    def add(self, obs, action, reward, *rest):
        super().add(obs, action, 2 * reward, *rest)


def double_rewards(hook):
    buffer = hook.model.rollout_buffer
    buffer.add = lambda o, a, reward, *rest: RolloutBuffer.add(buffer, o, a, 2 * reward, *rest)


@pytest.mark.parametrize(
    "options",
    [{"rollout_buffer_class": Doubling}, {"callback": lambda: Hook(double_rewards)}],
    ids=["subclass", "instance"],
)
def test_a_buffers_own_add_is_called(options):
    ours, stock = pair("A2C", 32, **options)
    np.testing.assert_allclose(ours.rollout_buffer.rewards, stock.rollout_buffer.rewards, atol=1e-5)


def test_each_learn_asks_the_gate_before_it_acts(layer_calls):
    model = build(envtools.sb3, "A2C").learn(16)
    with torch.autograd.set_detect_anomaly(True):
        model.learn(16, Hook(stop_at=1))
    assert layer_calls


def test_one_deviation_for_all_parts_takes_the_ordinary_path():
    models = []
    for library in (envtools.sb3, sb3):
        model = build(library, "A2C", action=BOX)
        model.policy.log_std.data = torch.zeros(1)
        models.append(model.learn(32))
    assert "log_std" in models[0].update_path().reason
    assert_same_weights(*models)


@pytest.mark.parametrize("name", ["action_net", "value_net"])
def test_a_last_layer_of_another_width_takes_the_ordinary_path(name):
    model = build(envtools.sb3, "A2C", action=PARTS)
    setattr(model.policy, name, nn.Linear(8, 4))
    assert name in model.update_path().reason
