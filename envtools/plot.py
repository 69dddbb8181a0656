"""Pictures of chunks and of batching strategies. It is young, and needs the `plot` extra."""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._data import boundary, checks
from envtools._data.assembly import numpy_chunk
from envtools._data.chunk import Chunk
from envtools.batching._grouping import Comparison

checks.require("matplotlib", "plot")

from matplotlib import pyplot  # noqa: E402
from matplotlib.artist import Artist  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402
from matplotlib.colors import ListedColormap  # noqa: E402
from matplotlib.patches import Patch  # noqa: E402
from matplotlib.ticker import MaxNLocator, PercentFormatter  # noqa: E402

__all__ = ["comparison", "timeline"]

_PADDING = "#eeeeee"
_EPISODES = ("#9ecae9", "#c7e9c0")
_CUT = "#fdd0a2"
# Each flag's marker, its colour, and how far it is moved from the middle of its cell.
_MARKS = {
    "reset": (">", "#08306b", -0.2),
    "terminated": ("X", "#b2182b", 0.2),
    "truncated": ("s", "#e08214", 0.2),
}


def timeline(chunk: Chunk[Any], ax: Axes | None = None) -> Axes:
    """Draw a chunk with time running right and a row for each lane.

    Episodes alternate between two colours, and invalid rows are grey. Marks show the flags.

    Args:
        chunk: Any chunk, of arrays or of tensors.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.
    """
    chunk = numpy_chunk("chunk", chunk)
    rows, lanes = chunk.shape
    if ax is None:
        _, ax = pyplot.subplots(figsize=(9, min(1.3 + 0.35 * lanes, 10)), layout="constrained")
    linked = boundary.links(chunk.valid, chunk.terminated, chunk.truncated, chunk.reset)
    begins = boundary.starts(chunk.valid, linked)
    shade = np.where(chunk.valid, 2 - begins.cumsum(axis=0) % 2, 0)
    ax.pcolormesh(
        np.arange(rows + 1) - 0.5,
        np.arange(lanes + 1) - 0.5,
        shade.T,
        cmap=ListedColormap([_PADDING, *_EPISODES]),
        vmin=0,
        vmax=2,
        edgecolors="white" if max(rows, lanes) <= 100 else "none",
        linewidth=0.5,
    )
    labels = {_EPISODES[0]: "episode", _EPISODES[1]: "next episode", _PADDING: "invalid"}
    handles: list[Artist] = [Patch(color=color, label=label) for color, label in labels.items()]
    size = float(np.clip(min(300 / rows, 400 / lanes), 3, 7))
    for name, (marker, color, shift) in _MARKS.items():
        flag = getattr(chunk, name)
        if name == "truncated":
            flag = flag & ~chunk.terminated
        t, lane = flag.nonzero()
        handles += ax.plot(t + shift, lane, marker, color=color, markersize=size, label=name)
    ax.set(xlabel="row", ylabel="lane", xlim=(-0.5, rows - 0.5), ylim=(lanes - 0.5, -0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=6, frameon=False)
    return ax


def comparison(table: Comparison, ax: Axes | None = None) -> Axes:
    """Draw the result of `batching.compare` as bars.

    Args:
        table: What `batching.compare` returned.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.
    """
    checks.instance("table", table, Comparison, "the result of batching.compare")
    if ax is None:
        _, ax = pyplot.subplots(figsize=(8, 2.8), layout="constrained")
    colors = [_EPISODES[0] if row.whole_episodes else _CUT for row in table]
    bars = ax.barh([row.name for row in table], [row.useful for row in table], color=colors)
    notes = [f"{row.useful:.1%}, {row.shapes} shape{'s' * (row.shapes > 1)}" for row in table]
    ax.bar_label(bars, notes, padding=4)
    ax.set(xlim=(0, 1.3), ylim=(len(table) - 0.5, -0.5))
    ax.set_xlabel("share of a batch that is real steps")
    ax.set_xticks(np.linspace(0, 1, 6))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right"]].set_visible(False)
    labels = {_EPISODES[0]: "whole episodes", _CUT: "cut episodes"}
    handles = [Patch(color=color, label=label) for color, label in labels.items()]
    ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.4, 1), ncols=2, frameon=False)
    return ax
