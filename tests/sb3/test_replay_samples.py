"""`NStepReplayBuffer` against SB3's own buffers, and inside stock models."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from envtools.sb3 import NStepReplayBuffer
from tests.sb3.off_helpers import BOX, build, rows, run_of, scripted, windows

VECTOR, CHOICE = spaces.Box(-1, 1, (3,), np.float32), spaces.Discrete(4)
IMAGE = spaces.Box(0, 255, (2, 4, 3), np.uint8)
SPACES = {
    "vector": (VECTOR, CHOICE),
    "float64": (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3), np.float64)),
    "image": (IMAGE, BOX),
    "discrete": (spaces.Discrete(50), CHOICE),
    "multi-discrete": (spaces.MultiDiscrete([5, 9]), spaces.MultiDiscrete([3, 4])),
    "multi-binary": (spaces.MultiBinary([2, 3]), spaces.MultiBinary(3)),
    "dict": (spaces.Dict(a=VECTOR, b=CHOICE, c=IMAGE), BOX),
}
OPTIONS = {"replay_buffer_class": NStepReplayBuffer}
OPTIONS["replay_buffer_kwargs"] = {"n_steps": 3, "gamma": 0.5}


def draw(space, count):
    items = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Dict):
        return {key: np.array([item[key] for item in items]) for key in space}
    return np.array(items)


def filled(kind, envs, n, **options):
    """Ours and SB3's, after the same 11 steps of each env, of which they have room for 8."""
    obs_space, action_space = SPACES[kind]
    obs_space.seed(0), action_space.seed(0), np.random.seed(0)
    rng = np.random.default_rng(0)
    args = (8 * envs, obs_space, action_space, "cpu", envs)
    ours = NStepReplayBuffer(*args, gamma=0.5, n_steps=n, **options)
    if n > 1:
        stock = buffers.NStepReplayBuffer(*args, gamma=0.5, n_steps=n, **options)
    else:
        stock = (buffers.DictReplayBuffer if kind == "dict" else buffers.ReplayBuffer)(
            *args, **options
        )
    obs = draw(obs_space, envs)
    for _ in range(11):
        after, fresh = draw(obs_space, envs), draw(obs_space, envs)
        done = rng.random(envs) < 0.3
        infos = [{"TimeLimit.truncated": bool(d and rng.random() < 0.5)} for d in done]
        step = obs, after, draw(action_space, envs), rng.integers(-8, 8, envs), done, infos
        ours.add(*copy.deepcopy(step))
        stock.add(*copy.deepcopy(step))
        assert (ours.size(), ours.full) == (stock.size(), stock.full)
        obs = after
        for key in obs if kind == "dict" else [...]:
            obs[key][done] = fresh[key][done]
    return ours, stock


def layout(field):
    if isinstance(field, dict):
        return {key: layout(x) for key, x in field.items()}
    return field.shape, field.dtype


def assert_same(ours, stock, env=None):
    got, expected = ours.sample(3000, env), stock.sample(3000, env)
    if expected.discounts is None:
        expected = expected._replace(discounts=torch.full((3000, 1), 0.5))
    assert type(got) is type(expected)
    assert list(map(layout, got)) == list(map(layout, expected))
    np.testing.assert_allclose(rows(got), rows(expected), atol=1e-6)


@pytest.mark.parametrize("envs", [1, 3, 17])
@pytest.mark.parametrize(
    ("kind", "n"), [(kind, n) for kind in SPACES for n in (1, 3) if (kind, n) != ("dict", 3)]
)
def test_samples_equal_sb3s(kind, n, envs):
    assert_same(*filled(kind, envs, n))


@pytest.mark.parametrize("envs", [2, 17])
def test_time_limits_can_count_as_terminations(envs):
    assert_same(*filled("vector", envs, 1, handle_timeout_termination=False))


@pytest.mark.parametrize("envs", [2, 17])
@pytest.mark.parametrize("norm_reward", [True, False])
def test_each_reward_is_scaled_and_clipped_before_the_sum(envs, norm_reward):
    env = scripted()
    env.observation_space = VECTOR
    env = VecNormalize(DummyVecEnv([lambda: env]), clip_reward=1.5, norm_reward=norm_reward)
    env.ret_rms.var, env.obs_rms.mean[:] = 9.0, 0.5
    assert_same(*filled("vector", envs, 3), env)


@pytest.mark.parametrize("envs", [2, 17])
@pytest.mark.parametrize("how", ["jump", "cut"])
def test_a_reset_ends_only_the_windows_that_it_should(envs, how):
    buffer = NStepReplayBuffer(200, spaces.Discrete(9), CHOICE, "cpu", envs, gamma=0.5, n_steps=3)
    zeros, infos = np.zeros(envs, int), [{}] * envs
    buffer.add(zeros, zeros + 1, zeros, zeros + 1, zeros, infos)
    obs = zeros + 1
    if how == "jump":
        obs[0] = 5
    else:
        buffer._cut()
    buffer.add(obs, obs + 1, zeros, zeros + 1, zeros, infos)
    found = {(row[0], row[2], row[4]) for row in rows(buffer.sample(1000))}
    assert found == {(0, 1, 1), (1, 2, 1)} | ({(5, 6, 1), (0, 2, 1.5)} if how == "jump" else set())


def test_a_single_step_needs_no_batch_axis():
    ours = NStepReplayBuffer(4, VECTOR, CHOICE, "cpu", gamma=0.5, n_steps=1)
    stock = buffers.ReplayBuffer(4, VECTOR, CHOICE, "cpu")
    for buffer in (ours, stock):
        buffer.add(np.zeros(3), np.ones(3), np.array(2), 7.0, True, [{}])
    assert_same(ours, stock)
    with pytest.raises(ValueError, match=r"obs must have shape \(1, 3\)"):
        ours.add(np.zeros(()), np.ones(3), np.array(2), 7.0, True, [{}])


def test_reset_empties_the_buffer():
    ours, _ = filled("vector", 2, 3)
    ours.reset()
    assert (ours.size(), ours.pos, ours.full) == (0, 0, False)
    with pytest.raises(ValueError, match="empty"):
        ours.sample(1)


@pytest.mark.parametrize("keywords", [{"gamma": 0.5}, {"n_steps": 3}])
def test_gamma_and_n_steps_have_no_default(keywords):
    with pytest.raises(TypeError, match="n_steps and gamma"):
        build(scripted(), sb3.DQN, **OPTIONS | {"replay_buffer_kwargs": keywords})


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.parametrize(("algorithm", "as_dict"), [(sb3.DQN, False), (sb3.SAC, True)])
def test_stock_models_train_on_it_and_it_sees_their_resets(algorithm, as_dict, saving):
    env = scripted(box=algorithm is sb3.SAC, as_dict=as_dict)
    model = build(env, algorithm, learning_starts=2, optimize_memory_usage=saving, **OPTIONS)
    model.learn(5).learn(4)
    assert model._n_updates == 5
    assert windows(model) == run_of(0, 0, 5) | run_of(1, 0, 4)
