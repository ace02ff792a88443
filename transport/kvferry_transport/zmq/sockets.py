"""What both ends of a connection agree on."""

import socket

import zmq

WINDOW = 4
"""How many requests a reader leaves unanswered at a time."""
_CURVE_OVERHEAD_BYTES = 33


def open_socket(context: zmq.SyncContext, kind: int, max_frame_bytes: int) -> zmq.SyncSocket:
    opened = context.socket(kind)
    opened.linger = 0
    opened.maxmsgsize = max_frame_bytes + _CURVE_OVERHEAD_BYTES
    # libzmq learns late that its queues have drained, so a full window needs headroom.
    opened.sndhwm = opened.rcvhwm = 8 * WINDOW
    # A host that vanishes sends no FIN. This drops its connection within a minute.
    opened.tcp_keepalive = 1
    opened.tcp_keepalive_idle = 30
    opened.tcp_keepalive_intvl = 10
    opened.tcp_keepalive_cnt = 3
    return opened


def resolve(host: str) -> list[str]:
    """Returns a host's IP addresses, best first, or raises OSError.

    libzmq would try only the first, and look it up on the thread that moves every peer's bytes.
    """
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError("not a host name") from error
    return list(dict.fromkeys(str(address[0]) for *_, address in records))


def discard_rest(receiver: zmq.SyncSocket) -> None:
    """Drops the remaining frames of the current message."""
    while receiver.get(zmq.RCVMORE):
        receiver.recv(copy=False)
