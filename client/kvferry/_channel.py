"""How both clients connect."""

from opentelemetry import propagate

DEFAULT_ADDRESS = "127.0.0.1:50051"

CHANNEL_OPTIONS = (
    # A reader that fell behind gets all that it missed in one message.
    ("grpc.max_receive_message_length", 64 << 20),
    # Pings notice a server that vanished during a long prefill. Servers allow one every 10 s.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC would wait for up to two minutes before it tried a restarted server again.
    ("grpc.max_reconnect_backoff_ms", 2000),
)


def trace_metadata() -> tuple[tuple[str, str], ...]:
    """Makes the server's spans children of the caller's current span, if there is one."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return tuple(headers.items())
