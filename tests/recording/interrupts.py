"""Raising KeyboardInterrupt at each line in turn, and judging the chunks that come out."""

import itertools
import sys
from pathlib import Path

import numpy as np
from gymnasium.error import ResetNeeded

import envtools
from envtools._data.assembly import origin_of
from tests.recording import helpers as h

PACKAGE = str(Path(envtools.__file__).parent)
# These change nothing but what they are handed, so the line that calls them stands for them.
SKIPPED = ("nest.py", "arrays.py", "checks.py", "spec.py", "assembly.py", "_scripted.py")
SCRIPTS = ([2, 9], [1, 3])


class Interrupter:
    """A context in which the `at`-th line that envtools runs raises instead. It swallows that.

    If it is given a `handler`, it calls that before the line, and the program goes on.
    """

    def __init__(self, at=None):
        self.at = at
        self.lines = []
        self.handler = None

    def __enter__(self):
        self._tracer = sys.gettrace()
        sys.settrace(self._enter_frame)

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._tracer)
        return kind is KeyboardInterrupt

    def _enter_frame(self, frame, event, arg):
        name = frame.f_code.co_filename
        return self._line if name.startswith(PACKAGE) and not name.endswith(SKIPPED) else None

    def _line(self, frame, event, arg):
        if event == "line":
            self.lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(self.lines) - 1 == self.at:
                if self.handler is None:
                    raise KeyboardInterrupt
                self.handler()
        return self._line


def at_every_line(trial):
    """Call `trial(interrupter)` once for each line of source that it runs.

    A line that runs several times is struck at one of them, drawn with a fixed seed.
    """
    whole = Interrupter()
    trial(whole)
    order = np.random.default_rng(0).permutation(len(whole.lines)).tolist()
    chosen = {whole.lines[at]: at for at in order}
    assert len(chosen) > 100
    for line, at in chosen.items():
        interrupter = Interrupter(at)
        try:
            trial(interrupter)
        except Exception as error:
            raise AssertionError(f"after Ctrl-C at {line}") from error
        assert len(interrupter.lines) > at
        assert interrupter.handler or len(interrupter.lines) == at + 1


def drive_wrapper(wrapper, interrupter, reset, step, recovery):
    """Step, flush, reset and pop under the interrupter, then go on. Return the popped chunks."""
    popped = []
    reset()
    step()
    with interrupter:
        step()
        step()
        wrapper.flush()
        popped += wrapper.pop_chunks()
        step()
        reset()
    if recovery == "flush":
        wrapper.flush()
    elif recovery == "reset":
        reset()
    for _ in range(2):
        try:
            step()
        except ResetNeeded:
            reset()
    wrapper.flush()
    return popped + wrapper.pop_chunks()


def assert_right(chunks, logs, may_miss):
    """The valid rows are logged steps, each once. Where a chunk was lost, the positions say so."""
    position = np.zeros(len(logs), int)
    after_gap = set()
    for chunk in chunks:
        assert (origin_of(chunk).position >= position).all()
        for lane in (origin_of(chunk).position > position).nonzero()[0].tolist():
            after_gap.add((lane, tuple(chunk.obs[chunk.valid[:, lane].argmax(), lane])))
        position = origin_of(chunk).position + chunk.valid.sum(axis=0)
        for field in (chunk.reward, chunk.terminated, chunk.truncated, chunk.reset):
            assert not field[~chunk.valid].any()
        np.testing.assert_array_equal(
            chunk.extras["step"][chunk.valid], chunk.next_obs[chunk.valid][:, 1]
        )
    for lane, log in enumerate(logs):
        rows = h.rows(chunks, lane)
        logged = {tuple(row["obs"]): row for row in log}
        assert len(log) - may_miss <= len(rows)
        for row in rows:
            truth = logged.pop(tuple(row["obs"]))
            for field in ("action", "reward", "next_obs", "terminated", "reset"):
                assert row[field] == truth[field]
        for row, following in itertools.pairwise(rows):
            if following["reset"]:
                assert row["obs"] < following["obs"]
            elif (lane, tuple(following["obs"])) not in after_gap:
                assert row["next_obs"] == following["obs"]
                assert not (row["terminated"] or row["truncated"])
