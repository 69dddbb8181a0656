"""The compiled half of decoding compressed frames."""

from __future__ import annotations

from typing import Any

from envtools._jit import kernel


@kernel
def undo_xor(blocks: Any, where: Any, out: Any) -> None:
    """Build frame `i` from `blocks[where[i]]` and its key frame `blocks[where[len(out) + i]]`."""
    for i in range(len(out)):
        own, key = where[i], where[len(out) + i]
        frame, block, base = out[i], blocks[own], blocks[key]
        keep = 0 if own == key else 255
        for j in range(len(frame)):
            frame[j] = block[j] ^ (base[j] & keep)
