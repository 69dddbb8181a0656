"""The checks pass right code, and catch and name wrong code."""

import ast
import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from envtools import NStepBuffer, Steps, returns
from envtools.testing import (
    _cases,
    _faults,
    check_gae,
    check_nstep,
    check_nstep_buffer,
    check_returns,
    reference,
)
from tests.testing import right, wrong, wrong_buffers, wrong_gae, wrong_returns
from tests.testing.test_check_replay import WRONG_REPLAYS

ROOT = Path(__file__).parents[2]
NAMES = {
    "time limit": "a time limit is treated as an ending",
    "terminal": "a bootstrap from a terminal state",
    "crosses": "the window crosses an episode's end",
    "long": "the window is one step too long",
    "short": "the window is one step too short",
    "gamma": "gamma where gamma**k belongs",
    "gamma**n": "gamma**n where gamma**k belongs",
    "power": "the power of gamma on the value is off by one",
    "reverse": "discounting in reverse",
    "both": "both flags at once are mishandled",
    "shifted": "the flags are shifted by a step",
    "end of the data": "the end of the data is treated as an ending",
    "wrong row": "the bootstrap takes the wrong row's value",
    "decay": "the trace does not decay by gamma * lam",
    "target": "the result is the target, not the advantage",
    "tail": "a dropped tail",
    "crash": "a crash on a short episode or window",
    "raises": "it raises an error",
    "lost": "a step never comes out",
    "in place": "an input is changed in place",
    "lanes": "lanes leak into each other",
    "twice": "a step is given out twice",
    "own value": "a time limit bootstraps from the step's own value",
    "zeroed": "the result is zeroed at a time limit",
    "normalised": "the result is normalised",
    "ignores n": "n is ignored",
    "ignores gamma": "gamma is ignored",
    "ignores lam": "lam is ignored",
    "last first": "the rows are in reverse order",
    "undiscounted": "the rewards are not discounted",
    "from the start": "the discount counts from row 0, not from each row",
    "first row": "the first row is skipped",
    "rewards": "the rewards are shifted by a step",
    "inverted": "the flags are inverted",
    "mixed": "a row's fields come from different steps",
}


def run(check, fn):
    if check == "buffer":
        return check_nstep_buffer(fn)
    if "returns" in check:
        return check_returns(fn, batched="batched" in check)
    return (check_gae if "gae" in check else check_nstep)(fn, batched="batched" in check)


def failure(check, fn):
    with pytest.raises(AssertionError) as caught:
        run(check, fn)
    return str(caught.value)


def our_nstep(reward, terminated, truncated, **rest):
    return returns.nstep(Steps(reward, terminated=terminated, truncated=truncated), **rest)


def our_gae(reward, terminated, truncated, **rest):
    return returns.gae(Steps(reward, terminated=terminated, truncated=truncated), **rest)[0]


def name(value):
    return getattr(value, "__name__", value if isinstance(value, str) else "")


@pytest.mark.parametrize(
    ("check", "fn"),
    [
        ("nstep", right.nstep_list),
        ("nstep", right.nstep_matrix),
        ("nstep", right.nstep_cumsum),
        ("nstep", right.nstep_tensors_with_grad),
        ("batched nstep", right.nstep_float32),
        ("batched nstep", our_nstep),
        ("gae", right.gae_from_the_next_row),
        ("gae", right.gae_matrix),
        ("batched gae", right.gae_float32),
        ("batched gae", right.gae_tensor_with_grad),
        ("batched gae", our_gae),
        ("returns", right.returns_as_sums),
        ("batched returns", right.returns_backwards),
        ("buffer", right.WaitsForTheEnd),
        ("buffer", right.OneAtATime),
        ("buffer", right.generator_of_tensors),
        ("buffer", wrong_buffers.Deque),
        ("buffer", NStepBuffer),
    ],
    ids=name,
)
def test_right_code_passes(check, fn):
    run(check, fn)


@pytest.mark.parametrize(("check", "fn", "faults"), wrong.WRONG, ids=name)
def test_wrong_code_is_caught_and_named(check, fn, faults):
    title = failure(check, fn).splitlines()[0].removeprefix(f"{fn.__name__} is wrong: ")
    expected = [NAMES[fault] for fault in faults] or ["the fault is not a known one"]
    assert sorted(title.removesuffix(".").split("; and ")) == sorted(expected)


def test_every_name_has_a_wrong_implementation():
    known = {x.name for x in vars(_faults).values() if isinstance(x, _faults.Fault)}
    known -= {NAMES[fault] for *_, faults in wrong.WRONG for fault in faults}
    for name in known:
        assert any(part in name for _, parts in WRONG_REPLAYS for part in parts), name


@pytest.mark.parametrize("estimator", ["returns", "nstep", "gae"])
def test_the_imitation_without_slips_is_the_reference(estimator):
    for case in _cases.one_lane(estimator, seed=1):
        np.testing.assert_allclose(_faults.imitate(case, ()), case.expected, atol=1e-9)


@pytest.mark.parametrize(
    ("check", "fn", "rows", "flags", "n"),
    [
        ("nstep", wrong_returns.nstep_done, 1, 1, 1),
        ("nstep", wrong_returns.nstep_ignores_truncated, 2, 1, 2),
        ("nstep", wrong_returns.nstep_inclusive_range, 2, 0, 1),
        ("nstep", wrong_returns.nstep_truncated_wins, 1, 2, 1),
        ("nstep", wrong_returns.nstep_masks_only_the_next_reward, 3, 1, 3),
        ("gae", wrong_gae.gae_one_mask, 2, 1, None),
    ],
    ids=name,
)
def test_the_input_shown_fails_as_shown_and_is_smallest(check, fn, rows, flags, n):
    before, table, _ = failure(check, fn).split("\n\n")[1:]
    settings = {k: ast.literal_eval(x) for k, x in re.findall(r"(\w+)=([\d.]+)", before)}
    header, *lines = (line.removesuffix("  <- wrong").split() for line in table.splitlines())
    columns = zip(header, zip(*lines, strict=True), strict=True)
    inputs = {k: np.array([ast.literal_eval(x) for x in column]) for k, column in columns}
    _, expected, actual = (inputs.pop(key) for key in ("t", "expected", "actual"))
    assert (len(lines), table.count("True"), settings.get("n")) == (rows, flags, n)
    np.testing.assert_allclose(fn(**inputs, **settings), actual)
    assert ["<- wrong" in x for x in table.splitlines()[1:]] == (actual != expected).tolist()
    steps = Steps(inputs.pop("reward"), **{k: inputs.pop(k) for k in ("terminated", "truncated")})
    truth = getattr(reference, check)(steps, **inputs, **settings)
    np.testing.assert_allclose(truth[0] if check == "gae" else truth, expected)
    assert (actual != expected).any()


def test_each_fault_has_an_example_that_shows_it():
    parts = failure("nstep", wrong_returns.nstep_to_the_next_termination).split("\n\n")[1:-1]
    tables = {
        lead.split('"')[1]: table for lead, table in zip(parts[::2], parts[1::2], strict=True)
    }
    assert set(tables) == {NAMES["ignores n"], NAMES["crosses"]}
    assert "True" not in tables[NAMES["ignores n"]]
    assert tables[NAMES["crosses"]].splitlines()[1].split()[3:5] == ["False", "True"]


def test_normalising_is_shown_on_more_than_one_row():
    table = failure("gae", wrong_gae.gae_normalises).split("\n\n")[2]
    assert len(table.splitlines()) == 1 + 2


def test_a_fault_without_a_name_is_shown_beside_a_named_one():
    assert "also fails in a way that has no name" in failure(
        "buffer", wrong_buffers.ClearsAndAverages
    )


@pytest.mark.parametrize("out", [(np.ones(2), 1, 1.0, 0.5, np.ones(2)), [(1, 2)], [{"obs": 1}]])
def test_transitions_in_no_known_form_are_reported(out):
    assert "It must give obs, action" in failure("buffer", lambda n, gamma: lambda *step: out)


def test_a_buffer_may_reuse_the_arrays_that_it_gave_out():
    class Reuses(wrong_buffers.Deque):
        given = ()

        def add_step(self, *step):
            for obs, *_ in self.given:
                obs[:] = 0
            self.given = [(obs.copy(), *rest) for obs, *rest in super().add_step(*step)]
            return self.given

    check_nstep_buffer(Reuses)


def test_a_fault_that_only_long_data_shows_is_shrunk():
    def capped(n, **rest):
        return right.nstep_list(n=min(n, 5), **rest)

    before, table, _ = failure("nstep", capped).split("\n\n")[1:]
    assert "n=6" in before
    assert (len(table.splitlines()), table.count("True")) == (1 + 6, 0)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: check_nstep(3), TypeError, "fn must be a function .* got 3"),
        (lambda: check_gae(right.nstep_list), TypeError, "keywords reward, value, next_value"),
        (lambda: check_nstep_buffer(wrong_buffers.Deque(3, 0.9)), TypeError, "make_buffer must be"),
        (lambda: check_nstep_buffer(lambda size, gamma: None), TypeError, "lambda can rename"),
        (lambda: check_nstep(right.nstep_list, seed=-1), ValueError, "seed"),
    ],
)
def test_wrong_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


USER_TEST = """
import unittest
from envtools.testing import check_nstep

def one_step(reward, next_value, terminated, truncated, gamma, n):
    return reward + gamma * next_value * ~terminated

class Test(unittest.TestCase):
    def test_mine(self):
        check_nstep(one_step)
"""


def python(folder, *args):
    done = subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("runner", "summary"), [("unittest", "FAILED (failures=1)"), ("pytest", "1 failed")]
)
def test_a_failure_points_at_the_users_test(tmp_path, monkeypatch, runner, summary):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_mine.py").write_text(USER_TEST)
    code, output = python(tmp_path, "-m", runner)
    assert code == 1 and summary in output
    assert "AssertionError: one_step is wrong" in output and "check_nstep(one_step)" in output
    assert "_checks.py" not in output


def test_the_example_passes_without_any_extra(tmp_path):
    script = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "hypothesis", "ale_py", "pytest", "lz4"]))
for name, test in runpy.run_path({str(ROOT / "examples" / "test_my_returns.py")!r}).items():
    if name.startswith("test_"):
        test()
        print(name)
try:
    from envtools.testing import strategies
except ImportError as error:
    print(error)
"""
    code, output = python(tmp_path, "-c", script)
    assert code == 0, output
    assert output.count("test_") == 7 and "'testing' extra" in output


def test_the_manual_shows_real_output():
    page = (ROOT / "docs" / "testing.md").read_text()
    pairs = re.findall(r"```python\n([^`]*)```\n\n```text\n([^`]*)```", page)
    assert len(pairs) == page.count("```text") > 0
    for code, shown in pairs:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, {})
        assert printed.getvalue() == shown
