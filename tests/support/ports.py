"""Ports for servers that must be told one in advance."""

import fcntl
import os
import socket
import tempfile
from pathlib import Path

# Below the range from which the system fills requests for port 0, so that no other server takes
# one in the meantime.
_FIRST, _END, _STRETCH = 20_000, 32_000, 100


def _own_ports():
    """Stretches that no other run of the tests has, each locked until this process ends."""
    path = Path(tempfile.gettempdir(), f"kvferry-test-ports-{os.getuid()}")
    claims = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    for first in range(_FIRST, _END, _STRETCH):
        try:
            fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, _STRETCH, first)
        except OSError:
            continue
        yield from range(first, first + _STRETCH)


_candidates = _own_ports()


def unused_port():
    while True:
        port = next(_candidates)
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
