"""A one-line test of a user's replay buffer."""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from envtools._data import checks
from envtools.testing import _checks as _message
from envtools.testing import _conventions, _faults
from envtools.testing import _conventions as _names
from envtools.testing import _conventions as _samples
from envtools.testing._conventions import MERGED_FLAG, Convention, Sampled
from envtools.testing._faults import Fault

# Making and filling a user's replay buffer, by what the names of its arguments mean.


_ADD = ("add_step", "add", "push", "store", "append", "insert", "store_transition", "put")
_SAMPLE = ("sample", "sample_batch", "sample_buffer")
_STEP = ("obs", "action", "reward", "next_obs", "done", "terminated", "truncated", "mask", "info")
_LARGEST_BATCH = 128


class Step(NamedTuple):
    """One step of the stream. Its action is its number, and no field is ever 0 like a new slot."""

    obs: tuple[int, int]  # episode and step, with episodes counted from 1
    action: int
    reward: float
    next_obs: tuple[int, int]
    terminated: bool
    truncated: bool

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class Driver:
    """One new buffer.

    Attributes:
        takes: The roles of the arguments that `make_buffer`, `add` and `sample` take.
        limitation: Why `add` cannot be told of a time limit, or "" if it can.
    """

    def __init__(
        self,
        make_buffer: Callable[..., object],
        convention: set[str],
        *,
        capacity: int,
        n: int,
        gamma: float,
        seed: int,
    ) -> None:
        self._settings = {"n": n, "gamma": gamma}
        offered = {
            "capacity": capacity,
            **self._settings,
            "obs_dim": 2,
            "obs_shape": (2,),
            "action_dim": 1,
            "action_shape": (1,),
            "observation_space": gym.spaces.Box(0, 255, (2,), np.float32),
            "action_space": gym.spaces.Box(0, 255, (1,), np.float32),
            "batch_size": 2,
            "num_envs": 1,
            "device": "cpu",
            "seed": seed,
        }
        maker = _names.Signature(make_buffer)
        found = _bind("make_buffer", maker, list(offered))
        if maker.takes_keywords and not maker.names:
            found = {role: role for role in ("capacity", "n", "gamma")}
        self.buffer = maker.call(found, offered)

        self._add = _method(self.buffer, _ADD)
        self._adder = _names.Signature(self._add)
        # With one parameter, it takes a whole step as a tuple.
        self._packed = len(self._adder.required) == 1 and not self._adder.takes_keywords
        self._by_position = self._packed or (not self._adder.names and self._adder.takes_positions)
        self._add_roles = self._roles_of_add(convention)
        self._sampler = _names.Signature(_method(self.buffer, _SAMPLE))
        self._sample_roles = self._roles_of_sample()
        self.takes = {*found, *self._add_roles, *self._sample_roles}

        flags = self.takes & {"terminated", "truncated", "done", "mask", "info"}
        self.limitation = ""
        if len(flags) < 2:
            self.limitation = MERGED_FLAG
        elif "next_obs" not in self.takes:
            self.limitation = "With no next_obs, add cannot express a time limit"

    def _roles_of_add(self, convention: set[str]) -> dict[str, str]:
        flag = "mask" if "masks" in convention else "done"
        roles = ["obs", "action", "reward", "next_obs", flag]
        if self._by_position:
            return {role: role for role in roles}
        if self._adder.takes_keywords and len(self._adder.names) < 4:
            if not convention:
                roles[-1:] = ["terminated", "truncated"]
            return {role: role for role in roles} | _bind("add", self._adder, roles)
        if convention and len(self._adder.required) == len(roles):
            # The convention says what the last argument means, whatever its name.
            found = _names.match(self._adder.required, roles[:-1])
            left = self._adder.unfilled(found)
            if len(left) == 1:
                return found | {flag: left[0]}
        found = _bind("add", self._adder, _STEP)
        # Many call Gymnasium's two flags `done` and `truncated`. Beside `timeout`, it is merged.
        renamed = "done" in found and "terminated" not in found and not convention
        if renamed and found.get("truncated", "").startswith("trunc"):
            found["terminated"] = found.pop("done")
        return found

    def _roles_of_sample(self) -> dict[str, str]:
        names = self._sampler.names
        found = _names.match(names, ["batch_size"])
        if not found and self._sampler.required:  # as in `sample(n)`
            found = {"batch_size": self._sampler.required[0]}
        rest = [name for name in self._sampler.required if name not in found.values()]
        found |= _names.match(rest, ["n", "gamma", "device"])
        if unfilled := self._sampler.unfilled(found):
            raise TypeError(f"sample needs {unfilled[0]!r}, which is unknown. Give it a default")
        return found

    def add(self, step: Step) -> None:
        cut = step.truncated and not step.terminated
        values: dict[str, object] = {
            **step._asdict(),
            "obs": np.array(step.obs, np.float32),
            "next_obs": np.array(step.next_obs, np.float32),
            "done": step.ended,
            "mask": 1.0 - step.ended,
        }
        if "done" in self._add_roles.values() or "terminated" not in self.takes:
            values["truncated"] = cut  # beside `done`, it has to tell the two endings apart
        info = {"TimeLimit.truncated": cut}
        if "num_envs" in self.takes or self._add_roles.get("info") == "infos":
            values = {role: np.array([value]) for role, value in values.items()}
            values["action"] = np.array([[step.action]], np.float32)
            values["info"] = [info]
        else:
            values["info"] = info
        if self._packed:
            self._add(tuple(values[role] for role in self._add_roles))
        elif self._by_position:
            self._add(*(values[role] for role in self._add_roles))
        else:
            self._adder.call(self._add_roles, values)

    def sampler(self) -> Callable[[], _samples.Columns]:
        """Return a function that draws the largest batch that the buffer now allows."""
        # One that draws without replacement refuses more than it holds, or gives nothing.
        sizes = [_LARGEST_BATCH, 8, 4, 2]
        if isinstance(self.buffer, Sized) and len(self.buffer):
            sizes.insert(1, len(self.buffer))
        for size in sizes:
            try:
                self._sample(size)
            except Exception:
                continue
            return functools.partial(self._sample, size)
        return functools.partial(self._sample, 1)

    def _sample(self, size: int) -> _samples.Columns:
        values = {"batch_size": size, "device": "cpu", **self._settings}
        return _samples.columns(self._sampler.call(self._sample_roles, values))


def _bind(name: str, signature: _names.Signature, roles: Sequence[str]) -> dict[str, str]:
    found = _names.match(signature.names, roles)
    if unfilled := signature.unfilled(found):
        raise TypeError(
            f"{name} needs {unfilled[0]!r}, which check_replay cannot fill. It can pass any of "
            f"{', '.join(roles)}. A lambda or a subclass can rename them, or fill in the rest"
        )
    return found


def _method(buffer: object, names: Sequence[str]) -> Callable[..., object]:
    for name in names:
        if callable(method := getattr(buffer, name, None)):
            return method
    raise TypeError(
        f"make_buffer must return an object with one of the methods {', '.join(names)}, "
        f"got {checks.brief(buffer)}"
    )


# What is wrong with one sampled transition, given the steps that went into the buffer.


UNWRITTEN = Fault(
    "a slot that was never written is sampled", "Draw only from the slots that are filled."
)
MIXED = Fault(
    "a row's fields come from different steps", "Write and read every field at the same index."
)
WRITE_HEAD = Fault(
    "a window runs past the write head",
    "The slot after the newest step is empty, or holds the oldest. Stop there, or skip such rows.",
)
WRAP = Fault(
    "a window breaks where the ring wraps", "Slot 0 follows the last: take indices modulo capacity."
)
RESET_OBS = Fault(
    "a time limit's next_obs is the next episode's first",
    "Keep the final observation: the next slot holds the one after the reset.",
)
NEXT_OBS = Fault("next_obs is the wrong step's", "Give next_obs of the window's last step.")
STALE_FLAG = Fault(
    "a slot keeps the flag of the step that it held before", "Write every field on every add."
)
NEVER_DRAWN = Fault(
    "a stored step is never sampled", "Draw from every filled slot, before and after a wrap."
)
TIME_LIMIT = _faults.TIME_LIMIT._replace(
    cure="Stop a window at either flag, but let only terminated clear its discount or set its done."
)
GAMMA_N = _faults.GAMMA_N._replace(
    cure=f"{_faults.GAMMA_N.cure} So return each row's discount, and not only its done."
)
HEAD_ENDS = _faults.LAST_ROW._replace(
    cure="The episode goes on after the newest step, so a window that stops there bootstraps."
)

# The faults that could each explain one thing that is wrong, the likeliest first.
Suspects = tuple[Fault | None, ...]


class Stream(NamedTuple):
    """The steps added so far, and the buffer's settings."""

    steps: Sequence[Step]
    capacity: int
    n: int
    gamma: float

    def row_of(self, obs: tuple[float, ...]) -> int | None:
        return next((t for t, step in enumerate(self.steps) if step.obs == obs), None)

    def last_row(self, first: int) -> int:
        """Return the last row of the right window."""
        stop = min(first + self.n, len(self.steps))
        return next((t for t in range(first, stop) if self.steps[t].ended), stop - 1)

    def rewards(self, first: int, last: int) -> list[float]:
        return [step.reward for step in self.steps[first : last + 1]]

    def expected(self, first: int) -> Sampled:
        last = self.last_row(first)
        start = self.steps[first]
        end = self.steps[last]
        reward = _discounted(self.rewards(first, last), self.gamma)
        discount = self.gamma ** (last - first + 1) * (not end.terminated)
        return Sampled(start.obs, start.action, reward, discount, end.next_obs)


def _discounted(rewards: Sequence[float], gamma: float) -> float:
    return sum(gamma**i * reward for i, reward in enumerate(rewards))


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5)


def suspects_of(stream: Stream, row: Sampled) -> Iterator[Suspects]:
    """Yield the suspects for each thing that is wrong with a row."""
    first = stream.row_of(row.obs)
    if first is None:
        yield (None if any(row.obs) else UNWRITTEN,)
        return
    if row.action != stream.steps[first].action:
        yield (MIXED,)
        return

    right = stream.last_row(first)
    # The reward says which rows were summed.
    tried = [right, *range(first, min(first + 2 * stream.n + 1, len(stream.steps)))]
    sums = {last: _discounted(stream.rewards(first, last), stream.gamma) for last in tried}
    last = next((last for last, total in sums.items() if _close(total, row.reward)), None)
    if last is None:
        fault = _wrong_sum(stream, first, row.reward)
        yield (fault,)
        if fault not in (_faults.REVERSE, _faults.UNDISCOUNTED):
            return
        last = right
    elif any(step.ended for step in stream.steps[first:last]):
        yield (_faults.CROSSES, _faults.SHIFTED)
        return
    elif last > right:
        yield (_faults.TOO_LONG,)
    elif last < right:
        at_wrap = (last + 1) % stream.capacity == 0
        if _stale(stream, last):
            yield (STALE_FLAG, _faults.TOO_SHORT)
            return
        yield (WRAP, _faults.TOO_SHORT) if at_wrap else (_faults.TOO_SHORT,)
    yield from _wrong_bootstrap(stream, first, last, row)


def _at_head(stream: Stream, first: int) -> bool:
    """Say whether a window from this row would need a step that is yet to come."""
    ended = any(step.ended for step in stream.steps[first:])
    return first + stream.n >= len(stream.steps) and not ended


def _stale(stream: Stream, row: int) -> bool:
    """Say whether the slot of this row held an episode's last step before."""
    earlier = range(row - stream.capacity, -1, -stream.capacity)
    return any(stream.steps[t].ended for t in earlier)


def _wrong_sum(stream: Stream, first: int, reward: float) -> Fault | None:
    rewards = stream.rewards(first, stream.last_row(first))
    if _close(reward, _discounted(rewards[::-1], stream.gamma)):
        return _faults.REVERSE
    if _close(reward, sum(rewards)):
        return _faults.UNDISCOUNTED
    # After the newest step, a ring has its empty slots, and then the oldest steps.
    empty = [0.0] * (stream.capacity - len(stream.steps))
    stored = [step.reward for step in stream.steps]
    ring = [*stored[first:], *empty, *stored[-stream.capacity :]][: stream.n]
    for count in range(len(stream.steps) - first + 1, len(ring) + 1):
        if _close(reward, _discounted(ring[:count], stream.gamma)):
            return WRITE_HEAD if _at_head(stream, first) else _faults.CROSSES
    return None


def _wrong_bootstrap(stream: Stream, first: int, last: int, row: Sampled) -> Iterator[Suspects]:
    end = stream.steps[last]
    newest = last + 1 == len(stream.steps)
    if end.terminated:
        if row.discount and end.truncated:
            yield (_faults.BOTH, _faults.TERMINAL, _faults.SHIFTED)
        elif row.discount:
            yield (_faults.TERMINAL, _faults.SHIFTED)
        return
    if not row.discount:
        yield _false_ending(stream, last)
        return

    if row.next_obs != end.next_obs:
        if end.truncated and row.next_obs == end.obs:
            yield (_faults.OWN_VALUE, NEXT_OBS)
        elif end.truncated and row.next_obs == (end.obs[0] + 1, 0):
            yield (RESET_OBS,)
        elif newest and row.next_obs[0] != end.obs[0]:
            yield (WRITE_HEAD, RESET_OBS) if end.truncated else (WRITE_HEAD,)
            return
        elif (last + 1) % stream.capacity == 0:
            yield (WRAP, NEXT_OBS)
        else:
            yield (NEXT_OBS,)
    count = last - first + 1
    if not _close(row.discount, stream.gamma**count):
        powers = [(GAMMA_N, stream.n), (_faults.GAMMA_ONCE, 1)]
        powers += [(_faults.GAMMA_OFF, count - 1), (_faults.GAMMA_OFF, count + 1)]
        fitting = [fault for fault, k in powers if _close(row.discount, stream.gamma**k)]
        yield tuple(fitting) or (None,)


def _false_ending(stream: Stream, last: int) -> Suspects:
    found: list[Fault | None] = []
    if stream.steps[last].truncated:
        found.append(TIME_LIMIT)
    if last + 1 == len(stream.steps):
        found.append(HEAD_ENDS)
    if _stale(stream, last):
        found.append(STALE_FLAG)
    if any(step.terminated for step in stream.steps[max(last - 1, 0) : last + 2]):
        found.append(_faults.SHIFTED)
    return tuple(found) or (None,)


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
            for suspects in suspects_of(stream, row):
                symptoms.append(_Symptom(suspects, stream, stream.row_of(row.obs), row))
        if len(lost) >= 4:  # that is evidence enough, and proving a loss is slow
            continue
        for first in sorted(due - seen):
            lost.add(first)
            suspects = (NEVER_DRAWN,)
            if first not in seen_before and added[stream.last_row(first)].ended:
                suspects = (_faults.TAIL, NEVER_DRAWN)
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
        rows.update(
            _samples.sampled_rows(batch, reading.roles, reading.gamma, reading.n, both_flags)
        )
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
