"""Ports for servers that must be told one in advance."""

import itertools
import os
import socket

# Below the range from which the system fills requests for port 0, so that no other server takes
# one in the meantime. Each of pytest's processes has its own stretch.
_process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_candidates = itertools.count(20_000 + 100 * _process)


def unused_port():
    while True:
        port = next(_candidates)
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
