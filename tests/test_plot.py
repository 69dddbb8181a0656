"""What the pictures show."""

import io

import numpy as np
import pytest

from envtools import Chunk, batching

pytest.importorskip("matplotlib").use("Agg")

from matplotlib import pyplot  # noqa: E402

from envtools import plot  # noqa: E402


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def two_lanes():
    """Lane 0 has a termination, filler and both flags; lane 1 a truncation and a bare reset."""
    fields = {
        "terminated": [[0, 1, 0, 1, 0], [0, 0, 0, 0, 0]],
        "truncated": [[0, 0, 0, 1, 0], [1, 0, 0, 0, 0]],
        "reset": [[1, 0, 0, 1, 1], [0, 1, 0, 1, 0]],
        "valid": [[1, 1, 0, 1, 1], [1, 1, 1, 1, 0]],
    }
    zeros = dict.fromkeys(["obs", "action", "reward", "next_obs"], np.zeros((5, 2)))
    return Chunk.from_arrays(**zeros, **{name: np.transpose(x) for name, x in fields.items()})


def test_a_timeline_marks_each_flag_in_its_cell():
    ax = plot.timeline(two_lanes())
    assert {line.get_label(): sorted(line.get_xydata().round().tolist()) for line in ax.lines} == {
        "reset": [[0, 0], [1, 1], [3, 0], [3, 1], [4, 0]],
        "terminated": [[1, 0], [3, 0]],
        "truncated": [[0, 1]],
    }
    assert len({line.get_marker() for line in ax.lines}) == 3


def test_a_timeline_colours_cells_as_its_legend_says():
    ax = plot.timeline(two_lanes())
    legend, (mesh,) = ax.get_legend(), ax.collections
    names = {patch.get_facecolor(): patch.get_label() for patch in legend.get_patches()}
    colours = mesh.to_rgba(mesh.get_array().reshape(2, 5))
    a, b, gap = "episode", "next episode", "invalid"
    assert [[names[tuple(colour)] for colour in lane] for lane in colours] == [
        [a, a, gap, b, a],
        [a, b, b, a, gap],
    ]


def test_a_comparison_has_a_labelled_bar_for_each_strategy():
    table = batching.compare([2, 2, 9, 9], batch_size=2, chunk_length=4)
    ax = plot.comparison(table)
    assert [bar.get_width() for bar in ax.patches] == [row.useful for row in table]
    assert [label.get_text() for label in ax.get_yticklabels()] == [row.name for row in table]
    assert [text.get_text() for text in ax.texts[:2]] == ["61.1%, 1 shape", "100.0%, 2 shapes"]
    names = {patch.get_facecolor(): patch.get_label() for patch in ax.get_legend().get_patches()}
    kinds = [names[bar.get_facecolor()] for bar in ax.patches]
    assert kinds == ["whole episodes"] * 4 + ["cut episodes"]


def test_given_axes_are_drawn_on():
    figure, (top, bottom) = pyplot.subplots(2)
    assert plot.timeline(two_lanes()[:1, [0]], ax=top) is top
    assert plot.comparison(batching.compare([1]), ax=bottom) is bottom
    assert top.has_data() and bottom.has_data()
    assert pyplot.get_fignums() == [figure.number]
    figure.savefig(io.BytesIO(), dpi=30)


def test_other_things_are_refused_before_a_figure_opens():
    with pytest.raises(TypeError, match="chunk must be a Chunk"):
        plot.timeline([two_lanes()])
    with pytest.raises(TypeError, match=r"batching\.compare"):
        plot.comparison([2, 9])
    assert not pyplot.get_fignums()
