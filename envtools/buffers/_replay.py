"""`ReplayBuffer`: the public face of the ring, with its argument checks and its lock."""

from __future__ import annotations

import functools
import itertools
import multiprocessing.context
import os
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from envtools._data import checks, nest
from envtools._data.assembly import as_unfinished, countable_chunk, map_arrays
from envtools._data.chunk import Chunk
from envtools._data.saving import StablePickle, check_version
from envtools._data.spec import owned
from envtools._data.transitions import Transitions
from envtools._table import gather, plans
from envtools._table.around import integers
from envtools._table.schema import EnvSteps, Flag, Schema
from envtools._table.table import STEP, StepTable
from envtools.buffers import _archive, _replay_format
from envtools.buffers._frame_codec import ImageOptions
from envtools.buffers._ring import Ring, Settings, check_capacity, check_sample
from envtools.buffers._samplers import Sequences, Uniform, WeightScale
from envtools.buffers._threads import Locked

SomeBuffer = TypeVar("SomeBuffer", bound="ReplayBuffer")

_MAX_CAPACITY = 2**30 - 1  # a step may need two observations, and they are numbered in 32 bits
_MAX_PRIORITY = 1e38


class ReplayBuffer(Locked, StablePickle):
    """The newest `capacity` steps, sampled as n-step transitions, sequences or whole episodes.

    The first data fixes the structure, shapes and dtypes. A capacity that cannot fit in the
    machine's memory raises a `MemoryError`, by the first add at the latest, and so does a sample
    that cannot. The size of compressed frames cannot be foreseen, and is left out of that check.

    Threads may share a buffer. While one of them adds, `save` and `copy.copy` are safe, but
    pickling is not. After Ctrl-C during an add, the buffer can still be sampled and saved. That
    add's steps may be missing or, with `alpha`, never drawn.

    A copy goes on by itself, and sees nothing that the original adds later. A forked process, or
    one that gets the buffer through `multiprocessing`, draws samples of its own. Any other copy or
    pickle is a checkpoint, and draws what the original would have drawn next. Ray and joblib send
    such pickles, so give each of their tasks its own buffer and seed.

    Args:
        capacity: How many steps to keep, over all lanes and streams. The most is about a billion.
        gamma: The discount for `sample`.
        n: The most rewards that `sample` sums.
        alpha: From 0 to 1. It turns prioritized sampling on: a step is drawn in proportion to
            `max(priority, 1e-6) ** alpha`.
        frame_stack: Store each frame once, in every observation array whose first axis has this
            length. Frames are compared before they are shared, so any padding is kept exactly.
            Frames of under 32 bytes are stored as they are, here and with `compress`.
        compress: Compress every observation array of two or more axes, without loss. It needs the
            `atari` extra.
        seed: Makes the samples repeat from run to run, those of worker processes too.

    Examples:
        >>> replay = ReplayBuffer(4, gamma=0.5, n=3, seed=0)
        >>> replay.add(Chunk.from_episode([0, 1], [0], [7.0], terminated=True))
        >>> replay.sample(2).reward
        array([7., 7.], dtype=float32)
    """

    _checks_memory = True  # the first data is refused if `capacity` such steps cannot fit

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        ForkingPickler.register(cls, _reduce_for_worker)  # it goes by the exact class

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
        super().__init__()
        check_capacity(checks.integer("capacity", capacity), STEP.itemsize)
        self._settings = Settings(
            capacity=checks.integer("capacity", capacity, high=_MAX_CAPACITY),
            gamma=checks.real("gamma", gamma),
            n=checks.integer("n", n),
            alpha=None if alpha is None else checks.real("alpha", alpha),
            **ImageOptions.checked(frame_stack, compress)._asdict(),
        )
        self._seeded = seed is not None  # if not, each worker process seeds its copy anew
        self._copies_sent = itertools.count()
        self._rng = np.random.Generator(np.random.PCG64(checks.seed(seed)))  # files hold its state
        self._ring: Ring | None = None  # the first data decides what it looks like

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds."""
        return self._settings.capacity

    @property
    def n(self) -> int:
        """The default `n` of `sample`."""
        return self._settings.n

    @property
    def gamma(self) -> float:
        """The default `gamma` of `sample`."""
        return self._settings.gamma

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if sampling is uniform."""
        return self._settings.alpha

    def __len__(self) -> int:
        """The number of steps held."""
        return 0 if self._ring is None else len(self._ring.table)

    def __repr__(self) -> str:
        given = [f"{k}={v}" for k, v in self._settings._asdict().items() if v is not None]
        return f"ReplayBuffer(len={len(self)}, {', '.join(given)})"

    def add(self, chunk: Chunk[Any], priority: ArrayLike | None = None) -> None:
        """Copy in a chunk's valid rows, dropping the oldest steps if there is no room.

        Each chunk is joined to the one before it in its stream. If steps are missing between them,
        the step before that gap is marked as truncated. Longer chunks cost less for each step.

        You may add several versions of each chunk, such as a relabelled or mirrored copy beside
        the original. The next chunk could then carry on any of them, so the buffer treats that
        edge as a gap. To keep windows whole, cut the stream with `batching.episodes` first, and
        add the versions of each episode.

        Args:
            chunk: `[T, N]`, with the structure, shapes and dtypes of the first data.
            priority: `[T, N]` numbers of at least 0, for a buffer with `alpha`. Those of invalid
                rows are ignored. By default each step gets the highest priority so far, which
                starts at 1.
        """
        chunk = countable_chunk("chunk", chunk)
        if priority is not None:
            self._require_alpha("priority")
            given = checks.numeric("priority", priority, chunk.shape)
            priority = _checked_priorities(given[chunk.valid])
        with self._lock:
            if self._ring is None:
                self._ring = Ring(self._settings, Schema.of_chunk(chunk), self._checks_memory)
            ring = self._ring
            ring.add_chunk(chunk)
            if priority is not None and ring.priorities is not None:
                kept = priority[-self.capacity :]
                end = ring.table.end
                ring.priorities.update(np.arange(end - len(kept), end, dtype=np.int64), kept)

    def add_step(
        self,
        obs: object,
        action: object,
        reward: SupportsFloat,
        next_obs: object,
        terminated: Flag,
        truncated: Flag,
        *,
        reset: Flag | None = None,
        extras: Mapping[str, object] | None = None,
    ) -> None:
        """Copy in one step of one environment. No argument has a batch axis.

        Args:
            obs: What the policy saw.
            action: What it did.
            reward: What that paid.
            next_obs: What `step` returned. At a termination, None or one that is not finite
                is stored as zeros.
            terminated: The episode ended here for good.
            truncated: The episode was cut here.
            reset: Whether a `reset()` in mid-episode came just before this step. By default, an
                `obs` that is not the last `next_obs` marks a gap, which no window crosses. False
                joins the two steps all the same, as for observations that are rescaled as you go.
                Rounding an observation to float32 makes no gap. After `load`, or in a copy, a new
                episode begins in any case.
            extras: Other values to keep with the step.
        """
        with self._lock:
            schema = self._ring.schema if self._ring else Schema.of_step(obs, action, extras)
            step = schema.checked_step(
                obs, action, reward, next_obs, terminated, truncated, reset, extras
            )
            if self._ring is None:
                self._ring = Ring(self._settings, schema, self._checks_memory)
            self._ring.add_step(0, step)

    def _add_steps(self, steps: EnvSteps) -> None:
        """Add a step for each of several envs. Each env has an open episode of its own."""
        with self._lock:
            if self._ring is None:
                first = steps.of_env(0)
                schema = Schema.of_step(first.obs, first.action, None)
                self._ring = Ring(self._settings, schema, self._checks_memory)
            self._ring.schema.check_steps(steps)
            if np.count_nonzero(steps.terminated):
                steps = steps._replace(
                    next_obs=nest.finite_finals(steps.next_obs, steps.terminated)
                )
            self._ring.add_steps(steps)

    def sample(
        self,
        batch_size: int,
        *,
        n: int | None = None,
        gamma: float | None = None,
        beta: float = 0.4,
        weights: WeightScale = "buffer",
    ) -> Transitions:
        """Draw n-step transitions, with replacement.

        Args:
            batch_size: How many.
            n: The most rewards to sum, in place of the buffer's. A window that reaches its lane's
                newest step is shortened there.
            gamma: The discount, in place of the buffer's.
            beta: The exponent of the importance weights, which are all 1 without `alpha`.
            weights: A weight is `(p / p_min) ** -beta`, where `p` is the chance of drawing its
                step. `p_min` is the least chance in the whole `"buffer"`, or in this `"batch"`.
                With `"buffer"`, one priority near 0 makes all weights tiny.

        Returns:
            `batch_size` transitions, with their `index` and `weight`.
        """
        return self._sample(batch_size, n, gamma, beta, None, weights=weights)

    def _sample(
        self,
        batch_size: int,
        n: int | None,
        gamma: float | None,
        beta: float,
        each_reward: Callable[[np.ndarray], np.ndarray] | None,
        choose: Callable[[int], np.ndarray] | None = None,
        weights: WeightScale = "buffer",
    ) -> Transitions:
        """Do `sample`, passing the single rewards through `each_reward` before they are summed.

        `choose(batch_size)` gives the steps' indices, in place of the buffer's own draw.
        """
        batch_size = checks.integer("batch_size", batch_size)
        settings = self._settings
        n = min(settings.n if n is None else checks.integer("n", n), settings.capacity)
        gamma = settings.gamma if gamma is None else checks.real("gamma", gamma)
        beta = checks.real("beta", beta)
        checks.choice("weights", weights, ("buffer", "batch"))
        with self._lock:
            ring = self._ring_for("batch_size", batch_size)
            table = ring.table
            sampler = ring.priorities.sampler() if ring.priorities else Uniform(table)
            index = choose(batch_size) if choose else sampler.draw(self._rng, batch_size)
            plan = plans.windows(table, index, n, gamma)
            if each_reward is not None:
                plan = plans.with_other_rewards(table, plan, gamma, each_reward)
            batch = gather.transitions(table, plan, index, sampler.weight(index, beta, weights))
        if ring.schema.has_objects:
            return Transitions(**nest.apply(owned, batch.as_dict()))
        return batch

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        beta: float = 0.4,
        weights: WeightScale = "buffer",
        across_episodes: bool = True,
    ) -> Chunk:
        """Draw sequences of consecutive steps, with replacement.

        Sequences are padded where their lane's steps run out. Each has the priority of its row 0.

        If the first chunk carried a `state`, sequences start only at the first row of a chunk that
        had one, and have that state. Some steps would then never be drawn with a `length` under
        that of the chunks, or with `across_episodes=False` unless they have one row, so both are
        refused. The chunks' length is measured at the first call.

        Args:
            batch_size: How many.
            length: The rows after the burn-in, of which at least one is valid.
            burn_in: Rows to put before those, as for warming up a recurrent state.
            beta: The exponent of the importance weights, which are all 1 without `alpha`.
            weights: As for `sample`.
            across_episodes: False ends each sequence with its episode, and pads the rest. An
                episode's first `burn_in` steps then only ever serve as burn-in.

        Returns:
            A `[burn_in + length, batch_size]` chunk, with the `index` and `weight` of its row 0.

        Examples:
            Dreamer has a row for each observation, with the reward that led to it. For sequences
            that stay within an episode, put the first observation before the next ones:

            >>> replay = ReplayBuffer(100, gamma=0.997, seed=0)
            >>> replay.add(Chunk.from_episode([10, 11], [1], [4.0], terminated=True))
            >>> chunk = replay.sample_sequences(1, length=1, across_episodes=False)
            >>> obs = np.concatenate([chunk.obs[:1], chunk.next_obs])
            >>> reward = np.pad(chunk.reward, [(1, 0), (0, 0)])  # leave row 0 out of the loss
            >>> obs[:, 0].tolist(), reward[:, 0].tolist()
            ([10, 11], [0.0, 4.0])
        """
        wanted = Sequences(batch_size, length, burn_in, across_episodes)
        beta = checks.real("beta", beta)
        checks.choice("weights", weights, ("buffer", "batch"))
        with self._lock:
            ring = self._ring_for("batch_size times length", wanted.batch_size * wanted.rows)
            table = ring.table
            sampler = ring.priorities.sampler(starts=True) if ring.priorities else Uniform(table)
            index = wanted.draw(table, sampler, self._rng, "the replay buffer")
            return _unshared(ring, wanted.read(table, index, sampler.weight(index, beta, weights)))

    def sample_episodes(self, count: int) -> list[Chunk]:
        """Draw whole episodes, with replacement, each as likely as any other.

        An episode is whole once it has ended, and until its first step is dropped. One that a gap
        or a `reset()` cut short counts, as truncated. Lengths and priorities play no part.

        Args:
            count: How many.

        Returns:
            A list of unpadded `[L, 1]` chunks.
        """
        count = checks.integer("count", count)
        with self._lock:
            ring = self._ring_for("count", count)
            table = ring.table
            first = Uniform(table).draw_where(self._rng, count, lambda i: table.field("whole", i))
            if first is None:
                raise ValueError(
                    f"the replay buffer's {len(self)} steps hold no whole episode; add more first"
                )
            lengths = plans.reach(table, first, table.capacity, one_episode=True)
            drawn = [gather.one_lane(table, first[[i]], lengths[[i]]) for i in range(count)]
            return [_unshared(ring, episode) for episode in drawn]

    def read(
        self, index: ArrayLike, length: int = 1, *, start: ArrayLike = 0, obs: bool = True
    ) -> Chunk:
        """Copy out the steps around some steps, within their episodes.

        A row outside the stored part of an episode is invalid. It repeats the nearest stored
        step's observations, action and extras, and has no reward and no flag.

        Args:
            index: `[B]`, from a sample. One whose step has been dropped gives only invalid rows,
                which repeat the oldest stored step.
            length: How many rows.
            start: Row 0 lies so many steps after each index. An integer or `[B]`, of either sign.
            obs: False copies no observations: `obs` and `next_obs` are then empty dicts.

        Returns:
            A `[length, B]` chunk with this `index`, and no `state`. Its `weight` is 1, or with
            `alpha` None: use the sample's.
        """
        length = checks.integer("length", length)
        copied = checks.numeric("index", index).size * length if obs else 0
        with self._lock:
            ring = self._ring_for("index times length", copied)
            chunk = ring.reader.read(index, length, start, obs, weighted=self.alpha is None)
            return _unshared(ring, chunk)

    def extent(self, index: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Count the stored steps of some steps' episodes. A gap in an episode ends it.

        This, `episodes`, and `read` with a `start` other than 0 need a list of each episode's
        steps, which takes up to about 50 bytes a step. The first such call makes it, and so does
        one now and then as old steps are dropped. Other calls only take in the new steps.

        Args:
            index: `[B]`, from a sample. One whose step has been dropped gives 0 and 0.

        Returns:
            `before` and `after`, each `[B]`. Neither counts the step itself.

        Examples:
            A hindsight goal is an observation from later in a sampled step's episode:

            >>> replay = ReplayBuffer(100, gamma=0.5, seed=0)
            >>> replay.add(Chunk.from_episode(range(7), [1] * 6, [0] * 6, terminated=False))
            >>> batch = replay.sample(8)
            >>> _, after = replay.extent(batch.index)
            >>> start = np.random.default_rng(0).integers(after + 1)
            >>> goal = replay.read(batch.index, start=start).next_obs[0]
            >>> bool((goal > batch.obs).all())
            True
        """
        with self._lock:
            return self._ring_for("index", 0).reader.extent(index)

    def episodes(self) -> Iterator[Chunk]:
        """Go through every step that is stored at this call exactly once, oldest episode first.

        Each episode is copied when its turn comes. If an add has dropped a step of it by then,
        the iterator raises a `RuntimeError`.

        Returns:
            An iterator of unpadded `[L, 1]` chunks. One that is unfinished ends as truncated, and
            one whose first steps were dropped begins without a `reset`.
        """
        with self._lock:
            ring = self._ring
            if ring is None or not len(ring.table):
                return iter(())
            index = np.arange(ring.table.oldest, ring.table.end, dtype=np.int64)
            before, after = ring.reader.extent(index)
        return self._episodes(ring, index[before == 0], after[before == 0] + 1)

    def _episodes(self, ring: Ring, first: np.ndarray, lengths: np.ndarray) -> Iterator[Chunk]:
        for i in range(len(first)):
            with self._lock:
                if first[i] < ring.table.oldest:
                    raise RuntimeError(
                        "an add has dropped steps that episodes() had yet to give; "
                        "take list(replay.episodes()) before adding more"
                    )
                episode = _unshared(ring, gather.one_lane(ring.table, first[[i]], lengths[[i]]))
            if not (episode.terminated[-1, 0] or episode.truncated[-1, 0]):
                episode.truncated[-1] = True
                episode = as_unfinished(episode)
            yield episode

    def update_priorities(self, index: ArrayLike, priority: ArrayLike) -> None:
        """Set the priorities of sampled transitions or sequences.

        Args:
            index: `[B]`, from a sample. One whose step has been dropped since is ignored.
            priority: `[B]` numbers of at least 0, such as `abs(td_error)`.
        """
        self._require_alpha("update_priorities")
        index = integers("index", index)
        priority = _checked_priorities(checks.numeric("priority", priority, index.shape))
        if not index.size:
            return
        with self._lock:
            ring = self._ring_for("index", 0)
            index = ring.reader.checked(index.ravel())
            stored = index >= ring.table.oldest
            assert ring.priorities is not None
            ring.priorities.update(index[stored], priority[stored])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to a file, without pickle and without a second copy in memory.

        A signal handler may call this, even in the middle of an add, whose steps the file may then
        lack. The file holds numbers and strings; a buffer with other objects can still be pickled.

        Args:
            path: A regular file, or a new one. If the save fails or is killed, an earlier file
                stays whole.
        """
        with self._lock:
            contents = _replay_format.write(self._settings, self._rng, self._seeded, self._ring)
            if self._ring is not None:
                _replay_format.prepare_file(contents, self._ring)
            _archive.write(Path(os.path.expanduser(path)), contents)

    @classmethod
    def load(cls: type[SomeBuffer], path: str | os.PathLike[str]) -> SomeBuffer:
        """Read a saved buffer, and check that the file is undamaged.

        New chunks join the saved steps only if they come from the same recorder and follow on from
        them. A named tuple comes back as a stand-in class with the same name and fields.

        Args:
            path: A file that `save` wrote, in this release or an earlier one.

        Returns:
            A buffer that draws the samples that the original would have drawn next.
        """
        buffer = cls.__new__(cls)
        with _archive.read(Path(os.path.expanduser(path))) as source:
            check_version("it", source.header["version"], _replay_format.VERSION)
            structure = source.header["structure"]
            buffer._restore(source, structure and _archive.decode(structure))
        return buffer

    def __getstate__(self) -> tuple[_archive.Header, dict[str, np.ndarray]]:
        with self._lock:
            contents = _replay_format.write(self._settings, self._rng, self._seeded, self._ring)
        # A process that is being started gets numbers of its own, whichever pickler is used.
        if multiprocessing.context.get_spawning_popen() is not None:
            contents.header["generator"] = self._generator_for_copy().bit_generator.state
        return contents.header, contents.arrays

    def __setstate__(self, saved: tuple[_archive.Header, dict[str, np.ndarray]]) -> None:
        source = _archive.Contents(*saved)
        check_version("this ReplayBuffer", source.header["version"], _replay_format.VERSION)
        self._restore(source, source.header["structure"])

    def __copy__(self: SomeBuffer) -> SomeBuffer:
        with self._lock:  # the state is views, which another thread's add would change
            return StablePickle.__copy__(self)

    def __deepcopy__(self: SomeBuffer, memo: dict[int, object]) -> SomeBuffer:
        return self.__copy__()  # stored objects are never changed, or handed out

    def _restore(self, source: _archive.Contents, structure: Any) -> None:
        ReplayBuffer.__init__(self, **source.header["settings"])
        self._rng.bit_generator.state = source.header["generator"]
        self._seeded = source.header.get("seeded", True)
        if structure is not None:
            self._ring = _replay_format.read(source, self._settings, structure)

    def _after_fork(self, child: tuple[int, ...]) -> None:
        self._rng = self._generator_for_copy(child)

    def _generator_for_copy(self, child: tuple[int, ...] = ()) -> np.random.Generator:
        """Make the generator of a forked `child`, or of the next copy sent. Ours stays as it is."""
        seed = None
        if self._seeded:
            key = child or (0, next(self._copies_sent))  # children count from 1
            state = self._rng.bit_generator.state["state"]["state"]
            seed = np.random.SeedSequence(state, spawn_key=key)
        return np.random.Generator(np.random.PCG64(seed))

    @property
    def _table(self) -> StepTable | None:
        return None if self._ring is None else self._ring.table

    def _require_alpha(self, what: str) -> None:
        if self.alpha is None:
            raise ValueError(f"{what} needs a buffer made with alpha, such as alpha=0.6")

    def _ring_for(self, name: str, steps: int) -> Ring:
        """Return the ring, if so many steps can be drawn from it. `name` is the argument's."""
        ring = self._ring
        if ring is None or not len(ring.table):
            raise ValueError("the replay buffer is empty; add steps first, and check len(replay)")
        check_sample(name, steps, ring.schema.step_bytes)
        return ring


def _reduce_for_worker(buffer: ReplayBuffer) -> tuple[Any, ...]:
    """Pickle a buffer for `multiprocessing`. Unlike a checkpoint, the copy gets its own numbers."""
    reduced = buffer.__reduce__()
    return (*reduced, None, None, functools.partial(_arrive, buffer._generator_for_copy()))


def _arrive(rng: np.random.Generator, buffer: ReplayBuffer, state: Any) -> None:
    buffer.__setstate__(state)
    buffer._rng = rng


ForkingPickler.register(ReplayBuffer, _reduce_for_worker)


def _checked_priorities(values: np.ndarray) -> np.ndarray:
    priority = values.astype(np.float64).ravel()
    if len(priority) and not (priority.min() >= 0 and priority.max() <= _MAX_PRIORITY):
        wrong = priority[~((priority >= 0) & (priority <= _MAX_PRIORITY))][0]
        raise ValueError(f"priority must hold numbers from 0 to {_MAX_PRIORITY:g}, got {wrong}")
    return priority


def _unshared(ring: Ring, sample: Chunk) -> Chunk:
    """Copy any Python objects in a sample, so that editing them cannot change the buffer."""
    if ring.schema.has_objects:
        return map_arrays(sample, owned)
    return sample
