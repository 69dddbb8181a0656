"""`to_vec_env` on real Atari games."""

import numpy as np
import pytest

from envtools import make_atari
from envtools.sb3 import to_vec_env
from tests.sb3.on_helpers import NEXT, SAME

AtariVectorEnv = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
SMALL = {"img_height": 16, "img_width": 16, "num_threads": 1}


def test_both_modes_of_bare_ale_give_the_same_steps_from_a_large_seed():
    runs = []
    for mode in (NEXT, SAME):
        games = AtariVectorEnv(
            "breakout", 2, autoreset_mode=mode, max_num_frames_per_episode=80, **SMALL
        )
        venv = to_vec_env(games)
        venv.seed(2**32 - 3)
        run, ends = [venv.reset()], 0
        for t in range(40):
            obs, rewards, dones, infos = venv.step(np.array([t % 4, 1]))
            assert rewards.dtype == np.float32
            run += [obs, rewards, dones]
            for lane in dones.nonzero()[0]:
                final, ends = infos[lane]["terminal_observation"], ends + 1
                assert infos[lane]["TimeLimit.truncated"]
                assert final[0].any() and not obs[lane, 0].any()  # a new stack is zero-padded
                run += [final, infos[lane]["episode"]["l"]]
        assert ends >= 4
        with pytest.raises(ValueError, match="action must lie in"):
            venv.step(np.array([4, 0]))
        venv.close()
        runs.append(run)
    np.testing.assert_equal(*runs)


def test_make_atari_reports_whole_games_with_unclipped_scores():
    venv = to_vec_env(make_atari("space_invaders", 1, life_loss=True, **SMALL))
    venv.seed(2**32 - 3)
    venv.reset()
    steps = lives = raw = clipped = 0
    info = {}
    while "episode" not in info and steps < 3000:
        _, rewards, dones, (info,) = venv.step(np.array([4]))
        steps, lives = steps + 1, lives + dones[0]
        raw, clipped = raw + info["raw_reward"], clipped + rewards[0]
    venv.close()
    assert lives == 3 and raw > clipped > 0
    assert (info["episode"]["r"], info["episode"]["l"]) == (raw, steps)
