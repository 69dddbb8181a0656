"""`predict` takes what stock's takes, and gives what it gives."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from tests.sb3.direct.helpers import BOX, both, make
from tests.sb3.on_helpers import MIXED, VECTOR

IMAGE = spaces.Box(0, 255, (5, 6, 3), np.uint8)


def forms(space):
    """Observations, single and batched, as an env or a user may give them."""
    space.seed(0)
    drawn = [space.sample() for _ in range(3)]
    if isinstance(space, spaces.Dict):
        return [drawn[0], {key: np.array([each[key] for each in drawn]) for key in space}]
    batch = np.array(drawn)
    if space is IMAGE:
        return [batch[0], batch, batch.transpose(0, 3, 1, 2)]
    return [drawn[0], batch, batch[:1], batch[::-1], batch[0].tolist()]


@pytest.mark.parametrize(
    ("name", "obs", "action", "options"),
    [
        ("PPO", VECTOR, BOX, {}),
        ("PPO", MIXED, spaces.MultiDiscrete([3, 2]), {}),
        ("PPO", VECTOR, BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("A2C", spaces.Discrete(4), spaces.Box(-1, 1, (2, 2), np.float64), {}),
        ("A2C", spaces.Box(0, 9, (2,), np.uint8), None, {}),
        ("A2C", IMAGE, None, {}),
        ("DQN", MIXED, None, {}),
        ("QRDQN", spaces.MultiBinary(3), None, {}),
        ("SAC", spaces.MultiDiscrete([2, 3]), BOX, {}),
        ("TD3", spaces.Box(-1, 1, (2, 3), np.float64), BOX, {}),
    ],
)
def test_it_gives_stocks_actions(name, obs, action, options):
    results = []
    for kind in both(name):
        model = make(kind, obs, action, **options)
        model.exploration_rate = 0.5
        given = forms(obs)
        if name == "QRDQN":
            given.pop()  # stock cannot explore on a list
        found = [model.predict(x, "state", None, d) for x in given for d in (True, False, False)]
        assert all(isinstance(x, np.ndarray) and state == "state" for x, state in found)
        assert not model.policy.training
        results.append([x for x, _ in found])
        assert kind is both(name)[1] or model.update_path().direct
    torch.testing.assert_close(*results)


def test_it_takes_masks_by_name_and_by_position():
    model = make("MaskablePPO")
    obs = np.zeros((3, *VECTOR.shape), np.float32)
    assert model.predict(obs, action_masks=np.eye(3, dtype=bool))[0].tolist() == [0, 1, 2]
    assert model.predict(obs[0], None, None, True, [0, 0, 1])[0] == 2
    with pytest.raises(TypeError, match="action_masks"):
        make("PPO").predict(obs, action_masks=np.eye(3, dtype=bool))


@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")
@pytest.mark.parametrize("obs", [np.zeros(9), (VECTOR.sample(), {}), {"a": 1}, None])
def test_a_wrong_observation_gets_stocks_error(obs):
    errors = []
    for kind in both("PPO"):
        with pytest.raises((ValueError, AssertionError)) as caught:
            make(kind).predict(obs)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_a_change_between_two_calls_counts():
    model = make("PPO", action=BOX)
    obs = VECTOR.sample()
    changes = [
        lambda: None,
        lambda: setattr(model.policy.action_net.bias, "data", torch.tensor([0.3, 1.0])),
        lambda: model.policy.mlp_extractor.policy_net.append(nn.Dropout().train()),
        lambda: model.policy.action_net.register_forward_hook(lambda m, x, y: y / 2),
    ]
    for change in changes:
        change()
        found, _ = model.predict(obs, deterministic=True)
        expected, _ = model.policy.predict(obs, deterministic=True)
        np.testing.assert_allclose(found, expected, atol=1e-6)
