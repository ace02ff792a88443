"""A transport in a process of its own, serving memory whose content the tests know."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points
from random import Random

from kvferry_transport.base import Transport, TransportSettings
from kvferry_transport.region import Region

REGION_SIZES = (6 << 20, 4096)


def content(seed: int, region: int = 0) -> bytes:
    return Random(f"{seed}/{region}").randbytes(REGION_SIZES[region])


def start_transport(kind: Sequence, port: int = 0) -> tuple[Transport, list[Region]]:
    """Takes a `Kind`, and lends all of the regions."""
    name, nixl_backend, encrypt = kind
    start = entry_points(group="kvferry.transports")[name].load()
    regions = [Region(size, shareable=start.shares_memory) for size in REGION_SIZES]
    settings = TransportSettings(port=port, nixl_backend=nixl_backend, encrypt=encrypt)
    transport = start(regions, settings)
    for index, size in enumerate(REGION_SIZES):
        transport.lend(index, [range(size)])
    return transport, regions


class Peer:
    def __init__(
        self, kind: Sequence, seed: int, port: int = 0, prefix: Sequence[str] = ()
    ) -> None:
        """`prefix` is a command that ends by executing its arguments, as unshare does."""
        self.seed = seed
        self._process = subprocess.Popen(
            [*prefix, sys.executable, __file__, json.dumps([kind, seed, port])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._process.pid
        self.endpoint = bytes.fromhex(self._process.stdout.readline())
        assert self.endpoint, "the peer did not start"

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        with self._process:
            self._process.kill()


def _serve(kind: Sequence, seed: int, port: int) -> None:
    transport, regions = start_transport(kind, port)
    for index, region in enumerate(regions):
        region.view[:] = content(seed, index)
    print(transport.endpoint.hex(), flush=True)
    sys.stdin.read()  # This ends when the test process does, however that happens.
    transport.close()


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
