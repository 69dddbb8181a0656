"""What a script registers reaches its workers, and a seed makes them repeat."""

import random

import gymnasium as gym
import numpy as np

from envtools import Collector, make_vec
from tests.vector import helpers as h

SCRIPT = """
    import pathlib, sys, threading
    import gymnasium as gym
    from envtools import make_vec
    from envtools.parallel import ActorPool, WorkerError, run_workers

    sys.path.append(str(pathlib.Path(__file__).parent / "extra"))

    class Pays(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)
        def __init__(self, pay=1):
            self.pay = pay
        def reset(self, *, seed=None, options=None):
            return 0, {}
        def step(self, action):
            return 0, self.pay, False, False, {}

    class Double(gym.RewardWrapper, gym.utils.RecordConstructorArgs):
        def __init__(self, env):
            gym.utils.RecordConstructorArgs.__init__(self)
            gym.RewardWrapper.__init__(self, env)
        def reward(self, reward):
            return 2 * reward

    def outer():
        return gym.make("Named-v0", pay=5)

    def late():
        gym.register("Late-v0", f"{__name__}:Pays", kwargs={"pay": 7})
        return gym.make(Double(gym.make("Late-v0")).spec)

    gym.register("Named-v0", "__main__:Pays")
    gym.register("Wrapped-v0", Pays, additional_wrappers=(Double.wrapper_spec(),))
    gym.register("Lambda-v0", lambda: Pays(3))
    gym.register("Outer-v0", "__main__:outer")
    gym.register("Path-v0", "faraway:make")
    gym.register("Locked-v0", lambda lock=threading.Lock(): Pays())
    ids = ["Named-v0", "Wrapped-v0", "Lambda-v0", "Outer-v0", "Path-v0"]
    makers = [lambda env_id=env_id: gym.make(env_id) for env_id in ids] + [late]

    def rewards(ctx=None, workers=0):
        with make_vec(makers, 6, workers=workers) as envs:
            envs.reset()
            return envs.step([0] * 6)[1].tolist()

    print(rewards(workers=1))
    print(*run_workers(rewards, workers=1, total_steps=1))
    with ActorPool(lambda: make_vec(makers, 6), None, actors=1, length=1) as pool:
        print(next(pool).reward[0].tolist())
    try:
        make_vec("Locked-v0", 1, workers=1)
    except WorkerError as error:
        print("Locked-v0 must be picklable" in str(error))
"""


def test_a_scripts_registrations_reach_every_kind_of_worker(tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/faraway.py").write_text(
        "import gymnasium\ndef make(): return gymnasium.make('Named-v0', pay=6)"
    )
    lines, _ = h.run_script(tmp_path, SCRIPT)
    assert lines == ["[1.0, 2.0, 3.0, 5.0, 6.0, 14.0]"] * 3 + ["True"]


def test_a_seed_makes_workers_global_generators_repeat():
    class Three(gym.Env):
        observation_space = gym.spaces.Box(0, 1, (2,), np.float64)
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return np.array([np.random.rand(), random.random()]), {}

        def step(self, action):
            self.steps += 1
            return np.array([np.random.rand(), random.random()]), 1.0, self.steps == 3, False, {}

    def run(seed):
        with Collector(make_vec(Three, 4, workers=2), length=7, seed=seed) as collector:
            return collector.collect().obs

    before = (random.getstate(), np.random.get_state()[1].tolist())
    first = run(0)
    np.testing.assert_array_equal(run(0), first)
    assert len(np.unique(first)) == first.size
    assert (run(None) != run(None)).all()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
