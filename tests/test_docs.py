"""The manual's Python blocks and the docstring examples run, and its shell commands parse."""

import argparse
import ast
import doctest
import importlib.util
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import envtools

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"\n\n```text\n(.*?)^```", re.MULTILINE | re.DOTALL)
ROUGH = re.compile(r"about \d+")  # a score, which varies with the machine's rounding
SHELL = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMANDS = [
    shlex.split(line.replace(r".venv\Scripts\python", "python"), comments=True)
    for page in PAGES
    for block in SHELL.findall(page.read_text("utf-8"))
    for line in block.splitlines()
]
PACKAGE = Path(envtools.__file__).parent
WITH_EXAMPLES = [path for path in PACKAGE.rglob("*.py") if ">>> " in path.read_text("utf-8")]


def name(path):
    return str(path.relative_to(ROOT if path.suffix == ".md" else PACKAGE.parent))


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setenv("MPLBACKEND", "agg")
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    left_out = False
    for block in BLOCK.finditer(text):
        if "envtools.minari" in block[1] and sys.version_info < (3, 11):
            left_out = True
            continue
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # for true line numbers
        if "import jax" in block[1]:  # its threads would make every later fork unsafe
            command = [sys.executable, "-c", lines_before + block[1]]
            subprocess.run(command, cwd=PACKAGE.parent, check=True)
            continue
        exec(compile(lines_before + block[1], str(page), "exec"), namespace)
        printed = capsys.readouterr().out
        if shown := OUTPUT.match(text, block.end()):
            assert ROUGH.sub("", printed) == ROUGH.sub("", shown[1])
    if left_out:
        pytest.skip("the other blocks ran, but Minari needs Python 3.11")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_no_block_escapes_the_tests(page):
    fences = re.findall(r"^.*(?:```|~~~).*$", page.read_text("utf-8"), re.MULTILINE)
    assert set(fences[::2]) <= {"```python", "```sh", "```text"}
    assert fences[1::2] == ["```"] * len(fences[::2])


def extras():
    table = (ROOT / "pyproject.toml").read_text("utf-8").split("optional-dependencies]")[1]
    return re.findall(r"^([\w-]+) = ", table.split("\n[")[0], re.MULTILINE)


class Parsed(Exception):
    """Stops a script as soon as it has read its arguments."""


def parse_only(monkeypatch, arguments):
    """Run what follows `python` up to the end of its `parse_args`, and return the result."""
    parse_args = argparse.ArgumentParser.parse_args

    def stop(parser):
        raise Parsed(parse_args(parser))

    run = runpy.run_module if arguments[0] == "-m" else runpy.run_path
    arguments = arguments[arguments[0] == "-m" :]
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    monkeypatch.setattr(sys, "argv", arguments)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(ROOT)
    with pytest.raises(Parsed) as stopped:
        run(arguments[0], run_name="__main__")
    return stopped.value.args[0]


@pytest.mark.skipif(not (ROOT / "Makefile").exists(), reason="the commands are for a checkout")
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: " ".join(command[:3]))
def test_shell_commands_are_accepted(command, monkeypatch):
    match command[bool(re.match(r"[A-Z_]+=", command[0])) :]:
        case ["make", target, *variables]:
            makefile = (ROOT / "Makefile").read_text("utf-8")
            assert f"\n{target}:" in makefile
            recipe = makefile.split(f"\n{target}:")[1].split("\n\n")[0]
            assert all(f"$({variable.split('=')[0]})" in recipe for variable in variables)
        case ["pip", "install", source] | ["python", "-m", "pip", "install", *_, source]:
            assert source[0] == "." and set(re.findall(r"\w+", source)) <= set(extras())
        case ["python", "-m", "venv" | "pytest" as module, *_]:
            assert importlib.util.find_spec(module)
        case ["python", *arguments]:
            if env := getattr(parse_only(monkeypatch, arguments), "env", None):
                gym.register_envs(importlib.import_module("ale_py"))
                gym.spec(env)
        case ["ray", "start", *arguments]:
            # This parses and starts nothing. It is kept out of this process, as Ray reads its
            # settings on import.
            code = f"from ray.scripts.scripts import start; start.make_context('', {arguments})"
            subprocess.run([sys.executable, "-c", code], check=True)
        case _:
            pytest.fail(f"no check for {command}")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", sorted(WITH_EXAMPLES), ids=name)
def test_docstring_examples(path):
    # The source is read, as doctest passes over classes that name another module as their home.
    module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )
    names, runner = vars(importlib.import_module(module)), doctest.DocTestRunner()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
            text = ast.get_docstring(node) or ""
            runner.run(doctest.DocTestParser().get_doctest(text, dict(names), module, None, 0))
    assert runner.tries and not runner.failures


def test_the_manual_lists_every_example():
    listed = re.findall(
        r"^\| `(\w+\.py)`", (ROOT / "docs" / "examples.md").read_text("utf-8"), re.M
    )
    assert sorted(listed) == sorted(path.name for path in (ROOT / "examples").glob("*.py"))


def test_the_manual_lists_every_extra():
    listed = re.findall(r"^\| `(\w+)`", (ROOT / "docs" / "installing.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(extras())
