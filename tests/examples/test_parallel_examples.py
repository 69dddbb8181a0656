"""The A3C and IMPALA examples, run as a user runs them."""

import contextlib
import subprocess
import sys

import psutil
import pytest
import torch

from examples import a3c
from tests.vector import helpers as h


@contextlib.contextmanager
def example(folder, name, arguments):
    with subprocess.Popen(
        [sys.executable, h.ROOT / "examples" / name, *arguments.split()],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **h.ON_ITS_OWN,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a3c_takes_exactly_its_steps_and_saves(tmp_path):
    with example(tmp_path, "a3c.py", "--workers 2 --steps 1001") as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    assert "Took 1001 steps" in out
    assert torch.load(tmp_path / "a3c.pt")


@pytest.mark.parametrize("event", ["failure", "ctrl-c"])
def test_a3c_saves_when_it_is_cut_short(event, tmp_path):
    curve = tmp_path / "curve.csv"
    with example(tmp_path, "a3c.py", "--workers 1 --steps 999999999 --curve curve.csv") as process:
        h.wait_until(lambda: curve.exists() and curve.read_text().count("\n") > 2, 200)
        family = h.children(process.pid)
        if event == "failure":
            (worker,) = (p for p in family if "_run_workers" in str(psutil.Process(p).cmdline()))
            h.kill(worker)
        else:
            h.press_ctrl_c(process.pid)
        _, err = process.communicate(timeout=60)
    assert process.returncode != 0 and not any(map(h.running, family))
    assert (f"worker 0 {h.KILLED}" if event == "failure" else "KeyboardInterrupt") in err
    torch.manual_seed(0)
    untrained = a3c.Agent("CartPole-v1").actor[0].weight
    assert not torch.equal(torch.load(tmp_path / "a3c.pt")["actor.0.weight"], untrained)


def test_impala_runs_and_saves(tmp_path):
    with example(tmp_path, "impala.py", "--actors 1 --steps 5000 --compress") as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    assert float(out.split()[-1]) > 10 and "replacing" not in err
    assert torch.load(tmp_path / "impala.pt")
