"""How a user's function wants its data laid out, and which cases that layout can hold."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterable

import numpy as np

from envtools._data import checks
from envtools.testing import _names
from envtools.testing._cases import Case, Estimator

Convention = str | Collection[str] | None

WORDS = {
    "done": "one flag, set at an episode's last step",
    "masks": "1 - done",
    "discounts": "gamma * (1 - done)",
    "starts": "the flag comes a row later, at an episode's first step",
    "T+1": "values with one row more than the rewards",
    "last_value": "the one value after the last row",
    "torch": "tensors",
}
BUFFER_WORDS = ("done", "masks")
MERGED_FLAG = "One flag for both kinds of ending cannot express a time limit"
_SETTINGS = {"gae": ["gamma", "lam"], "nstep": ["gamma", "n"], "returns": ["gamma"]}
_ENDINGS = {"terminated", "truncated", "done", "mask", "discount", "episode_start"}


def parse(convention: Convention, known: Collection[str]) -> set[str]:
    """Return the words of a convention, or raise an error that lists those that work."""
    if convention is None:
        return set()
    listed = ", ".join(map(repr, known))
    problem = f"convention must be None, or one or a tuple of {listed}, got {convention!r}"
    words = [convention] if isinstance(convention, str) else convention
    if not isinstance(words, (list, tuple, set, frozenset)):
        raise TypeError(problem)
    by_stem = {_stem(word): word for word in known}
    if not all(isinstance(word, str) and _stem(word) in by_stem for word in words):
        raise ValueError(problem)
    words = [by_stem[_stem(word)] for word in words]
    if len({"done", "masks", "discounts"}.intersection(words)) > 1:
        raise ValueError(f"{problem}, which names two forms of the same flag. Keep one")
    return set(words)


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


def distinct(cases: Iterable[Case], fit: Callable[[Case], Case]) -> list[Case]:
    """Fit each case to a layout, and leave out those that then repeat another."""
    kept: dict[object, Case] = {}
    for case in map(fit, cases):
        arrays = (case.reward, case.terminated, case.truncated)
        key = (case.reward.shape, *case.settings.values(), *(x.tobytes() for x in arrays))
        kept.setdefault(key, case)
    return list(kept.values())


class Layout:
    """A function, and the arguments that it takes under a convention.

    Attributes:
        limitation: Why the bootstrap at a time limit is not tested, or "" if it is.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        estimator: Estimator,
        convention: Convention,
        one_episode: bool,
    ) -> None:
        self._words = parse(convention, WORDS)
        self._one_episode = one_episode
        flags, extra_flags = self._flag_roles()
        values, extra_values = self._value_roles(estimator)
        settings = _SETTINGS[estimator]
        usual = ["reward", *values, *flags, *settings]
        optional = {*extra_flags, *extra_values}
        if "discounts" in self._words:
            optional.add("gamma")
        if one_episode:
            optional.update(flags)
        if estimator == "returns":  # plain Monte Carlo code takes no values
            optional.update(values)

        wanted = f"fn must be a function that takes the keywords {', '.join(usual)}"
        if not callable(fn):
            raise TypeError(f"{wanted}, got {checks.brief(fn)}")
        self._signature = _names.Signature(fn)
        roles = [*usual, *extra_flags, *extra_values]
        self._found = _names.match(self._signature.names, roles)
        if self._signature.takes_keywords:  # its options with defaults are its own affair
            self._found = {role: role for role in usual}
            self._found |= _names.match(self._signature.required, roles)
        problems = [f"nothing fills {name!r}" for name in self._signature.unfilled(self._found)]
        problems += [f"it lacks {x!r}" for x in usual if x not in {*self._found, *optional}]
        if problems:
            words = ", ".join(f"{word!r} ({meaning})" for word, meaning in WORDS.items())
            raise TypeError(
                f"{wanted}, but {' and '.join(problems)}. A lambda can rename them. For another "
                f"layout, pass one_episode=True or a convention: {words}, or a tuple of these"
            )
        self._takes_flags = bool(_ENDINGS & self._found.keys())
        self._takes_values = bool({"value", "next_value", "last_value"} & self._found.keys())
        self.limitation = self._limitation()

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

    def _value_roles(self, estimator: Estimator) -> tuple[list[str], list[str]]:
        """Return the values that the function must take, and those that it may take besides."""
        roles = []
        by_row = estimator == "gae" or (estimator == "nstep" and "last_value" in self._words)
        if by_row or "T+1" in self._words:
            roles.append("value")
        if "last_value" in self._words:
            roles.append("last_value")
        elif "T+1" not in self._words:
            roles.append("next_value")
        return roles, ["value"] * ("value" not in roles and "last_value" in self._words)

    def _limitation(self) -> str:
        taken = self._found.keys()
        if not self._takes_values:
            return "A function that takes no value cannot bootstrap at a time limit"
        if self._one_episode and (not self._takes_flags or "terminated" in taken):
            return ""
        if len((_ENDINGS | {"bad_mask"}) & taken) == 1:
            return MERGED_FLAG
        if "next_value" not in taken and not self._one_episode:
            return "With no place for a final observation's value, it cannot express a time limit"
        return ""

    def fit(self, case: Case) -> Case:
        """Return the nearest case that this layout can hold."""
        if self._one_episode and (case.ended[:-1].any() or not case.ended[-1].all()):
            terminated = np.zeros_like(case.terminated)
            truncated = np.zeros_like(case.truncated)
            terminated[-1] = case.terminated[-1]
            truncated[-1] = case.truncated[-1] | ~case.terminated[-1]
            case = case.but(terminated=terminated, truncated=truncated)
        if not self._takes_values:
            return case.but(next_value=np.zeros_like(case.next_value))
        if "next_value" not in self._found:  # after an ending, it sees the new episode's value
            case = case.but(next_value=np.concatenate([case.value[1:], case.next_value[-1:]]))
        if self.limitation and _ENDINGS & self._found.keys() == {"terminated", "truncated"}:
            return _with_blank_time_limits(case)  # it must still stop there
        if self.limitation:
            return without_time_limits(case)
        if not self._takes_flags:  # the caller says that an episode terminated by a value of 0
            return case.but(next_value=np.where(case.terminated, 0, case.next_value))
        return case

    def arrays(self, case: Case) -> dict[str, np.ndarray]:
        """Return the arrays that the function takes, by role. A `last_` one has a single row."""
        arrays = {"reward": case.reward, "value": case.value, "next_value": case.next_value}
        if "T+1" in self._words:
            arrays["value"] = np.concatenate([case.value, case.next_value[-1:]])
        arrays["last_value"] = case.next_value[-1:]
        arrays |= self._flags(case)
        return {role: x for role, x in arrays.items() if role in self._found}

    def _flags(self, case: Case) -> dict[str, np.ndarray]:
        ended = case.ended
        terminated = case.terminated
        cut = case.truncated & ~terminated
        flags = {"terminated": terminated, "truncated": case.truncated}
        if "terminated" not in self._found:  # beside a merged flag, it has to tell them apart
            flags["truncated"] = cut
        flags["last_done"] = ended[-1:]
        flags["last_mask"] = (~ended[-1:]).astype(np.float32)
        if "starts" in self._words:
            first = np.ones_like(ended[:1])
            rows = len(ended) + self._found.keys().isdisjoint({"last_done", "last_mask"})
            ended = np.concatenate([first, ended])[:rows]
            terminated = np.concatenate([first, terminated])[:rows]
            cut = np.concatenate([~first, cut])[:rows]
        flags["done"] = flags["episode_start"] = ended
        flags["mask"] = (~ended).astype(np.float32)
        flags["bad_mask"] = (~cut).astype(np.float32)
        flags["discount"] = (case.gamma * ~terminated).astype(np.float32)
        return flags

    def shown(self, case: Case) -> dict[str, np.ndarray]:
        """Return `arrays` under the function's own names, with each `last_` one in row `T`."""
        columns = {}
        for role, x in self.arrays(case).items():
            if role.startswith("last_"):
                x = np.concatenate([np.full(case.reward.shape, None), x.astype(object)])
            columns[self._found[role]] = x
        return columns

    def call(self, case: Case, batched: bool) -> tuple[object, str]:
        """Run the function. Return its result, and a complaint if it changed an input."""
        originals = {}
        for role, x in self.arrays(case).items():
            if not batched:
                x = x[:, 0]
            originals[role] = x[0] if role.startswith("last_") else x
        given = {role: self._argument(role, x) for role, x in originals.items()}
        result = self._signature.call(self._found, given | case.settings)
        for role, argument in given.items():
            after = np.asarray(argument)
            if not np.array_equal(after, originals[role]):
                return result, f"It changed {self._found[role]} to {after.tolist()}."
        return result, ""

    def _argument(self, role: str, x: np.ndarray) -> object:
        if "torch" not in self._words:
            return x.copy()
        if role not in ("terminated", "truncated"):  # torch refuses `1 - done` on bools
            x = x.astype(np.float32)
        return importlib.import_module("torch").tensor(x)
