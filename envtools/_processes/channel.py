"""Whole messages between a parent and its child, over a socket or by a doorbell."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import socket
import sys
import time

import numpy as np

from envtools._system import WHOLE_MESSAGE, limit_waits

HAS_DOORBELLS = sys.platform == "linux"  # no other system can put a semaphore into shared memory
WATCH_SECONDS = 500e-6  # the longest that one wait stays awake

_SEMAPHORE_BYTES = 64  # a cache line, and twice a `sem_t`
DOORBELL_BYTES = 4 * _SEMAPHORE_BYTES

# Watching does not pay when messages are far apart, as while the parent trains, nor on a busy
# machine, where a yield gives the core away for milliseconds. So each watch that runs over is paid
# for with a rest, in which waits go straight to sleep.
_REST_PER_SECOND = 10.0
_LONGEST_REST_SECONDS = 0.05
_FORGIVEN_REST_SECONDS = 0.1  # so that a few hiccups cost nothing


class Doorbell:
    """One end of a shortcut for empty messages. Call `announce` for every message, then `wait`.

    Waking a process can take longer than a step of light envs does. So after it has sent a message,
    a process watches for the next one for a moment, yielding its core, and only then sleeps on its
    socket. Each process has two POSIX semaphores in shared memory, `awake` and `rung`:

        the receiver                                  the sender of an empty message
        posts `awake`, before it sends anything       posts `rung`
        watches `rung`, for a moment                  tries to take `awake`
        tries to take `awake` back, and sleeps        if that fails, sends on the socket too

    No wake-up is lost, since only one of the two can take `awake`. If the receiver does, the sender
    uses the socket. If the sender does, it has posted `rung` already, and the receiver does not
    sleep. All sleep is on the socket, so it also ends when the other process does.

    Plain flags would not do on ARM. A semaphore, like a socket, synchronizes memory, so the arrays
    written before a message are seen by whoever receives it.

    Args:
        memory: `DOORBELL_BYTES` that both ends share. The parent must make its end first.
        descriptor: That of the channel's socket, which carries all that the doorbell does not.
        is_parent: Which end this is.
        watches: Stay awake for a moment in `wait`.
    """

    def __init__(
        self, memory: memoryview, descriptor: int, *, is_parent: bool, watches: bool = True
    ) -> None:
        libc = ctypes.PyDLL(None, use_errno=True)  # no call blocks, so the GIL can stay held
        self._post = libc.sem_post
        self._wait = libc.sem_wait
        self._try_wait = libc.sem_trywait  # returns 0 if it took the semaphore
        semaphores = [
            ctypes.byref(ctypes.c_char.from_buffer(memory, start))
            for start in range(0, DOORBELL_BYTES, _SEMAPHORE_BYTES)
        ]
        if is_parent:
            for semaphore in semaphores:
                if libc.sem_init(semaphore, 1, 0) != 0:
                    raise OSError(ctypes.get_errno(), "could not make a semaphore for a worker")
            self._awake, self._rung, self._other_awake, self._other_rung = semaphores
        else:
            self._other_awake, self._other_rung, self._awake, self._rung = semaphores
        self._socket = select.poll()
        self._socket.register(descriptor, select.POLLIN)
        self._watches = watches
        self._rest_until = 0.0
        self._used_socket = False

    def announce(self, message: bytes) -> bool:
        """Tell whether `message` has been delivered. If not, send it on the channel."""
        if self._used_socket:  # an empty message that came that way has rung as well
            self._try_wait(self._rung)
            self._used_socket = False
        self._post(self._awake)
        if message:
            return False
        self._post(self._other_rung)
        return self._try_wait(self._other_awake) == 0

    def wait(self) -> bool:
        """Tell whether an empty message has come. If not, receive the next one on the channel."""
        if self._watch():
            return True
        if self._try_wait(self._awake) == 0:
            self._used_socket = True
            return False
        while self._wait(self._rung) != 0:  # it has been posted, so only a signal can make it fail
            pass
        return True

    def _watch(self) -> bool:
        """Tell whether the bell rings before the socket has news, or it is time to sleep."""
        start = time.monotonic()
        while self._try_wait(self._rung) != 0:
            if not self._watches or start < self._rest_until or self._socket.poll(0):
                return False
            os.sched_yield()
            now = time.monotonic()
            if now - start > WATCH_SECONDS:
                rest = min((now - start) * _REST_PER_SECOND, _LONGEST_REST_SECONDS)
                self._rest_until = max(self._rest_until, now - _FORGIVEN_REST_SECONDS) + rest
                return False
        return True


_HEADER_BYTES = 8  # the length of the message that follows
_FIRST_BYTES = 2**16  # so much of a message goes with its header; the rest is never copied


class Channel:
    """One end of a socket pair. The two ends take turns, unless one gives up waiting for an answer.

    A child uses `send` and `receive`, which wait for as long as it takes. A parent must come back
    even in the middle of a message. It calls `begin_send`, and then `resume_send` or
    `resume_receive` whenever a selector finds the socket ready. Each makes one system call.

    Once the other end is gone, sending raises `OSError` and receiving raises that or `EOFError`.

    Args:
        end: The socket.
        wait_seconds: How long one system call may wait, under 1 s. With 0 there is no limit.

    Attributes:
        unsent: What is left of the message that is being sent.
        doorbell: A quicker way for empty messages, if both ends have one. A parent must then ask
            `was_rung` once after each message that it sends.
    """

    def __init__(self, end: socket.socket, wait_seconds: float = 0.0) -> None:
        limit_waits(end, wait_seconds)
        end.set_inheritable(False)
        self.descriptor = end.fileno()
        self.unsent = memoryview(b"")
        self.doorbell: Doorbell | None = None
        self._socket = end
        self._partial: memoryview | None = None  # a long message that is being received
        self._filled = 0  # how much of that has come

    def send(self, message: bytes) -> None:
        self.begin_send(message)
        while self.unsent:
            self.resume_send()

    def receive(self) -> memoryview | bytes:
        message: memoryview | bytes | None = b"" if self.was_rung() else None
        while message is None:
            message = self.resume_receive()
        return message

    def begin_send(self, message: bytes) -> None:
        if self.doorbell is None or not self.doorbell.announce(message):
            header = len(message).to_bytes(_HEADER_BYTES, "little")
            sent = self._socket.send(header + message[:_FIRST_BYTES])
            self.unsent = memoryview(message)[sent - _HEADER_BYTES :]

    def resume_send(self) -> None:
        sent = self._socket.send(self.unsent)
        self.unsent = self.unsent[sent:]

    def was_rung(self) -> bool:
        """Wait a moment for an empty message by the doorbell, and tell whether one came."""
        return self.doorbell is not None and self.doorbell.wait()

    def resume_receive(self) -> memoryview | bytes | None:
        """Return the next message, or None if some of it is still to come."""
        message = self._partial
        if message is None:
            # A header is never split: it was sent in one call, into an empty socket.
            first = self._socket.recv(_HEADER_BYTES + _FIRST_BYTES)
            if not first:
                raise EOFError
            size = int.from_bytes(first[:_HEADER_BYTES], "little")
            while len(first) > _HEADER_BYTES + size:
                # The sender gave up waiting for an answer, as when a signal's handler raises in
                # `claim`, and sent more. Only its last message counts.
                first = first[_HEADER_BYTES + size :]
                size = int.from_bytes(first[:_HEADER_BYTES], "little")
            self._filled = len(first) - _HEADER_BYTES
            if self._filled == size:
                return first[_HEADER_BYTES:]
            self._partial = np.empty(size, np.uint8).data  # a bytearray would be zeroed first
            self._partial[: self._filled] = first[_HEADER_BYTES:]
            return None
        count = self._socket.recv_into(message[self._filled :], 0, WHOLE_MESSAGE)
        if not count:
            raise EOFError
        self._filled += count
        if self._filled < len(message):
            return None
        self._partial = None
        return message

    def hang_up(self) -> None:
        """End the conversation. Unlike `close`, this reaches the other end despite any fork."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.doorbell = None  # which keeps its memory mapped
        self._socket.close()
