"""KV by RDMA, with NIXL over libfabric (EFA) or UCX."""

from kvferry_transport.nixl.transport import NixlTransport

__all__ = ["NixlTransport"]
