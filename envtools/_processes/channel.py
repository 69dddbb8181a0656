"""Whole messages over a socket."""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import threading

from envtools._processes.doorbell import Doorbell

_HEADER_BYTES = 8  # the length of the message that follows
_SMALL_BYTES = 2**16  # a longer message is not copied just to join it to its header


class Channel:
    """One end of a socket pair.

    A child uses `send` and `receive`, which wait for as long as it takes. A parent uses
    `begin_send`, `resume_send` and `try_receive`, which come back even in the middle of a message.
    Once the other end is gone, sending raises `OSError` and receiving raises that or `EOFError`.

    Args:
        end: The socket.
        wait_seconds: How long one system call may wait, under 1 s. With 0 there is no limit.

    Attributes:
        doorbell: A quicker way for empty messages, if both ends have one and take turns to send.
            A parent must then ask `was_rung` once after each message that it sends.
    """

    def __init__(self, end: socket.socket, wait_seconds: float = 0.0) -> None:
        # A blocking socket moves a long message in one call. Python's own timeouts move it in
        # pieces, and a thread would have to win the GIL back from the learner after each.
        end.setblocking(True)
        limit = struct.pack("ll", 0, int(wait_seconds * 1e6))
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        end.set_inheritable(False)
        self.descriptor = end.fileno()
        self.unsent: list[bytes | memoryview] = []
        self.doorbell: Doorbell | None = None
        self._socket = end
        self._wait_seconds = wait_seconds
        self._received: list[bytes] = []
        self._missing = _HEADER_BYTES
        self._in_header = True

    def send(self, message: bytes) -> None:
        self.begin_send(message)
        while self.unsent:
            self.resume_send()

    def receive(self) -> bytes:
        if self.was_rung():
            return b""
        while True:
            message = self.try_receive()
            if message is not None:
                return message

    def begin_send(self, message: bytes) -> None:
        """Send as much as fits without waiting, and keep the rest in `unsent`."""
        if self.doorbell is not None and self.doorbell.announce(message):
            return
        header = len(message).to_bytes(_HEADER_BYTES, "little")
        if len(message) < _SMALL_BYTES:
            self.unsent = [header + message]
        else:
            self.unsent = [header, message]
        self.resume_send(socket.MSG_DONTWAIT)

    def resume_send(self, flags: int = 0) -> None:
        """Send more of `unsent`."""
        while self.unsent:
            if flags != socket.MSG_DONTWAIT and not self._wait_for(select.POLLOUT):
                return
            part = self.unsent[0]
            try:
                sent = self._socket.send(part, flags)
            except BlockingIOError:
                return
            if sent < len(part):
                self.unsent[0] = memoryview(part)[sent:]
                return
            del self.unsent[0]

    def was_rung(self) -> bool:
        """Wait a moment for an empty message by the doorbell, and tell whether one came."""
        return self.doorbell is not None and self.doorbell.wait()

    def try_receive(self) -> bytes | None:
        """Return the next message, or None if some of it is still to come."""
        while self._missing:
            if not self._wait_for(select.POLLIN):
                return None
            try:
                part = self._socket.recv(self._missing, socket.MSG_WAITALL)
            except BlockingIOError:
                return None
            if not part:
                raise EOFError
            self._received.append(part)
            self._missing -= len(part)
            if self._missing:
                return None
            if self._in_header:
                self._missing = int.from_bytes(b"".join(self._received), "little")
                self._received = []
                self._in_header = False
        message = b"".join(self._received)
        self._received = []
        self._missing = _HEADER_BYTES
        self._in_header = True
        return message

    def _wait_for(self, event: int) -> bool:
        """Tell whether a `send` or `recv` can be tried now, without overrunning `wait_seconds`.

        After a signal, Python repeats a call that has moved no byte, and the socket's limit starts
        afresh. So a profiler's frequent signals would keep it waiting for good, whereas `poll`
        keeps to its deadline. Such signals go to the main thread, so others are spared the call.
        """
        if not self._wait_seconds or threading.current_thread() is not threading.main_thread():
            return True
        poller = select.poll()
        poller.register(self.descriptor, event)
        return bool(poller.poll(1000 * self._wait_seconds))

    def hang_up(self) -> None:
        """End the conversation. Unlike `close`, this reaches the other end despite any fork."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.doorbell = None  # which keeps its memory mapped
        self._socket.close()
