"""KV between processes on one host, copied straight out of the peer's memory."""

from kvferry_transport.shm.transport import ShmTransport

__all__ = ["ShmTransport"]
