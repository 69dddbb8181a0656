"""How often the replay buffer draws each step, and with what weight."""

import numpy as np
import pytest

from tests.buffers.replay_helpers import counting, filled, stack_chunks


def assert_frequencies(drawn, mass):
    """Pearson's test, at about one false alarm in 10**5, by Wilson and Hilferty's approximation."""
    mass = np.asarray(mass, float)
    counts = np.bincount(drawn, minlength=len(mass))
    assert len(counts) == len(mass) and not counts[mass == 0].any()
    expected = len(drawn) * mass[mass > 0] / mass.sum()
    statistic, freedom = ((counts[mass > 0] - expected) ** 2 / expected).sum(), len(expected) - 1
    variance = 2 / (9 * freedom)
    assert (statistic / freedom) ** (1 / 3) < 1 - variance + 4.3 * variance**0.5


def test_priorities_and_weights_agree():
    replay = filled(100, counting(0, 2), alpha=1)
    replay.update_priorities([0, 1], [1, 3])
    batch = replay.sample(20_000, beta=1)
    assert_frequencies(batch.index, [0.25, 0.75])
    np.testing.assert_allclose(batch.weight, np.array([1, 1 / 3])[batch.index], rtol=1e-6)


@pytest.mark.parametrize("alpha", [None, 0, 0.6])
@pytest.mark.parametrize("capacity", [8, 65, 600, 1000])
def test_steps_of_a_wrapped_ring(capacity, alpha):
    chunk, index = counting(0, 700), np.arange(700)
    replay = filled(capacity, *(chunk[t : t + 7] for t in range(0, 700, 7)), alpha=alpha)
    priority = np.random.default_rng(0).uniform(0.5, 9, 700)
    if alpha is not None:
        replay.update_priorities(index, priority)
    mass = priority ** (alpha or 0) * (index >= 700 - capacity)
    assert_frequencies(replay.sample(60_000).obs, mass)
    assert_frequencies(replay.sample_sequences(60_000, 2).obs[0], mass)


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("batch_size", [4, 4000])
def test_sequences_start_at_known_states_with_room_for_the_burn_in(alpha, batch_size):
    chunks = stack_chunks([7], length=5, count=6, recurrent=True, side=3)
    replay, index = filled(27, *chunks, alpha=alpha), np.arange(30)
    if alpha:
        replay.update_priorities(index, index)
    drawn = [
        replay.sample_sequences(batch_size, 5, burn_in=5).index for _ in range(4000 // batch_size)
    ]
    mass = np.isin(index, [5, 10, 15, 20]) * index ** (alpha or 0)
    assert_frequencies(np.concatenate(drawn), mass)


@pytest.mark.parametrize("count", [1, 2000])
def test_episodes_are_equally_likely_whatever_their_length_or_priority(count):
    replay = filled(60, counting(0, 62, ends=[4, 5, 8, 50, 55]), alpha=1)
    replay.update_priorities([3], [1000])
    episodes = [e for _ in range(2000 // count) for e in replay.sample_episodes(count)]
    drawn = [episode.obs[0, 0] for episode in episodes]
    assert_frequencies(drawn, np.isin(np.arange(62), [5, 6, 9, 51]))


def test_new_steps_get_the_highest_priority_so_far():
    replay = filled(3, counting(0, 2), alpha=1)
    replay.update_priorities([0], [8])
    replay.update_priorities([0, 1], [1, 2])
    replay.add(counting(2, 4))
    replay.update_priorities([0], [1000])  # step 0 is gone, and step 3 has its slot
    assert_frequencies(replay.sample(20_000).obs, [0, 2, 8, 8])


def test_a_new_single_step_gets_the_highest_priority_of_a_batch():
    replay = filled(100, counting(0, 2), alpha=1)
    replay.update_priorities([0, 1], [2, 8])
    replay.add_step(2, 0, 0, 3, False, False)
    batch = replay.sample(2000, beta=1)
    assert_frequencies(batch.index, [2, 8, 8])
    np.testing.assert_allclose(batch.weight, np.array([1, 0.25, 0.25])[batch.index])


@pytest.mark.parametrize("least", [0.25, 4])
@pytest.mark.parametrize("capacity", [41, 45, 100])
def test_weights_are_relative_to_the_lowest_priority_anywhere(capacity, least):
    replay = filled(capacity, counting(0, 41), alpha=1)
    priority = least * np.linspace(3, 1, 41)
    replay.update_priorities(np.arange(41), priority)
    batch = replay.sample(1000, beta=1)
    assert_frequencies(batch.index, priority)
    np.testing.assert_allclose(batch.weight, least / priority[batch.index], rtol=1e-6)


def test_priorities_of_zero_still_draw_every_step():
    replay = filled(9, counting(0, 5), alpha=1)
    replay.update_priorities(range(5), np.zeros(5))
    batch = replay.sample(5000)
    assert_frequencies(batch.index, np.ones(5))
    assert (batch.weight == 1).all()


def test_sums_do_not_drift_over_a_million_updates():
    used, fresh = (filled(1000, counting(0, 900), alpha=1) for _ in range(2))
    rng = np.random.default_rng(0)
    for _ in range(4000):
        used.update_priorities(rng.integers(0, 900, 256), 10 ** rng.uniform(-6, 15, 256))
    priority = rng.uniform(1e-5, 1e-4, 900)
    for replay in (used, fresh):
        replay.update_priorities(np.arange(900), priority)
    a, b = used.sample(50_000), fresh.sample(50_000)
    assert (a.index == b.index).all() and (a.weight == b.weight).all()
    assert_frequencies(a.index, priority)
