"""A one-line test of a user's replay buffer."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from envtools._data import checks
from envtools.testing import _conventions, _faults, _message, _replay_faults, _samples
from envtools.testing._conventions import Convention
from envtools.testing._faults import Fault
from envtools.testing._replay_driver import Driver, Step
from envtools.testing._replay_faults import Stream, Suspects
from envtools.testing._samples import Sampled

__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file

_CAPACITY = 16
_GAMMA = 0.5
# A letter for each step: it goes on, terminated, truncated (cut), or both. The ring wraps three
# times, twice in mid-episode. Episodes fit in half of it, as some buffers evict them whole.
_SCRIPT = "....x...c.x.......cx..b.c....x......xc...c.....x...b...."
_FIRST_SAMPLE = 8  # a buffer may have nothing to give before this many steps
_DRAWS = 100  # rows to draw after each step
_MOST_DRAWS = 2000  # and before calling a step lost


class _Symptom(NamedTuple):
    suspects: Suspects
    stream: Stream
    first: int | None  # the row at which the window begins, if that is known
    row: Sampled | None  # None if it never came out


class _Reading(NamedTuple):
    """How to read a buffer's samples, and the settings that it really has."""

    roles: dict[str, str]
    n: int
    gamma: float


def check_replay(
    make_buffer: Callable[..., object], *, convention: Convention = None, seed: int = 0
) -> None:
    """Test a 1-step or n-step replay buffer. If it is wrong, raise an `AssertionError`.

    It adds episodes until a ring of 16 has wrapped three times, and samples after every step. A
    window at the write head may be shortened or held back. Arguments and fields are known by their
    usual names. If `add` cannot be told of a time limit, the check warns once, and tests the rest.

    Args:
        make_buffer: A class or function. It gets those that it takes of `capacity`, `n`, `gamma`,
            and the dimensions, shapes or spaces of `[2]` observations and `[1]` actions. The
            buffer has `add(obs, action, reward, next_obs, terminated, truncated)`, in any order,
            or with `done`, `mask` or SB3's `infos`. Its `sample(batch_size)` gives `obs`,
            `action`, `reward`, `next_obs` and a `done`, `mask` or `discount`, as a tuple, dict or
            object of arrays or tensors, or as a list of rows. Without a `discount`, the learner is
            taken to use `gamma**n * (1 - done)`.
        convention: `"done"` or `"masks"`, the flag that `add` takes if its name does not tell.
        seed: Seeds the buffer, and the global generators of Python and NumPy for the while.

    Examples:
        >>> from envtools import ReplayBuffer
        >>> check_replay(ReplayBuffer)
    """
    seed = checks.integer("seed", seed, 0)
    words = _conventions.parse(convention, _conventions.BUFFER_WORDS)
    if not callable(make_buffer):
        raise TypeError(f"make_buffer must be a class or function, got {checks.brief(make_buffer)}")
    make = functools.partial(
        Driver, make_buffer, words, capacity=_CAPACITY, gamma=_GAMMA, seed=seed
    )
    with _seeded(seed):
        driver = make(n=3)
        problem = _problem(make_buffer, make, driver)
    _message.conclude(problem, driver.limitation, stacklevel=3)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _steps(script: str, time_limits: bool) -> list[Step]:
    steps = []
    episode = 1
    step = 0
    for t, letter in enumerate(script):
        if letter != "." and not time_limits:
            letter = "x"
        # Different windows have different sums, and the half shows a column of integers.
        reward = (t + 1) ** 2 % 61 + 0.5
        flags = (letter in "xb", letter in "cb")
        steps.append(Step((episode, step), t + 1, reward, (episode, step + 1), *flags))
        step += 1
        if letter != ".":
            episode += 1
            step = 0
    return steps


def _problem(
    make_buffer: object, make: Callable[..., Driver], driver: Driver
) -> _message.Problem | None:
    symptoms: list[_Symptom] = []
    added: list[Step] = []
    crash = None
    try:
        reading = _calibrate(driver, added)
        for n in (1, 2, 3) if "n" in driver.takes else (reading.n,):
            added = []
            _watch(make(n=n), reading._replace(n=n), added, symptoms)
    except Exception as error:
        crash = error
    if not symptoms and crash is None:
        return None

    examples = _examples(symptoms)
    lines = _message.headline(make_buffer, examples)
    for fault, symptom in examples.items():
        lines += ["", *_example(fault, symptom)]
    if isinstance(crash, _samples.UnreadableError):
        lines += ["", str(crash)]
    elif crash is not None:
        lines += ["", f"At step {len(added)}, with capacity={_CAPACITY}, it raised {crash!r}."]
    lines += [
        "",
        "An observation is a float32 [episode, step], and an action is its step's number.",
    ]
    return _message.Problem("\n".join(lines), crash)


def _calibrate(driver: Driver, added: list[Step]) -> _Reading:
    """Learn what a sample's columns mean, from windows that are far from any ending."""
    # The episode ends, since a buffer may wait for that.
    for step in _steps("." * (_CAPACITY - 3) + "x", time_limits=False):
        added.append(step)
        driver.add(step)
    sample = driver.sampler()
    batches = [sample()]
    while sum(len(batch["obs"]) for batch in batches) < _DRAWS:
        batches.append(sample())
    joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    inner = (joined["obs"][:, 0] == 1) & (joined["next_obs"][:, 0] == 1)
    inner &= joined["next_obs"][:, 1] < len(added) - 1
    if inner.any():
        joined = {name: column[inner] for name, column in joined.items()}
    roles = _samples.meanings(joined)

    # A buffer that takes no n or gamma has its own.
    lengths = joined["next_obs"][:, 1] - joined["obs"][:, 1]
    n = max(1, int(np.median(np.nan_to_num(lengths))))
    gamma = _GAMMA
    if "gamma" not in driver.takes and "discount" in roles:
        gamma = float(np.median(joined[roles["discount"]])) ** (1 / n)
    if "gamma" not in driver.takes:
        gamma = float(getattr(driver.buffer, "gamma", gamma))
    return _Reading(roles, n, gamma)


def _watch(driver: Driver, reading: _Reading, added: list[Step], symptoms: list[_Symptom]) -> None:
    """Fill a buffer, and note what is wrong with its samples after each step."""
    seen_before: set[int | None] = set()
    lost: set[int] = set()
    for step in _steps(_SCRIPT, time_limits=not driver.limitation):
        added.append(step)
        driver.add(step)
        if len(added) < _FIRST_SAMPLE + reading.n - 1:
            continue
        stream = Stream(tuple(added), _CAPACITY, reading.n, reading.gamma)
        due = set(_due(stream)) - lost
        rows = _draw(driver, reading, {added[t].obs for t in due}, patient=len(lost) < 4)
        seen = {stream.row_of(row.obs) for row in rows}
        seen_before |= seen
        for row in sorted(rows):
            for suspects in _replay_faults.suspects(stream, row):
                symptoms.append(_Symptom(suspects, stream, stream.row_of(row.obs), row))
        if len(lost) >= 4:  # that is evidence enough, and proving a loss is slow
            continue
        for first in sorted(due - seen):
            lost.add(first)
            suspects = (_replay_faults.NEVER_DRAWN,)
            if first not in seen_before and added[stream.last_row(first)].ended:
                suspects = (_faults.TAIL, _replay_faults.NEVER_DRAWN)
            symptoms.append(_Symptom(suspects, stream, first, None))


def _due(stream: Stream) -> range:
    """Return the rows that any buffer must give: recent ones, but of episodes well over."""
    settled = stream.steps[: -stream.n]
    stop = max((t + 1 for t, step in enumerate(settled) if step.ended), default=0)
    start = len(stream.steps) - stream.capacity // 2
    if len(stream.steps) <= stream.capacity * 3 // 4:
        start = 0
    return range(start, stop)


def _draw(
    driver: Driver, reading: _Reading, due: set[tuple[int, int]], patient: bool
) -> set[Sampled]:
    sample = driver.sampler()
    both_flags = "terminated" in driver.takes
    rows: set[Sampled] = set()
    drawn = 0
    while drawn < _DRAWS or (patient and drawn < _MOST_DRAWS and due - {row.obs for row in rows}):
        batch = sample()
        drawn += len(batch["obs"])
        rows.update(_samples.rows(batch, reading.roles, reading.gamma, reading.n, both_flags))
    return rows


def _examples(symptoms: list[_Symptom]) -> dict[Fault | None, _Symptom]:
    """Choose the fewest faults that explain every symptom, each with its plainest example."""
    # A fault is named only if it is the likeliest cause of something.
    likely = list(dict.fromkeys(symptom.suspects[0] for symptom in symptoms))
    examples = {}
    while symptoms:
        counts = [sum(fault in symptom.suspects for symptom in symptoms) for fault in likely]
        fault = likely[int(np.argmax(counts))]
        shown = [symptom for symptom in symptoms if fault in symptom.suspects]
        ranks = [(x.suspects[0] != fault, len(x.suspects), len(x.stream.steps)) for x in shown]
        examples[fault] = shown[ranks.index(min(ranks))]
        symptoms = [symptom for symptom in symptoms if fault not in symptom.suspects]
    return examples


def _example(fault: Fault | None, symptom: _Symptom) -> list[str]:
    stream = symptom.stream
    lead = "A fault without a name" if fault is None else f'"{fault.name.capitalize()}"'
    settings = f"capacity={stream.capacity}, n={stream.n}, gamma={stream.gamma:.6g}"
    lines = [f"{lead} shows after {len(stream.steps)} steps, with {settings}:", ""]
    results: list[list[object]] = [["", *Sampled._fields]]
    if symptom.first is not None:
        window = stream.steps[symptom.first : symptom.first + stream.n + 1]
        lines += [*_message.table([Step._fields, *map(_cells, window)]), ""]
        results.append(["expected", *_cells(stream.expected(symptom.first))])
    if symptom.row is None:
        return [*lines, f"The first of these steps was in none of {_MOST_DRAWS} draws."]
    results.append(["sampled", *_cells(symptom.row)])
    return lines + _message.table(results)


def _cells(row: Step | Sampled) -> list[object]:
    return [f"[{x[0]:g}, {x[1]:g}]" if isinstance(x, tuple) else x for x in row]
