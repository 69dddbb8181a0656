"""`Normalizer`: running statistics of observations and rewards, kept beside the raw data."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from envtools._data import arrays, checks
from envtools._data.assembly import countable_chunk
from envtools._data.chunk import Chunk
from envtools._data.pickling import StablePickle
from envtools._data.state import StateDict, new_state, reading
from envtools._data.transitions import Transitions
from envtools._normalize import parts
from envtools._normalize.moments import Moments
from envtools._normalize.parts import Key, Path
from envtools._normalize.running_returns import RunningReturns

Data = TypeVar("Data", bound=Chunk[Any] | Transitions[Any])

_KIND = "Normalizer"
_VERSION = 1


class _Statistics(NamedTuple):
    """All that `update` learns. It is replaced whole, so an error or Ctrl-C changes nothing."""

    steps: int
    obs: dict[Path, Moments]
    returns: Moments | None
    running: RunningReturns


class Normalizer(StablePickle):
    """Standardises observations and scales rewards, by the statistics of the steps seen so far.

    Record and store raw data, and normalise a copy where a network needs one. Until the first
    `update`, values stay as they are.

    Args:
        obs: True takes the floats that are neither an image nor under a key with "mask" in it.
            "all" takes every number, and False none. A list picks keys of a Dict or indices of a
            Tuple; a tuple in that list is a path to a deeper part.
        gamma: Turns reward scaling on. Rewards are divided by the standard deviation of the
            discounted sum of an episode's rewards so far.
        clip: The largest magnitude of a result, or None for no limit.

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
        self._choice = parts.checked_choice(obs)
        self._gamma = None if gamma is None else checks.real("gamma", gamma)
        self._clip = math.inf if clip is None else checks.real("clip", clip, high=math.inf)
        if self._clip == 0:
            raise ValueError("clip must be above 0, or None for no limit, got 0")
        self._seen = _Statistics(0, {}, None, RunningReturns.empty())
        self._copies: weakref.WeakSet[Chunk[Any]] = weakref.WeakSet()  # that it has given out

    @property
    def steps(self) -> int:
        """The valid steps that the statistics rest on."""
        return self._seen.steps

    def __repr__(self) -> str:
        names = [parts.name_of(path) for path in self._seen.obs]
        if self._seen.returns is not None:
            names.append("reward")
        return f"Normalizer(steps={self.steps}, normalises {', '.join(names) or 'nothing'})"

    def update(self, chunk: Chunk[Any]) -> None:
        """Add a chunk's valid rows to the statistics. Chunks of several streams may be mixed.

        Args:
            chunk: `[T, N]`, as it was recorded, and not a normalised copy.
        """
        if isinstance(chunk, Chunk) and chunk in self._copies:
            raise ValueError(
                "chunk is a normalised copy, which would spoil the statistics; "
                "pass update the raw chunk that it was made from"
            )
        chunk = countable_chunk("chunk", chunk)
        if self._gamma is not None and chunk.index is not None:
            raise ValueError(
                "chunk holds sampled sequences, which lack the earlier rewards of their episodes, "
                "and so would give a wrong reward scale; pass update each chunk as it is recorded"
            )
        steps = int(np.count_nonzero(chunk.valid))
        if not steps:
            return
        seen = self._seen
        obs = self._measured(chunk)
        returns = None
        running = seen.running
        if self._gamma is not None:
            running, sums = running.after(chunk, self._gamma)
            returns = Moments.of("reward", sums).merged(seen.returns)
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

        def normalized(path: Path, leaf: object) -> object:
            moments = known.get(path)
            if moments is None:
                return self._before_any_data(path, leaf)
            found.append(path)
            values = parts.as_floats(leaf)
            _check_shape(path, values.shape[max(values.ndim - moments.mean.ndim, 0) :], moments)
            return parts.standardized(values, moments, self._clip)

        result = parts.map_parts(normalized, obs)
        if len(found) < len(known):
            raise _other_parts(known, parts.by_path(obs))
        return result

    def __call__(self, data: Data) -> Data:
        """Normalise `obs`, `next_obs` and `reward`. The statistics stay as they are.

        Args:
            data: A `Chunk` or `Transitions`, of arrays or of tensors. The reward of a window of
                `k` steps is a sum, and is clipped at `k * clip`.

        Returns:
            A copy, which shares the fields that are unchanged. A chunk keeps its episodes, and
            its place in its stream.
        """
        if isinstance(data, Chunk):
            chunk: Any = data.map_obs(self.obs)
            chunk = chunk.replace(reward=self._scaled(data.reward, 1))
            self._copies.add(chunk)
            return chunk
        if isinstance(data, Transitions):
            reward = self._scaled(data.reward, arrays.as_numpy(data.num_steps))
            batch: Any = dataclasses.replace(
                data,
                obs=self.obs(data.obs),
                next_obs=self.obs(data.next_obs),
                reward=arrays.like(reward, data.reward),
            )
            return batch
        raise TypeError(
            f"data must be a Chunk or Transitions, got {checks.brief(data)}; "
            "for bare observations, use normalizer.obs(obs)"
        )

    def state_dict(self) -> StateDict:
        """Describe the settings and the statistics, for a checkpoint.

        Returns:
            Plain data, which `torch.save`, `pickle` and `json` take.
        """
        seen = self._seen
        clip = None if self._clip == math.inf else self._clip
        choice = self._choice
        return new_state(
            _KIND,
            _VERSION,
            settings={
                "obs": list(map(list, choice)) if isinstance(choice, list) else choice,
                "gamma": self._gamma,
                "clip": clip,
            },
            steps=seen.steps,
            obs=[{"path": list(path), **part.to_plain()} for path, part in seen.obs.items()],
            returns=seen.returns and seen.returns.to_plain(),
            running=seen.running.to_plain(),
        )

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Take a checkpoint's statistics, in place of the present ones.

        Args:
            state: The result of `state_dict`, from a normalizer with the same `obs` and `gamma`.
        """
        with reading(state, _KIND, _VERSION) as saved:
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
        with reading(saved, _KIND, _VERSION):
            Normalizer.__init__(self, **saved["settings"])
        self.load_state_dict(saved)

    def _measured(self, chunk: Chunk) -> dict[Path, Moments]:
        """Return the statistics of the observations, with a chunk's merged in."""
        known = self._seen.obs
        leaves = parts.by_path(chunk.obs)
        paths = parts.chosen(leaves, self._choice)
        if self._seen.steps and set(paths) != set(known):
            raise _other_parts(known, paths)
        result = {}
        for path in paths:
            if path in known:
                _check_shape(path, leaves[path].shape[2:], known[path])
            moments = Moments.of(parts.name_of(path), leaves[path][chunk.valid])
            result[parts.plain_path(path)] = moments.merged(known.get(path))
        return result

    def _before_any_data(self, path: Path, leaf: object) -> object:
        """Leave a part's values alone, but give it the dtype that it will have later."""
        if parts.is_asked_for(path, self._choice) and parts.is_numeric(leaf):
            return parts.as_floats(leaf)
        return leaf

    def _scaled(self, reward: object, num_steps: np.ndarray | int) -> np.ndarray:
        values = arrays.as_numpy(reward)
        returns = self._seen.returns
        if returns is None:
            return values.copy()
        limit = self._clip * num_steps
        return np.clip(values / returns.std, -limit, limit).astype(np.float32)


def _check_shape(path: Path, item: tuple[int, ...], moments: Moments) -> None:
    if item != moments.mean.shape:
        raise ValueError(
            f"{parts.name_of(path)} must have items of shape {moments.mean.shape}, as in the "
            f"earlier data, got {tuple(item)}"
        )


def _other_parts(known: Iterable[Path], found: Iterable[Path]) -> ValueError:
    expected, got = (", ".join(map(parts.name_of, paths)) or "none" for paths in (known, found))
    return ValueError(
        f"the parts to normalise must be those of the earlier data, {expected}, got {got}"
    )
