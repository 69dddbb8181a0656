"""`check_replay` passes right buffers of many shapes, and names the faults of wrong ones."""

import dataclasses
import functools
import random
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
from stable_baselines3.common import buffers as sb3

from envtools import ReplayBuffer
from envtools.testing import check_replay
from tests.testing.wrong import discounted
from tests.testing.wrong_buffers import Clears, Deque, NeverClears

Row = namedtuple("Row", "state action next_state reward done")


class Rows:
    def __init__(self, capacity):
        self.memory = deque(maxlen=capacity)

    def push(self, state, action, reward, next_state, done):
        self.memory.append((state, action, reward, next_state, done))

    def sample(self, batch_size):
        return random.sample(self.memory, batch_size)

    def __len__(self):
        return len(self.memory)


class NamedRows(Rows):
    def push(self, s, a, r, s_, terminated, truncated):
        self.memory.append(Row(torch.tensor(s), a, None if terminated else s_, r, terminated))


class Zipped(Rows):
    def push(self, transition):
        self.memory.append(transition)

    def sample(self, n):
        return zip(*super().sample(n), strict=True)


class Prioritized(Rows):
    def sample(self, batch_size, beta=0.4):
        index = np.random.default_rng(random.getrandbits(32)).integers(len(self), size=batch_size)
        columns = zip(*(self.memory[i] for i in index), strict=True)
        return *map(np.array, columns), 1 / (index + 2), index


class NotDone(Rows):
    def push(self, state, action, next_state, reward, done):
        self.memory.append((state, [action], next_state, [reward], [1.0 - done]))

    def sample(self, batch_size):
        columns = zip(*super().sample(batch_size), strict=True)
        return tuple(torch.tensor(np.array(x)) for x in columns)


class DictRows(Rows):
    def push(self, obs, act, rew, next_obs, mask):
        self.memory.append({"obs": obs, "act": act, "rew": rew, "obs2": next_obs, "mask": mask})


class BothFlags(Rows):
    def push(self, obs, action, reward, next_obs, terminated, truncated):
        self.memory.append((obs, action, reward, next_obs, terminated, truncated))


class DoneAndTruncated(Rows):
    def push(self, obs, action, reward, next_obs, done, truncated):
        super().push(obs, action, reward, next_obs, done)


class DoneAndTimeout(Rows):
    def push(self, obs, action, reward, next_obs, done, timeout):
        super().push(obs, action, reward, next_obs, done and not timeout)


class NoneAtTheEnd(Rows):
    def push(self, state, action, next_state, reward, terminated, truncated):
        self.memory.append((state, action, None if terminated else next_state, reward))


class NoNextObs(Rows):
    def push(self, obs, action, reward, done):
        self.memory.append((obs, action, reward, done))

    def sample(self, batch_size):
        index = random.choices(range(len(self) - 1), k=batch_size)
        rows = [(*self.memory[i], self.memory[i + 1][0]) for i in index]
        return rows, index


class WholeEpisodes:
    def __init__(self, max_size, batch_size, n_steps, discount):
        self.size, self.batch_size, self.n, self.gamma = max_size, batch_size, n_steps, discount
        self.episodes, self.open = deque(), []

    def store(self, obs, act, rew, next_obs, terminated, truncated):
        self.open.append((obs, act, rew, next_obs, terminated))
        if terminated or truncated:
            self.episodes.append(self.open)
            self.open = []
        while sum(map(len, self.episodes)) > self.size:
            self.episodes.popleft()

    def sample_batch(self):
        rows = []
        for episode in random.choices(self.episodes, k=self.batch_size):
            window = episode[random.randrange(len(episode)) :][: self.n]
            total = discounted([step[2] for step in window], self.gamma)
            rows.append((*window[0][:2], total, *window[-1][3:], self.gamma ** len(window)))
        return tuple(map(np.array, zip(*rows, strict=True)))


class Streamed:
    """Sums each window on the way in."""

    window = Deque

    def __init__(self, buffer_size, n_step, gamma):
        self.steps, self.memory = self.window(n_step, gamma), deque(maxlen=buffer_size)

    def add(self, obs, action, reward, next_obs, terminated, truncated):
        self.memory.extend(
            self.steps.add_step(obs, action, reward, next_obs, terminated, truncated)
        )

    def sample(self, batch_size):
        return [np.array(x) for x in zip(*random.choices(self.memory, k=batch_size), strict=True)]


@dataclasses.dataclass
class Batch:
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_observations: np.ndarray


class Ring:
    """Sums each window on the way out. It is in parts for the wrong ones to replace."""

    def __init__(self, obs_dim, size, n, gamma):
        self.size, self.n, self.gamma, self.count = size, n, gamma, 0
        self.obs, self.next_obs = np.zeros((2, size, obs_dim))
        self.action, self.reward, self.terminated, self.truncated = np.zeros((4, size))

    def add(self, **step):
        for name, value in step.items():
            getattr(self, name)[self.count % self.size] = value
        self.count += 1

    def filled(self):
        return min(self.count, self.size)

    def newest(self, i):
        return i == (self.count - 1) % self.size

    def stops(self, i):
        return self.terminated[i] or self.truncated[i] or self.newest(i)

    def discount(self, k, i):
        return self.gamma**k * (1 - self.terminated[i])

    def after(self, i):
        return self.next_obs[i]

    def row(self, first):
        rows = [first]
        while len(rows) < self.n and not self.stops(rows[-1]):
            rows.append((rows[-1] + 1) % self.size)
        total = discounted(self.reward[rows], self.gamma)
        discount = self.discount(len(rows), rows[-1])
        return self.obs[first], self.action[first], total, discount, self.after(rows[-1])

    def sample(self, batch_size):
        rows = [self.row(first) for first in range(self.filled())]
        return Batch(*map(np.array, zip(*random.choices(rows, k=batch_size), strict=True)))


def own_settings(capacity):
    return Ring(2, capacity, 4, 0.9)


@pytest.mark.parametrize(
    ("make_buffer", "blind"),
    [
        (ReplayBuffer, False),
        (sb3.ReplayBuffer, False),
        (sb3.NStepReplayBuffer, False),
        (Rows, True),
        (NamedRows, False),
        (Zipped, True),
        (Prioritized, True),
        (NotDone, True),
        (DictRows, True),
        (BothFlags, False),
        (DoneAndTruncated, False),
        (DoneAndTimeout, False),
        (NoneAtTheEnd, False),
        (NoNextObs, True),
        (WholeEpisodes, False),
        (Streamed, False),
        (Ring, False),
        (own_settings, False),
        (lambda: Rows(1000), True),
    ],
)
def test_a_right_buffer_passes_unless_it_cannot_see_time_limits(make_buffer, blind):
    state = random.getstate()
    check_replay(make_buffer, time_limits=not blind)
    if blind:
        with pytest.raises(AssertionError, match=r"^[\w ]+ cannot see time limits"):
            check_replay(make_buffer)
    assert random.getstate() == state


def test_time_limits_can_be_left_out_for_a_buffer_that_takes_both_flags():
    check_replay(StoresDone, time_limits=False)


def test_a_convention_says_what_an_unknown_flag_means():
    class Odd(Rows):
        def push(self, state, action, reward, next_state, going):
            super().push(state, action, reward, next_state, 1 - going)

    with pytest.raises(TypeError, match="add needs 'going'"):
        check_replay(Odd)
    check_replay(Odd, convention="masks", time_limits=False)


def ring(**methods):
    return type("Wrong", (Ring,), methods)


def past_the_head(self, i):
    return self.terminated[i] or self.truncated[i]


def merged(self, k, i):
    return self.gamma**k * (not past_the_head(self, i))


def keeps_old_flags(self, terminated, **step):
    Ring.add(self, terminated=terminated or self.terminated[self.count % self.size], **step)


def from_the_next_slot(self, i):
    return self.next_obs[i] if self.newest(i) else self.obs[(i + 1) % self.size]


def next_slot_unless_cut(self, i):
    return self.next_obs[i] if self.truncated[i] else self.obs[(i + 1) % self.size]


class StoresTheFlagLate(Rows):
    before = False

    def push(self, obs, action, reward, next_obs, terminated, truncated):
        super().push(obs, action, reward, next_obs, self.before)
        self.before = terminated


class StoresDone(Rows):
    def push(self, obs, action, reward, next_obs, terminated, truncated):
        super().push(obs, action, reward, next_obs, terminated or truncated)


class StopsWhenFull(Rows):
    def push(self, *step):
        if len(self) < self.memory.maxlen:
            super().push(*step)


WRONG_REPLAYS = [
    (StoresDone, ["time limit is treated"]),
    (StopsWhenFull, ["never comes out"]),
    (ring(stops=past_the_head), ["write head"]),
    (ring(stops=past_the_head, discount=merged), ["write head", "time limit is treated"]),
    (ring(stops=lambda self, i: self.terminated[i] or self.newest(i)), ["crosses"]),
    (ring(stops=lambda self, i: Ring.stops(self, i) or i == self.size - 1), ["wraps"]),
    (ring(filled=lambda self: self.size), ["never written"]),
    (ring(filled=lambda self: self.count % self.size or self.size), ["never comes out"]),
    (ring(discount=lambda self, k, i: self.gamma**k), ["terminal state"]),
    (ring(discount=lambda self, k, i: Ring.discount(self, self.n, i)), ["gamma**n where"]),
    (ring(discount=lambda self, k, i: Ring.discount(self, 1, i)), ["gamma where"]),
    (ring(discount=lambda self, k, i: Ring.discount(self, k + 1, i)), ["off by one"]),
    (ring(after=from_the_next_slot), ["next episode's first"]),
    (ring(after=next_slot_unless_cut), ["write head"]),
    (ring(after=lambda self, i: self.obs[i]), ["wrong row's"]),
    (ring(row=lambda self, i: (self.obs[i], 0, *Ring.row(self, i)[2:])), ["different steps"]),
    (ring(add=keeps_old_flags), ["keeps the flag"]),
    (StoresTheFlagLate, ["shifted"]),
    (lambda capacity, n, gamma: Ring(2, capacity, n + 1, gamma), ["too long"]),
    (type("Wrong", (Streamed,), {"window": Clears}), ["dropped tail"]),
    (type("Wrong", (Streamed,), {"window": NeverClears}), ["crosses"]),
    (
        functools.partial(sb3.ReplayBuffer, handle_timeout_termination=False),
        ["time limit is treated"],
    ),
]


@pytest.mark.parametrize(("make_buffer", "faults"), WRONG_REPLAYS)
def test_a_wrong_buffer_is_named(make_buffer, faults):
    with pytest.raises(AssertionError) as caught:
        check_replay(make_buffer)
    names = str(caught.value).splitlines()[0].split("; and ")
    assert len(names) == len(faults) == str(caught.value).count(" has capacity=16, "), caught.value
    assert all(any(fault in name for name in names) for fault in faults), caught.value


def test_a_crash_after_the_wrap_is_reported():
    class NeverWraps(Ring):
        def add(self, **step):
            self.reward[self.count] = 0
            super().add(**step)

    with pytest.raises(AssertionError, match=r"\n  16 .*\n\nIt raised IndexError") as caught:
        check_replay(NeverWraps)
    assert isinstance(caught.value.__cause__, IndexError)


def test_a_sample_in_no_known_form_is_reported():
    with pytest.raises(AssertionError, match=r"sample returned None\. It must give obs"):
        check_replay(ring(sample=lambda self, batch_size: None))


@pytest.mark.parametrize(
    ("make_buffer", "text"),
    [
        (Rows(3), "must be a class or function"),
        (lambda config: None, "needs 'config'.* capacity, n, gamma"),
        (lambda: 3, "one of the methods add_step, add"),
    ],
)
def test_wrong_arguments(make_buffer, text):
    with pytest.raises(TypeError, match=text):
        check_replay(make_buffer)


def test_rewards_that_are_stored_as_integers_fail():
    class Integers(Rows):
        def push(self, obs, action, reward, next_obs, done):
            super().push(obs, action, int(reward), next_obs, done)

    with pytest.raises(AssertionError, match="Integers is wrong"):
        check_replay(Integers)


@pytest.mark.parametrize(
    "row",
    [
        lambda s, a, r, s2, done: (s, a, 2 * r, s2, done),
        lambda s, a, r, s2, done: (s, a, r, s2 + 0.5, done),
        lambda s, a, r, s2, done: (s / 255, a, r, s2, done),
        lambda s, a, r, s2, done: (s, a, r, s2 * (not done), False),
    ],
    ids=["reward", "next_obs", "obs", "zeros in place of a flag"],
)
def test_an_unknown_fault_fails_without_a_name(row):
    class Odd(Rows):
        def push(self, *step):
            super().push(*row(*step))

    with pytest.raises(AssertionError, match="Odd is wrong: the fault is not a known one"):
        check_replay(Odd)


def test_an_inverted_flag_is_not_taken_for_other_faults():
    class Inverted(Rows):
        def push(self, obs, action, reward, next_obs, done):
            self.memory.append(Row(obs, action, next_obs, reward, not done))

    with pytest.raises(AssertionError, match="done is 1 in mid-episode") as caught:
        check_replay(Inverted)
    assert "shifted" not in str(caught.value)
