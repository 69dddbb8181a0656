"""Workers and actors under a whole script: its interruption, its death and its imports."""

import os
import subprocess
import sys
import time
import venv

import pytest

from tests.vector import helpers as h

STUCK = """
    import os, subprocess, sys, time
    from envtools.parallel import ActorPool, run_workers

    def stuck(*_):
        simulator = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(600)"])
        os.write(1, b"%d %d\\n" % (os.getpid(), simulator.pid))
        time.sleep(600)

    try:
        if sys.argv[1] == "workers":
            run_workers(stuck, workers=2, total_steps=9)
        else:
            with ActorPool("CartPole-v1", lambda: stuck, actors=2, length=4) as pool:
                next(pool)
    except KeyboardInterrupt:
        print("interrupted")
        input()
"""


@pytest.mark.parametrize("tool", ["workers", "pool"])
@pytest.mark.parametrize("event", ["ctrl-c", "ctrl-c twice", "death"])
def test_nothing_outlives_ctrl_c_or_the_parent(tool, event, tmp_path):
    with h.script(tmp_path, STUCK, tool) as parent:
        family = {int(pid) for _ in range(2) for pid in parent.stdout.readline().split()}
        assert len(family) == 4
        if not h.WINDOWS:
            family |= h.children(parent.pid)  # the watchdogs
        if event == "death":
            parent.kill()
        else:
            h.press_ctrl_c(parent.pid)
            if event == "ctrl-c twice":
                time.sleep(0.3)
                h.press_ctrl_c(parent.pid)
            assert parent.stdout.readline() == "interrupted\n"
        h.wait_until(lambda: not any(map(h.running, family)), 10)


def test_queues_and_values_of_the_spawn_context_are_shared(tmp_path):
    source = """
        import multiprocessing
        from envtools.parallel import run_workers

        def work(ctx, queue, value):
            queue.put(ctx.rank)
            while steps := ctx.claim(3):
                with value.get_lock():
                    value.value += steps

        spawn = multiprocessing.get_context("spawn")
        queue, value = spawn.Queue(), spawn.Value("i", 0)
        run_workers(work, workers=2, total_steps=100, args=(queue, value))
        print(sorted([queue.get(), queue.get()]), value.value)
    """
    assert h.run_script(tmp_path, source) == (["[0, 1] 100"], "")


def test_every_actor_can_use_a_queue(tmp_path):
    source = """
        import multiprocessing
        import gymnasium
        from envtools.parallel import ActorPool

        def make_env(rank):
            queue.put(rank)
            return gymnasium.make("CartPole-v1")

        queue = multiprocessing.get_context("spawn").Queue()
        with ActorPool(make_env, None, actors=2, length=2) as pool:
            next(pool)
            print(sorted([queue.get(timeout=60), queue.get(timeout=60)]))
    """
    assert h.run_script(tmp_path, source) == (["[0, 1]"], "")


def test_a_worker_dies_with_a_parent_that_runs_in_a_venv(tmp_path):
    """On Windows a venv's `python` is a launcher, and the interpreter is its child."""
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv" / ("Scripts/python.exe" if h.WINDOWS else "bin/python")
    source = """if True:
        import os, sys, time
        from envtools.parallel import run_workers

        def stuck(ctx, parent):
            print(parent, os.getpid(), flush=True)
            time.sleep(600)

        run_workers(stuck, workers=1, total_steps=1, args=(os.getpid(),))
    """
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([python, "-c", source], env=env, stdout=subprocess.PIPE) as launcher:
        parent, worker = map(int, launcher.stdout.readline().split())
        assert h.running(worker)
        h.kill(parent)
        h.wait_until(lambda: not h.running(worker), 10)


def test_shared_memory_outlives_the_workers_that_attach_to_it(tmp_path):
    source = """
        from multiprocessing import resource_tracker
        from multiprocessing.shared_memory import SharedMemory
        import gymnasium
        from envtools import make_vec
        from envtools.parallel import ActorPool, run_workers

        class Attaches(gymnasium.Wrapper):
            def attach(self, name):
                SharedMemory(name).close()
                # If this worker has a tracker of its own, let that do its worst at once.
                if resource_tracker._resource_tracker._pid:
                    resource_tracker._resource_tracker._stop()

        def make(name=None):
            env = Attaches(gymnasium.make("CartPole-v1"))
            if name:
                env.attach(name)
            return env

        envs = make_vec(make, 1, workers=1)
        block = SharedMemory(create=True, size=64)
        name = block.name
        envs.call("attach", name)
        envs.close()
        run_workers(lambda ctx: make(name).close(), workers=1, total_steps=1)
        with ActorPool(lambda: make(name), None, actors=1, length=2) as pool:
            next(pool)
        block.unlink()
        print("kept")
    """
    assert h.run_script(tmp_path, source) == (["kept"], "")


@pytest.mark.parametrize(
    "start",
    [
        "run_workers(Job, workers=1, total_steps=1)",
        "pool = ActorPool(Job, None, actors=1, length=1)",
    ],
    ids=["workers", "pool"],
)
def test_a_module_that_starts_workers_on_import_is_stopped(start, tmp_path):
    (tmp_path / "eager.py").write_text(
        f"from envtools.parallel import ActorPool, run_workers\nclass Job: pass\n{start}"
    )
    with h.script(tmp_path, "import eager; next(eager.pool)") as parent:
        _, err = parent.communicate(timeout=90)
    assert parent.returncode == 1 and "starts workers as it is imported" in err


def test_an_open_pool_ends_with_its_script_and_the_missing_extra_is_named(tmp_path):
    source = """
        import functools, pathlib, sys
        sys.modules["ray"] = None
        from envtools.parallel import ActorPool
        from tests.parallel.cast import Probe

        make_env = functools.partial(Probe, pathlib.Path(__file__).parent)
        try:
            ActorPool(make_env, None, actors=1, length=4, backend="ray")
        except ImportError as error:
            print(error)
        pool = ActorPool(make_env, None, actors=1, length=4)
        next(pool)
    """
    (line,), err = h.run_script(tmp_path, source)
    assert "'ray' extra" in line and not err
    assert (tmp_path / "closed0").exists()


ON_A_TERMINAL = """
    import fcntl, os, pty, signal, subprocess, sys, termios
    from envtools.parallel import run_workers

    def work(ctx):
        print("working", file=sys.stderr)
        opens_terminal = subprocess.run("exec </dev/tty", shell=True).returncode == 0
        return opens_terminal, signal.getsignal(signal.SIGTTOU) == signal.SIG_DFL, blocked()

    def blocked():
        return signal.pthread_sigmask(signal.SIG_BLOCK, [])

    signal.signal(signal.SIGTTOU, signal.SIG_DFL)
    _, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    modes = termios.tcgetattr(terminal)
    modes[3] |= termios.TOSTOP  # a background job that prints is stopped
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    os.dup2(terminal, 2)
    os.environ["PYTHONWARNINGS"] = "nonsense"  # which a new interpreter complains of at once
    signal.alarm(40)
    print(run_workers(work, workers=1, total_steps=1), blocked(), flush=True)
"""


@h.needs_signals
def test_a_worker_prints_to_the_terminal_but_cannot_take_it_or_be_stopped_by_it(tmp_path):
    with h.script(tmp_path, ON_A_TERMINAL) as parent:
        assert parent.stdout.readline() == "[(False, True, set())] set()\n"
