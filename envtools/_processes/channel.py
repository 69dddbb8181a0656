"""Whole messages over a socket."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Callable

_HEADER = 8


class Channel:
    """One end of a socket pair. A message arrives in one call, so a thread seldom needs the GIL.

    Once the other end is gone, `send` raises `OSError` and `receive` raises that or `EOFError`.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        end.set_inheritable(False)
        self._socket = end
        self._on_wait: Callable[[], None] = lambda: None
        self.fileno, self.close = end.fileno, end.close

    def watch(self, on_wait: Callable[[], None], seconds: float) -> None:
        """Call `on_wait`, which may raise, whenever a transfer stands still for `seconds` < 1."""
        self._on_wait = on_wait
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", 0, int(seconds * 1e6))
            )

    def send(self, message: bytes) -> None:
        header = len(message).to_bytes(_HEADER, "little")
        for part in (header + message,) if len(message) < 2**16 else (header, message):
            rest = memoryview(part)
            while rest:
                try:
                    rest = rest[self._socket.send(rest) :]
                except BlockingIOError:
                    self._on_wait()

    def receive(self) -> bytes:
        size = int.from_bytes(self._read(_HEADER), "little")
        return self._read(size) if size else b""

    def hang_up(self) -> None:
        """End the conversation. Unlike `close`, this wakes a thread that is waiting on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                parts.append(self._socket.recv(size, socket.MSG_WAITALL))
            except BlockingIOError:
                self._on_wait()
                continue
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)
