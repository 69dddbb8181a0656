"""What 0.2.0 saved opens, though its pickles name private modules."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from envtools import EpisodeScore, sb3
from envtools.parallel import WorkerError

SAVED = Path(__file__).with_name("saved")
# The sum of the sizes of each model's weights, as 0.2.0 had them when it saved the model.
WEIGHTS = {
    "A2C": 21.299288,
    "CrossQ": 42.870751,
    "DDPG": 22.031329,
    "DQN": 13.727685,
    "MaskablePPO": 21.180641,
    "MaskableRecurrentPPO": 101.054205,
    "PPO": 21.180641,
    "QRDQN": 34.573059,
    "RecurrentPPO": 101.054205,
    "SAC": 33.691975,
    "TD3": 36.153739,
    "TQC": 55.698457,
    "TRPO": 22.524395,
}
needs_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="SB3 pickled NumPy 2's arrays")


class AllLegal(gym.Wrapper):
    def action_masks(self):
        return np.ones(2, bool)


def weights(policy):
    return sum(weight.detach().double().abs().sum().item() for weight in policy.parameters())


@needs_numpy_2
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_model_of_each_class_opens_and_trains_on(name):
    is_continuous = name in ("CrossQ", "DDPG", "SAC", "TD3", "TQC")
    env = gym.make("Pendulum-v1") if is_continuous else AllLegal(gym.make("CartPole-v1"))
    model = getattr(sb3, name).load(SAVED / f"sb3_{name}-0.2.0.zip", env, device="cpu")
    assert weights(model.policy) == pytest.approx(WEIGHTS[name])
    model.learn(16, reset_num_timesteps=False)
    assert model.num_timesteps == 32
    assert weights(model.policy) != pytest.approx(WEIGHTS[name])


@needs_numpy_2
def test_the_masked_recurrent_policy_is_todays_class():
    kind = sb3.MaskableRecurrentPPO.policy_aliases["MlpLstmPolicy"]
    model = sb3.MaskableRecurrentPPO.load(SAVED / "sb3_MaskableRecurrentPPO-0.2.0.zip")
    assert type(model.policy) is kind


@needs_numpy_2
@pytest.mark.parametrize(("name", "obs_sum"), [("DQN", 14.385037), ("QRDQN", 14.883347)])
def test_a_models_replay_buffer_opens_and_takes_more_steps(name, obs_sum):
    model = getattr(sb3, name).load(SAVED / f"sb3_{name}-0.2.0.zip", gym.make("CartPole-v1"))
    model.load_replay_buffer(SAVED / f"sb3_{name}_replay-0.2.0.pkl")
    assert model.replay_buffer.size() == 16
    assert np.abs(model.replay_buffer.observations).sum() == pytest.approx(obs_sum)
    model.learn(8, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 24


def test_scores_errors_and_named_tuples_open():
    saved = pickle.loads((SAVED / "private_names-0.2.0.pickle").read_bytes())
    assert type(saved["score"]) is EpisodeScore
    assert saved["score"] == (1, 2.5, 3)
    assert type(saved["error"]) is WorkerError
    assert (str(saved["error"]), saved["error"].rank) == ("actor 3 raised", 3)
    for batch in (saved["batch"], saved["replay"].sample(16)):
        np.testing.assert_array_equal(batch.obs.x, batch.reward - 1)
        np.testing.assert_array_equal(batch.next_obs.y, -batch.reward)
