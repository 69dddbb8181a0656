"""Linking and walking the ring's steps, compiled. See `_ring.STEP` for a step's fields.

Sampling mostly waits for memory. So a walk prefetches its next steps, and the rows that NumPy will
copy afterwards: `by_record` locates the observations, and `by_slot` the actions and extras.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._jit import helper, kernel, prefetch_row
from envtools.returns._kernels import continues, scaled

Array = Any


@helper
def after(slot: int, step: Any, capacity: int) -> int:
    """The slot of the step that follows `step` in its lane, or `slot` itself if none does."""
    slot += step.next
    return slot - capacity if slot >= capacity else slot


@helper
def prefetch_leaves(location: Array, row: int) -> None:
    for leaf in range(len(location)):
        prefetch_row(location[leaf, 0], location[leaf, 1], row)


@helper
def same_episode(step: Any, adjacent: bool, next_reset: bool) -> bool:
    return continues(True, step.terminated, step.truncated, adjacent, next_reset)


@kernel
def append(
    steps: Array, bounds: Array, previous: int, start: int, follows: bool, adjacent: bool,
    obs: int, successor: int, state: int,
    reward: float, terminated: bool, truncated: bool, reset: bool,
) -> int:  # fmt: skip
    """Write the next step, link it to `previous`, the last step of its lane, and count it.

    `follows` says that no step was missed between the two, and `adjacent` that no invalid row lay
    there either. `start` is the first step of the lane's episode, or -1; its new value is returned.
    """
    capacity, oldest, index = len(steps), bounds[0], bounds[1]
    joined = False
    if previous >= oldest:
        before = steps[previous % capacity]
        joined = same_episode(before, adjacent, reset)
        if not (joined or before.terminated or before.truncated):  # a gap, or an abandoned episode
            before.truncated = True
            if start >= oldest:
                steps[start % capacity].whole = True
        if joined or (follows and reset):
            before.next = index - previous
        if before.successor == obs:
            before.owns_successor = False
    if not joined:
        start = index if reset else -1
    step = steps[index % capacity]
    step.next, step.obs, step.successor, step.state, step.reward = 0, obs, successor, state, reward
    step.terminated, step.truncated, step.reset = terminated, truncated, reset
    step.whole, step.owns_successor = False, True
    if (terminated or truncated) and start >= oldest:
        steps[start % capacity].whole = True
    bounds[1] = index + 1
    return start


@kernel
def append_chunk(
    steps: Array, bounds: Array, tails: Array, position: Array, obs: Array, successor: Array,
    state: Array, reward: Array, terminated: Array, truncated: Array, reset: Array, valid: Array,
) -> None:  # fmt: skip
    """Append a chunk's valid rows in time order, and move `tails` and `bounds` on."""
    rows, lanes = reward.shape
    for t in range(rows):
        for j in range(lanes):
            if valid[t, j]:
                follows = tails[j, 2] == position[j]
                adjacent = follows and (t == 0 or valid[t - 1, j])
                tails[j, 1] = append(
                    steps, bounds, tails[j, 0], tails[j, 1], follows, adjacent,
                    np.int64(obs[t, j]), np.int64(successor[t, j]),
                    np.int64(state[j] if t == 0 else -1),
                    np.float64(reward[t, j]), terminated[t, j], truncated[t, j], reset[t, j],
                )  # fmt: skip
                position[j] += 1
                tails[j, 0], tails[j, 2] = bounds[1] - 1, position[j]


@kernel
def evict(
    steps: Array, bounds: Array, count: int, records: Array, states: Array
) -> tuple[int, int]:
    """Drop the oldest `count` steps. List the records and states they held, and say how many."""
    num_records = num_states = 0
    for index in range(bounds[0], bounds[0] + count):
        step = steps[index % len(steps)]
        records[num_records], records[num_records + 1] = step.obs, step.successor
        num_records += 2 if step.owns_successor else 1
        states[num_states] = step.state
        num_states += step.state >= 0
    bounds[0] += count
    return num_records, num_states


@kernel
def windows(
    steps: Array, by_record: Array, by_slot: Array, index: Array, n: int, gamma: float,
    places: Array, records: Array, sums: Array, reward: Array, discount: Array, size: Array,
) -> None:  # fmt: skip
    """Sum the window that begins at each `index`.

    `places[0]` gets the first steps' slots, and `records` their `obs` and then the windows'
    `next_obs`. `places[1]` and `sums` are scratch space.
    """
    capacity, count, address = len(steps), len(index), np.intp(steps.ctypes.data)
    slot, here, total, weight = places[0], places[1], sums[0], sums[1]
    # All windows advance together, so that their waits for memory overlap.
    for i in range(count):
        slot[i] = here[i] = index[i] % capacity
        total[i], weight[i] = 0.0, 1.0
        prefetch_row(address, steps.itemsize, slot[i])
    for i in range(count):
        records[i] = steps[slot[i]].obs
        prefetch_leaves(by_record, records[i])
        prefetch_leaves(by_slot, slot[i])
    for k in range(n):
        running = 0
        for i in range(count):
            if here[i] >= 0:
                step = steps[here[i]]
                total[i] += scaled(weight[i], step.reward)
                weight[i] = 0.0 if step.terminated else weight[i] * gamma
                records[count + i], size[i] = step.successor, k + 1
                # `append` has put a flag on every linked step that a reset follows.
                goes_on = same_episode(step, step.next > 0, False)
                here[i] = after(here[i], step, capacity) if goes_on else -1
                running += goes_on
                if goes_on and k + 1 < n:
                    prefetch_row(address, steps.itemsize, here[i])
        if not running:
            break
    for i in range(count):
        reward[i], discount[i] = total[i], weight[i]
        prefetch_leaves(by_record, records[count + i])


@kernel
def reach(steps: Array, index: Array, limit: int, one_episode: bool, rows: Array) -> None:
    """Count the linked rows from each `index` on, up to `limit` or the episode's end."""
    for i in range(len(index)):
        slot, rows[i] = index[i] % len(steps), 1
        while rows[i] < limit and steps[slot].next > 0:
            if one_episode and not same_episode(steps[slot], True, False):
                break
            slot = after(slot, steps[slot], len(steps))
            rows[i] += 1


@kernel
def sequences(
    steps: Array, by_record: Array, by_slot: Array, index: Array,
    slot: Array, obs: Array, own: Array, successors: Array, reward: Array,
    terminated: Array, truncated: Array, reset: Array, valid: Array, scratch: Array,
) -> int:  # fmt: skip
    """Lay out `[T, B]` rows from each `index` on, and return how many `successors` were listed.

    The reward and masks arrive as zeros, and `own` as -1. Padding repeats a lane's last real data.
    """
    rows, lanes = slot.shape
    here, successor = scratch[0], scratch[1]
    for j in range(lanes):
        here[j] = index[j] % len(steps)
    count = 0
    for t in range(rows):
        for j in range(lanes):
            if here[j] < 0:
                slot[t, j], obs[t, j] = slot[t - 1, j], successor[j]
                continue
            step = steps[here[j]]
            if t and step.obs != successor[j]:
                own[t - 1, j], successors[count] = count, successor[j]
                count += 1
            slot[t, j], obs[t, j], successor[j] = here[j], step.obs, step.successor
            reward[t, j], reset[t, j], valid[t, j] = step.reward, step.reset, True
            terminated[t, j], truncated[t, j] = step.terminated, step.truncated
            here[j] = after(here[j], step, len(steps)) if step.next else -1
            prefetch_row(np.intp(steps.ctypes.data), steps.itemsize, here[j])
            prefetch_leaves(by_record, obs[t, j])
            prefetch_leaves(by_slot, slot[t, j])
    for j in range(lanes):
        own[rows - 1, j], successors[count] = count, successor[j]
        count += 1
    return count


@kernel
def window_rewards(steps: Array, index: Array, size: Array, rewards: Array) -> None:
    """Write each window's single rewards to the start of its row of `rewards`."""
    for i in range(len(index)):
        slot = index[i] % len(steps)
        for k in range(size[i]):
            rewards[i, k] = steps[slot].reward
            slot = after(slot, steps[slot], len(steps))
