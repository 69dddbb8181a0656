"""`ReplayBuffer`: the public face of the ring, with its argument checks and its lock."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from envtools._data import checks, nest
from envtools._data.chunk import Chunk, numpy_chunk
from envtools._data.nest import Nest
from envtools._data.transitions import Transitions
from envtools.buffers import _archive
from envtools.buffers._intake import Layout, Outcome, one_outcome
from envtools.buffers._memory import check_fits
from envtools.buffers._ring import STEP, Ring
from envtools.buffers._samplers import Priorities, Uniform

_MAX_CAPACITY = 2**30 - 1  # a step may need two observations, and they are numbered in 32 bits
_MAX_PRIORITY = 1e38


class ReplayBuffer:
    """The newest `capacity` steps, sampled as n-step transitions, sequences or whole episodes.

    The first data fixes the structure, shapes and dtypes. Threads may share a buffer.

    Args:
        capacity: How many steps to keep, over all lanes and streams.
        gamma: The discount for `sample`.
        n: The most rewards that `sample` sums.
        alpha: Turns prioritized sampling on: a step is drawn in proportion to `priority**alpha`.
        frame_stack: The number of frames along an image's first axis. Each is then stored once.
        compress: Store images losslessly compressed. It needs the `atari` extra.
        seed: Seeds the buffer's own random generator.

    Examples:
        >>> replay = ReplayBuffer(4, gamma=0.5, n=3, seed=0)
        >>> replay.add(Chunk.from_episode([0, 1], [0], [7.0], terminated=True))
        >>> replay.sample(2).reward
        array([7., 7.], dtype=float32)
    """

    def __init__(
        self,
        capacity: int,
        *,
        gamma: float,
        n: int = 1,
        alpha: float | None = None,
        frame_stack: int | None = None,
        compress: bool = False,
        seed: int | None = None,
    ) -> None:
        check_fits(checks.integer("capacity", capacity), STEP.itemsize)
        self._capacity = checks.integer("capacity", capacity, high=_MAX_CAPACITY)
        self._gamma = checks.real("gamma", gamma)
        self._n = checks.integer("n", n)
        self._alpha = None if alpha is None else checks.real("alpha", alpha)
        self._stack = None if frame_stack is None else checks.integer("frame_stack", frame_stack)
        self._compress = checks.flag("compress", compress)
        if self._compress:
            checks.require("lz4.block", "atari")
        self._rng = np.random.Generator(np.random.PCG64(checks.seed(seed)))
        self._lock = threading.Lock()
        self._ring: Ring | None = None
        self._priorities: Priorities | None = None

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds."""
        return self._capacity

    @property
    def n(self) -> int:
        """The default `n` of `sample`."""
        return self._n

    @property
    def gamma(self) -> float:
        """The default `gamma` of `sample`."""
        return self._gamma

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if sampling is uniform."""
        return self._alpha

    def __len__(self) -> int:
        """The number of steps held."""
        oldest, end = (0, 0) if self._ring is None else self._ring.bounds.tolist()
        return end - oldest

    def __repr__(self) -> str:
        given = {key: value for key, value in self._settings().items() if value is not None}
        return f"ReplayBuffer(len={len(self)}, {', '.join(f'{k}={v}' for k, v in given.items())})"

    def add(self, chunk: Chunk) -> None:
        """Copy in a chunk's valid rows, dropping the oldest steps if there is no room."""
        chunk = numpy_chunk("chunk", chunk)
        cells = np.flatnonzero(chunk.valid)[-self._capacity :]
        with self._lock:
            ring = self._ring
            if ring is None:
                state = None if chunk.state is None else nest.take(chunk.state, np.arange(0))
                ring = self._start(Layout.of_chunk(chunk), state)
            ring.layout.check(chunk)
            _check_state(ring, chunk.state)
            if len(cells):
                first = self._make_room(ring, len(cells))
                ring.add_chunk(chunk, cells)
                if self._priorities is not None:
                    self._priorities.admit(first, len(cells))

    def add_step(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        reset: bool = False,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Copy in one step of one environment.

        Pass `reset=True` with the first step after a `reset()` in mid-episode, so that no window
        runs from the abandoned episode into the new one. After `load`, a new episode begins.
        """
        outcome = one_outcome(reward, terminated, truncated, reset)
        self._add_steps([(obs, action, next_obs, extras, outcome)])

    def _add_steps(self, steps: Iterable[tuple[Any, Any, Any, Any, Outcome]]) -> None:
        """Do `add_step` for envs 0, 1 and so on, each of which has its own open episode."""
        with self._lock:
            for env, (obs, action, next_obs, extras, outcome) in enumerate(steps):
                layout = self._ring.layout if self._ring else Layout.of_step(obs, action, extras)
                obs, next_obs = layout.obs.convert(obs), layout.next_obs.convert(next_obs)
                action = layout.action.convert(action)
                if extras is None and not layout.empty["extras"]:
                    extras = {}
                else:
                    extras = layout.extras.convert({} if extras is None else extras)
                ring = self._ring or self._start(layout, None)
                first = self._make_room(ring, 1)
                ring.add_step(env, obs, action, next_obs, extras, outcome)
                if self._priorities is not None:
                    self._priorities.admit(first, 1)

    def sample(
        self,
        batch_size: int,
        *,
        n: int | None = None,
        gamma: float | None = None,
        beta: float = 0.4,
    ) -> Transitions:
        """Draw n-step transitions, with replacement, and with their `index` and `weight`.

        A window that reaches its lane's newest step is shortened there. `beta` is the exponent
        of the importance weights, which are all 1 without `alpha`.
        """
        return self._sample(batch_size, n, gamma, beta, None)

    def _sample(
        self,
        batch_size: int,
        n: int | None,
        gamma: float | None,
        beta: float,
        each_reward: Callable[[np.ndarray], np.ndarray] | None,
    ) -> Transitions:
        """Do `sample`, passing the single rewards through `each_reward` before they are summed."""
        batch_size = checks.integer("batch_size", batch_size)
        n = min(self._n if n is None else checks.integer("n", n), self._capacity)
        gamma = self._gamma if gamma is None else checks.real("gamma", gamma)
        beta = checks.real("beta", beta)
        with self._lock:
            ring = self._filled()
            sampler = Uniform(ring) if self._priorities is None else self._priorities.steps
            index = sampler.draw(self._rng, batch_size)
            weight = sampler.weight(index, beta)
            fields = ring.windows(index, n, gamma)
            if each_reward is not None:
                rewards = each_reward(ring.window_rewards(index, fields["num_steps"]))
                ahead = np.arange(rewards.shape[1])
                terms = np.where(ahead < fields["num_steps"][:, None], rewards * gamma**ahead, 0)
                fields["reward"] = terms.sum(axis=1).astype(np.float32)
            return Transitions(**fields, index=index, weight=weight)

    def sample_sequences(
        self, batch_size: int, length: int, *, burn_in: int = 0, beta: float = 0.4
    ) -> Chunk:
        """Draw a `[burn_in + length, batch_size]` chunk of consecutive steps.

        Sequences run across episodes, and are padded where their lane's steps run out. Each has
        at least one valid row after its burn-in. Its `index` is that of its row 0. If the added
        chunks carry `state`, sequences start only where one of them did, and have that state.
        """
        batch_size = checks.integer("batch_size", batch_size)
        burn_in = checks.integer("burn_in", burn_in, low=0)
        rows = burn_in + checks.integer("length", length)
        beta = checks.real("beta", beta)
        with self._lock:
            ring = self._filled()

            def accept(index: np.ndarray) -> np.ndarray:
                fit = np.ones(len(index), bool)
                if ring.state is not None:
                    fit = ring.steps["state"][index % ring.capacity] >= 0
                if burn_in:
                    fit[fit] = ring.reach(index[fit], burn_in + 1) > burn_in
                return fit

            sampler = Uniform(ring) if self._priorities is None else self._priorities.starts
            if burn_in or ring.state is not None:
                index = self._draw_where(
                    sampler,
                    batch_size,
                    accept,
                    f"no sequence with more than burn_in={burn_in} steps"
                    + ("" if ring.state is None else " that starts at a recorded state"),
                )
            else:
                index = sampler.draw(self._rng, batch_size)
            return ring.sequences(index, rows, sampler.weight(index, beta))

    def sample_episodes(self, count: int) -> list[Chunk]:
        """Draw whole episodes as `[L, 1]` chunks, with replacement, each as likely as any other.

        An episode is whole once it has ended, and until its first step is dropped.
        """
        count = checks.integer("count", count)
        with self._lock:
            ring = self._filled()
            whole = ring.steps["whole"]
            index = self._draw_where(
                Uniform(ring), count, lambda i: whole[i % ring.capacity], "no whole episode"
            )
            lengths = ring.reach(index, ring.capacity, one_episode=True).tolist()
            return [ring.sequences(index[i : i + 1], n, None) for i, n in enumerate(lengths)]

    def update_priorities(self, index: Any, priority: Any) -> None:
        """Set the priorities of sampled transitions or sequences, such as to `abs(td_error)`.

        An index whose step has been dropped since is ignored.
        """
        if self._alpha is None:
            raise ValueError("update_priorities needs a buffer made with alpha, such as alpha=0.6")
        index = checks.numeric("index", index)
        if index.dtype.kind == "b":
            raise TypeError("index must be the `index` of a sample, got a mask of bools")
        index = checks.cast("index", index, np.dtype(np.int64))
        priority = checks.numeric("priority", priority, index.shape).astype(np.float64).ravel()
        index = index.ravel()
        if not len(index):
            return
        if not (priority.min() >= 0 and priority.max() <= _MAX_PRIORITY):
            wrong = priority[~((priority >= 0) & (priority <= _MAX_PRIORITY))][0]
            raise ValueError(f"priority must hold numbers from 0 to {_MAX_PRIORITY:g}, got {wrong}")
        with self._lock:
            oldest, end = self._filled().bounds.tolist()
            lowest, highest = index.min(), index.max()
            if lowest < 0 or highest >= end:
                raise ValueError(
                    f"index must come from this buffer's samples, which lie from 0 to {end - 1}, "
                    f"got {lowest if lowest < 0 else highest}"
                )
            if lowest < oldest:
                index, priority = index[index >= oldest], priority[index >= oldest]
            assert self._priorities is not None
            self._priorities.update(index, priority)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to a file, without pickle. A save that fails leaves the old file."""
        with self._lock:
            structure = self._structure()
            for name, empty in (structure or {}).items():
                _archive.refuse_unsavable(empty, name)
            _archive.write(Path(path), self._collect(structure and _archive.encode(structure)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ReplayBuffer:
        """Read a saved buffer. It draws the samples that the original would have drawn next."""
        buffer = cls.__new__(cls)
        with _archive.read(Path(path)) as archive:
            structure = archive.values["structure"]
            buffer._restore(archive, structure and _archive.decode(structure))
        return buffer

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        with self._lock:
            collected = self._collect(self._structure())
        return collected.values, collected.arrays

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, np.ndarray]]) -> None:
        archive = _archive.Restorer(*state)
        self._restore(archive, archive.values["structure"])

    def _settings(self) -> dict[str, Any]:
        return {
            "capacity": self._capacity,
            "gamma": self._gamma,
            "n": self._n,
            "alpha": self._alpha,
            "frame_stack": self._stack,
            "compress": self._compress,
        }

    def _structure(self) -> dict[str, Nest] | None:
        ring = self._ring
        if ring is None:
            return None
        return {**ring.layout.empty, **({} if ring.state is None else {"state": ring.state})}

    def _collect(self, structure: Any) -> _archive.Visitor:
        archive = _archive.Visitor()
        archive.value("settings", self._settings())
        archive.value("structure", structure)
        self._visit(archive)
        return archive

    def _restore(self, archive: _archive.Restorer, structure: dict[str, Nest] | None) -> None:
        ReplayBuffer.__init__(self, **archive.values["settings"])
        if structure is not None:
            empty = dict(structure)
            state = empty.pop("state", None)
            self._start(Layout(empty), state)
        self._visit(archive)

    def _visit(self, archive: _archive.Visitor) -> None:
        generator = self._rng.bit_generator
        generator.state = archive.value("generator", generator.state)
        for part in (self._ring, self._priorities):
            if part is not None:
                part.visit(archive)

    def _start(self, layout: Layout, state: Nest) -> Ring:
        ring = Ring(self._capacity, layout, state, self._stack, self._compress)
        self._priorities = None if self._alpha is None else Priorities(ring, self._alpha)
        self._ring = ring
        return ring

    def _make_room(self, ring: Ring, count: int) -> int:
        """Drop steps until `count` more fit, and return the index that the first will get."""
        oldest, end = ring.bounds.tolist()
        excess = end - oldest + count - self._capacity
        if excess > 0:
            if self._priorities is not None:
                self._priorities.forget(oldest, excess)
            ring.evict(excess)
        return end

    def _filled(self) -> Ring:
        if self._ring is None or not len(self):
            raise ValueError("the replay buffer is empty; add steps first, and check len(replay)")
        return self._ring

    def _draw_where(self, sampler: Uniform, count: int, accept: Any, lack: str) -> np.ndarray:
        before = self._rng.bit_generator.state
        index = sampler.draw_where(self._rng, count, accept)
        if index is None:
            self._rng.bit_generator.state = before
            raise ValueError(f"the replay buffer's {len(self)} steps hold {lack}; add more first")
        return index


def _check_state(ring: Ring, state: Nest) -> None:
    """A chunk without a state is always welcome: sequences just do not start in it."""
    if state is None:
        return
    if ring.state is None or nest.layout(state, 1) != nest.layout(ring.state, 1):
        expected = "None" if ring.state is None else nest.describe(ring.state, 1)
        raise ValueError(
            f"the chunk's state must be like the buffer's earlier data, {expected}, "
            f"got {nest.describe(state, 1)}"
        )
