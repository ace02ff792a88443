"""Hands the regions to readers, and answers their pings."""

import contextlib
import hmac
import logging
import selectors
import socket
import threading
import time
from collections.abc import Sequence

from kvferry_transport.base import TransportError
from kvferry_transport.doorbell import Doorbell
from kvferry_transport.region import Region
from kvferry_transport.shm.protocol import MAX_REGIONS, PONG, TOKEN_BYTES, Endpoint, open_socket

logger = logging.getLogger("kvferry.transport")

_ACCEPT_RETRY_S = 1.0


class Server:
    """Never waits for a reader, and hangs up on one that breaks the protocol."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions  # A descriptor lasts only as long as its region.
        self._fds = [region.fd for region in regions if region.fd is not None]
        if len(self._fds) != len(regions) or len(regions) > MAX_REGIONS:
            raise TransportError(f"it takes only shareable regions, and {MAX_REGIONS} at most")
        self.endpoint = Endpoint.generate()
        self._listener = _listen(self.endpoint.address)
        self._unsent_fds: dict[socket.socket, list[int]] = {}
        self._stop = Doorbell()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._stop, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="kv-serve", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.ring()
        self._thread.join()
        for reader in list(self._unsent_fds):
            self._hang_up(reader)
        self._selector.close()
        self._listener.close()
        self._stop.close()

    def _run(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._stop:
                    return
                if key.fileobj is self._listener:
                    self._accept()
                elif not self._answer(reader := key.data):
                    self._hang_up(reader)

    def _accept(self) -> None:
        try:
            reader, _ = self._listener.accept()
        except OSError as error:  # Out of descriptors. The listener stays ready, so do not spin.
            logger.warning("Cannot accept a KV reader: %s", error)
            time.sleep(_ACCEPT_RETRY_S)
            return
        reader.setblocking(False)
        self._selector.register(reader, selectors.EVENT_READ, data=reader)
        self._unsent_fds[reader] = self._fds

    def _answer(self, reader: socket.socket) -> bool:
        """Returns whether the reader sent the token and took the pong."""
        with contextlib.suppress(OSError):
            if hmac.compare_digest(reader.recv(TOKEN_BYTES), self.endpoint.token):
                socket.send_fds(reader, [PONG], self._unsent_fds[reader])
                self._unsent_fds[reader] = []
                return True
        return False

    def _hang_up(self, reader: socket.socket) -> None:
        self._selector.unregister(reader)
        del self._unsent_fds[reader]
        reader.close()


def _listen(address: str) -> socket.socket:
    listener = open_socket()
    try:
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise TransportError(f"cannot listen on a Unix socket: {error.strerror}") from error
    return listener
