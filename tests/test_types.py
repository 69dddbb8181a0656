"""What mypy makes of a user's scripts, in `typed/`, and what the docstrings must say."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_api import PRIVATE_CONSTRUCTORS, PUBLIC, ours

ROOT = Path(__file__).parent.parent
SCRIPTS = ("tests/typed/right.py", "tests/typed/wrong.py")


@pytest.fixture(scope="module")
def errors():
    """Map each script to its `(line, error code, message)`s. The cache is that of `make lint`."""
    command = [sys.executable, "-m", "mypy", *SCRIPTS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1, result.stdout + result.stderr  # 2 means that it did not finish
    found = {script: [] for script in SCRIPTS}
    pattern = r"^(.+?):(\d+): error: (.*)  \[([\w-]+)\]$"
    for path, line, message, code in re.findall(pattern, result.stdout, re.MULTILINE):
        found.setdefault(Path(path).as_posix(), []).append((int(line), code, message))
    return found


def test_right_uses_pass(errors):
    assert errors["tests/typed/right.py"] == []


def test_each_planted_mistake_is_reported_on_its_line(errors):
    lines = (ROOT / "tests/typed/wrong.py").read_text().splitlines()
    planted = {
        (number, line.partition("# error: ")[2])
        for number, line in enumerate(lines, 1)
        if "# error: " in line
    }
    assert len(planted) >= 12
    assert {(line, code) for line, code, _ in errors["tests/typed/wrong.py"]} == planted


def public_callables():
    """Yield the name, docstring and function of each public function, constructor and method."""
    for module in map(importlib.import_module, PUBLIC):
        for key in module.__all__:
            value = getattr(module, key)
            if inspect.isfunction(value):
                yield f"{value.__module__}.{key}", value.__doc__, value
            elif inspect.isclass(value):
                yield from callables_of(value)


def callables_of(kind):
    if ours(kind.__init__) and kind.__name__ not in PRIVATE_CONSTRUCTORS:
        yield kind.__name__, inspect.getdoc(kind), kind.__init__
    # What overrides a method of Gymnasium, SB3 or torch is documented there.
    theirs = {key for base in kind.__mro__ if not ours(base) for key in vars(base)}
    for key in dir(kind):
        method = getattr(kind, key, None)
        if inspect.isroutine(method) and key[0] != "_" and key not in theirs and ours(method):
            yield method.__qualname__, inspect.getdoc(method), method


def omissions(doc, fn):
    signature = inspect.signature(fn)
    parameters = [key for key in signature.parameters if key != "self" and key[0] != "_"]
    # The arguments of a dataclass are its attributes.
    listed = re.findall(r"^ *(?:Args|Keyword Args|Attributes):\n((?: +.*\n?)+)", doc, re.MULTILINE)
    if parameters and not listed:
        yield "Args"
    gives = signature.return_annotation not in (None, "None") and fn.__name__ != "__init__"
    if gives and not re.search(r"^ *(Returns|Yields):$", doc, re.MULTILINE):
        yield "Returns"


def test_every_public_callable_documents_its_arguments_and_its_result():
    missing = {name: list(omissions(doc or "", fn)) for name, doc, fn in public_callables()}
    assert len(missing) > 40
    assert {name: sections for name, sections in missing.items() if sections} == {}
