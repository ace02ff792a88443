"""Binds a server's ports, or says in one line why it cannot, and shares out its descriptors."""

import os
import resource
import socket
from contextlib import suppress
from typing import NamedTuple, Self

import grpc

from kvferry_common.errors import StartupError
from kvferry_common.protocol.addresses import join_address
from kvferry_common.security.tls import Tls

OPEN_FILES = 65_536
"""What a server asks the system for, and the most that it uses."""

_UNSENT_BYTES = 128 << 10
# conda's Python is built against headers that lack it. The number is Linux's.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)


class Descriptors(NamedTuple):
    """How many connections of each kind may be open. An eighth is left for the process's own."""

    busy_http: int
    waiting_http: int
    grpc: int

    @classmethod
    def of_this_process(cls) -> Self:
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = OPEN_FILES if allowed == resource.RLIM_INFINITY else min(OPEN_FILES, allowed)
        return cls(files // 2, files // 4, files // 8)


def bind_http(host: str, port: int) -> socket.socket:
    listener = _listen("HTTP", host, port)
    # Connections inherit this. asyncio sets it only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel would take megabytes for a peer that reads nothing, and hide a slow one's progress.
    with suppress(OSError):  # Some sandboxes lack it.
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


def bind_grpc(server: grpc.aio.Server, host: str, port: int, tls: Tls | None) -> int:
    # gRPC gives no reason for a failure and prints lines of its own, so a plain socket goes first.
    _listen("gRPC", host, port).close()
    try:
        if tls:
            return server.add_secure_port(join_address(host, port), tls.server_credentials())
        return server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise _cannot_listen("gRPC", host, port, "the address is not available") from error


def _listen(protocol: str, host: str, port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise _cannot_listen(protocol, host, port, "ports run from 0 to 65535")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        # Of a name's addresses IPv4 goes first, since that is what most clients try.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        dual_stack = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=dual_stack)
    except (socket.gaierror, UnicodeError) as error:
        raise _cannot_listen(protocol, host, port, "the host is unknown") from error
    except OSError as error:
        reason = os.strerror(error.errno).lower() if error.errno else str(error)
        raise _cannot_listen(protocol, host, port, reason) from error


def _cannot_listen(protocol: str, host: str, port: int, reason: str) -> StartupError:
    return StartupError(f"cannot listen for {protocol} on {join_address(host, port)}: {reason}")
