"""Holds a learner against the installed SB3, on a copy of the model and made-up data.

From one random state, both act and take two gradient steps. Their actions, weights, moments, logged
values and next random numbers must agree. So a release of SB3, or a patch, that computes something
else turns the direct path off, and one that is only worded differently does not.
"""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from envtools.sb3._direct.build import build, stock_class
from envtools.sb3._direct.predict import predict
from envtools.sb3._direct.watch import Watch

_ROWS = 8  # of a minibatch
_TOLERANCE = 1e-3
# Rounding can put a unit on the other side of a ReLU's bend, which now and then is enough to part
# the results. It does not do so on every seed, as a true difference does.
_SEEDS = (0, 1, 2)
# These replace a copy's settings, unless it has them switched off. They make each branch run and
# stop nothing early. A user's schedule is never called, since it may keep a state.
_SETTINGS = {
    "lr_schedule": lambda _: 1e-3,
    "clip_range": lambda _: 0.2,
    "clip_range_vf": lambda _: 0.2,
    "max_grad_norm": 0.1,
    "target_kl": 1.0,
    "exploration_rate": 1.0,
    "batch_size": _ROWS,
    "n_envs": 2 * _ROWS,
    "n_steps": 1,
    "n_epochs": 1,
}


def difference(model: Any) -> str | None:
    """Say how the model's learner differs from SB3, if it does. This changes nothing."""
    try:
        with generators_kept():
            for seed in _SEEDS:
                expected, found = _outcome(model, seed, False), _outcome(model, seed, True)
                names = sorted({*expected, *found})
                differing = [n for n in names if not _agree(found.get(n), expected.get(n))]
                if not differing:
                    return None
    except Exception as error:  # a user's module may refuse to be copied, or refuse the data
        return f"a trial on a copy of the model raised {error!r}"
    return f"in a trial, it differed from this SB3 in {', '.join(differing)}"


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Restore the global random generators afterwards, and meanwhile show no warnings."""
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def stock_twin(model: Any) -> Any:
    """Return a silent model of SB3's own class, which shares this one's data but no method."""
    twin = object.__new__(stock_class(model))
    methods = {name for name in vars(model) if callable(getattr(type(twin), name, None))}
    vars(twin).update((k, v) for k, v in vars(model).items() if k not in methods)
    vars(twin).update(verbose=0, _logger=Logger(None, []))
    return twin


@np.errstate(all="ignore")  # a tiny gap may underflow, and the user may have set NumPy to raise
def _agree(found: Any, expected: Any) -> bool:
    if found is None or expected is None or np.shape(found) != np.shape(expected):
        return False
    gap, size = (np.sqrt(np.mean(np.square(x))) for x in (found - expected, expected))
    return bool(gap <= _TOLERANCE * size + 1e-7)


def _outcome(model: Any, seed: int, is_direct: bool) -> dict[str, Any]:
    """Act and train on a fresh copy, through the learner or through SB3's code."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    twin = _copy(model)
    watch = Watch(twin)
    _stir(twin, watch)
    obs = _draw(twin.policy.observation_space, 2 * _ROWS)
    masks = {}
    if isinstance(twin, MaskablePPO):  # half of the rows rule one choice out
        width = twin.rollout_buffer.mask_dims
        ruled_out = np.random.randint(2 * width, size=(2 * _ROWS, 1))
        masks["action_masks"] = np.arange(width) != ruled_out
    if isinstance(twin, OnPolicyAlgorithm):
        twin.rollout_buffer, arguments = _rollout(twin, obs, masks), ()
    else:
        twin.replay_buffer, arguments = _replay(twin), (2, _ROWS)  # type: ignore[assignment]

    learner: Any = build(twin) if is_direct else None
    outcome: dict[str, Any] = {}
    for name, deterministic in (("the best actions", True), ("the drawn actions", False)):
        if learner:
            outcome[name] = predict(twin, learner, obs, deterministic, *masks.values())
        else:
            outcome[name], _ = twin.predict(obs, deterministic=deterministic, **masks)
    if isinstance(twin, OnPolicyAlgorithm):
        if learner:
            step = learner.step(obs, *masks.values())
        else:
            step = [x.numpy() for x in _stock_step(twin, obs, masks)]
        outcome["a rollout's actions"], outcome["values"], outcome["log-probabilities"] = step
    before = _joined(watch.parameters)
    (learner.update if learner else twin.train)(*arguments)
    outcome["the weights"] = _joined(watch.parameters) - before
    # The moments hold the gradients that counted. SB3 leaves others in a critic's `grad`.
    for number, optimizer in enumerate(watch.optimizers):
        states = [optimizer.state[each] for each in watch.parameters if each in optimizer.state]
        for name in states[0] if states else ():
            outcome[f"{name} of optimizer {number}"] = _joined([each[name] for each in states])
    outcome["the random numbers used"] = np.array([np.random.rand(), torch.rand(1).item()])
    # A logged mean may be close to 0 by chance, so it gets a floor.
    return outcome | {k: np.array([v, 0.01]) for k, v in twin.logger.name_to_value.items()}


def _joined(tensors: list[Any]) -> np.ndarray:
    return torch.cat([torch.as_tensor(each).detach().ravel() for each in tensors]).numpy()


class _Detached(TorchFunctionMode):
    """Lets `deepcopy` pass results of a forward pass, such as SB3's distributions keep."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _copy(model: Any) -> Any:
    """Copy all that training changes, and detach the copy from the env."""
    twin = stock_twin(model)
    changing = {
        name: value
        for name, value in vars(twin).items()
        if isinstance(value, (nn.Module, Optimizer, Tensor, spaces.Space)) or "batch_norm" in name
    }
    with _Detached():  # a module may hold the model, whose buffer must not be copied
        vars(twin).update(copy.deepcopy(changing, {id(model): twin}))
    vars(twin).update(env=None, _vec_normalize_env=None, prioritized=False)
    twin.action_space.seed(0)
    twin._n_updates = getattr(twin, "policy_delay", 1) - 1  # so that TD3's actor has a turn
    for name, value in _SETTINGS.items():
        if getattr(twin, name, None) is not None:
            setattr(twin, name, value)
    return twin


@torch.no_grad()
def _stir(twin: Any, watch: Watch) -> None:
    """Put the copy in a state where true differences show, and rounding does not."""
    for parameter in watch.parameters:  # no bias is 0, and no target is its source
        if parameter.is_floating_point():
            parameter += 0.05 * torch.randn(parameter.shape)
    # Trained layers, or a wide noise, may saturate a tanh, where one rounding halves a slope.
    for module in twin.policy.modules():
        if type(module) is nn.Linear:
            module.reset_parameters()
        elif isinstance(log_std := getattr(module, "log_std", None), Tensor):
            log_std.fill_(-3 if twin.use_sde else -0.5)  # gSDE adds up a noise from each unit
    for optimizer in watch.optimizers:
        optimizer.state = defaultdict(dict)
        # With a tiny `eps`, a gradient that is mere rounding moves its weight as far as any other.
        optimizer.param_groups[0]["eps"] = 1e-3
    twin.policy.set_training_mode(False)
    if twin.use_sde:
        twin.policy.reset_noise(2 * _ROWS)


def _draw(space: Any, count: int) -> Any:
    """Return a batch of values in a space. A Box's are about 1 in size, whatever its bounds."""
    if isinstance(space, spaces.Dict):
        return {key: _draw(part, count) for key, part in space.items()}
    if is_image_space(space):
        return np.random.randint(256, size=(count, *space.shape), dtype=np.uint8)
    if isinstance(space, spaces.Box):
        low, high = np.minimum(space.low, 1.0), np.maximum(space.high, -1.0)
        # A network may take a logarithm or an index of them, so none is negative if it need not be.
        return abs(np.random.randn(count, *space.shape)).clip(low, high).astype(space.dtype)
    space.seed(np.random.randint(1000))
    return np.array([space.sample() for _ in range(count)])


@torch.no_grad()
def _stock_step(twin: Any, obs: Any, masks: dict[str, np.ndarray]) -> tuple[Tensor, ...]:
    return twin.policy(obs_as_tensor(obs, twin.device), **masks)


def _rollout(twin: Any, obs: Any, masks: dict[str, np.ndarray]) -> Any:
    """Fill SB3's own kind of buffer with one step, as taken by a somewhat different policy."""
    bases = type(twin.rollout_buffer).__mro__
    kind = next(each for each in bases if each.__module__.startswith(("stable_", "sb3_contrib")))
    rows = twin.n_envs
    buffer = kind(1, twin.policy.observation_space, twin.action_space, "cpu", n_envs=rows)
    actions, *outputs = _stock_step(twin, obs, masks)
    values, log_probs = (x + 0.3 * torch.randn(x.shape) for x in outputs)  # some get clipped
    ended = np.zeros(rows, bool)
    buffer.add(obs, actions.numpy(), np.random.randn(rows), ended, values, log_probs, **masks)
    buffer.compute_returns_and_advantage(values, ended)
    return buffer


def _replay(twin: Any) -> SimpleNamespace:
    """Return a stand-in for a replay buffer, which makes up each sample."""

    def sample(size: int, env: None = None) -> ReplayBufferSamples:
        space = twin.policy.observation_space
        obs, next_obs = (obs_as_tensor(_draw(space, size), twin.device) for _ in range(2))
        actions = torch.as_tensor(_draw(twin.action_space, size)).reshape(size, -1)
        if isinstance(twin.action_space, spaces.Box):
            actions = 2 * torch.rand(actions.shape) - 1
        dones = torch.arange(size)[:, None] % 4 == 0
        return ReplayBufferSamples(obs, actions, next_obs, dones.float(), torch.randn(size, 1))  # type: ignore[arg-type]

    return SimpleNamespace(sample=sample)
