"""How both clients connect."""

from opentelemetry import propagate

DEFAULT_ADDRESS = "127.0.0.1:50051"

_OPTIONS = (
    # A reader that fell behind gets all that it missed in one message.
    ("grpc.max_receive_message_length", 64 << 20),
    # Pings notice a server that vanished during a long prefill. Servers allow one every 10 s.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC would wait for up to two minutes before it tried a restarted server again.
    ("grpc.max_reconnect_backoff_ms", 2000),
)


def channel_options(server_name: str | None) -> list[tuple[str, int | str]]:
    override = [("grpc.ssl_target_name_override", server_name)] if server_name else []
    return [*_OPTIONS, *override]


def key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if not api_key:
        return ()
    # gRPC's own complaint would show the key.
    if not (api_key.isascii() and api_key.strip().isprintable()):
        raise ValueError("api_key must be printable ASCII")
    return (("authorization", f"Bearer {api_key.strip()}"),)


def trace_metadata() -> tuple[tuple[str, str], ...]:
    """Makes the server's spans children of the caller's current span, if there is one."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return tuple(headers.items())
