"""Whether the methods that the direct path stands in for are still the ones that it matches.

A user may override or patch them, and a release of SB3 may change them.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import NamedTuple

import torch
from stable_baselines3.common import policies

_ON_ALGORITHMS = "train collect_rollouts predict _sample_action"
_ON_MODULES = "__call__ _call_impl _compiled_call_impl forward forward_actor forward_critic"
_ON_POLICIES = (
    "extract_features evaluate_actions predict_values get_distribution _predict obs_to_tensor "
    "_get_action_dist_from_latent set_training_mode parameters"
)
_ON_DISTRIBUTIONS = "proba_distribution log_prob entropy sample rsample get_actions"
_ON_BUFFERS = "add get _get_samples to_torch update_priorities"
_ON_OPTIMIZERS = "step zero_grad"
NAMES = frozenset(
    f"{_ON_ALGORITHMS} {_ON_MODULES} {_ON_POLICIES} {_ON_DISTRIBUTIONS} {_ON_BUFFERS} "
    f"{_ON_OPTIMIZERS}".split()
)
"""The methods that the direct path would fail to call."""

_FUNCTIONS = (
    (torch.nn.utils, "clip_grad_norm_"),
    (torch.nn.functional, "mse_loss"),
    (torch.nn.functional, "smooth_l1_loss"),
    (policies, "preprocess_obs"),
)
_LIBRARIES = ("envtools", "stable_baselines3", "torch")

# The `fingerprint` of each of SB3's methods in the releases that the direct path was held against:
# 2.7.0, 2.7.1, 2.8.0, 2.9.0 and 2.9.2. Before adding one, read the change and run the tests on it.
_KNOWN = frozenset(
    """
    0211f434 03e55c0d 058e472c 0702dba9 0b9be7db 0c93b6b6 0cc06a2b 0d1ada0a 1b5384d7 1ebd93e7
    2043c207 20c47c7f 21a7db72 2483cd20 2d6ffc4f 2f69ba8a 3007aab5 4e1ee0a1 54c9ea4c 62f28a7c
    68db8cba 6ab8411b 6b607ef9 750b6dc6 7b0af868 7b15a056 7f071bd9 81c3c2a8 82c323b1 84d0acd7
    872a55fd 88e4d73d 8966171c 8dace1eb 9170df04 97948e72 97c14743 9a77ff61 a1f49bf3 a254648f
    a4f542ee a880342a ac669257 b04c9758 b230d3b3 b3c3c0f7 ba9239ea bc4750b4 be503d48 beb7ba34
    c46d1a26 c5eba014 c7571452 cbb1990c cc8c58f8 d01414a2 d02ebc7d d113bc66 d527549e d8e056f9
    dec27cbe e165af35 e77269de ebbc09d2 ec6f7e62 eddcd101 effade03 f7433c9b
    """.split()  # noqa: SIM905
)
# Syntax that has no effect, or that only some versions of Python report.
_IGNORED = ("annotation", "returns", "type_comment", "type_params", "kind")


class _Verdict(NamedTuple):
    reason: str | None
    namespaces: list[Mapping[str, object]]  # of the classes, as they are now
    copies: list[dict[str, object]]  # as they were
    functions: list[object]


_verdicts: dict[frozenset[type], _Verdict] = {}


def changed_method(objects: list[object], *more: type) -> str | None:
    """Name a method of these objects, or of `more` classes, that is not the one we match."""
    for item in objects:
        if not NAMES.isdisjoint(item.__dict__):
            name = min(NAMES.intersection(item.__dict__))
            return f"{type(item).__name__}.{name} is replaced on the instance"
    # Judging classes takes milliseconds, and seeing that they are as they were, microseconds.
    kinds = frozenset((*map(type, objects), *more))
    functions = [getattr(module, name) for module, name in _FUNCTIONS]
    verdict = _verdicts.get(kinds)
    if verdict is None or functions != verdict.functions or not _holds(verdict):
        classes = sorted({base for kind in kinds for base in kind.__mro__[:-1]}, key=str)
        namespaces: list[Mapping[str, object]] = [vars(kind) for kind in classes]
        copies = [dict(namespace) for namespace in namespaces]
        verdict = _verdicts[kinds] = _Verdict(_judge(classes), namespaces, copies, functions)
    return verdict.reason


def _holds(verdict: _Verdict) -> bool:
    try:
        return verdict.namespaces == verdict.copies
    except (ValueError, RuntimeError):  # a class attribute has become another array or tensor
        return False


def _judge(classes: Iterable[type]) -> str | None:
    functions = {}
    for module, name in _FUNCTIONS:
        functions[name] = getattr(module, name)
        if not is_original(functions[name], name):
            return f"{module.__name__}.{name} is patched"
    for kind in classes:
        for name in sorted(NAMES.intersection(vars(kind))):
            label = f"{kind.__name__}.{name}"
            method = functions[label] = vars(kind)[name]
            if kind.__module__.partition(".")[0] not in _LIBRARIES:
                return f"{label} is overridden"
            # torch.nn.Module keeps some functions under other names, and a placeholder of None.
            is_base = kind is torch.nn.Module
            if is_base and method is None:
                del functions[label]
            elif not is_original(method, "" if is_base else label):
                return f"{label} is patched"
    for label, function in functions.items():
        is_sb3 = function.__module__.startswith("stable_baselines3")
        if is_sb3 and fingerprint(inspect.unwrap(function).__code__) not in _KNOWN:
            return f"this SB3's {label} is not one that the direct path is known to match"
    return None


def is_original(function: object, name: str) -> bool:
    """Tell whether a function, and all that it wraps, is a library's own of that name."""
    if not isinstance(function, FunctionType) or not function.__qualname__.endswith(name):
        return False
    # `functools.wraps` copies a function's names, but not its globals.
    if function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        return False
    wrapped = getattr(function, "__wrapped__", None)
    return wrapped is None or is_original(wrapped, name)


@functools.cache
def fingerprint(code: CodeType) -> str | None:
    """Hash a function's syntax, without its comments, docstring, annotations and layout."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):  # installed without its source
        return None
    return hashlib.sha256(" ".join(_words(tree.body)).encode()).hexdigest()[:8]


def _words(node: object) -> Iterator[str]:
    """Spell out a syntax tree. The text of `ast.dump` differs between versions of Python."""
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # a docstring
    elif isinstance(node, ast.JoinedStr):
        yield "message"  # Python 3.12 parses f-strings anew
    elif isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            if field not in _IGNORED:
                yield field
                yield from _words(value)
        yield ")"
    else:
        yield repr(node)
