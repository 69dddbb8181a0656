"""Compressed chunks are the chunks that were collected, and are small."""

import functools
import pickle
import sys

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import Collector, PolicyOutput, make_atari, make_vec
from envtools._data import nest
from envtools.parallel import ActorPool, _compression
from envtools.parallel._compression import Collected, Compressor, Receiver

ARRANGEMENTS = {
    "first": np.stack,
    "last": functools.partial(np.stack, axis=-1),
    "joined first": np.concatenate,
    "joined last": functools.partial(np.concatenate, axis=-1),
    "unstacked": lambda frames: frames[-1],
    "flat": np.ravel,
}


class Noise(gymnasium.Env):
    """Frames of random bits, NaNs included, that may stand still, in episodes of random length."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, arrangement, dtype="u1", still=0.0, ending=0.0):
        self.arrange = ARRANGEMENTS[arrangement]
        self.dtype, self.still, self.ending = np.dtype(dtype), still, ending
        self.frames = [np.zeros((3, 70, 3), dtype)] * 4
        self.observation_space = gymnasium.spaces.Dict(
            screen=gymnasium.spaces.Box(0, 1, self.arrange(self.frames).shape, dtype),
            more=gymnasium.spaces.Tuple(
                [gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(0, 1, (300,), np.uint8)]
            ),
        )

    def observe(self):
        frame = self.frames[-1]
        if self.np_random.random() >= self.still:
            frame = np.ndarray(frame.shape, self.dtype, self.np_random.bytes(frame.nbytes))
        self.frames = [*self.frames[1:], frame]
        return {"screen": self.arrange(self.frames), "more": (1, np.ones(300, np.uint8))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = [np.zeros_like(self.frames[0])] * 4
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1.0, *(self.np_random.random(2) < self.ending), {}


def send(chunks):
    """Return what waits in the queue for each chunk, and the size of each message."""
    compressor, receiver = Compressor(), Receiver()
    messages = [pickle.dumps(compressor.pack(Collected(chunk, []))) for chunk in chunks]
    return [receiver.receive(pickle.loads(m)) for m in messages], list(map(len, messages))


def assert_identical(actual, expected, skip=()):
    def bits(leaf):
        if not isinstance(leaf, np.ndarray):
            return leaf
        assert leaf.flags.aligned and leaf.flags.c_contiguous
        return [leaf.dtype, leaf.shape, leaf.tobytes()]

    def contents(chunk):
        saved = {k: v for k, v in chunk.__getstate__().items() if k not in skip}
        return nest.apply(bits, (saved, chunk.next_obs))

    assert contents(actual) == contents(expected)
    assert all(leaf.flags.writeable for leaf in nest.leaves(actual.obs))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    arrangement=st.sampled_from(list(ARRANGEMENTS)),
    dtype=st.sampled_from(["u1", "i2", "f4"]),
    still=st.sampled_from([0.0, 0.5, 0.95]),
    ending=st.sampled_from([0.0, 0.1, 0.5]),
    mode=st.sampled_from(["NextStep", "SameStep"]),
    lanes=st.integers(1, 3),
    length=st.integers(1, 9),
)
def test_any_chunk_comes_back_by_itself(arrangement, dtype, still, ending, mode, lanes, length):
    make = functools.partial(Noise, arrangement, dtype, still, ending)
    envs = gymnasium.vector.SyncVectorEnv([make] * lanes, autoreset_mode=mode)

    def policy(obs, state):
        return PolicyOutput(np.zeros(lanes, int), state=state + 1)

    with Collector(envs, policy, length=length, seed=0, initial_state=np.float32(0)) as collector:
        chunks = [collector.collect() for _ in range(6)]
    received, _ = send(chunks)
    for i in (5, 3, 4, 0, 1):  # out of order, and one is dropped
        chunk = received[i].expand()
        assert_identical(chunk, chunks[i])
        chunk.obs["screen"][:] = 0  # which must reach no other chunk


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("arrangement", ["first", "last", "joined first", "joined last"])
def test_a_stacked_frame_is_sent_once(arrangement, length):
    with Collector(make_vec(lambda: Noise(arrangement), 8), length=length, seed=0) as collector:
        _, sizes = send([collector.collect() for _ in range(3)])
    assert 630 < sizes[-1] / (8 * length) < 630 * 1.4


def test_a_final_observation_shares_the_frames_of_its_episode():
    with Collector(Noise("first", ending=0.1), length=200, seed=0) as collector:
        chunk = collector.collect()
    _, (size,) = send([chunk])
    assert size < 1.15 * 630 * (200 + chunk.reset.sum())


def test_a_stack_is_found_after_a_still_start():
    env = Noise("first", still=1.0)
    with Collector(env, length=20, seed=0) as collector:
        chunks = [collector.collect() for _ in range(2)]
        env.still = 0.0
        chunks += [collector.collect() for _ in range(3)]
    received, sizes = send(chunks)
    assert sizes[-1] < 20 * 630 * 1.4
    for one, chunk in zip(received, chunks, strict=True):
        assert_identical(one.expand(), chunk)


def test_frame_numbers_begin_afresh_before_they_overflow(monkeypatch):
    monkeypatch.setattr(_compression, "_MOST_FRAMES", 10)
    with Collector(Noise("first"), length=4, seed=0) as collector:
        chunks = [collector.collect() for _ in range(6)]
    received, sizes = send(chunks)
    assert max(sizes[1:]) > min(sizes) + 3 * 630  # a whole stack was sent again
    for one, chunk in zip(received, chunks, strict=True):
        assert_identical(one.expand(), chunk)


def test_a_step_of_atari_takes_under_a_kilobyte_in_short_chunks():
    with Collector(make_atari("ms_pacman", 1, life_loss=True), length=5, seed=0) as collector:
        chunks = [collector.collect() for _ in range(60)]
    received, sizes = send(chunks)
    assert sum(sizes) / 300 < 1000
    for one, chunk in zip(received, chunks, strict=True):
        assert_identical(one.expand(), chunk)


def test_a_pool_compresses_and_gives_the_same_chunks(monkeypatch):
    def read(compress):
        options = {"actors": 1, "length": 5, "seed": 0, "total_steps": 40, "compress": compress}
        with ActorPool(lambda: make_atari("breakout", 2), None, **options) as pool:
            return list(pool)

    messages = []
    receive = Receiver.receive
    monkeypatch.setattr(Receiver, "receive", lambda r, m: messages.append(m) or receive(r, m))
    expected = read(False)
    assert not messages
    for actual, chunk in zip(read(True), expected, strict=True):
        assert_identical(actual, chunk, skip=["_origin"])  # each pool has streams of its own
    assert len(messages) >= 4


def test_a_missing_lz4_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "lz4.block", None)
    with pytest.raises(ImportError, match=r"needs lz4.*'atari' extra"):
        ActorPool("CartPole-v1", None, actors=1, length=4, compress=True)
