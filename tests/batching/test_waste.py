"""How many cells and shapes each strategy uses, and what `compare` says of them."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from envtools import batching
from envtools.batching._grouping import best_boundaries
from tests.batching.helpers import numbered, steps
from tests.strategies import quick

lengths = st.lists(st.integers(1, 14), min_size=1, max_size=20)


def shapes(batches):
    return [batch.shape for batch in batches]


def test_buckets_of_two_waste_nothing_where_padding_wastes_14_cells():
    episodes = numbered([2, 2, 9, 9])
    padded = batching.pad(episodes)
    assert (padded.valid.sum(), padded.valid.size) == (22, 36)
    assert padded.obs[0].tolist() == [0, 1000, 2000, 3000]
    batches = list(batching.bucket(episodes, batch_size=2))
    assert shapes(batches) == [(2, 2), (9, 2)]
    assert all(batch.valid.all() for batch in batches)


def test_boundaries_are_inclusive_and_leftovers_share_a_batch():
    batches = batching.bucket(numbered([3, 4, 3, 1]), batch_size=2, boundaries=np.array([3, 8]))
    assert [(b.shape, b.valid.sum(0).tolist()) for b in batches] == [
        ((3, 2), [3, 3]),
        ((8, 2), [4, 1]),
    ]


@quick
@given(lengths=lengths, count=st.integers(1, 4))
def test_boundaries_are_the_best_possible(lengths, count):
    def cells(tops):
        return sum(min(top for top in tops if top >= length) for length in lengths)

    top = max(lengths)
    choices = (c for k in range(count) for c in itertools.combinations(range(1, top), k))
    found = best_boundaries(lengths, count)
    assert found == sorted(set(found))
    assert len(found) <= count
    assert cells(found) == min(cells([*choice, top]) for choice in choices)


def test_very_many_lengths_still_get_even_boundaries():
    found = best_boundaries(range(1, 3001), 3)
    assert found[-1] == 3000
    np.testing.assert_allclose(found, [1000, 2000, 3000], atol=5)


@quick
@given(lengths=lengths, count=st.integers(1, 4), lanes=st.integers(1, 3), stream=st.booleans())
@example(lengths=[1, 14], count=1, lanes=1, stream=True)
def test_bucket_keeps_to_max_buckets(lengths, count, lanes, stream):
    episodes = numbered(lengths * 2)
    source = iter(episodes) if stream else episodes
    made = shapes(
        batching.bucket(source, batch_size=lanes, max_buckets=count, buffer_size=len(lengths))
    )
    assert len(set(made)) <= count
    assert {n for _, n in made} == {lanes}


def test_all_of_a_list_decides_the_boundaries():
    episodes = numbered([2, 2, 2, 2, 9, 9])
    batches = batching.bucket(episodes, batch_size=2, max_buckets=2, buffer_size=1)
    assert shapes(batches) == [(2, 2), (2, 2), (9, 2)]


@pytest.mark.parametrize(
    ("late", "rows"), [([30], [30]), ([30, 20], [60]), ([30, 20, 55], [60, 60])]
)
def test_longer_episodes_that_come_late_get_the_spare_shape(late, rows):
    episodes = numbered([2, 2, 5, 5, *late])
    batches = list(batching.bucket(iter(episodes), batch_size=2, max_buckets=3, buffer_size=3))
    assert [batch.shape[0] for batch in batches] == [2, 5, *rows]
    assert steps(batches) == steps(episodes)


def test_outgrowing_the_spare_shape_warns_and_drops_nothing():
    episodes = numbered([2, 2, 5, 11])
    with pytest.warns(RuntimeWarning, match="22 rows, beyond max_buckets=2"):
        batches = list(batching.bucket(iter(episodes), batch_size=1, max_buckets=2, buffer_size=1))
    assert steps(batches) == steps(episodes)


def test_pack_fills_gaps_with_later_episodes():
    batches = list(batching.pack(numbered([7, 6, 5, 5, 4, 3]), length=10, batch_size=3))
    assert shapes(batches) == [(10, 3)]


def test_useful_shares_when_few_episodes_are_long():
    rng = np.random.default_rng(0)
    short = rng.random(20_000) < 0.95
    lengths = np.where(short, rng.integers(10, 21, 20_000), rng.integers(21, 301, 20_000))
    table = {row.name: row for row in batching.compare(lengths, max_length=300)}
    assert table["pad to 300"].useful < 0.08
    assert table["chunk_and_shuffle"].useful >= 0.995
    assert table["bucket"].useful >= 0.85
    assert table["bucket"].shapes <= 8
    narrow = {row.name: row for row in batching.compare(lengths, batch_size=8, max_length=300)}
    assert narrow["pack"].useful >= 0.97


@settings(quick, max_examples=30)
@given(lengths=lengths, lanes=st.integers(1, 4), count=st.integers(1, 3), rows=st.integers(1, 6))
def test_compare_agrees_with_real_runs(lengths, lanes, count, rows):
    episodes = numbered(lengths)
    groups = [episodes[i : i + lanes] for i in range(0, len(episodes), lanes)]
    runs = {
        "pad to 15": [batching.pad(group, length=15) for group in groups],
        "pad each batch": map(batching.pad, groups),
        "bucket": batching.bucket(episodes, batch_size=lanes, max_buckets=count),
        "pack": batching.pack(episodes, length=15, batch_size=lanes),
        "chunk_and_shuffle": batching.chunk_and_shuffle(episodes, length=rows, batch_size=lanes),
    }
    expected = []
    for name, run in runs.items():
        made = shapes(run)
        useful = sum(lengths) / sum(t * n for t, n in made)
        expected.append((name, useful, len(set(made)), name != "chunk_and_shuffle"))
    table = batching.compare(
        iter(lengths), batch_size=lanes, max_length=15, chunk_length=rows, max_buckets=count
    )
    assert list(table) == expected


def test_a_comparison_prints_as_a_table():
    lines = str(batching.compare([2, 2, 9, 9], batch_size=2, chunk_length=4)).splitlines()
    assert lines[0].split() == ["strategy", "useful", "shapes", "whole", "episodes"]
    assert lines[-1].split() == ["chunk_and_shuffle", "91.7%", "1", "no"]
