"""`transitions`: one n-step window from each lane of a chunk."""

from __future__ import annotations

import numpy as np

from envtools._data import arrays, boundary, checks, nest
from envtools._data.arrays import Array, as_numpy
from envtools._data.assembly import next_obs_at
from envtools._data.checks import Numbers
from envtools._data.chunk import MASKS, Chunk
from envtools._data.transitions import Transitions


def transitions(
    chunk: Chunk[Array], *, gamma: float | Numbers, reward: Numbers | None = None
) -> Transitions[Array]:
    """Fold the window that begins at row 0 of each lane, as a replay buffer's `sample` does.

    With `m` steps in the window:

        reward   = r[0] + g[0] * r[1] + ... + g[0] * ... * g[m-2] * r[m-1]
        discount = g[0] * ... * g[m-1]

    Args:
        chunk: `[T, N]`, as from `replay.read(index, T)`. A lane whose row 0 is invalid has no
            window, and is refused: `Transitions` have no mask that could keep it out of a loss.
        gamma: The discount, from 0 to 1: a number, or `[T, N]`.
        reward: `[T, N]` or `[T, N, ...]`, to use in place of the chunk's rewards.

    Returns:
        `N` transitions, with row 0's extras and the chunk's `index` and `weight`. Their `reward`
        keeps any trailing axes, and `discount` is always `[N]`. A chunk of tensors gives tensors.

    Examples:
        >>> chunk = Chunk.from_episode([0, 1, 2], [0, 0], [1, 4], terminated=False)
        >>> batch = transitions(chunk, gamma=0.5)
        >>> batch.reward, batch.discount, batch.next_obs
        (array([3.], dtype=float32), array([0.25], dtype=float32), array([2]))
    """
    checks.instance("chunk", chunk, Chunk, "a Chunk")
    rows, lanes = chunk.shape
    reward = checks.numeric("reward", chunk.reward if reward is None else reward)
    checks.trailing_axes("reward", reward.shape, chunk.shape)
    masks = {name: as_numpy(getattr(chunk, name)) for name in MASKS}
    if type(gamma) is float or gamma is None or checks.numeric("gamma", gamma).ndim == 0:
        gamma = checks.real("gamma", gamma)
    else:
        gamma = checks.numeric("gamma", gamma, chunk.shape)
        wrong = gamma[masks["valid"] & ~masks["terminated"] & ~((gamma >= 0) & (gamma <= 1))]
        if wrong.size:
            raise ValueError(f"gamma must hold numbers from 0 to 1, got {wrong[0]}")
    if not masks["valid"][0].all():
        raise ValueError(
            f"row 0 of chunk must be valid, but in lane {masks['valid'][0].argmin()} it is padding "
            "or a step that has been dropped; leave such lanes out with chunk[:, chunk.valid[0]]"
        )

    linked = boundary.links(**masks)
    g = np.where(masks["terminated"], 0.0, gamma)
    r = reward.T  # lanes and rows come last, so that a lane's discount meets each trailing axis
    total = np.zeros(r.shape[:-1])
    discount = np.ones(lanes)
    num_steps = np.zeros(lanes, np.int64)
    inside = masks["valid"][0]  # the lanes whose windows reach row t
    for t in range(rows):
        total += discount * np.where(inside, r[..., t], 0.0)
        discount *= np.where(inside, g[t], 1.0)
        num_steps += inside
        inside = inside & linked[t]
    return Transitions(
        obs=nest.take(chunk.obs, 0),
        action=nest.take(chunk.action, 0),
        reward=arrays.like(total.T.astype(np.float32, order="C"), chunk.reward),
        discount=arrays.like(discount.astype(np.float32), chunk.reward),
        next_obs=next_obs_at(chunk, (num_steps - 1) * lanes + np.arange(lanes)),
        num_steps=arrays.like(num_steps, chunk.reward),
        extras=nest.take(chunk.extras, 0),
        index=chunk.index,
        weight=chunk.weight,
    )
