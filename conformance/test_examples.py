"""The examples learn, when run as a user runs them. Random play scores about 22."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(folder, command):
    name, *arguments = command.split()
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def score(output):
    return float(re.search(r"Mean score of \d+ episodes: (\S+)", output)[1])


@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("dqn.py --steps 20000", 100),
        ("sb3_ppo.py --steps 12000", 100),
        ("recurrent_a2c.py --steps 20000", 25),
    ],
)
def test_it_learns_cartpole(command, least, tmp_path):
    assert score(run(tmp_path, command)) > least


def test_offline_learns_more_than_the_policy_that_it_recorded(tmp_path):
    output = run(tmp_path, "offline.py --steps 50000 --updates 1500")
    assert score(output) > 2 * float(re.search(r"at a score of (\S+)", output)[1])


def test_bit_flipping_is_learnt_with_hindsight_alone(tmp_path):
    assert score(run(tmp_path, "hindsight.py")) > 0.9
    assert score(run(tmp_path, "hindsight.py --no-hindsight")) < 0.05


def test_self_play_seldom_loses_to_a_random_player(tmp_path):
    assert float(re.search(r"lost (\S+)%", run(tmp_path, "self_play.py"))[1]) < 5
