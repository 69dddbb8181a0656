"""Every operation in any order, under every option, against a plain list of steps."""

import dataclasses
import pickle
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from envtools import Chunk, ReplayBuffer, VectorRecordChunks
from envtools._data import nest
from tests.buffers.replay_helpers import STACKINGS, StackEnv, assert_same_samples
from tests.strategies import quick

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "reset", "extras")


def at(data, *index):
    return nest.apply(lambda leaf: leaf[index], data)


def exact(data):
    """Return a value that is equal for nests of the same structure, dtypes, shapes and bytes."""
    return nest.apply(lambda leaf: [leaf.dtype, leaf.shape, leaf.tobytes()], data)


@dataclasses.dataclass
class Step:
    row: dict
    position: int
    state: object
    priority: float
    next: "Step | None" = None

    @property
    def ended(self):
        return self.row["terminated"] or self.row["truncated"]

    def run(self, limit, *, one_episode):
        steps = [self]
        while len(steps) < limit and steps[-1].next and not (one_episode and steps[-1].ended):
            steps.append(steps[-1].next)
        return steps


class Stream:
    """A recorded vector env of three lanes."""

    def __init__(self, mode, stacking, nested, extras, recurrent, seed):
        makers = [
            partial(StackEnv, lengths, stacking, nested=nested, seed=seed + lane)
            for lane, lengths in enumerate([[1, 2, 3], [8, 1], [4, 30]])
        ]
        self.envs = VectorRecordChunks(SyncVectorEnv(makers, autoreset_mode=mode), 2 + seed % 4)
        self.envs.reset()
        self.mode, self.extras, self.recurrent = mode, extras, recurrent
        self.rng = np.random.default_rng(seed)
        self.position = np.zeros(3, np.int64)
        self.waiting = []

    def step(self):
        extras = {"value": self.rng.random(3)} if self.extras else None
        state = (self.rng.random((3, 2)), self.rng.random(3)) if self.recurrent else None
        self.envs.annotate(extras=extras, state=state)
        _, _, terminated, truncated, _ = self.envs.step(self.rng.integers(0, 1000, 3))
        if self.mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            self.envs.reset(options={"reset_mask": terminated | truncated})

    def next_chunk(self):
        """Return a chunk, and how many steps of each lane came before it."""
        self.waiting += self.envs.pop_chunks()
        while not self.waiting:
            self.step()
            self.waiting += self.envs.pop_chunks()
        chunk, position = self.waiting.pop(0), self.position
        self.position = position + chunk.valid.sum(axis=0)
        return chunk, position


class Machine(RuleBasedStateMachine):
    def __init__(self, frame_stack, compress):
        super().__init__()
        self.images = {"frame_stack": frame_stack, "compress": compress}
        self.steps, self.tails, self.highest = [], {}, 1.0

    @initialize(
        capacity=st.sampled_from([23, 7, 70, 2, 1]),
        alpha=st.sampled_from([0.6, None, 1.0]),
        stacking=st.sampled_from(STACKINGS),
        nested=st.booleans(),
        extras=st.booleans(),
        recurrent=st.booleans(),
    )
    def start(self, capacity, alpha, stacking, nested, extras, recurrent):
        self.capacity, self.alpha, self.extras, self.recurrent = capacity, alpha, extras, recurrent
        self.replay = ReplayBuffer(capacity, gamma=0.5, n=3, alpha=alpha, seed=0, **self.images)
        self.streams = [
            Stream(mode, stacking, nested, extras, recurrent, 5 * i + 1)
            for i, mode in enumerate(AutoresetMode)
        ]
        self.env = StackEnv([3, 1, 9], stacking, nested=nested, seed=99)
        self.obs, self.begins, self.announce = self.env.reset()[0], True, False
        self.add_chunks(0, 1)

    def live(self):
        return range(max(0, len(self.steps) - self.capacity), len(self.steps))

    def remember(self, lane, position, row, state=None):
        step, before = Step(row, position, state, self.highest), self.tails.get(lane)
        if before:
            follows = position == before.position + 1
            before.next = step if follows else None
            if (row["reset"] or not follows) and not before.ended:
                before.row["truncated"] = np.True_
        self.tails[lane] = step
        self.steps.append(step)

    def add(self, chunk, stream, lanes, position):
        self.replay.add(chunk)
        fields = chunk.as_dict()
        for t, j in np.argwhere(chunk.valid)[-self.capacity :]:
            row = {name: at(fields[name], t, j) for name in FIELDS}
            state = at(chunk.state, j) if t == 0 and chunk.state is not None else None
            self.remember((stream, lanes[j]), position[j] + chunk.valid[:t, j].sum(), row, state)

    @rule(stream=st.integers(0, 2), count=st.integers(1, 4))
    def add_chunks(self, stream, count):
        for _ in range(count):
            chunk, position = self.streams[stream].next_chunk()
            self.add(chunk, stream, [0, 1, 2], position)

    @rule(
        stream=st.integers(0, 2),
        lanes=st.permutations([0, 1, 2]),
        lose=st.sampled_from([None, 0, 1, 2]),
    )
    def add_slices(self, stream, lanes, lose):
        chunk, position = self.streams[stream].next_chunk()
        parts = [(0, 1, lanes), (1, None, lanes[:1]), (1, None, lanes[1:])]
        for i, (start, stop, part) in enumerate(parts):
            if i != lose:
                before = position + chunk.valid[:start].sum(axis=0)
                self.add(chunk[start:stop, part], stream, part, before[part])

    @rule(stream=st.integers(0, 2), copied=st.booleans())
    def lose_a_chunk(self, stream, copied):
        chunk, _ = self.streams[stream].next_chunk()
        if copied:
            fields = chunk.as_dict()
            del fields["state"]
            self.add(Chunk.from_arrays(**fields), object(), [0, 1, 2], [0, 0, 0])
        self.add_chunks(stream, 1)

    @rule(stream=st.integers(0, 2), steps=st.integers(0, 2), flush=st.booleans())
    def interrupt(self, stream, steps, flush):
        for _ in range(steps):
            self.streams[stream].step()
        envs = self.streams[stream].envs
        envs.flush() if flush else envs.reset()
        self.add_chunks(stream, 2)

    @rule(count=st.integers(1, 8), abandon=st.booleans())
    def add_steps(self, count, abandon):
        if abandon:
            self.obs, self.begins, self.announce = self.env.reset()[0], True, True
        for _ in range(count):
            action = len(self.steps)
            extras = {"value": np.float64(action)} if self.extras else {}
            next_obs, reward, *flags, _ = self.env.step(action)
            self.replay.add_step(
                self.obs, action, reward, next_obs, *flags, reset=self.announce, extras=extras
            )
            action = np.int64(action)  # which NumPy 1 on Windows would make an int32
            values = self.obs, action, np.float32(reward), next_obs, *flags, self.begins, extras
            row = nest.apply(np.asarray, dict(zip(FIELDS, values, strict=True)))
            before = self.tails.get("steps")
            self.remember("steps", before.position + 1 if before else 0, row)
            self.begins, self.announce = any(flags), False
            self.obs = self.env.reset()[0] if self.begins else next_obs

    @precondition(lambda self: self.alpha)
    @rule(
        updates=st.lists(
            st.tuples(st.integers(0, 30), st.sampled_from([0.0, 0.3, 2.0, 50.0])), max_size=6
        )
    )
    def update_priorities(self, updates):
        updates = [(max(0, len(self.steps) - 1 - age), priority) for age, priority in updates]
        self.replay.update_priorities([i for i, _ in updates], [p for _, p in updates])
        for index, priority in updates:
            if index in self.live():
                self.steps[index].priority = max(priority, 1e-6)
                self.highest = max(self.highest, priority)

    @rule(pickled=st.booleans())
    def save_and_load(self, pickled):
        if pickled:
            loaded = pickle.loads(pickle.dumps(self.replay))
        else:
            with tempfile.TemporaryDirectory() as folder:
                self.replay.save(Path(folder, "replay"))
                loaded = ReplayBuffer.load(Path(folder, "replay"))
        if not self.recurrent:
            assert_same_samples(loaded, self.replay)
        self.replay, self.begins = loaded, True
        self.tails.pop("steps", None)

    def check_weights(self, sample, pool, beta):
        least = min(self.steps[i].priority for i in pool)
        ratio = np.array([self.steps[i].priority / least for i in sample.index])
        np.testing.assert_allclose(sample.weight, ratio ** (-(self.alpha or 0) * beta), rtol=1e-5)

    def check_lane(self, fields, lane, steps):
        assert fields["valid"][:, lane].tolist() == [
            t < len(steps) for t in range(len(fields["valid"]))
        ]
        for t, step in enumerate(steps):
            assert exact({name: at(fields[name], t, lane) for name in FIELDS}) == exact(step.row)
        for name in ("reward", "terminated", "truncated", "reset"):
            assert not fields[name][len(steps) :, lane].any()

    @rule(n=st.sampled_from([None, 1, 2, 100]), gamma=st.sampled_from([None, 0.0, 0.9, 1.0]))
    def sample(self, n, gamma):
        batch = self.replay.sample(24, n=n, gamma=gamma, beta=0.7)
        gamma = 0.5 if gamma is None else gamma
        for b, index in enumerate(batch.index):
            assert index in self.live()
            rows = [step.row for step in self.steps[index].run(n or 3, one_episode=True)]
            for name, row in ("obs", 0), ("action", 0), ("extras", 0), ("next_obs", -1):
                assert exact(at(getattr(batch, name), b)) == exact(rows[row][name])
            reward = sum(gamma**k * float(row["reward"]) for k, row in enumerate(rows))
            discount = 0 if rows[-1]["terminated"] else gamma ** len(rows)
            assert batch.num_steps[b] == len(rows)
            assert (batch.reward[b], batch.discount[b]) == pytest.approx((reward, discount), 1e-5)
        self.check_weights(batch, self.live(), 0.7)

    @rule(length=st.integers(1, 7), burn_in=st.integers(0, 3))
    def sample_sequences(self, length, burn_in):
        pool = [i for i in self.live() if not self.recurrent or self.steps[i].state is not None]
        starts = [i for i in pool if len(self.steps[i].run(4, one_episode=False)) > burn_in]
        if not starts:
            with pytest.raises(ValueError, match="no sequence"):
                self.replay.sample_sequences(6, length, burn_in=burn_in)
            return
        try:
            chunk = self.replay.sample_sequences(6, length, burn_in=burn_in)
        except ValueError as error:  # the length that it advises must work
            assert self.recurrent
            length = int(str(error).split("length of at least ")[1])
            chunk = self.replay.sample_sequences(6, length, burn_in=burn_in)
        assert chunk.shape == (burn_in + length, 6)
        fields = chunk.as_dict()
        for lane, index in enumerate(chunk.index):
            assert index in starts
            step = self.steps[index]
            self.check_lane(fields, lane, step.run(burn_in + length, one_episode=False))
            if self.recurrent:
                assert exact(at(chunk.state, lane)) == exact(step.state)
        self.check_weights(chunk, pool, 0.4)

    @rule()
    def sample_episodes(self):
        firsts = [self.steps[i] for i in self.live() if self.steps[i].row["reset"]]
        whole = [run for step in firsts if (run := step.run(99, one_episode=True))[-1].ended]
        if not whole:
            with pytest.raises(ValueError, match="no whole episode"):
                self.replay.sample_episodes(4)
            return
        episodes = self.replay.sample_episodes(4)
        assert len(episodes) == 4
        expected = [[exact(step.row) for step in run] for run in whole]
        for episode in episodes:
            fields = {name: getattr(episode, name) for name in FIELDS}
            assert [exact(at(fields, t, 0)) for t in range(episode.shape[0])] in expected

    @invariant()
    def counts_the_valid_steps(self):
        assert len(self.replay) == len(self.live())

    def teardown(self):
        if self.steps:
            self.sample(None, None)
            self.sample_sequences(5, 0)
            self.sample_episodes()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("frame_stack", [None, 4])
def test_the_buffer_agrees_with_a_list(frame_stack, compress):
    run_state_machine_as_test(
        partial(Machine, frame_stack, compress),
        settings=settings(quick, max_examples=25, stateful_step_count=25),
    )
