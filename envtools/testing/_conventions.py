"""How people lay out their data: the names that they use, their arguments, and their transitions.

The checks take code as it stands, so they must work out what each argument and field means. That
meaning is its *role*, such as `reward` or `next_obs`.

- `match` and `Signature` find the roles of names, and call a function by role.
- `Layout` turns a case into the arguments of a function for returns.
- `read_batch` and `read_rows` turn what a buffer gives out into columns by role.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from envtools._data import checks
from envtools._data.arrays import as_numpy
from envtools.testing._cases import Case, Estimator

# Names are compared in lower case, without underscores and without a plural's or a batch's suffix.
_SPELLINGS = {
    "reward": "reward rew r rt return",
    "value": "value val v vt valuepred vpred statevalue",
    "next_value": "nextvalue nextval nextv vnext valuenext vtp1 nextstatevalue vt",
    "last_value": "lastvalue lastval lastv nextvalue nextval bootstrap bootstrapvalue finalvalue",
    "terminated": "terminated termination terminal term isterminal dw",
    "truncated": "truncated truncation trunc timeout timelimit",
    "done": "done d end ended doneflag terminal isterminal",
    "last_done": "lastdone nextdone lastepisodestart nextepisodestart laststart done",
    "episode_start": "episodestart start first isfirst reset new done",
    "mask": "mask notdone nonterminal notterminal continue cont alive",
    "last_mask": "lastmask nextmask nextnonterminal",
    "bad_mask": "badmask",
    "discount": "discount discountt pcontinue gamma",
    "gamma": "gamma discount discountfactor",
    "lam": "lam lambda gaelambda lmbda lamda lambd gaelam tau",
    "n": "n nstep numstep multistep updatehorizon horizon",
    "obs": "obs observation state s o obs0 obs1 s0 obst otm1",
    "next_obs": "nextobs nextobservation nextstate obsnext statenext newobs newstate obs2 state2 "
    "s2 s1 o2 snext nexts sprime obstp1 nobs ns state' s' obs' observation'",
    "action": "action act a",
    "info": "info",
    "capacity": "capacity size buffersize maxsize maxlen memorysize memsize buffercapacity limit "
    "maxlength replaysize bufferlimit",
    "obs_dim": "obsdim statedim observationdim obssize statesize inputdim nobservation nstate",
    "obs_shape": "obsshape stateshape observationshape inputshape",
    "action_dim": "actiondim actdim actionsize actsize naction",
    "action_shape": "actionshape actshape",
    "observation_space": "observationspace obsspace statespace",
    "action_space": "actionspace actspace",
    "batch_size": "batchsize batch size count k num numsample",
    "num_envs": "numenv nenv",
    "device": "device",
    "seed": "seed",
}


def _plain(name: str) -> str:
    """Spell a name as in `_SPELLINGS`."""
    name = name.lower().removesuffix("_batch").removesuffix("_buf")
    if name.endswith("_") and name != "lambda_":  # `state_` is the next state
        name += "'"
    return name.replace("_", "")


def match(names: Sequence[str], roles: Sequence[str]) -> dict[str, str]:
    """Map each role to the name that stands for it. Exact names, then earlier roles, come first."""
    found = {role: role for role in roles if role in names}
    for role in roles:
        for usual, name in itertools.product(_SPELLINGS[role].split(), names):
            if _plain(name) in (usual, usual + "s", usual + "es") and name not in found.values():
                found.setdefault(role, name)
    return found


class Signature:
    """The parameters of a user's function or class, for calling it by what they mean.

    Attributes:
        names: Its parameters, in order, apart from `*args` and `**kwargs`.
        required: Those of them that have no default.
    """

    def __init__(self, fn: Callable[..., object]) -> None:
        self._fn = fn
        parameters = _parameters(fn)
        self.takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.takes_positions = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        if inspect.isclass(fn) and self.takes_keywords:
            # It passes them on to its bases, as far as the first one that takes no `**kwargs`.
            for base in (x for x in fn.__mro__[1:-1] if "__init__" in vars(x)):
                inherited = _parameters(vars(base)["__init__"])[1:]
                parameters += inherited
                if not any(p.kind is p.VAR_KEYWORD for p in inherited):
                    break
        self._named: dict[str, Parameter] = {}
        for parameter in parameters:
            if parameter.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
                self._named.setdefault(parameter.name, parameter)
        self.names = list(self._named)
        self.required = [name for name, p in self._named.items() if p.default is p.empty]

    def unfilled(self, found: Mapping[str, str]) -> list[str]:
        """Return the parameters that need a value, and stand for none of the roles found."""
        return [name for name in self.required if name not in found.values()]

    def call(self, found: Mapping[str, str], values: Mapping[str, object]) -> object:
        """Call the function with the value of each role found."""
        keywords = {name: values[role] for role, name in found.items()}
        leading = [
            keywords.pop(name, parameter.default)
            for name, parameter in self._named.items()
            if parameter.kind is Parameter.POSITIONAL_ONLY
        ]
        return self._fn(*leading, **keywords)


def _parameters(fn: Callable[..., object]) -> list[Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError:  # a built-in has no signature
        return [Parameter("keywords", Parameter.VAR_KEYWORD)]


Convention = str | Collection[str] | None

WORDS = ("done", "masks", "discounts", "starts", "T+1", "last_value", "torch")
MERGED_FLAG = "a single flag does not tell them from terminations"
_SETTINGS = {"gae": ["gamma", "lam"], "nstep": ["gamma", "n"], "returns": ["gamma"]}
_ENDINGS = {"terminated", "truncated", "done", "mask", "discount", "episode_start"}


def parse(convention: Convention, known: Collection[str]) -> set[str]:
    """Return the words of a convention, or raise an error that lists those that work."""
    wanted = f"None, or one or a tuple of {', '.join(map(repr, known))}"
    checks.instance("convention", convention, Collection | None, wanted)
    given = [convention] if isinstance(convention, str) else convention or ()
    stems = {_stem(str(word)) for word in given}
    words = {word for word in known if _stem(word) in stems}
    checks.holds("convention", convention, len(words) == len(stems), wanted)
    if len(words & {"done", "masks", "discounts"}) > 1:
        raise ValueError(f"convention={convention!r} names two forms of the same flag. Keep one")
    return words


def _stem(word: str) -> str:
    """Drop what people spell in either way, as in "dones", "mask" and "t + 1"."""
    return word.lower().replace(" ", "").replace("_", "").removesuffix("s")


def _with_blank_time_limits(case: Case) -> Case:
    """Zero the numbers at each time limit, so that all ways to bootstrap there give one result."""
    cut = case.truncated & ~case.terminated
    after_cut = np.concatenate([np.zeros_like(cut[:1]), cut[:-1]])
    value = np.where(cut | after_cut, 0, case.value)
    last_value = np.where(cut[-1:], 0, case.next_value[-1:])
    next_value = np.concatenate([value[1:], last_value])
    return case.but(reward=np.where(cut, 0, case.reward), value=value, next_value=next_value)


def without_time_limits(case: Case) -> Case:
    """Turn each time limit into a termination, or on the last row into the end of the data."""
    if not case.truncated.any():
        return case
    terminated = case.ended
    terminated[-1] = case.terminated[-1]
    return case.but(terminated=terminated, truncated=np.zeros_like(terminated))


class Layout:
    """A function, and the arguments that it takes under a convention.

    Attributes:
        limitation: Why it cannot see time limits, or "" if it can or they are left out.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        estimator: Estimator,
        convention: Convention,
        one_episode: bool,
        time_limits: bool,
    ) -> None:
        self.fn = fn
        self.estimator = estimator
        self._words = parse(convention, WORDS)
        self._one_episode = checks.flag("one_episode", one_episode)
        time_limits = checks.flag("time_limits", time_limits)
        flags, extra_flags = self._flag_roles()
        values, extra_values = self._value_roles()
        settings = _SETTINGS[estimator]
        usual = ["reward", *values, *flags, *settings]
        optional = {*extra_flags, *extra_values}
        if "discounts" in self._words:
            optional.add("gamma")
        if one_episode:
            optional.update(flags)
        if estimator == "returns":  # plain Monte Carlo code takes no values
            optional.update(values)

        wanted = f"a function that takes the keywords {', '.join(usual)}"
        checks.function("fn", fn, wanted)
        self._signature = Signature(fn)
        roles = [*usual, *extra_flags, *extra_values]
        self._found = match(self._signature.names, roles)
        if self._signature.takes_keywords:  # its options with defaults are its own affair
            self._found = {role: role for role in usual}
            self._found |= match(self._signature.required, roles)
        problems = [f"nothing fills {name!r}" for name in self._signature.unfilled(self._found)]
        problems += [f"it lacks {x!r}" for x in usual if x not in {*self._found, *optional}]
        if problems:
            raise TypeError(
                f"fn must be {wanted}, but {' and '.join(problems)}. A lambda can rename them. For "
                f"another layout, pass one_episode=True or a convention: {WORDS}. See check_gae"
            )
        self._takes_flags = bool(_ENDINGS & self._found.keys())
        self._takes_values = bool({"value", "next_value", "last_value"} & self._found.keys())
        self.limitation = self._limitation() if time_limits else ""
        self._tests_time_limits = time_limits and not self.limitation

    def _flag_roles(self) -> tuple[list[str], list[str]]:
        """Return the flags that the function must take, and those that it may take besides."""
        apart = ["terminated", "truncated"]
        starts = "starts" in self._words
        if "masks" in self._words:
            return ["mask"], [*apart, "bad_mask", *["last_mask"] * starts]
        if "discounts" in self._words:
            return ["discount"], ["done", "truncated"]
        if starts and "done" in self._words:
            return ["done"], [*apart, "last_done"]
        if starts:
            return ["episode_start"], [*apart, "last_done"]
        if "done" in self._words:
            return ["done"], apart
        return apart, []

    def _value_roles(self) -> tuple[list[str], list[str]]:
        """Return the values that the function must take, and those that it may take besides."""
        if "last_value" in self._words:
            if self.estimator == "returns" and "T+1" not in self._words:
                return ["last_value"], ["value"]
            return ["value", "last_value"], []
        if "T+1" in self._words:
            return ["value"], []
        return (["value", "next_value"] if self.estimator == "gae" else ["next_value"]), []

    def _limitation(self) -> str:
        """A time limit takes two flags to tell it from a termination, and a value of its own."""
        taken = self._found.keys()
        if not self._takes_values:
            return "it takes no value to bootstrap from"
        if self._one_episode and (not self._takes_flags or "terminated" in taken):
            return ""
        if len((_ENDINGS | {"bad_mask"}) & taken) == 1:
            return MERGED_FLAG
        if "next_value" not in taken and not self._one_episode:
            return "it has no place for a final observation's value"
        return ""

    def fit(self, case: Case) -> Case:
        """Return the nearest case that this layout can hold."""
        if self._one_episode and (case.ended[:-1].any() or not case.ended[-1].all()):
            last = np.indices(case.reward.shape)[0] == len(case.reward) - 1
            truncated = case.truncated | ~case.terminated
            case = case.but(terminated=case.terminated & last, truncated=truncated & last)
        if not self._takes_values:
            return case.but(next_value=np.zeros_like(case.next_value))
        if "next_value" not in self._found:  # after an ending, it sees the new episode's value
            case = case.but(next_value=np.concatenate([case.value[1:], case.next_value[-1:]]))
        if not self._takes_flags:  # the caller says that an episode terminated by a value of 0
            return case.but(next_value=np.where(case.terminated, 0, case.next_value))
        if self._tests_time_limits:
            return case
        if _ENDINGS & self._found.keys() == {"terminated", "truncated"}:
            return _with_blank_time_limits(case)  # it must still stop there
        return without_time_limits(case)

    def _arrays(self, case: Case) -> dict[str, np.ndarray]:
        """Return the arrays that the function takes, by role. A `last_` one has a single row."""
        ended = case.ended
        terminated = case.terminated
        cut = case.truncated & ~terminated
        values = np.concatenate([case.value, case.next_value[-1:]])
        arrays = {
            "reward": case.reward,
            "value": values if "T+1" in self._words else case.value,
            "next_value": case.next_value,
            "last_value": values[-1:],
            "terminated": terminated,
            # Beside a merged flag, it has to tell the two endings apart.
            "truncated": case.truncated if "terminated" in self._found else cut,
            "last_done": ended[-1:],
            "last_mask": (~ended[-1:]).astype(np.float32),
        }
        if "starts" in self._words:  # row 0 starts an episode, and each flag moves down a row
            first = np.ones_like(ended[:1])
            rows = len(ended) + self._found.keys().isdisjoint({"last_done", "last_mask"})
            ended = np.concatenate([first, ended])[:rows]
            terminated = np.concatenate([first, terminated])[:rows]
            cut = np.concatenate([~first, cut])[:rows]
        arrays["done"] = arrays["episode_start"] = ended
        arrays["mask"] = (~ended).astype(np.float32)
        arrays["bad_mask"] = (~cut).astype(np.float32)
        arrays["discount"] = (case.gamma * ~terminated).astype(np.float32)
        return {role: x for role, x in arrays.items() if role in self._found}

    def shown(self, case: Case) -> dict[str, np.ndarray]:
        """Return the arrays under the function's own names, with each `last_` one in row `T`."""
        columns = {}
        for role, x in self._arrays(case).items():
            if role.startswith("last_"):
                x = np.concatenate([np.full(case.reward.shape, "", object), x.astype(object)])
            columns[self._found[role]] = x
        return columns

    def call(self, case: Case, batched: bool) -> tuple[object, str]:
        """Run the function. Return its result, and a complaint if it changed an input."""
        originals = {}
        given = {}
        for role, x in self._arrays(case).items():
            if not batched:
                x = x[:, 0]
            if role.startswith("last_"):
                x = x[0]
            originals[role] = x
            given[role] = x.copy()
            if "torch" in self._words:
                if role not in ("terminated", "truncated"):  # torch refuses `1 - done` on bools
                    x = x.astype(np.float32)
                given[role] = importlib.import_module("torch").tensor(x)
        result = self._signature.call(self._found, given | case.settings)
        for role, argument in given.items():
            after = np.asarray(argument)
            if not np.array_equal(after, originals[role]):
                return result, f"It changed {self._found[role]} to {after.tolist()}."
        return result, ""


# A column has an item for each transition: a tuple in the two of observations, and else a number.
# The tuple is empty where the buffer gave None. A column with no known name is keyed by its place.
Columns = dict[str | int, list[Any]]

FIELDS = ("obs", "action", "reward", "next_obs")
END_FIELDS = ("done", "terminated", "truncated", "mask", "discount", "n")


class UnreadableError(AssertionError):
    """A buffer gave something that cannot be read as transitions. The message says why."""


@contextlib.contextmanager
def readable(source: str, batch: object) -> Iterator[None]:
    """Turn a failure to read `batch` into an error that says what the method `source` must give."""
    try:
        yield
    except (IndexError, KeyError, TypeError, ValueError):
        raise UnreadableError(
            f"{source} returned {checks.brief(batch)}. It must give obs, action, reward, next_obs "
            "and a done, mask or discount, in one of the forms that the check's docstring lists."
        ) from None


def read_batch(batch: Any) -> Columns:
    """Return the columns of a sample, whose observations have two numbers each.

    It is a tuple, dict or object of columns, or a list of rows in any of those forms. Either may
    come first in a tuple, before its indices or weights.
    """
    fields = _named(batch)
    if not fields:
        items = list(batch.values() if isinstance(batch, Mapping) else batch)
        first = items[0]
        if _is_record(first) and _is_record(items[-1]):
            return read_rows(items)
        if _is_record(first) or (isinstance(first, (list, tuple)) and _is_record(first[0])):
            return read_batch(first)
        fields = {place: item for place, item in enumerate(items) if item is not None}
    return _by_role({key: _column(key, field) for key, field in fields.items()})


def read_rows(items: list[Any]) -> Columns:
    """Copy transitions into columns: by role if they name their fields, and else by place."""
    rows = [_named(item) or dict(enumerate(item)) for item in items]
    return _by_role({key: [_numbers(row[key]) for row in rows] for key in rows[0]})


def _named(item: Any) -> dict[Any, object]:
    """Return the fields by role, or {} if their names do not cover a transition."""
    if type(item) in (list, tuple):
        return {}
    if isinstance(item, np.ndarray):  # only a structured one has names
        item = {name: item[name] for name in item.dtype.names or ()}
    keyed = hasattr(item, "keys")
    found = _roles(tuple(item.keys() if keyed else getattr(item, "_fields", None) or dir(item)))
    if not all(role in found for role in FIELDS):
        return {}
    fields = {role: item[name] if keyed else getattr(item, name) for role, name in found.items()}
    return {role: x for role, x in fields.items() if x is not None or role == "next_obs"}


@functools.lru_cache(maxsize=16)  # every row of every sample asks
def _roles(names: tuple[object, ...]) -> dict[str, str]:
    public = [name for name in names if isinstance(name, str) and not name.startswith("_")]
    return match(public, FIELDS + END_FIELDS)


def _is_record(item: object) -> bool:
    """Say whether this holds several fields, which differ in size, and not one field of many."""
    if isinstance(item, (list, tuple)) and not _named(item):
        if any(isinstance(x, (list, tuple)) and _is_record(x) for x in item):
            return False
        return len({len(_numbers(x)) for x in item if x is not None}) > 1
    return not hasattr(item, "shape") and bool(_named(item))


def _numbers(value: object) -> tuple[float, ...]:
    """Return the numbers in a scalar, array, tensor or list of them, or none for None."""
    if value is None:
        return ()
    if isinstance(value, (list, tuple)):
        return tuple(number for item in value for number in _numbers(item))
    return tuple(map(float, as_numpy(value).ravel().tolist()))


def _column(key: str | int, field: object) -> list[tuple[float, ...]]:
    """Return the numbers of each transition in one field."""
    if isinstance(field, (list, tuple)):
        return [_numbers(item) for item in field]
    array = np.atleast_1d(as_numpy(field)).astype(np.float64)
    shape = (len(array), -1) if isinstance(key, int) else (-1, 2 if key.endswith("obs") else 1)
    return list(map(tuple, array.reshape(shape).tolist()))


def _by_role(fields: dict[Any, list[tuple[float, ...]]]) -> Columns:
    """Name the fields that every transition has, and unpack those that are one number."""
    if "obs" not in fields:  # observations are known by their width, and the rest by their order
        wide = [key for key, field in fields.items() if len(field[0]) in (0, 2)]
        narrow = [key for key, field in fields.items() if len(field[0]) == 1]
        keys = {"obs": wide[0], "action": narrow[0], "reward": narrow[1], "next_obs": wide[1]}
        further = {key: fields[key] for key in narrow[2:]}
        fields = {role: fields[key] for role, key in keys.items()} | further
    if len(set(map(len, fields.values()))) > 1 or not fields["obs"]:
        raise ValueError("the columns are empty or unequal")
    return {
        key: field if key in ("obs", "next_obs") else [number for (number,) in field]
        for key, field in fields.items()
    }
