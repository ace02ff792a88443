"""KV over TCP, with ZeroMQ. It works between any two hosts that can connect."""

from kvferry_transport.zmq.transport import ZmqTransport

__all__ = ["ZmqTransport"]
