"""Refusing a capacity now, instead of being killed when the buffer fills hours later."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ALWAYS_FITS = 2**28  # below this many bytes, the limit is not even looked up
_PLAN_BYTES = 64  # about what a sample needs for each step, apart from its data


def memory_limit() -> int | None:
    """Return the machine's memory, or its container's if that is less. None if neither is known.

    That leaves out Windows, which refuses such an allocation by itself.
    """
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def check_capacity(capacity: int, step_bytes: int) -> None:
    """Raise if `capacity` steps of `step_bytes` each are more than there is memory for."""
    limit = memory_limit()
    if limit is not None and capacity * step_bytes > limit:
        raise MemoryError(
            f"capacity={capacity:,} needs at least {capacity * step_bytes / 1e9:,.1f} GB at "
            f"{step_bytes:,} bytes a step, and this machine has {limit / 1e9:,.1f} GB. Keep it "
            f"well under {limit // step_bytes:,}, or store images with frame_stack and compress"
        )


def check_sample(name: str, steps: int, schema_bytes: int) -> None:
    """Raise if a sample of so many steps is more than there is memory for."""
    needed = steps * (2 * schema_bytes + _PLAN_BYTES)
    if needed > _ALWAYS_FITS and needed > (memory_limit() or needed):
        raise MemoryError(
            f"{name} asks for {steps:,} steps, which need about {needed / 1e9:,.0f} GB; "
            "draw several smaller samples"
        )
