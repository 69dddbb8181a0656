"""The public names and signatures, and the layers. Run this file to rewrite `api.txt`."""

import ast
import dataclasses
import enum
import graphlib
import importlib
import inspect
import re
import sys
import typing
from pathlib import Path

import pytest

import envtools

PACKAGE = Path(envtools.__file__).parent
RECORD = Path(__file__).with_name("api.txt")
PRIVATE_CONSTRUCTORS = {"Chunk", "WorkerContext", "VectorEnvReport", "Prefetch", "BlockVectorEnv"}
# Attributes of SB3's buffer, which ours must stand in for.
SB3_INTERNALS = {"actions", "dones", "full", "next_observations", "observations", "pos"}
SB3_INTERNALS |= {"rewards", "timeouts"}
PROTOCOLS = {"__enter__", "__getitem__", "__iter__", "__len__", "__next__"}

# Each row, with its parts in order and the other packages that it and the rows below may import.
LAYERS = [
    (["_data"], ["numpy", "gymnasium"]),
    (["_jit", "_system", "returns"], ["numba", "llvmlite"]),
    (
        ["_envs", "_processes", "vector", "_recording", "wrappers"],
        ["cloudpickle", "tqdm", "ale_py", "gym", "shimmy"],
    ),
    (["_table", "buffers", "batching", "_normalize", "datasets"], ["lz4"]),
    (["parallel"], ["ray", "torch"]),  # torch, to unpickle tensors that were published
]
# Each adapter may add only these to the layers above.
ADAPTERS = {
    "torch": ["torch"],
    "sb3": ["envtools.torch", "torch", "stable_baselines3", "sb3_contrib"],
    "minari": ["minari"],
    "plot": ["matplotlib"],
    "testing": ["hypothesis"],
}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}
PUBLIC = sorted(name for name in MODULES if "._" not in name)
if sys.version_info < (3, 11):  # Minari needs 3.11
    PUBLIC.remove("envtools.minari")


def ours(value):
    return getattr(value, "__module__", "").startswith("envtools")


def signature(fn):
    found = inspect.signature(fn)
    parameters = [
        p.replace(annotation=p.empty, default=getattr(p.default, "name", p.default))
        if isinstance(p.default, enum.Enum)
        else p.replace(annotation=p.empty)
        for p in found.parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + ("" if inspect.ismodule(value) else signature(value))
        return
    own = ours(value.__init__) and value.__name__ not in PRIVATE_CONSTRUCTORS
    yield name + (signature(value.__init__) if own else str(getattr(value, "_fields", "")))
    members = {key for kind in value.__mro__ if ours(kind) for key in vars(kind)}
    if dataclasses.is_dataclass(value):
        members |= {field.name for field in dataclasses.fields(value)}
    documented = (inspect.getdoc(value) or "").partition("Attributes:\n")[2]
    members |= set(re.findall(r"^    (\w+):", documented, re.MULTILINE))
    if value is envtools.Steps:
        members |= set(vars(envtools.Steps([0], terminated=[0], truncated=[0])))
    # What overrides a method of Gymnasium, SB3 or torch has its signature from there.
    theirs = {key for kind in value.__mro__ if not ours(kind) for key in vars(kind)}
    for key in sorted(members - theirs - SB3_INTERNALS):
        member = getattr(value, key, None)
        if not key.startswith("_") or (key in PROTOCOLS and member):
            yield f"{name}.{key}" + (signature(member) if inspect.isroutine(member) else "")


def public_api():
    seen = {}
    for module in map(importlib.import_module, PUBLIC):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            first = seen.setdefault(value, name)
            yield from describe(name, value) if first == name else [f"{name} = {first}"]
    yield from describe("<a row of compare>", type(envtools.batching.compare([1])[0]))
    with envtools.batching.prefetch([]) as ahead:
        yield from describe("<the result of prefetch>", type(ahead))
    with envtools.make_vec("CartPole-v1", 1) as envs:
        yield from describe("<the result of make_vec>", type(envs))


def test_the_public_names_and_signatures_are_those_on_record():
    record = RECORD.read_text("utf-8").splitlines()
    if "envtools.minari" not in PUBLIC:
        record = [line for line in record if not line.startswith("envtools.minari.")]
    assert list(public_api()) == record


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_module_lists_and_documents_all_that_it_defines(name):
    module = importlib.import_module(name)
    tree = ast.parse(MODULES[name].read_text("utf-8"))
    defined = {node.name for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    assert {key for key in defined if not key.startswith("_")} <= set(module.__all__)
    assert all(getattr(module, key).__doc__ for key in module.__all__)


@pytest.mark.parametrize("kind", [envtools.Chunk, envtools.EpisodeScore, envtools.Transitions])
def test_the_fields_of_the_data_types_have_hints_that_resolve(kind):
    assert list(typing.get_type_hints(kind)) == list(kind.__annotations__)


def imports(path):
    """Yield what a file imports when it runs, at any depth, by statement or by name."""
    source = re.sub(
        r"^if TYPE_CHECKING:\n(?: .*\n|\n)*", "if 0: pass\n", path.read_text("utf-8"), flags=re.M
    )
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("require"):
            yield node.args[0].value


def test_each_part_imports_only_from_the_layers_above_it():
    allowed, so_far = {}, set(sys.stdlib_module_names)
    for parts, packages in LAYERS:
        so_far |= set(packages)
        for part in parts:
            allowed[part] = so_far = so_far | {f"envtools.{part}"}
    for part, packages in ADAPTERS.items():
        allowed[part] = so_far - {"ray", "torch"} | {f"envtools.{part}", *packages}
    wrong = [
        f"{name} imports {target}"
        for name, path in MODULES.items()
        for target in (imports(path) if name != "envtools" else ())
        if ".".join(target.split(".")[: 1 + target.startswith("envtools.")])
        not in allowed[name.split(".")[1]]
    ]
    assert not wrong


def test_no_modules_import_each_other_in_a_circle_even_lazily_or_for_types():
    graph = {name: set() for name in MODULES}
    for name, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in MODULES:
                parts = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {part if part in MODULES else node.module for part in parts}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


if __name__ == "__main__":
    RECORD.write_text("\n".join(public_api()) + "\n")
