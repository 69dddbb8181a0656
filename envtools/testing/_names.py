"""The names that people give to the arguments and fields of return code and buffers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter

# Names are compared in lower case, without underscores and without a plural's or a batch's suffix.
_USUAL = {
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
    name = name.lower().removesuffix("_batch").removesuffix("_buf")
    if name.endswith("_") and name != "lambda_":  # `state_` is the next state
        name += "'"
    return name.replace("_", "")


def match(names: Iterable[str], roles: Iterable[str]) -> dict[str, str]:
    """Map each role to the name that stands for it. Exact names, then earlier roles, come first."""
    free = list(names)
    roles = list(roles)
    found = {role: role for role in roles if role in free}
    free = [name for name in free if name not in found]
    for role in roles:
        for usual in _USUAL[role].split():
            spellings = (usual, usual + "s", usual + "es")
            fitting = [name for name in free if _plain(name) in spellings]
            if fitting and role not in found:
                found[role] = fitting[0]
                free.remove(fitting[0])
    return found


class Signature:
    """The parameters of a user's function or class, for calling it by what they mean."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self._fn = fn
        parameters = _parameters(fn)
        self.takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.takes_positions = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        if inspect.isclass(fn) and self.takes_keywords:  # it passes them on to its base class
            parameters += _inherited(fn)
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


def _inherited(kind: type) -> list[Parameter]:
    parameters = []
    for base in kind.__mro__[1:-1]:
        if "__init__" in vars(base):
            parameters += _parameters(vars(base)["__init__"])[1:]
            if not parameters or parameters[-1].kind is not Parameter.VAR_KEYWORD:
                break
    return parameters
