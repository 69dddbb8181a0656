"""The examples run, and A2C learns. `conformance/test_examples.py` trains the others."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import envtools

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, *args):
    done = subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def main(tmp_path, monkeypatch, capsys):
    """Run an example's command line in this process, which has imported torch already."""

    def call(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield call
    torch.set_num_threads(threads)


def score(output):
    return float(re.search(r"Mean score of \d+ episodes: (\S+)", output)[1])


def run_without_extras(folder, name):
    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'ale_py', 'lz4', 'gym']))"
    start = f"import runpy; runpy.run_path({str(EXAMPLES / name)!r}, run_name='__main__')"
    return run(folder, "-c", f"{hide}; {start}").stdout


def test_quickstart_needs_no_extra(tmp_path):
    counts = re.search(r"(\d+) steps gave (\d+)", run_without_extras(tmp_path, "quickstart.py"))
    assert counts[1] == counts[2]


def test_the_demo_learns_and_passes_its_checks_with_no_extra(tmp_path):
    output = run_without_extras(tmp_path, "demo.py")
    assert int(re.search(r"steps  score +(\d+)", output)[1]) < 30 and score(output) > 400


def test_pong_trains_resumes_and_films_the_game_that_it_plays(main, tmp_path):
    main("pong", "--steps 512 --games 1")
    with pytest.raises(SystemExit):  # rather than write over the model
        main("pong", "--steps 512 --games 1")
    first = torch.load(tmp_path / "pong.pt")
    output = main("pong", "--steps 1024 --games 1 --resume --gif pong.gif")
    second = torch.load(tmp_path / "pong.pt")
    assert -21 <= float(output.split()[-1]) < -15
    assert second["collector"]["steps"] == 1024
    assert second["adam"]["state"][0]["step"] == 2 * first["adam"]["state"][0]["step"]
    with Image.open(tmp_path / "pong.gif") as film:
        assert film.size == (160, 210) and film.n_frames > 500


def test_a2c_learns_cartpole_and_saves(tmp_path):
    output = run(tmp_path, EXAMPLES / "a2c.py", "--steps", "60000", "--seed", "1")
    assert score(output.stdout) > 100  # random play scores about 22
    assert "score=" in output.stderr
    assert torch.load(tmp_path / "a2c.pt")


def test_a2c_takes_continuous_actions(main, tmp_path):
    assert -2000 < score(main("a2c", "--env Pendulum-v1 --steps 2000")) < 0
    assert torch.load(tmp_path / "a2c.pt")["log_std"].abs().sum() > 0


def test_dqn_trains_and_saves(main, tmp_path):
    assert score(main("dqn", "--steps 2000")) > 5
    assert torch.load(tmp_path / "dqn.pt")


def test_sb3_ppo_trains_on_a_native_vector_env(main):
    output = main("sb3_ppo", "--steps 1024")
    assert "Chunk(shape=(128, 8)" in output and score(output) > 5


def test_sb3_atari_dqn_trains_and_saves(main, tmp_path):
    assert "len=96" in main("sb3_atari_dqn", "--steps 96")
    assert (tmp_path / "dqn_atari.zip").exists()


def test_a2c_trains_a_cnn_on_atari(main, tmp_path, monkeypatch):
    evaluate = envtools.evaluate  # one whole game is enough
    monkeypatch.setattr(envtools, "evaluate", lambda *a, **k: evaluate(*a, **k | {"episodes": 1}))
    assert 0 <= score(main("a2c", "--env ALE/Breakout-v5 --steps 800 --curve curve.csv")) < 10
    assert torch.load(tmp_path / "a2c.pt")["cnn.0.weight"].shape == (16, 4, 8, 8)
    assert (tmp_path / "curve.csv").read_text().startswith("step,score")


@pytest.mark.parametrize("source", ["", "--env CartPole-v1"])
def test_variable_length_runs_as_compare_predicts(main, source):
    output = main("variable_length", f"--episodes 500 {source}")
    shares = re.findall(r"[\d.]+%", output)
    assert len(shares) == 10 and shares[:5] == shares[5:]
    assert len(set(re.findall(r"(\d+) steps at", output))) == 1


@pytest.mark.parametrize("network", ["", "--feed-forward"])
def test_recurrent_a2c_trains_with_and_without_memory(main, network):
    assert 8 < score(main("recurrent_a2c", f"--steps 2000 {network}")) < 80


def test_offline_records_and_trains(main):
    output = main("offline", "--steps 2000 --updates 20")
    assert "Recorded 2000 steps" in output and score(output) > 5


@pytest.mark.parametrize("goals", ["", "--no-hindsight"])
def test_hindsight_trains_with_and_without_new_goals(main, goals):
    assert 0 <= score(main("hindsight", f"--steps 400 {goals}")) < 0.5
