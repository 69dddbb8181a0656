"""The `with` statement, for whatever has a `close` method."""

from collections.abc import Callable
from typing import TypeVar

Self = TypeVar("Self")


class Closing:
    """A base class: `with` gives the object itself, and calls its `close()` at the end."""

    close: Callable[[], None]

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
