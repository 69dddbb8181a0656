"""Workers under a real script: what reaches them, and what the script's end leaves."""

import sys

import pytest

from tests.vector import helpers as h

PARENT = """
    import os, signal, sys, time
    from envtools import make_vec
    from tests.vector.envs import Faulty

    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder, fault, fork = sys.argv[1:]
    envs = make_vec([Faulty, lambda folder: Faulty(fault, folder=folder)], 2, workers=2,
                    folder=folder)
    envs.reset()
    simulators = envs.call("start_simulator")
    fork = os.fork() if fork == "True" else -1
    if not fork:
        sys.stdin.read()
        os._exit(0)
    print(fork, *simulators)
    envs.step([0, 0])
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("ctrl_c", "fault", "fork"),
    [
        (True, None, False),
        (True, "sleep", False),
        pytest.param(False, None, True, marks=h.needs_fork),
        (False, "hold the GIL", False),
    ],
    ids=["ctrl-c-idle", "ctrl-c-stuck", "killed-idle-with-a-fork", "killed-stuck"],
)
def test_the_parents_end_leaves_nothing(tmp_path, ctrl_c, fault, fork):
    with h.script(tmp_path, PARENT, tmp_path, fault, fork) as parent:
        forked, *simulators = map(int, parent.stdout.readline().split())
        h.wait_until(lambda: len(list(tmp_path.glob("step-*"))) == 2)
        started = h.children(parent.pid) - {forked} | set(simulators)
        if sys.platform == "linux":
            maps = (h.PROC / f"{parent.pid}/maps").read_text().splitlines()
            shared = [line for line in maps if line.split()[1] == "rw-s"]
            assert shared and all(line.endswith("(deleted)") for line in shared)

        (h.press_ctrl_c if ctrl_c else h.kill)(parent.pid)
        assert parent.wait(90) != 0
        h.wait_until(lambda: not any(map(h.running, started)))
        if ctrl_c or not h.WINDOWS:  # where a parent's death ends its workers at once
            assert len(list(tmp_path.glob("close-*"))) == (1 if fault else 2)
        assert parent.communicate(timeout=90)[1].count("Traceback") == ctrl_c


def test_workers_survive_a_ctrl_c_that_is_caught_between_steps(tmp_path):
    source = """
        import os, signal, time
        from envtools import make_vec

        signal.signal(signal.SIGINT, signal.default_int_handler)
        envs = make_vec("CartPole-v1", 1, workers=1)
        envs.reset()
        try:
            os.kill(0, signal.CTRL_C_EVENT if os.name == "nt" else signal.SIGINT)
            time.sleep(30)
        except KeyboardInterrupt:
            print(envs.step([0])[1])
    """
    assert h.run_script(tmp_path, source) == (["[1.]"], "")


def test_workers_run_on_a_python_built_without_memfd_or_poll(tmp_path):
    source = """
        import os, selectors
        vars(os).pop("memfd_create", None)
        vars(selectors).pop("PollSelector", None)
        from envtools import make_vec

        with make_vec("CartPole-v1", 1, workers=1) as envs:
            envs.reset()
            print(envs.step([0])[1])
    """
    assert h.run_script(tmp_path, source) == (["[1.]"], "")


def test_classes_and_ids_of_a_script_without_a_guard(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "import gymnasium\n"
        "from envtools.testing import ScriptedEnv\n"
        "gymnasium.register('Plugin-v0', 'plugin:ScriptedEnv', kwargs={'lengths': 3})\n"
    )
    source = """
        import gymnasium, plugin
        from envtools import make_vec
        from envtools.testing import ScriptedEnv

        class Token:
            pass

        class Mine(ScriptedEnv):
            def reset(self, *, seed=None, options=None):
                return super().reset(seed=seed)[0], {"token": Token()}

        print("started")
        gymnasium.register("Mine-v0", Mine, kwargs={"lengths": 2})
        makers = [lambda: Mine(2), lambda: gymnasium.make("Mine-v0")]
        with make_vec(makers, 2, workers=1) as envs:
            print([type(token) is Token for token in envs.reset()[1]["token"]])
        with make_vec("Plugin-v0", 1, workers=1) as envs:
            print(envs.reset()[0].tolist())
        gymnasium.registry["CartPole-v1"].max_episode_steps = 1
        with make_vec("CartPole-v1", 1, workers=1) as envs:
            envs.reset()
            print(envs.step([0])[3])
    """
    lines = ["started", "[True, True]", "[[0.0, 0.0]]", "[ True]"]
    assert h.run_script(tmp_path, source) == (lines, "")


@h.needs_fork
def test_a_daemon_makes_its_own_workers_and_cannot_use_its_parents(tmp_path):
    source = """
        import multiprocessing
        from envtools import make_vec

        def child():
            try:
                inherited.step([0])
            except RuntimeError as error:
                print("forked" in str(error))
            inherited.close()
            with make_vec("CartPole-v1", 2, workers=1) as envs:
                print(envs.reset()[0].shape)

        inherited = make_vec("CartPole-v1", 1, workers=1)
        inherited.reset()
        daemon = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        daemon.start()
        daemon.join()
        print(inherited.step([0])[1])
    """
    assert h.run_script(tmp_path, source)[0] == ["True", "(2, 4)", "[1.]"]


def test_workers_use_torch_after_the_parent_has_started_its_threads(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch
        from envtools import make_vec
        from envtools.testing import ScriptedEnv

        def total(*_):
            torch.set_num_threads(2)
            return torch.ones(10**6).abs().sum().item()

        total()
        with make_vec(lambda: ScriptedEnv(2, rewards=total), 2, workers=2) as envs:
            envs.reset()
            print(envs.step([0, 0])[1].tolist())
    """
    assert h.run_script(tmp_path, source)[0] == ["[1000000.0, 1000000.0]"]
