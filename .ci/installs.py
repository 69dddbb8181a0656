"""Install envtools as its users do, in clean environments outside the checkout, and run it."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = [sys.executable, "-m", "uv", "--quiet"]
COLLECT = "import envtools; chunk = envtools.Collector('CartPole-v1', length=50).collect()"

# The main job of each extra: a script in examples/ with its arguments, or a line of Python.
JOBS = {
    "": "quickstart.py",
    "torch": "a2c.py --steps 20000",
    "sb3": "sb3_ppo.py --steps 2000",
    "testing": "from envtools.testing import assert_chunk, strategies as s; import hypothesis as h;"
    "h.given(s.chunks())(h.settings(deadline=None)(assert_chunk))()",
    "atari": "import envtools as e; replay = e.ReplayBuffer(99, gamma=0.9, compress=True);"
    "replay.add(e.Collector(e.make_atari('pong', 2), length=9).collect()); replay.sample(4)",
    "gym": "import envtools, gym; env = gym.make('Pendulum-v1', disable_env_checker=True);"
    "envtools.Collector(env, length=9).collect()",
    "plot": f"{COLLECT}; from envtools import plot; plot.timeline(chunk).figure.savefig('a.png')",
    "minari": f"{COLLECT}; from envtools import minari as m; episodes = envtools.batching.episodes;"
    "m.to_dataset(episodes(chunk), 'test-v0', env='CartPole-v1'); next(m.from_dataset('test-v0'))",
    "ray": "from envtools.parallel import ActorPool;"
    "p = ActorPool('CartPole-v1', None, actors=1, length=9, backend='ray'); next(p); p.close()",
}


def run(*command, cwd, **variables):
    variables = {**os.environ, "MPLBACKEND": "agg", "MINARI_DATASETS_PATH": str(cwd), **variables}
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        variables.pop(name, None)
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def install(folder, source, extras, python=sys.executable, *options):
    """Make a new environment in `folder`, and return its Python."""
    run(*UV, "venv", "--python", python, "venv", cwd=folder)
    target = folder / "venv" / "bin" / "python"
    name = f"envtools[{extras}]" if extras else "envtools"
    run(*UV, "pip", "install", "--python", target, f"{name} @ {source}", *options, cwd=folder)
    return target


def extra_alone(folder, source, extra):
    python = install(folder, source, extra, sys.executable, "-c", ROOT / "constraints.txt")
    script, *arguments = JOBS[extra].split()
    job = (
        [ROOT / "examples" / script, *arguments] if script.endswith(".py") else ["-c", JOBS[extra]]
    )
    run(python, *job, cwd=folder)
    return "ran its job"


def read_only(folder, source):
    """Run where nothing can be written: as root, that takes another user."""
    python = install(folder, source, "")
    script = shutil.copy(ROOT / "examples" / "quickstart.py", folder)
    run("chmod", "-R", "a+rX,a-w", folder, cwd=folder)
    try:
        start = f"import runpy; runpy.run_path({script!r}, run_name='__main__')"
        if os.geteuid() == 0:  # keep only the right to read, as Python may live in root's home
            user = ["setpriv", "--reuid=65534", "--inh-caps=+dac_read_search"]
            user.append("--ambient-caps=+dac_read_search")
        else:
            user = []
        run(*user, python, "-c", start, cwd=folder, HOME=str(folder), XDG_CACHE_HOME=str(folder))
        if written := list(folder.rglob("*.nbi")):
            raise RuntimeError(f"the install was not read-only: {written}")
    finally:
        run("chmod", "-R", "u+w", folder, cwd=folder)
    return "ran with no writable folder"


def whole_suite(folder, source, python, lowest):
    """Run the tests against the installed package, with the lowest or the newest versions."""
    options = ["-c", floors(folder)] if lowest else []
    target = install(folder, source, "dev", python, *options)
    for name in ("tests", "examples", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "CHANGELOG.md"):
        shutil.copy(ROOT / name, folder)
    brief = "-q", "--tb=short", "--disable-warnings"
    output = run(target, "-m", "pytest", "-n", "2", *brief, cwd=folder)
    summary = output.splitlines()[-1]
    shown = "gymnasium", "numpy", "numba", "stable-baselines3", "torch", "ray"
    frozen = run(*UV[:-1], "pip", "freeze", "--python", target, cwd=folder).split()
    return f"{summary}, with {', '.join(x for x in frozen if x.partition('==')[0] in shown)}"


def floors(folder):
    """Pin each dependency to the lowest version that pyproject.toml allows."""
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    found = (re.fullmatch(r"([\w-]+)(\[.*])?>=(.+)", line) for group in groups for line in group)
    pins = [f"{floor[1]}=={floor[3]}" for floor in found if floor]
    (folder / "floors.txt").write_text("\n".join(pins))
    return folder / "floors.txt"


def main():
    groups = ["wheel", "git", "read-only", "lowest", "newest"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(groups)}")
    chosen = parser.parse_args().groups or groups
    if unknown := set(chosen) - set(groups):
        parser.error(f"unknown groups {sorted(unknown)}; choose from {groups}")

    with tempfile.TemporaryDirectory() as built:
        os.chmod(built, 0o755)
        run(*UV, "build", "--out-dir", built, cwd=ROOT)  # the sdist, and the wheel from that
        wheel = next(Path(built).glob("*.whl")).as_uri()
        checks = [
            (group, extra or "no extras", extra_alone, source, extra)
            for group, source in (("wheel", wheel), ("git", f"git+{ROOT.as_uri()}"))
            for extra in JOBS
        ]
        checks += [
            ("read-only", "no extras", read_only, wheel),
            ("lowest", "Python 3.10", whole_suite, wheel, "3.10", True),
            ("newest", "Python 3.13", whole_suite, wheel, "3.13", False),
        ]
        failed = False
        for group, name, check, *arguments in (row for row in checks if row[0] in chosen):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    result = check(Path(folder), *arguments)
                except RuntimeError as error:
                    failed, result = True, f"FAILED: {error}"
            print(f"{group}, {name}: {result}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
