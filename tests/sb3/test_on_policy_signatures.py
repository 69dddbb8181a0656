"""The on-policy classes show SB3's parameters, to `help` and to type checkers."""

import ast
import inspect

import pytest
import sb3_contrib
import stable_baselines3

from envtools import sb3
from envtools.sb3 import _constructors


@pytest.mark.parametrize(
    "stock",
    [
        stable_baselines3.A2C,
        stable_baselines3.PPO,
        sb3_contrib.RecurrentPPO,
        sb3_contrib.TRPO,
        sb3_contrib.MaskablePPO,
    ],
)
def test_the_parameters_are_those_of_the_installed_class(stock):
    signature = inspect.signature(stock)
    added = ["direct"] if stock.__name__ in ("A2C", "PPO") else []
    ours = inspect.signature(getattr(sb3, stock.__name__))
    assert list(ours.parameters) == [*signature.parameters, *added]
    assert ours.replace(parameters=map(ours.parameters.get, signature.parameters)) == signature
    nodes = ast.walk(ast.parse(inspect.getsource(_constructors)))
    stubs = {node.name: node.body[0] for node in nodes if isinstance(node, ast.ClassDef)}
    declared = [arg.arg for arg in stubs[f"Stock{stock.__name__}"].args.args]
    assert declared == ["self", *(name for name in signature.parameters if name[0] != "_")]
    assert [arg.arg for arg in stubs[f"Stock{stock.__name__}"].args.kwonlyargs] == added
