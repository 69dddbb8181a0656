"""The off-policy models train, with SB3's options and with their own."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    EvalCallback,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from envtools import make_atari
from envtools.sb3 import DQN, QRDQN, SAC, TD3, TQC
from tests.sb3.off_helpers import build, painted, rows, run_of, scripted, weights, windows

FRAMES = {"frame_stack": 4, "compress": True}


def assert_trains(model, steps=16):
    before = weights(model)
    model.learn(steps)
    assert weights(model).isfinite().all()
    assert not torch.equal(weights(model), before)


@pytest.mark.filterwarnings("error::UserWarning")  # a discount that broadcasts only warns
@pytest.mark.parametrize("kind", ["vector env", "normalised dict", "frames"])
@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3, TQC, QRDQN])
def test_n_step_training(algorithm, kind):
    box, options = algorithm not in (DQN, QRDQN), {}
    if kind == "vector env":
        env = gym.vector.SyncVectorEnv([lambda: scripted(5, box=box)] * 2)
    elif kind == "frames":
        env = VecFrameStack(DummyVecEnv([lambda: painted(box=box)] * 2), 4)
        options = {"replay_buffer_kwargs": FRAMES}
    else:
        env = DummyVecEnv([lambda: scripted(5, box=box, as_dict=True)] * 2)
        env = VecNormalize(env, norm_obs_keys=["x"])
    model = build(env, algorithm, n_steps=3, learning_starts=10, **options)
    assert_trains(model)
    assert model.replay_buffer.sample(200).discounts.min() == 0.125


@pytest.mark.parametrize(
    ("options", "channels"), [({"frame_stack": 4}, 1), (FRAMES, 1), ({"compress": True}, 3)]
)
def test_shared_and_compressed_frames_sample_as_sb3s_whole_ones(options, channels):
    def collect(algorithm, **more):
        venv = DummyVecEnv([lambda: painted(channels, endings=["truncated", "terminated"])] * 2)
        model = build(VecFrameStack(venv, 4), algorithm, n_steps=3, buffer_size=24, **more)
        return rows(model.learn(40).replay_buffer.sample(400))

    assert collect(DQN, replay_buffer_kwargs=options) == collect(sb3.DQN)


def test_atari():
    pytest.importorskip("ale_py")
    envs = make_atari("pong", 2)
    options = {"replay_buffer_kwargs": FRAMES, "prioritized": True, "n_steps": 3}
    model = build(envs, learning_starts=20, **options)
    assert_trains(model, 24)
    batch = model.replay_buffer.sample(64)
    one_step = batch.discounts[:, 0] == 0.5
    assert batch.observations.shape == (64, 4, 84, 84)
    assert one_step.any()
    assert torch.equal(batch.observations[one_step, 1:], batch.next_observations[one_step, :3])
    envs.close()


@pytest.mark.parametrize("algorithm", [SAC, TQC])
def test_gsde(algorithm):
    options = {"use_sde": True, "sde_sample_freq": 2, "n_steps": 3, "learning_starts": 10}
    assert_trains(build(scripted(5, box=True), algorithm, **options))


def test_noisy_actions_are_stored_as_sb3_stores_them():
    def collect(algorithm, **path):
        noise = NormalActionNoise(np.zeros(1), np.full(1, 0.3))
        venv = DummyVecEnv([lambda: scripted(5, box=True)] * 2)
        options = {"action_noise": noise, "learning_starts": 4, "gradient_steps": 0}
        model = build(venv, algorithm, n_steps=3, **options, **path).learn(20)
        return rows(model.replay_buffer.sample(500))

    stock = collect(sb3.TD3)
    assert collect(TD3, direct=False) == stock
    np.testing.assert_allclose(collect(TD3), stock, atol=1e-6)


def test_the_seed_fixes_the_run():
    def train(seed):
        return weights(build(scripted(5), n_steps=3, learning_starts=4, seed=seed).learn(12))

    assert torch.equal(train(1), train(1))
    assert not torch.equal(train(1), train(2))


@pytest.mark.parametrize(("ending", "value"), [("truncated", 2.0), ("terminated", 1.25)])
def test_the_critic_bootstraps_at_a_time_limit(ending, value):
    env = gym.wrappers.TransformObservation(scripted(2, endings=ending), np.zeros_like, None)
    options = {"target_update_interval": 10, "learning_rate": 0.02, "batch_size": 128}
    model = build(env, n_steps=3, learning_starts=40, exploration_final_eps=1, **options)
    q = model.learn(240).q_net(torch.zeros(1, 2))
    assert q.mean().item() == pytest.approx(value, abs=0.1)


def test_priorities_weight_the_loss_and_become_the_td_errors():
    env = scripted(5, endings=["truncated", "terminated"], rewards=lambda e, s: s - e / 2)
    keywords = {"net_arch": [8], "optimizer_class": torch.optim.SGD}
    options = {"priority_alpha": 1.0, "priority_beta": 0.5, "max_grad_norm": 1e9}
    model = build(env, n_steps=3, prioritized=True, policy_kwargs=keywords, **options).learn(12)
    model._current_progress_remaining = 0.5
    replay, priority = model.replay_buffer.replay, np.arange(1.0, 13)
    replay.update_priorities(np.arange(12), priority)
    q_net = copy.deepcopy(model.q_net)
    batch = copy.deepcopy(replay).sample(16, beta=0.75)
    assert np.ptp(batch.weight) > 0.1

    model.train(1, 16)

    following = model.q_net_target(torch.tensor(batch.next_obs)).detach().max(dim=1).values
    target = torch.tensor(batch.reward) + torch.tensor(batch.discount) * following
    taken = q_net(torch.tensor(batch.obs)).gather(1, torch.tensor(batch.action))[:, 0]
    losses = torch.nn.functional.smooth_l1_loss(taken, target, reduction="none")
    (losses * torch.tensor(batch.weight)).mean().backward()
    for got, expected in zip(model.q_net.parameters(), q_net.parameters(), strict=True):
        torch.testing.assert_close(got.grad, expected.grad)
    priority[batch.index] = (target - taken).abs().detach().numpy()
    after = replay.sample(2000, beta=1.0)
    product = after.weight * priority[after.index]  # a weight is inverse to its priority
    np.testing.assert_allclose(product, product[0], rtol=1e-3)


def test_the_logged_loss_is_the_mean_over_prioritized_gradient_steps():
    def losses(*counts):
        model = build(scripted(5), prioritized=True, learning_rate=0.1).learn(12)
        logged = model.logger.name_to_value
        return [model.train(count, 8) or logged["train/loss"] for count in counts]

    assert losses(3) == pytest.approx([np.mean(losses(1, 1, 1))])


def test_evaluation_checkpoints_and_early_stopping(tmp_path):
    stop = StopTrainingOnRewardThreshold(4)
    evaluate = EvalCallback(Monitor(scripted(5)), stop, n_eval_episodes=1, eval_freq=9, verbose=0)
    checkpoint = CheckpointCallback(7, tmp_path, "run", save_replay_buffer=True)
    model = build(scripted(), n_steps=3, prioritized=True, learning_starts=2)
    model.learn(99, [evaluate, checkpoint])
    assert (evaluate.best_mean_reward, model.num_timesteps) == (5, 9)
    assert windows(model) == run_of(0, 0, 9)
    loaded = DQN.load(tmp_path / "run_7_steps.zip", scripted())
    loaded.load_replay_buffer(tmp_path / "run_replay_buffer_7_steps.pkl")
    assert windows(loaded) == run_of(0, 0, 6)
    assert_trains(loaded)


def test_progress_bar_and_logs(capsys):
    pytest.importorskip("rich")
    pytest.importorskip("tqdm")
    model = build(scripted(3), n_steps=3, learning_starts=2, verbose=1)
    model.learn(13, log_interval=1, progress_bar=True)
    printed = "".join(capsys.readouterr())
    assert all(text in printed for text in ("13/13", "ep_rew_mean", "loss"))


def test_her_trains_with_one_step(tmp_path):
    env = BitFlippingEnv(3, max_steps=3)
    model = build(env, replay_buffer_class=sb3.HerReplayBuffer, learning_starts=8)
    assert_trains(model)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = DQN.load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "replay", truncate_last_traj=False)
    assert type(loaded.replay_buffer) is sb3.HerReplayBuffer
    assert loaded.replay_buffer.size() == 16
    plain = build(env, learning_starts=8)
    plain.load_replay_buffer(tmp_path / "replay")
    assert type(plain.replay_buffer) is sb3.HerReplayBuffer
    assert_trains(plain)
    with pytest.raises(TypeError, match="HerReplayBuffer"):
        model.prefill([])


def test_her_is_refused_with_priorities():
    with pytest.raises(ValueError, match=r"prioritized=True.*HerReplayBuffer"):
        build(BitFlippingEnv(3), replay_buffer_class=sb3.HerReplayBuffer, prioritized=True)
