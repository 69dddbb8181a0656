"""A learner holds views of a model's memory. Whatever a user does to the model goes as on stock."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from tests.sb3.direct.helpers import BOX, assert_same, both, make, outcome
from tests.sb3.on_helpers import Hook


def network(model):
    """What acts, which also holds the optimizer that trains it."""
    return getattr(model, "actor", model.policy)


def layers(model):
    chains = (each for each in network(model).modules() if isinstance(each, nn.Sequential))
    return next(chains)


def load_weights(model):
    model.policy.load_state_dict({k: -v for k, v in model.policy.state_dict().items()})


def set_data(model):
    layers(model)[0].weight.data = 3 * layers(model)[0].weight.data


def set_vector(model):
    vector = nn.utils.parameters_to_vector(model.policy.parameters()).detach()
    nn.utils.vector_to_parameters(-vector, model.policy.parameters())


def convert_and_back(model):
    model.policy.to(torch.float64).to(torch.float32)


def replace_optimizer(model):
    trained = getattr(model, "q_net", network(model))
    network(model).optimizer = torch.optim.RMSprop(trained.parameters(), eps=1e-4)


def replace_parameter_on_the_same_memory(model):
    layers(model)[0].bias = nn.Parameter(layers(model)[0].bias.data)
    replace_optimizer(model)


def reload_optimizer(model):
    optimizer = network(model).optimizer
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def clear_optimizer(model):
    network(model).optimizer.state.clear()


def replace_moment(model):
    for state in network(model).optimizer.state.values():
        state["exp_avg"] = -state["exp_avg"]


def share_moments(model):  # as sending them to another process does
    for state in network(model).optimizer.state.values():
        state["exp_avg"].share_memory_()


def share_gradients(model):
    for parameter in network(model).parameters():
        if parameter.grad is not None:
            parameter.grad.share_memory_()


def freeze(model):
    layers(model)[0].requires_grad_(False)


def replace_layer(model):
    layers(model)[1] = nn.Sigmoid()


def add_hook(model):
    layers(model).register_forward_hook(lambda module, inputs, output: -output)


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
@pytest.mark.parametrize(
    "change",
    [
        load_weights, set_data, set_vector, convert_and_back, replace_optimizer,
        replace_parameter_on_the_same_memory, reload_optimizer, clear_optimizer, replace_moment,
        share_moments, share_gradients, freeze, replace_layer, add_hook,
    ],
)  # fmt: skip
def test_a_callback_may_change_the_model(name, change):
    def run(kind):  # step 10 lies between the first update and the second
        return make(kind).learn(20, Hook(lambda hook: hook.n_calls == 10 and change(hook.model)))

    ours, stock = both(name)
    model = run(ours)
    assert_same(outcome(model), outcome(run(stock)))
    assert model.update_path().direct == (change is not add_hook)


def test_a_callback_may_set_the_entropy_coefficient():
    def change(hook):
        hook.model.log_ent_coef.data = torch.tensor([-hook.n_calls / 4])

    assert_same(*(outcome(make(kind).learn(16, Hook(change))) for kind in both("SAC")))


@pytest.mark.parametrize("name", ["A2C", "DQN"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_its_own_weights(name, duplicate):
    model = make(name).learn(8)
    before = copy.deepcopy(model.policy.state_dict())
    model._logger = None  # which holds a file
    twin = duplicate(model).learn(8)
    torch.testing.assert_close(model.policy.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(layers(twin)[0].weight, layers(model)[0].weight)
    assert b"envtools" not in pickle.dumps(model.policy)


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN", "SAC"])
def test_stock_carries_on_from_a_saved_model_as_we_do(name, tmp_path):
    make(name).learn(16).save(tmp_path / "model")
    loaded = (kind.load(tmp_path / "model", make(name).env, "cpu") for kind in both(name))
    assert_same(*(outcome(model.learn(16)) for model in loaded))


def test_a_dropped_model_frees_its_buffer_at_once():
    model = make("DQN").learn(8)
    gc.collect()  # SB3's callback has the model among its locals
    buffer = weakref.ref(model.replay_buffer)
    del model
    assert buffer() is None


@pytest.mark.parametrize("action", [spaces.Discrete(3), BOX])
@pytest.mark.parametrize("field", ["observations", "rewards"])
def test_a_stored_nan_raises_as_on_stock(action, field):
    def spoil(hook):
        getattr(hook.model.rollout_buffer, field)[0] = np.nan

    for kind in both("PPO"):
        with pytest.raises(ValueError, match="invalid values"):
            make(kind, action=action).learn(24, Hook(spoil))
