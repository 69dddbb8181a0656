"""The checks of a streaming n-step buffer and of a replay buffer.

Both feed a case to the buffer step by step. An observation is `[episode, step]` and an action is
its step's number, so whatever comes out can be traced to its row. Each transition then becomes one
number, `reward + discount * V(next_obs)`, where `V` looks up the case's values. From there on, a
buffer is judged as a function for n-step targets is.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from envtools._data import checks
from envtools._data.transitions import Transitions
from envtools.testing import _cases, _conventions, _faults
from envtools.testing._cases import Case
from envtools.testing._checks import Trial, conclude, crashed
from envtools.testing._conventions import Columns, Convention, Signature, UnreadableError

__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file

_WORDS = ("done", "masks")  # the conventions that a buffer can have
_LEGEND = [
    "A result is the transition's reward + discount * V(next_obs), or none if none came out.",
    "Where a transition has no discount, it is taken to be gamma**n * (1 - done).",
    "An observation is a float32 [episode, step], from [1, 0]. The action of row t is t + 1.",
]
_ADD = ("add_step", "add", "push", "store", "append", "insert", "store_transition", "put")
_SAMPLE = ("sample", "sample_batch", "sample_buffer")
_STEP = ("obs", "action", "reward", "next_obs", "done", "terminated", "truncated", "mask", "info")
_CAPACITY = 16
_GAMMA = 0.5
# The ring wraps three times, twice in mid-episode. Episodes fit in half of it, as some buffers
# evict them whole.
_SCRIPT = "....x...c.x.......cx..b.c....x......xc...c.....x...b...."
_FIRST_SAMPLE = 8  # a buffer may have nothing to give before this many steps
_DRAWS = 128  # rows to draw after each step
_MOST_DRAWS = 2000  # and before calling a step lost


class _Step(NamedTuple):
    """A step that goes in. No observation or action is 0, as those of a new slot are."""

    obs: tuple[int, int]
    action: int
    reward: float
    next_obs: tuple[int, int]
    terminated: bool
    truncated: bool

    def by_role(self) -> dict[str, Any]:
        """Return all that a buffer may take of this step, with new arrays as observations."""
        done = self.terminated or self.truncated
        values = dict(zip(self._fields, self, strict=True), done=done, mask=1.0 - done)
        values["obs"] = np.array(self.obs, np.float32)
        values["next_obs"] = np.array(self.next_obs, np.float32)
        return values


class Transition(NamedTuple):
    """A transition that came out. A failure prints it."""

    obs: tuple[float, ...]
    action: float
    reward: float
    discount: float
    next_obs: tuple[float, ...]


def _steps(case: Case) -> list[_Step]:
    steps = []
    episode, step = 1, 0
    for t in range(len(case.reward)):
        flags = case.terminated.item(t), case.truncated.item(t)
        reward = case.reward.item(t)
        steps.append(_Step((episode, step), t + 1, reward, (episode, step + 1), *flags))
        episode, step = (episode + 1, 0) if any(flags) else (episode, step + 1)
    return steps


def _settled(steps: Sequence[_Step]) -> int:
    """Count the rows of the episodes that have ended."""
    return max((t + 1 for t, x in enumerate(steps) if x.terminated or x.truncated), default=0)


def _judge(
    case: Case, steps: Sequence[_Step], transitions: Iterable[Transition], due: Iterable[int]
) -> Trial:
    """Work out the target of each transition. The rows in `due` must be among them."""
    row_of: dict[tuple[float, ...], int] = {step.obs: t for t, step in enumerate(steps)}
    value_of: dict[tuple[float, ...], float] = {(0, 0): _faults.EMPTY_VALUE}
    for t, step in enumerate(steps):
        value_of[step.obs] = case.value.item(t)
        value_of[step.next_obs] = case.next_value.item(t)

    actual = np.full((len(steps), 1), np.nan)
    trial = Trial(case, actual)
    given = trial.given
    for x in transitions:
        row = row_of.get(x.obs)
        if row is None:
            trial.complaint = f"It gave {x}, but no step had that obs."
            trial.fault = _faults.UNWRITTEN if case.capacity and not any(x.obs) else None
            continue
        if x.action != steps[row].action:
            trial.complaint = f"It gave {x}, but that obs had the action {steps[row].action}."
            trial.fault = _faults.MIXED
        if row in given and not case.capacity:
            trial.complaint = f"It gave out row {row} again."
            trial.fault = _faults.TWICE
            continue
        # A next_obs that never went in makes a target that nothing explains.
        target = x.reward + (x.discount * value_of.get(x.next_obs, np.inf) if x.discount else 0)
        if row not in given or case.differs(target, case.expected[row]):  # keep a wrong version
            actual[row] = target
            given[row] = x
    trial.missing = np.array([[t not in given] for t in range(len(steps))])
    lost = sorted(set(due).difference(given))
    if lost and not trial.complaint:
        trial.complaint = f"It never gave out the rows {lost}."
        near_ends = case.steps_left[lost].max() <= (case.n or 1)
        trial.fault = _faults.TAIL if near_ends else _faults.LOST
    return trial


def _shown(case: Case) -> dict[str, np.ndarray]:
    return {name: getattr(case, name) for name in _cases.ARRAYS if name != "value"}


def check_nstep_buffer(
    make_buffer: Callable[..., object],
    *,
    convention: Convention = None,
    time_limits: bool = True,
    seed: int = 0,
) -> None:
    """Test a streaming n-step buffer. If it is wrong, raise an `AssertionError` that says how.

    Each step must come out once, by the time that its episode has ended and `n` more steps are in.

    Args:
        make_buffer: Called as `make_buffer(n=, gamma=)`. It returns an object with a method
            `add_step(obs, action, reward, next_obs, terminated, truncated)`, or that function
            itself. This returns the transitions now complete: `Transitions`, None, or a list of
            `(obs, action, reward, discount, next_obs)` tuples or of dicts with those keys. If it
            stores `done`, give the discount that the learner uses, such as `gamma**n * (1 - done)`.
        convention: `"done"` or `"masks"`, if `add_step` takes one flag in place of the two. Its
            transitions may then be `(obs, action, reward, next_obs, flag)` too.
        time_limits: False leaves them out, for code that handles them elsewhere. Otherwise, a
            buffer that takes one flag fails.
        seed: Picks the random cases.
    """
    cases: Iterable[Case] = _cases.one_lane("nstep", checks.integer("seed", seed, 0), follow=True)
    words = _conventions.parse(convention, _WORDS)
    time_limits = checks.flag("time_limits", time_limits)
    wanted = "a function that takes the keywords n, gamma"
    checks.function("make_buffer", make_buffer, wanted)
    try:
        with contextlib.suppress(ValueError):  # a built-in has no signature
            inspect.signature(make_buffer).bind(n=1, gamma=_GAMMA)
    except TypeError as error:
        problem = f"make_buffer must be {wanted}, but: {error}. A lambda can rename them"
        raise TypeError(problem) from None
    if words or not time_limits:
        cases = map(_conventions.without_time_limits, cases)
    run = functools.partial(_stream, make_buffer, words)
    limitation = _conventions.MERGED_FLAG if words and time_limits else ""
    conclude(make_buffer, list(map(run, cases)), run, limitation, _shown, _LEGEND)


def _stream(make_buffer: Callable[..., Any], words: set[str], case: Case) -> Trial:
    """Put the case through a new streaming buffer."""
    flags = ["mask" if "masks" in words else "done"] if words else ["terminated", "truncated"]
    n = case.n or 1
    steps = _steps(case)
    transitions = []
    buffer = make_buffer(**case.settings)
    add = getattr(buffer, "add_step", buffer)
    try:
        for t, step in enumerate(steps):
            values = step.by_role()
            out = add(*[values[role] for role in (*_conventions.FIELDS, *flags)])
            transitions += _read_streamed(out, flags[0] if words else None, case.gamma**n)
            after = tuple(values["obs"].tolist()), tuple(values["next_obs"].tolist())
            if after != (step.obs, step.next_obs):
                complaint = f"At row {t} it changed obs or next_obs."
                return Trial(case, complaint=complaint, fault=_faults.IN_PLACE)
    except Exception as error:
        return crashed(case, error)
    # A buffer may wait for the episode's end, and may then give out just one step at a time.
    return _judge(case, steps, transitions, range(min(_settled(steps), len(steps) - n)))


def _read_streamed(out: Any, flag: str | None, full_discount: float) -> list[Transition]:
    """Read what `add_step` returned, at once, since the buffer may reuse its arrays."""
    if isinstance(out, Transitions):
        out = zip(*(getattr(out, name) for name in Transition._fields), strict=True)
    items = [] if out is None else list(out)  # a generator runs here, and its errors are its own
    if not items:
        return []
    with _conventions.readable("add_step", out):
        # A named tuple may call its discount anything, so it goes by place unless it says so.
        items = [x[:] if isinstance(x, tuple) and not hasattr(x, "discount") else x for x in items]
        columns = _conventions.read_rows(items)
        if 3 in columns:  # in a tuple, a discount comes fourth, and a flag fifth
            columns["discount"] = columns[3]
        elif flag and "discount" not in columns:
            flags = columns.get(flag) or columns[4]
            columns["discount"] = [full_discount * (x if flag == "mask" else 1 - x) for x in flags]
        return list(map(Transition, *(columns[name] for name in Transition._fields)))


def check_replay(
    make_buffer: Callable[..., object],
    *,
    convention: Convention = None,
    time_limits: bool = True,
    seed: int = 0,
) -> None:
    """Test a 1-step or n-step replay buffer. If it is wrong, raise an `AssertionError`.

    It adds episodes until a ring of 16 has wrapped three times, and samples after every step. A
    window at the write head may be shortened or held back. Arguments and fields are known by their
    usual names. A buffer whose `add` takes a single flag or no `next_obs` cannot be told of a time
    limit, and fails.

    Besides most faults of `check_nstep`, it names a window that runs past the write head or breaks
    at the wrap, a slot that was never written, a stale flag, fields from different steps, the reset
    observation as `next_obs`, and a step that is never sampled. An error in making the buffer, or
    in its first episode, is raised as it is.

    `add` may also be called `add_step`, `push` or `store`, and `sample` may be `sample_batch`. One
    tuple, or `*args`, is `(obs, action, reward, next_obs, done)`. In `add(..., done, truncated)`,
    `done` means `terminated`, unless you pass `convention="done"`. In a sampled tuple, the action
    comes before the reward, and the flag after it. None may stand for a terminal `next_obs`.

    Args:
        make_buffer: A class or function. It gets those that it takes of `capacity`, `n`, `gamma`,
            `device`, `seed`, and the dimensions, shapes or spaces of `[2]` float32 observations
            and `[1]` actions. Fill in anything else with a lambda. The buffer has
            `add(obs, action, reward, next_obs, terminated, truncated)`, in any order, or with
            `done`, `mask`, `done, timeout` or SB3's `done, infos`. Its `sample(batch_size)` gives
            `obs`, `action`, `reward`, `next_obs` and a `done`, `mask` or `discount`, as a tuple,
            dict or object of arrays or tensors, or as a list of rows. Without a `discount`, the
            learner is taken to use `gamma**n * (1 - done)`.
        convention: `"done"` or `"masks"`, the flag that `add` takes if its name does not tell.
        time_limits: False leaves them out, for code that handles them elsewhere: say, a loop that
            gives a 1-step buffer `terminated` as its one flag.
        seed: Seeds the buffer, and the global generators of Python and NumPy for the while.

    Examples:
        >>> from envtools import ReplayBuffer
        >>> check_replay(ReplayBuffer)
    """
    seed = checks.integer("seed", seed, 0)
    words = _conventions.parse(convention, _WORDS)
    time_limits = checks.flag("time_limits", time_limits)
    checks.function("make_buffer", make_buffer, "a class or function")
    trials: list[Trial] = []
    with _seeded(seed):
        driver = _Driver(make_buffer, words, 3, seed)
        reading = _calibrate(driver)
        for n in (1, 2, 3) if "n" in driver.takes else (reading.n,):
            driver = _Driver(make_buffer, words, n, seed)
            trials += _watch(driver, reading._replace(n=n), time_limits)
    conclude(make_buffer, trials, None, driver.limitation if time_limits else "", _shown, _LEGEND)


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


class _Reading(NamedTuple):
    """How to read a buffer's samples, and the settings that it really has."""

    keys: dict[str, str | int]  # the column that has each of the roles in `END_FIELDS`
    n: int
    gamma: float


def _replay_case(script: str, n: int, gamma: float) -> Case:
    """Make a case in which no two windows have the same sum, nor two observations one value."""
    number = np.arange(1, len(script) + 1, dtype=np.float32)[:, None]
    return _cases.spelled([script], n, "nstep").but(
        reward=number**2 % 61 + 0.5,  # the half shows a column of integers
        value=-8 * number,
        next_value=64 + 8 * (number**2 % 127),
        gamma=gamma,
        capacity=_CAPACITY,
    )


def _calibrate(driver: _Driver) -> _Reading:
    """Learn what a sample's columns mean, from windows that are far from any ending."""
    length = _CAPACITY - 2  # of one episode, which ends, since a buffer may wait for that
    for step in _steps(_replay_case("x".rjust(length, "."), 1, _GAMMA)):
        driver.add(step)
    rows = list(itertools.islice(driver.rows(), _DRAWS))
    for row in rows:
        row["next_obs"] = row["next_obs"] or (0, 0)
    columns = {key: np.array([row[key] for row in rows], float) for key in rows[0]}
    obs, next_obs = columns["obs"], columns["next_obs"]
    inner = (obs[:, 0] == 1) & (next_obs[:, 0] == 1) & (next_obs[:, 1] < length - 1)
    if inner.any():
        columns = {key: column[inner] for key, column in columns.items()}
    lengths = np.nan_to_num(columns["next_obs"][:, 1] - columns["obs"][:, 1])
    keys = _end_columns(columns, lengths)

    # A buffer that takes no n or gamma has its own.
    n = max(1, int(np.median(lengths)))
    gamma = _GAMMA
    if "gamma" not in driver.takes:
        if "discount" in keys:
            gamma = float(np.median(columns[keys["discount"]])) ** (1 / n)
        gamma = float(getattr(driver.buffer, "gamma", gamma))
    return _Reading(keys, n, gamma)


def _end_columns(columns: dict[str | int, np.ndarray], lengths: np.ndarray) -> dict[str, str | int]:
    """Find the columns that tell of a window's end, in a sample in which no episode ends.

    There a done is 0, a mask is 1 and a discount lies between. People call those last two by each
    other's names, and a plain tuple has no names, so the numbers decide. `lengths` has the number
    of steps in each window.
    """
    for role, ended in (("done", 1), ("terminated", 1), ("mask", 0)):
        if role in columns and (columns[role] == ended).all():
            raise UnreadableError(
                f"The sampled {role} is {ended} in mid-episode, so it looks inverted. "
                + _faults.INVERTED.cure
            )
    named = columns.keys() & {"done", "terminated", "truncated", "n"}
    keys: dict[str, str | int] = {str(role): role for role in named}
    full = lengths == np.sort(lengths)[len(lengths) // 2]
    for key, column in columns.items():
        if key in _conventions.FIELDS or key in named:
            continue
        unnamed = isinstance(key, int)
        # After the first such column, one without a name may hold importance weights. Unlike
        # discounts, they differ among windows of one length.
        trusted = not unnamed or not keys.keys() & {"done", "terminated", "mask", "discount"}
        usual = np.median(column)  # most rows decide, since a faulty buffer spoils some
        if usual == 0 and unnamed:
            keys.setdefault("truncated" if "done" in keys else "done", key)
        elif usual == 1 and trusted:
            keys.setdefault("mask", key)
        elif 0 < usual < 1 and (trusted or len(set(column[full])) == 1):
            keys.setdefault("discount", key)
        elif usual > 1 and unnamed and np.array_equal(column, lengths):
            keys.setdefault("n", key)
    return keys


def _watch(driver: _Driver, reading: _Reading, time_limits: bool) -> Iterator[Trial]:
    """Fill a new buffer, and yield a trial of what it samples after each step."""
    whole = _replay_case(_SCRIPT, reading.n, reading.gamma)
    if driver.limitation or not time_limits:
        whole = _conventions.without_time_limits(whole)
    steps = _steps(whole)
    lost: set[int] = set()
    for count, step in enumerate(steps, 1):
        case = whole.part(slice(count))
        # Any buffer must give the recent rows of episodes that are well over. Proving a loss is
        # slow, and a few are evidence enough.
        oldest = 0 if count <= _CAPACITY * 3 // 4 else count - _CAPACITY // 2
        settled = _settled(steps[: count - reading.n])
        due = set(range(oldest, settled)) - lost if len(lost) < 4 else set()
        try:
            driver.add(step)
            if count < _FIRST_SAMPLE + reading.n - 1:
                continue
            transitions = _draw(driver, reading, {steps[t].obs for t in due})
        except Exception as error:
            yield crashed(case, error)
            return
        trial = _judge(case, steps[:count], sorted(transitions), due)
        lost |= due.difference(trial.given)
        yield trial


def _draw(driver: _Driver, reading: _Reading, due: set[tuple[int, int]]) -> set[Transition]:
    """Sample for a while, and for longer if an observation in `due` has not come out."""
    transitions: set[Transition] = set()
    for drawn, row in enumerate(driver.rows(), 1):
        due.discard(row["obs"])
        row["discount"] = _discount(row, reading, "terminated" in driver.takes)
        transitions.add(Transition(*(row[name] for name in Transition._fields)))
        if drawn >= (_MOST_DRAWS if due else _DRAWS):
            break
    return transitions


def _discount(row: dict[str | int, Any], reading: _Reading, takes_both_flags: bool) -> float:
    """Return what a learner would multiply the value of a sampled row's `next_obs` by."""
    end = {role: row[key] for role, key in reading.keys.items()}
    discount = end.get("discount", reading.gamma ** end.get("n", reading.n))
    if "terminated" in end:
        return discount * (1 - end["terminated"])
    if "mask" in end:
        return discount * end["mask"]
    if "done" in end:
        # Two flags without names are as `add` took them, so this one may be `terminated`.
        apart = takes_both_flags and isinstance(reading.keys["done"], int)
        timeout = 0 if apart else end.get("truncated", 0)
        return discount * (1 - end["done"] * (1 - timeout))
    if "discount" in end or row["next_obs"]:
        return discount
    return 0.0  # a next_obs of None is the only mark of a termination


class _Driver:
    """A new replay buffer, which is filled and sampled by the roles of its arguments.

    Attributes:
        takes: The roles of the arguments that `make_buffer`, `add` and `sample` take.
        limitation: Why `add` cannot be told of a time limit, or "" if it can.
    """

    def __init__(self, make_buffer: Callable[..., object], words: set[str], n: int, seed: int):
        self._settings = {"n": n, "gamma": _GAMMA}
        offered = {
            "capacity": _CAPACITY,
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
        maker = Signature(make_buffer)
        found = _bind("make_buffer", maker, list(offered))
        if maker.takes_keywords and not maker.names:
            found = {role: role for role in ("capacity", "n", "gamma")}
        self.buffer = maker.call(found, offered)

        self._add = _method(self.buffer, _ADD)
        self._adder = Signature(self._add)
        # With one parameter, it takes a whole step as a tuple.
        self._packed = len(self._adder.required) == 1 and not self._adder.takes_keywords
        self._by_position = self._packed or (not self._adder.names and self._adder.takes_positions)
        self._add_roles = self._roles_of_add(words)
        self._sampler = Signature(_method(self.buffer, _SAMPLE))
        self._sample_roles = self._roles_of_sample()
        self.takes = {*found, *self._add_roles, *self._sample_roles}

        flags = self.takes & {"terminated", "truncated", "done", "mask", "info"}
        self.limitation = ""
        if len(flags) < 2:
            self.limitation = _conventions.MERGED_FLAG
        elif "next_obs" not in self.takes:
            self.limitation = "add takes no next_obs, so a final observation is lost"

    def _roles_of_add(self, words: set[str]) -> dict[str, str]:
        """Map each role to the parameter of `add` that takes it."""
        flag = "mask" if "masks" in words else "done"
        roles = ["obs", "action", "reward", "next_obs", flag]
        if self._by_position:
            return {role: role for role in roles}
        if self._adder.takes_keywords and len(self._adder.names) < 4:
            if not words:
                roles[-1:] = ["terminated", "truncated"]
            return {role: role for role in roles} | _bind("add", self._adder, roles)
        if words and len(self._adder.required) == len(roles):
            # The convention says what the last argument means, whatever its name.
            found = _conventions.match(self._adder.required, roles[:-1])
            left = self._adder.unfilled(found)
            if len(left) == 1:
                return found | {flag: left[0]}
        found = _bind("add", self._adder, _STEP)
        # Many call Gymnasium's two flags `done` and `truncated`. Beside `timeout`, it is merged.
        renamed = "done" in found and "terminated" not in found and not words
        if renamed and found.get("truncated", "").startswith("trunc"):
            found["terminated"] = found.pop("done")
        return found

    def _roles_of_sample(self) -> dict[str, str]:
        found = _conventions.match(self._sampler.names, ["batch_size"])
        if not found and self._sampler.required:  # as in `sample(n)`
            found = {"batch_size": self._sampler.required[0]}
        found |= _conventions.match(self._sampler.unfilled(found), ["n", "gamma", "device"])
        if unfilled := self._sampler.unfilled(found):
            raise TypeError(f"sample needs {unfilled[0]!r}, which is unknown. Give it a default")
        return found

    def add(self, step: _Step) -> None:
        """Give `add` a step, as one env's or as a batch of one, whichever it takes."""
        cut = step.truncated and not step.terminated
        values = step.by_role()
        if "done" in self._add_roles.values() or "terminated" not in self.takes:
            values["truncated"] = cut  # beside `done`, it has to tell the two endings apart
        values["info"] = {"TimeLimit.truncated": cut}
        if "num_envs" in self.takes or self._add_roles.get("info") == "infos":
            values = {role: np.array([value]) for role, value in values.items()}
            values["action"] = np.array([[step.action]], np.float32)
            values["info"] = list(values["info"])
        if self._packed:
            self._add(tuple(values[role] for role in self._add_roles))
        elif self._by_position:
            self._add(*(values[role] for role in self._add_roles))
        else:
            self._adder.call(self._add_roles, values)

    def rows(self) -> Iterator[dict[str | int, Any]]:
        """Yield sampled rows without end, from batches as large as the buffer allows."""
        # One that draws without replacement refuses more than it holds, or gives nothing.
        sizes = [_DRAWS, 8, 4, 2]
        if isinstance(self.buffer, Sized) and len(self.buffer):
            sizes.insert(1, len(self.buffer))
        for size in sizes:
            with contextlib.suppress(Exception):
                batch = self._sample(size)
                break
        else:
            size = 1
            batch = self._sample(size)
        while True:
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))
            batch = self._sample(size)

    def _sample(self, size: int) -> Columns:
        values = {"batch_size": size, "device": "cpu", **self._settings}
        batch = self._sampler.call(self._sample_roles, values)
        with _conventions.readable("sample", batch):
            return _conventions.read_batch(batch)


def _bind(name: str, signature: Signature, roles: Sequence[str]) -> dict[str, str]:
    """Match the parameters to roles, or raise an error if one is left without a value."""
    found = _conventions.match(signature.names, roles)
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
