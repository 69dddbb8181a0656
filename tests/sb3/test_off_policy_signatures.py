"""The off-policy classes show SB3's parameters, to `help` and to type checkers."""

import ast
import inspect

import pytest
import stable_baselines3 as stock

from envtools import sb3
from envtools.sb3 import _constructors
from tests.sb3.off_helpers import stock_class

PRIORITIES = ["prioritized", "priority_alpha", "priority_beta"]
ADDED = {"DQN": [*PRIORITIES, "direct"], "QRDQN": PRIORITIES}
ADDED |= {name: [] for name in ("SAC", "TD3", "DDPG", "TQC", "CrossQ")}


@pytest.mark.parametrize("name", ADDED)
def test_the_signature_is_the_installed_one_and_then_our_keywords(name):
    ours = inspect.signature(getattr(sb3, name)).parameters
    theirs = inspect.signature(stock_class(name)).parameters
    assert list(ours) == [*theirs, *ADDED[name]]
    assert all(ours[key] == parameter for key, parameter in theirs.items())


@pytest.mark.parametrize("name", ADDED)
def test_type_checkers_see_the_same_parameters(name):
    nodes = ast.walk(ast.parse(inspect.getsource(_constructors)))
    (kind,) = (x for x in nodes if isinstance(x, ast.ClassDef) and x.name == f"Stock{name}")
    declared = kind.body[0].args
    real = [key for key in inspect.signature(stock_class(name)).parameters if key[0] != "_"]
    assert [arg.arg for arg in declared.args] == ["self", *real]
    assert [arg.arg for arg in declared.kwonlyargs] == ADDED[name]


@pytest.mark.parametrize("method", ["save", "load"])
def test_saving_and_loading_take_the_parameters_of_sb3(method):
    ours, theirs = (inspect.signature(getattr(kind, method)) for kind in (sb3.DQN, stock.DQN))
    assert [(p.name, p.default) for p in ours.parameters.values()] == [
        (p.name, p.default) for p in theirs.parameters.values()
    ]
