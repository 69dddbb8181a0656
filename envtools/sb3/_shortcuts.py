"""A way to run SB3's own code under other settings, which leaves no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def temporarily(target: object, **values: object) -> Iterator[None]:
    """Give an object other instance attributes for a while."""
    attributes = vars(target)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
