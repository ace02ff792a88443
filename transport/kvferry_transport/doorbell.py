"""Wakes a thread that is waiting on sockets."""

import contextlib
import socket
import threading


class Doorbell:
    """A descriptor that is readable from `ring` until `clear`. Any thread may ring, at any time."""

    def __init__(self) -> None:
        self._bell, self._button = socket.socketpair()
        self._bell.setblocking(False)
        self._button.setblocking(False)
        self._lock = threading.Lock()  # Else a late ring could write to a reused descriptor.

    def fileno(self) -> int:
        return self._bell.fileno()

    def ring(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # It is ringing already, or closed.
            self._button.send(b"\0")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(4096)

    def close(self) -> None:
        with self._lock:
            self._button.close()
            self._bell.close()
