"""The writer and the reader of `Collector.state_dict`.

Version 1 has:

    steps      the valid steps taken, those of `held` among them
    seed       the collector's seed, or None
    finished   [lane, score, length] of each episode that has not been popped
    unread     how many such episodes there were, those that were dropped included
    recent     the scores that the progress bar averages
    held       the chunks that were recorded and not given out, each as the fields of its pickle
    retake     the valid steps of such chunks as cannot be written as plain data

Within `held`, a container is `[kind, contents]`, and an array `["array", dtype, shape, items]`,
whose items are base64 of its bytes, or a list if they are text.
"""

from __future__ import annotations

import base64
from typing import Any, NamedTuple

import numpy as np

from envtools._data import checks, chunk_pickle
from envtools._data.assembly import checked_chunk
from envtools._data.chunk import Chunk
from envtools._data.state import StateDict, new_state, reading
from envtools._recording.scores import EpisodeScore, SavedScores

_KIND = "Collector"
_VERSION = 1


class CollectorState(NamedTuple):
    """What a resumed collector takes over."""

    steps: int
    seed: int | None
    scores: SavedScores
    held: list[Chunk]


class _NotPlainError(Exception):
    """A value is of a class that `torch.load` would refuse."""


def write(state: CollectorState) -> StateDict:
    """Return a state as plain data."""
    held = []
    retake = 0
    for chunk in state.held:
        try:
            held.append(_encode(chunk_pickle.write(chunk)))
        except _NotPlainError:
            retake += int(chunk.valid.sum())
    return new_state(
        _KIND,
        _VERSION,
        steps=int(state.steps),
        seed=state.seed,
        finished=[list(episode) for episode in state.scores.finished],
        unread=state.scores.unread,
        recent=state.scores.recent,
        held=held,
        retake=retake,
    )


def read(state: object, shape: tuple[int, int]) -> CollectorState:
    """Read a state for a collector whose chunks are `[length, N]`.

    Held steps that it cannot give out are taken off the count, so that it takes as many again.
    """
    with reading(state, _KIND, _VERSION) as saved:
        steps = checks.integer("steps", saved["steps"], 0) - saved["retake"]
        held = []
        for fields in saved["held"]:
            chunk = checked_chunk("held", Chunk(**chunk_pickle.read(_decode(fields))))
            if chunk.shape == shape:
                held.append(chunk)
            else:
                steps -= int(chunk.valid.sum())
        scores = SavedScores(
            finished=[EpisodeScore(int(i), float(r), int(n)) for i, r, n in saved["finished"]],
            unread=checks.integer("unread", saved["unread"], 0),
            recent=[float(score) for score in saved["recent"]],
        )
        return CollectorState(max(int(steps), 0), checks.seed(saved["seed"]), scores, held)


def _encode(value: Any) -> object:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is dict:
        return ["dict", [[_encode(key), _encode(item)] for key, item in value.items()]]
    if type(value) is tuple:
        return ["tuple", [_encode(item) for item in value]]
    if type(value) is not np.ndarray:
        raise _NotPlainError
    if value.dtype.hasobject:
        items: object = [_encode(item) for item in value.flat]
    else:
        items = base64.b64encode(value.tobytes()).decode()
    return ["array", value.dtype.str, list(value.shape), items]


def _decode(saved: Any) -> Any:
    if not isinstance(saved, list):
        return saved
    if saved[0] == "dict":
        return {_decode(key): _decode(item) for key, item in saved[1]}
    if saved[0] == "tuple":
        return tuple(map(_decode, saved[1]))
    _, dtype, shape, items = saved
    if np.dtype(dtype).hasobject:
        return np.fromiter(map(_decode, items), object).reshape(shape)
    return np.frombuffer(base64.b64decode(items, validate=True), dtype).reshape(shape).copy()
