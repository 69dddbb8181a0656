"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, *args):
    done = subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def score(output):
    return float(re.search(r"Mean score of \d+ episodes: (\S+)", output.stdout)[1])


def test_quickstart_needs_no_extra(tmp_path):
    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'ale_py', 'lz4', 'gym']))"
    script = f"{hide}; import runpy; runpy.run_path({str(EXAMPLES / 'quickstart.py')!r})"
    counts = re.search(r"(\d+) steps gave (\d+)", run(tmp_path, "-c", script).stdout)
    assert counts[1] == counts[2]


def test_a2c_learns_cartpole_and_saves(tmp_path):
    output = run(tmp_path, EXAMPLES / "a2c.py", "--steps", "60000", "--seed", "1")
    assert score(output) > 100  # random play scores about 22
    assert "score=" in output.stderr
    assert torch.load(tmp_path / "a2c.pt")


def test_a2c_takes_continuous_actions(tmp_path):
    output = run(tmp_path, EXAMPLES / "a2c.py", "--env", "Pendulum-v1", "--steps", "2000")
    assert -2000 < score(output) < 0
    assert torch.load(tmp_path / "a2c.pt")["log_std"].abs().sum() > 0


def test_dqn_learns_cartpole_and_saves(tmp_path):
    assert score(run(tmp_path, EXAMPLES / "dqn.py", "--steps", "20000")) > 100
    assert torch.load(tmp_path / "dqn.pt")


def test_sb3_ppo_learns_on_a_native_vector_env(tmp_path):
    output = run(tmp_path, EXAMPLES / "sb3_ppo.py", "--steps", "12000")
    assert "Chunk(shape=(128, 8)" in output.stdout
    assert score(output) > 100


def test_sb3_atari_dqn_trains_and_saves(tmp_path):
    assert "len=96" in run(tmp_path, EXAMPLES / "sb3_atari_dqn.py", "--steps", "96").stdout
    assert (tmp_path / "dqn_atari.zip").exists()


def test_a2c_trains_a_cnn_on_atari(tmp_path):
    arguments = "--env", "ALE/Breakout-v5", "--steps", "800", "--curve", "curve.csv"
    assert 0 <= score(run(tmp_path, EXAMPLES / "a2c.py", *arguments)) < 10
    assert torch.load(tmp_path / "a2c.pt")["cnn.0.weight"].shape == (16, 4, 8, 8)
    assert (tmp_path / "curve.csv").read_text().startswith("step,score")


def test_variable_length_runs_as_compare_predicts(tmp_path):
    for source in ([], ["--env", "CartPole-v1"]):
        output = run(tmp_path, EXAMPLES / "variable_length.py", "--episodes", "500", *source).stdout
        shares = re.findall(r"[\d.]+%", output)
        assert len(shares) == 10 and shares[:5] == shares[5:]
        assert len(set(re.findall(r"(\d+) steps at", output))) == 1


def test_recurrent_a2c_trains_with_and_without_memory(tmp_path):
    recurrent = score(run(tmp_path, EXAMPLES / "recurrent_a2c.py", "--steps", "20000"))
    plain = run(tmp_path, EXAMPLES / "recurrent_a2c.py", "--steps", "2000", "--feed-forward")
    assert recurrent > 25 and 8 < score(plain) < 80  # random play scores about 22


def test_offline_learns_more_than_the_policy_that_it_recorded(tmp_path):
    output = run(tmp_path, EXAMPLES / "offline.py", "--steps", "50000", "--updates", "1500")
    assert score(output) > 2 * float(re.search(r"at a score of (\S+)", output.stdout)[1])
