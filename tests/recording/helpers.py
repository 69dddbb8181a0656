"""Environments and comparisons that the recording tests share."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from envtools.testing import ScriptedEnv

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
MODES = (NEXT, SAME, DISABLED)
each_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.value)
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "reset")
SCRIPTS = ([2, 1, 4], [3], [1, 1, 5])
ENDINGS = ("terminated", "truncated", "both")


class Logged(gymnasium.Wrapper):
    """Keeps a plain list of the steps that the env really took."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self._obs, self._first = obs.tolist(), True
        if self.log and not (self.log[-1]["terminated"] or self.log[-1]["truncated"]):
            self.log[-1]["abandoned"] = True
        return obs, info

    def step(self, action):
        result = obs, reward, terminated, truncated, _ = self.env.step(action)
        row = (self._obs, int(action), reward, obs.tolist(), terminated, truncated, self._first)
        self.log.append(dict(zip(FIELDS, row, strict=True)))
        self._obs, self._first = obs.tolist(), False
        return result


class Edited(gymnasium.Wrapper):
    """Passes each step's five results through `edit`."""

    def __init__(self, env, edit):
        super().__init__(env)
        self._edit = edit

    def step(self, action):
        return self._edit(*self.env.step(action))


def with_info(make_info, lengths=2):
    """Script an env whose steps report `make_info(step)`."""
    return Edited(ScriptedEnv(lengths), lambda *r: (*r[:4], make_info(r[4]["step"])))


def failing_once(env, at, error=OSError):
    """Make `env` raise, after moving, on its step number `at`."""
    count = iter(range(1, 10**6))

    def edit(*result):
        if next(count) == at:
            raise error("the env broke")
        return result

    return Edited(env, edit)


def logged(lengths, endings=ENDINGS):
    return Logged(ScriptedEnv(lengths, endings=endings, rewards=lambda e, t: 10 * e + t + 1))


def vector(mode, scripts=SCRIPTS, kind=SyncVectorEnv, endings=ENDINGS, **kwargs):
    fns = [functools.partial(logged, script, endings) for script in scripts]
    return kind(fns, autoreset_mode=mode, **kwargs)


def sync(mode, *envs):
    return SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode)


KINDS = {
    "sync": {},
    "sync-no-copy": {"copy": False},
    "async": {"kind": AsyncVectorEnv},
    "async-no-copy": {"kind": AsyncVectorEnv, "copy": False},
    "async-pipes": {"kind": AsyncVectorEnv, "shared_memory": False},
}


def step(envs, actions):
    """Step a recorded vector env, and reset the finished lanes if it does not."""
    result = envs.step(actions)
    done = result[2] | result[3]
    if envs.metadata["autoreset_mode"] is DISABLED and done.any():
        envs.reset(options={"reset_mask": done})
    return result


def run(envs, steps):
    """Reset, take seeded random steps, flush, and return the chunks."""
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        step(envs, envs.action_space.sample())
    envs.flush()
    return envs.pop_chunks()


def run_single(env, steps):
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    env.flush()
    return env.pop_chunks()


def column(chunks, field, lane=0):
    """List one lane's valid values of a field, of an extra, or of `field(chunk)`."""
    values = []
    for chunk in chunks:
        array = field(chunk) if callable(field) else {**chunk.extras, **chunk.as_dict()}[field]
        values += array[chunk.valid[:, lane], lane].tolist()
    return values


def rows(chunks, lane=0):
    columns = [column(chunks, field, lane) for field in FIELDS]
    return [dict(zip(FIELDS, row, strict=True)) for row in zip(*columns, strict=True)]


def assert_matches_logs(chunks, logs):
    """Valid rows are the logged steps, and invalid rows are blank."""
    for lane, log in enumerate(logs):
        assert log
        assert rows(chunks, lane) == [{field: row[field] for field in FIELDS} for row in log]
    for chunk in chunks:
        assert chunk.valid.any()
        for field in (chunk.reward, chunk.terminated, chunk.truncated, chunk.reset):
            assert not field[~chunk.valid].any()


def zeros(envs):
    return np.zeros(envs.num_envs, np.int64)
