"""The socket between `kvferry serve` and a worker that it started, or `kvferry.local` and serve.

The child says on it where it listens, or why it could not start. Each side takes its closing for
the other's death, which works after SIGKILL and needs nothing that only Linux has.
"""

import json
import os
import socket
import threading

from kvferry_common.errors import StartupError


class Lifeline:
    """The child's end."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        threading.Thread(target=self._exit_with_parent, name="lifeline", daemon=True).start()

    def report(self, **fields: str) -> None:
        self._socket.sendall(json.dumps(fields).encode() + b"\n")

    def _exit_with_parent(self) -> None:
        try:
            self._socket.recv(1)
        finally:
            os._exit(1)


def address_in(report: bytes) -> str:
    fields: dict[str, str] = json.loads(report)
    if "error" in fields:
        raise StartupError(fields["error"])
    return fields["address"]
