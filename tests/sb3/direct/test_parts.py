"""The direct path's networks and optimizers, against torch's."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from envtools.sb3._direct.nets import Chain, Features, Unsupported
from envtools.sb3._direct.optimizer import Optimizer

IMAGE = spaces.Box(0, 255, (3, 36, 36), np.uint8)
VECTOR = spaces.Box(-1, 1, (5,), np.float64)
MIXED = spaces.Dict(a=VECTOR, b=spaces.Discrete(3), c=spaces.MultiDiscrete([2, 3]))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_close(ours, stock):
    stock = stock.detach().numpy()
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, stock, rtol=1e-4, atol=1e-5 * np.abs(stock).max())


def assert_same_gradients(part):
    for weight in part.weights:
        assert weight.is_used == (weight.parameter.grad is not None)
        if weight.is_used:
            assert_close(weight.gradient, weight.parameter.grad)


def mlp(width, *between):
    first, last = nn.Linear(5, width), nn.Linear(width, 1)
    return nn.Sequential(first, *between, nn.Linear(width, width), nn.ReLU(), last)


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (7, 8), (100, 200)])
@pytest.mark.parametrize(
    "between",
    [
        lambda width: [nn.Tanh()],
        lambda width: [nn.ReLU(inplace=True)],
        lambda width: [nn.ELU(0.7)],
        lambda width: [nn.LeakyReLU(0.2)],
        lambda width: [nn.LeakyReLU(-0.2)],
        lambda width: [nn.Hardtanh(-0.5, 0.5)],
        lambda width: [nn.Hardtanh(0, 0.5)],
        lambda width: [nn.Sigmoid(), nn.ReLU(), nn.Identity(), nn.Tanh(), nn.ReLU()],
        lambda width: [nn.Dropout(0.3), nn.LayerNorm(width), nn.SiLU(inplace=True)],
        lambda width: [nn.Linear(width, width, bias=False), nn.SELU(inplace=True)],
        lambda width: [nn.Linear(width, width).requires_grad_(False), nn.PReLU()],
    ],
)
def test_a_chain_equals_autograd(between, rows, width):
    module = nn.Sequential(mlp(width, *between(width)), nn.Tanh())
    chain = Chain(module)
    x, by_y = torch.randn(rows, 5), torch.randn(rows, 1)
    given = x.numpy().copy(), by_y.numpy().copy()
    torch.manual_seed(1)
    y, back = chain(given[0])
    chain(given[0] + 1)  # a later call leaves an earlier one whole
    torch.manual_seed(1)
    applied = chain.apply(given[0])
    torch.manual_seed(1)
    expected = module(x.requires_grad_())
    expected.backward(by_y)

    assert_close(back(given[1]), x.grad)
    assert_close(back(2 * given[1], train=False), 2 * x.grad)
    assert_same_gradients(chain)
    assert_close(y, expected)
    assert_close(applied, expected)
    assert_close(given[0], x)
    assert_close(given[1], by_y)


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.ELU(), nn.ReLU(), nn.Hardtanh()])
def test_an_activation_is_exact_over_its_range_and_keeps_a_nan(activation):
    layer = nn.Linear(1, 20)
    nn.init.ones_(layer.weight)
    nn.init.zeros_(layer.bias)
    sizes = torch.cat([torch.logspace(-20, 20, 200), torch.linspace(0, 25, 5000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])[:, None]
    y = Chain(layer, activation).apply(x.numpy())
    # The atol is for torch 2.4, whose own ELU is inexact near 0.
    np.testing.assert_allclose(y, activation(x.double()).expand(y.shape), rtol=5e-7, atol=1e-15)
    assert np.nanmin(y) >= -1


@pytest.mark.parametrize("dead", [100, 256])
def test_a_wide_layer_whose_units_have_died(dead):
    module = nn.Sequential(nn.Linear(256, 256), nn.ReLU())
    chain = Chain(module)
    x, by_y = torch.randn(128, 256), torch.randn(128, 256)
    chain(x.numpy())[1](by_y.numpy())  # leaves a gradient in every row
    module[0].bias.data[torch.randperm(256)[:dead]] = -100
    _, back = chain(x.numpy())
    module(x.requires_grad_()).backward(by_y)
    assert_close(back(by_y.numpy()), x.grad)
    assert_close(back(2 * by_y.numpy(), train=False), 2 * x.grad)
    assert_same_gradients(chain)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 8, 4), nn.BatchNorm2d(4), nn.Dropout(0.5))
        self.layers[0].bias.requires_grad_(False)
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        return self.layers(x).view(len(x), -1)


class Passing(nn.Linear):
    def forward(self, x):
        return x


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("space", "make"),
    [
        (VECTOR, FlattenExtractor),
        (spaces.Discrete(4), FlattenExtractor),
        (IMAGE, FlattenExtractor),
        (MIXED, CombinedExtractor),
        (spaces.Dict(a=IMAGE, b=VECTOR), CombinedExtractor),
        (IMAGE, NatureCNN),
        (IMAGE, lambda space: Viewing()),
        (VECTOR, lambda space: Passing(1, 1)),
    ],
)
def test_features_equal_the_extractors(space, make, rows):
    extractor = make(space)
    batches = batch_space(space, rows)
    batches.seed(0)
    obs = batches.sample()
    part = Features(extractor, SimpleNamespace(observation_space=space, normalize_images=True))
    torch.manual_seed(1)
    y, back = part(obs)
    by_y = torch.randn(y.shape)
    back(by_y.numpy())
    torch.manual_seed(1)
    applied = part.apply(obs)

    is_dict = isinstance(obs, dict)
    tensors = {key: torch.tensor(obs[key]) for key in obs} if is_dict else torch.tensor(obs)
    torch.manual_seed(1)
    expected = extractor(preprocess_obs(tensors, space))
    if expected.requires_grad:
        expected.backward(by_y)
    assert_close(y, expected)
    assert_close(applied, expected)
    assert_same_gradients(part)


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, RMSpropTFLike]
)
def test_an_optimizer_equals_torchs_and_takes_turns_with_it(kind, decay, max_norm):
    ours = mlp(8, nn.Tanh())
    stock = copy.deepcopy(ours)
    optimizers = {
        m: kind(m.parameters(), 0.01, eps=1e-5, weight_decay=decay) for m in (ours, stock)
    }
    chain = Chain(ours)
    optimizer = Optimizer(optimizers[ours], chain.weights)
    for step in range(5):
        x, by_y = torch.randn(6, 5), torch.randn(6, 1)
        for module, torchs in optimizers.items():
            torchs.param_groups[0]["lr"] *= 0.9
            torchs.zero_grad()
            if module is ours and step != 2:
                chain(x.numpy())[1](by_y.numpy())
                optimizer.step(max_norm)
            else:
                module(x).backward(by_y)
                nn.utils.clip_grad_norm_(module.parameters(), max_norm or np.inf)
                torchs.step()
        for a, b in zip(ours.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close((a, a.grad), (b, b.grad))
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers.values()))


def test_an_optimizer_passes_over_a_weight_while_it_is_unused():
    module = nn.Linear(2, 2)
    weight, bias = Chain(module).weights
    torchs = torch.optim.AdamW(module.parameters())
    optimizer = Optimizer(torchs, [weight, bias])
    for bias.is_used in (False, True, False):
        before = bias.value.copy()
        optimizer.step(1.0)
        assert (bias.value != before).any() == (module.bias.grad is not None) == bias.is_used
    assert [torchs.state[each]["step"] for each in module.parameters()] == [3, 1]


def test_other_optimizers_are_refused():
    module = mlp(4)
    weights = Chain(module).weights
    with pytest.raises(Unsupported, match="SGD"):
        Optimizer(torch.optim.SGD(module.parameters()), weights)
    with pytest.raises(Unsupported, match="amsgrad"):
        Optimizer(torch.optim.Adam(module.parameters(), amsgrad=True), weights)
    with pytest.raises(Unsupported, match="each weight"):
        Optimizer(torch.optim.Adam(module[0].parameters()), weights)
