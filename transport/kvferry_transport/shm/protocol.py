"""How a reader finds a source, and what they say to each other.

The source listens on an abstract Unix socket, which has no file and ends with its process. A
reader pings it with the token from its endpoint. Every ping gets a pong, and the first pong on a
connection carries the regions' descriptors.
"""

import secrets
import socket
from typing import NamedTuple, Self

PONG = b"\1"
TOKEN_BYTES = 16
MAX_REGIONS = 253  # As many descriptors as Linux passes in one message.

_MAGIC = b"KVS1"
_NAME_BYTES = 16


class Endpoint(NamedTuple):
    name: bytes
    """Random for each start, so no other host or later process has a socket of this name."""
    token: bytes
    """The secret. The name is none, since anyone on the host can list sockets."""

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(TOKEN_BYTES))

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        body = data.removeprefix(_MAGIC)
        if not data.startswith(_MAGIC) or len(body) != _NAME_BYTES + TOKEN_BYTES:
            return None
        return cls(body[:_NAME_BYTES], body[_NAME_BYTES:])

    def pack(self) -> bytes:
        return _MAGIC + self.name + self.token

    @property
    def address(self) -> str:
        return f"\0kvferry-{self.name.hex()}"


def open_socket() -> socket.socket:
    opened = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    opened.setblocking(False)
    return opened
