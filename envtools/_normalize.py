"""`Normalizer`: running statistics of observations and rewards, kept beside the raw data.

It keeps `Moments` for each chosen part of the observation, and for the discounted sum of rewards.
That sum runs across chunks, so `RunningReturns` asks the linker which step follows which. Both are
immutable: `update` works out new ones and swaps them in at once, so an error changes nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._data.assembly import countable_chunk, holds_pieces, origin_of
from envtools._data.chunk import Chunk
from envtools._data.saving import StablePickle, StateDict, new_state, reading
from envtools._data.transitions import Transitions
from envtools._table import plans
from envtools._table.link import Linker, new_tails
from envtools._table.table import STEP, Column, StepTable

Key: TypeAlias = str | int
Path: TypeAlias = tuple[Key, ...]  # the keys and indices that lead to a part of an observation
Choice: TypeAlias = bool | str | list[Path]  # a switch, "all", or the parts that were asked for
Data = TypeVar("Data", bound=Chunk[Any] | Transitions[Any])

_VERSION = 1  # of a state
_EPSILON = 1e-8  # added to the variance, as Gymnasium and SB3 do
# A stream does not say that its recorder was dropped, or that its run was resumed as a new one. So
# beyond this many, the one that has been silent longest is forgotten.
_MAX_STREAMS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """The statistics of `count` items, in float64 arrays of one item's shape."""

    count: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, name: str, batch: np.ndarray, earlier: Moments | None) -> Moments:
        """Measure `[B, ...]` numbers, together with the earlier ones.

        The variance of both is that within each, plus that between their means. So it does not
        depend on how the data was cut into batches.
        """
        values = batch.astype(np.float64, copy=False)
        with np.errstate(all="ignore"):
            offsets = values - values[0]  # so that a constant has no variance, even by rounding
            mean = values[0] + offsets.mean(axis=0)
            variance = offsets.var(axis=0)
        if not np.isfinite(variance).all():  # one NaN would spoil the statistics for good
            worst = values.flat[np.abs(values).argmax()]
            raise ValueError(f"{name} must hold finite numbers to be normalised, got {worst}")
        count = len(values)
        if earlier is not None:
            count += earlier.count
            share = len(values) / count
            shift = mean - earlier.mean
            mean = earlier.mean + share * shift
            within = share * variance + (1 - share) * earlier.variance
            variance = within + share * (1 - share) * shift**2
        return cls(count, np.asarray(mean), np.asarray(variance))

    @functools.cached_property
    def std(self) -> np.ndarray:
        """What to divide by. It is 1 for a constant, whose first change would else be blown up."""
        return np.where(self.variance > 0, np.sqrt(self.variance + _EPSILON), 1.0)

    def to_plain(self) -> StateDict:
        return {"count": self.count, "mean": self.mean.tolist(), "variance": self.variance.tolist()}

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> Moments:
        mean = np.array(saved["mean"], np.float64)
        variance = np.array(saved["variance"], np.float64).reshape(mean.shape)
        if saved["count"] <= 0 or not np.isfinite(mean + variance).all() or (variance < 0).any():
            raise ValueError("a mean, variance or count is out of range")
        return cls(int(saved["count"]), mean, variance)

    def standardized(self, leaf: Any, clip: float) -> Any:
        """Return `(leaf - mean) / std` within `clip`. Floats keep their dtype; else float32."""
        if arrays.is_tensor(leaf):
            torch = sys.modules["torch"]
            mean = self.mean
            if not leaf.is_floating_point():  # float32 would lose the differences of large integers
                whole = mean.round()
                leaf = (leaf.long() - torch.as_tensor(whole).long().to(leaf.device)).float()
                mean = mean - whole
            dtype = torch.promote_types(leaf.dtype, torch.float32)  # not every device has float64
            mean = torch.as_tensor(mean, dtype=dtype, device=leaf.device)
            std = torch.as_tensor(self.std, dtype=dtype, device=leaf.device)
            return ((leaf - mean) / std).clamp(-clip, clip).to(leaf.dtype)
        scaled = (leaf - self.mean) / self.std
        clipped = np.minimum(np.maximum(scaled, -clip), clip)  # np.clip takes twice as long
        return clipped.astype(leaf.dtype if leaf.dtype.kind == "f" else np.float32, copy=False)


_NO_DATA = Moments(0, np.zeros(()), np.zeros(()))


class _Stream(NamedTuple):
    """Where a stream's lanes stand. The latest step of an open lane `n` has the number `n`."""

    tails: np.ndarray  # [N] of the linker's `TAIL`
    returns: np.ndarray  # [N], the sum at each lane's latest step


class RunningReturns(NamedTuple):
    """Each lane's discounted sum of its episode's rewards so far, whose spread scales rewards.

        returns[t] = reward[t] + gamma * returns[the step before t in its run]

    Attributes:
        streams: Those with a lane in mid-episode, in the order of their latest chunks.
    """

    streams: dict[int, _Stream]

    def after(self, chunk: Chunk, gamma: float) -> tuple[RunningReturns, np.ndarray]:
        """Take in a checked chunk. Return the new state, and the returns at the valid rows."""
        origin = origin_of(chunk)
        streams = dict(self.streams)
        tails, earlier = streams.pop(origin.stream, _Stream(new_tails(0), np.zeros(0)))
        _check_order(chunk, tails["position"])
        returns = np.concatenate([earlier, chunk.reward[chunk.valid]], dtype=np.float64)
        linker = Linker(_table(len(earlier), len(returns)))
        linker.streams[origin.stream] = tails.copy()
        no_obs = np.zeros(chunk.valid.size, np.int32)
        linker.link_chunk(chunk, no_obs, no_obs)
        tails = linker.streams[origin.stream]
        if origin.last:
            linker.end_lanes(origin)
        plans.add_earlier_returns(linker.table.steps, gamma, returns)

        is_open = tails["length"] > 0
        if is_open.any():
            streams[origin.stream] = _Stream(tails, returns[tails["last"]])
            tails["first"] = tails["last"] = np.where(is_open, np.arange(len(tails)), -1)
        if len(streams) > _MAX_STREAMS:
            del streams[next(iter(streams))]
        return RunningReturns(streams), returns[len(earlier) :]

    def to_plain(self) -> list[dict[str, object]]:
        """List the lanes that are in mid-episode."""
        return [
            {
                "stream": hex(key),
                "lane": lane,
                "position": int(tail.position),
                "return": float(stream.returns[lane]),
            }
            for key, stream in self.streams.items()
            for lane, tail in enumerate(stream.tails)
            if tail.length
        ]

    @classmethod
    def from_plain(cls, saved: list[dict[str, Any]]) -> RunningReturns:
        linker = Linker(_table(0, 0))
        for entry in saved:
            lane = entry["lane"]
            linker.resume_lane(int(entry["stream"], 16), lane, entry["position"], last=lane)
        streams = {k: _Stream(tails, np.zeros(len(tails))) for k, tails in linker.streams.items()}
        for entry in saved:
            streams[int(entry["stream"], 16)].returns[entry["lane"]] = float(entry["return"])
        return cls(streams)


def _check_order(chunk: Chunk, reached: np.ndarray) -> None:
    """Refuse pieces of episodes, and a step back from the positions that lanes have `reached`."""
    origin = origin_of(chunk)
    known = (chunk.valid[0] & ~chunk.reset[0] & (origin.lanes < len(reached))).nonzero()[0]
    if holds_pieces(chunk) or (origin.position[known] < reached[origin.lanes[known]]).any():
        raise ValueError(
            "chunk holds sampled sequences, or pieces of episodes that are shuffled or repeated. "
            "They lack the earlier rewards of their episodes, and so would give a wrong reward "
            "scale; pass update each chunk once, as it is recorded, or whole episodes"
        )


def _table(open_steps: int, steps: int) -> StepTable:
    """Make a table that begins with steps which have no flag, and so can be carried on."""
    table = StepTable(np.zeros(steps + 1, STEP), Column(()), (), {})
    table.bounds[1] = open_steps
    return table


class _Statistics(NamedTuple):
    """All that `update` learns. It is replaced whole, so an error or Ctrl-C changes nothing."""

    steps: int
    obs: dict[Path, Moments]
    returns: Moments | None
    running: RunningReturns


class Normalizer(StablePickle):
    """Standardises observations and scales rewards, by the statistics of the steps seen so far.

    Record and store raw data, and normalise a copy where a network needs one. Until the first
    `update`, values stay as they are, so update on one chunk before training to start with good
    statistics. A feature that has been constant is only centred. Printing a normalizer lists the
    parts that it has chosen, which a loaded state keeps.

    Args:
        obs: True takes the floats, of any shape, that are not under a key with "mask" in it.
            "all" takes every number, and False none. A list picks keys of a Dict or indices of a
            Tuple; a tuple in that list is a path to a deeper part.
        gamma: Turns reward scaling on. Rewards are divided by the standard deviation of the
            discounted sum of an episode's rewards so far, once that sum has a spread.
        clip: The largest magnitude of a result, or None for no limit. The rewards of
            `Transitions` are sums of several steps, and are never clipped.

    Examples:
        >>> chunk = Chunk.from_episode([10.0, 30.0, 50.0], [0, 0], [1, 1], terminated=True)
        >>> normalizer = Normalizer()
        >>> normalizer.update(chunk)
        >>> normalizer(chunk).next_obs[:, 0]
        array([1., 3.])
        >>> normalizer.obs(np.array([20.0]))
        array([0.])
    """

    def __init__(
        self,
        *,
        obs: bool | str | Iterable[Key | Path] = True,
        gamma: float | None = None,
        clip: float | None = 10.0,
    ) -> None:
        self._choice = _checked_choice(obs)
        self._gamma = None if gamma is None else checks.real("gamma", gamma)
        self._clip = math.inf if clip is None else checks.real("clip", clip, high=math.inf)
        checks.holds("clip", clip, self._clip > 0, "above 0, or None for no limit")
        self._seen = _Statistics(0, {}, None, RunningReturns({}))
        self._copies: weakref.WeakSet[Chunk[Any]] = weakref.WeakSet()  # that it has given out

    @property
    def steps(self) -> int:
        """The valid steps that the statistics rest on."""
        return self._seen.steps

    def __repr__(self) -> str:
        names = [_named(path) for path in self._seen.obs]
        if self._seen.returns is not None:
            names.append("reward")
        return f"Normalizer(steps={self.steps}, normalises {', '.join(names) or 'nothing'})"

    def update(self, chunk: Chunk[Any]) -> None:
        """Add a chunk's valid rows to the statistics. Chunks of several streams may be mixed.

        The autoreset mode and the length of the chunks make no difference. A NaN or an infinity is
        refused, and changes nothing.

        With `gamma`, pass each stream's chunks in order, or whole episodes. Sampled sequences, the
        batches of `chunk_and_shuffle` and `windows`, and a chunk that goes back into an episode are
        refused, as they lack the earlier rewards. After a skipped chunk, the discounted sum starts
        afresh. Sums are kept for the 1,024 streams that sent a chunk most recently.

        Args:
            chunk: `[T, N]`, as it was recorded, and not a normalised copy.
        """
        if isinstance(chunk, Chunk) and chunk in self._copies:
            raise ValueError(
                "chunk is a normalised copy, which would spoil the statistics; "
                "pass update the raw chunk that it was made from"
            )
        chunk = countable_chunk("chunk", chunk)
        steps = int(np.count_nonzero(chunk.valid))
        if not steps:
            return
        seen = self._seen
        leaves = _by_path(chunk.obs)
        paths = _chosen(leaves, self._choice)
        if seen.steps:
            # A state of release 0.2 leaves out floats that look like images, and keeps its choice.
            paths = [path for path in paths if path in seen.obs or leaves[path].ndim < 4]
            self._check_parts(paths)
        obs = {}
        for path in paths:
            earlier = seen.obs.get(path)
            if earlier is not None:
                _check_shape(path, leaves[path].shape[2:], earlier)
            plain = tuple(map(nest.plain_key, path))  # a state holds only plain text and integers
            obs[plain] = Moments.of(_named(path), leaves[path][chunk.valid], earlier)
        returns, running = seen.returns, seen.running
        if self._gamma is not None:
            running, sums = running.after(chunk, self._gamma)
            returns = Moments.of("reward", sums, returns)
        self._seen = _Statistics(seen.steps + steps, obs, returns, running)

    def obs(self, obs: object) -> Any:
        """Normalise observations, as for acting. The statistics stay as they are.

        Args:
            obs: One observation or a batch with any leading axes, as arrays or as tensors.

        Returns:
            The same structure and shapes. Floats keep their dtype, and other numbers that were
            asked for become float32. Parts that are left alone are not copied.
        """
        known = self._seen.obs
        found = []

        def normalized(path: Path, leaf: Any) -> object:
            moments = known.get(path)
            if moments is None and not (_is_asked_for(path, self._choice) and _is_numeric(leaf)):
                return leaf
            values: Any = leaf if arrays.is_tensor(leaf) else arrays.as_numpy(leaf)
            if moments is None:  # it keeps its values, but has the dtype that it will have
                return _NO_DATA.standardized(values, math.inf)
            found.append(path)
            _check_shape(path, values.shape[max(values.ndim - moments.mean.ndim, 0) :], moments)
            return moments.standardized(values, self._clip)

        result = _map_parts(normalized, obs)
        if len(found) < len(known):
            self._check_parts(_by_path(obs))
        return result

    def __call__(self, data: Data) -> Data:
        """Normalise `obs`, `next_obs` and `reward`. The statistics stay as they are.

        Args:
            data: A `Chunk` or `Transitions`, of arrays or of tensors.

        Returns:
            A copy, which shares the fields that are unchanged. A chunk keeps its episodes, and
            its place in its stream.
        """
        wanted = "a Chunk or Transitions (for bare observations, use normalizer.obs)"
        checks.instance("data", data, Chunk | Transitions, wanted)
        result: Any = data
        if isinstance(data, Chunk):
            result = data.map_obs(self.obs).replace(reward=self._scaled(data.reward, self._clip))
            self._copies.add(result)
            return result
        # To clip a sum would make one reward count differently in windows of different lengths.
        reward = self._scaled(result.reward, math.inf)
        obs, next_obs = self.obs(result.obs), self.obs(result.next_obs)
        reward = arrays.like(reward, data.reward)
        return dataclasses.replace(result, obs=obs, next_obs=next_obs, reward=reward)

    def state_dict(self) -> StateDict:
        """Describe the settings and the statistics, for a checkpoint.

        Returns:
            Plain data, which `torch.save`, `pickle` and `json` take.
        """
        seen = self._seen
        clip = None if self._clip == math.inf else self._clip
        choice = list(map(list, self._choice)) if isinstance(self._choice, list) else self._choice
        return new_state(
            "Normalizer",
            _VERSION,
            settings={"obs": choice, "gamma": self._gamma, "clip": clip},
            steps=seen.steps,
            obs=[{"path": list(path), **part.to_plain()} for path, part in seen.obs.items()],
            returns=seen.returns and seen.returns.to_plain(),
            running=seen.running.to_plain(),
        )

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Take a checkpoint's statistics, in place of the present ones.

        After a resumed `Collector`'s break, each lane's running return starts afresh.

        Args:
            state: The result of `state_dict`, from a normalizer with the same `obs` and `gamma`.
        """
        with reading(state, "Normalizer", _VERSION) as saved:
            other = Normalizer(**saved["settings"])
            seen = _Statistics(
                steps=checks.integer("steps", saved["steps"], low=0),
                obs={tuple(part["path"]): Moments.from_plain(part) for part in saved["obs"]},
                returns=saved["returns"] and Moments.from_plain(saved["returns"]),
                running=RunningReturns.from_plain(saved["running"]),
            )
        if (other._choice, other._gamma) != (self._choice, self._gamma):
            raise ValueError(
                f"state is of a Normalizer(obs={other._choice!r}, gamma={other._gamma}), and this "
                f"one has obs={self._choice!r} and gamma={self._gamma}; make it as that one was"
            )
        self._seen = seen

    def __getstate__(self) -> StateDict:
        return self.state_dict()

    def __setstate__(self, saved: StateDict) -> None:
        with reading(saved, "Normalizer", _VERSION):
            Normalizer.__init__(self, **saved["settings"])
        self.load_state_dict(saved)

    def _check_parts(self, paths: Iterable[Path]) -> None:
        """Refuse observations whose parts are not those that have statistics."""
        if set(paths) != set(self._seen.obs):
            earlier = f"those of the earlier data, {_named(*self._seen.obs)}"
            raise ValueError(f"the parts to normalise must be {earlier}, got {_named(*paths)}")

    def _scaled(self, reward: object, limit: float) -> np.ndarray:
        """Scale a copy of rewards, and clip it at `limit`."""
        values = arrays.as_numpy(reward)
        returns = self._seen.returns
        # Sums that differ by no more than float32's rounding tell nothing of the scale.
        if returns is None or returns.variance <= (1e-6 * returns.mean) ** 2:
            return values.copy()
        return np.clip(values / returns.std, -limit, limit).astype(np.float32)


def _checked_choice(obs: object) -> Choice:
    """Read the `obs` argument of `Normalizer`."""
    if isinstance(obs, str):
        return "all" if obs == "all" else [(nest.plain_key(obs),)]
    if not isinstance(obs, Iterable) or getattr(obs, "ndim", None) == 0:
        return checks.flag("obs", obs)
    listed = (key if isinstance(key, (tuple, list)) else [key] for key in obs)
    paths = [tuple(map(nest.plain_key, path)) for path in listed]
    # A dict or a list of switches would be read as keys, and so pick the parts that are off too.
    keys = [key for path in paths for key in path]
    if isinstance(obs, Mapping) or not all(isinstance(k, str) or type(k) is int for k in keys):
        wanted = "True, False, 'all' or a list of keys"
        raise TypeError(f"obs must be {wanted}, got {checks.brief(obs)}")
    return sorted(set(paths), key=repr)


def _chosen(leaves: dict[Path, np.ndarray], choice: Choice) -> list[Path]:
    """Pick the parts to normalise, from the `[T, N, ...]` leaves of a chunk's observations."""
    if choice is True:
        return [path for path, leaf in leaves.items() if _is_measurement(path, leaf)]
    numeric = [path for path, leaf in leaves.items() if _is_numeric(leaf)]
    for asked in choice if isinstance(choice, list) else ():
        if not any(_is_asked_for(path, [asked]) for path in numeric):
            found = f"the parts that hold numbers are {_named(*numeric)}"
            raise ValueError(f"obs names {_named(asked)}, but {found}")
    return [path for path in numeric if _is_asked_for(path, choice)]


def _is_measurement(path: Path, leaf: np.ndarray) -> bool:
    """Tell whether `obs=True` takes a part."""
    is_mask = any("mask" in str(nest.plain_key(key)).lower() for key in path)
    return leaf.dtype.kind == "f" and not is_mask


def _is_asked_for(path: Path, choice: Choice) -> bool:
    """Tell whether the user named this part, or one that holds it."""
    if isinstance(choice, list):
        return any(path[: len(asked)] == asked for asked in choice)
    return choice == "all"


def _is_numeric(leaf: object) -> bool:
    return arrays.is_tensor(leaf) or arrays.as_numpy(leaf).dtype.kind in "fiub"


def _map_parts(fn: Callable[[Path, Any], object], obs: object, path: Path = ()) -> Any:
    """Do `nest.apply`, and tell `fn` the path to each leaf."""
    if isinstance(obs, dict):
        return {key: _map_parts(fn, item, (*path, key)) for key, item in obs.items()}
    if isinstance(obs, tuple):
        items = [_map_parts(fn, item, (*path, i)) for i, item in enumerate(obs)]
        return nest.retuple(type(obs), items)
    return fn(path, obs)


def _by_path(obs: object) -> dict[Path, Any]:
    """Return the leaves of an observation."""
    found: dict[Path, Any] = {}
    _map_parts(found.__setitem__, obs)
    return found


def _named(*paths: Path) -> str:
    """Spell out paths for a message, as in `obs['arm'][0]`."""
    return ", ".join("obs" + "".join(f"[{key!r}]" for key in path) for path in paths) or "none"


def _check_shape(path: Path, item: tuple[int, ...], moments: Moments) -> None:
    if item != moments.mean.shape:
        wanted = f"items of shape {moments.mean.shape}, as in the earlier data"
        raise ValueError(f"{_named(path)} must have {wanted}, got {tuple(item)}")
