"""Builds a worker from a model's files."""

import ipaddress
import socket

from kvferry.v1 import worker_pb2
from kvferry_common.addresses import join_address
from kvferry_common.errors import StartupError
from kvferry_common.fleet import Role
from kvferry_common.model_files import ModelFiles
from kvferry_engine.engine import Engine
from kvferry_engine.options import EngineOptions
from kvferry_transport.base import TransportError
from kvferry_transport.selection import Transports
from kvferry_worker.pool_memory import PoolMemory
from kvferry_worker.settings import WorkerSettings
from kvferry_worker.tickets import Tickets
from kvferry_worker.worker import Worker


def load_worker(
    role: Role,
    files: ModelFiles,
    options: EngineOptions,
    settings: WorkerSettings,
    host: str,
    grpc_port: int,
) -> Worker:
    advertised = settings.advertise_host or _reachable_name(host)
    started: list[Transports] = []

    def allocate(size_bytes: int) -> memoryview:
        listening = settings.for_transport(host, advertised)
        try:
            started.append(Transports(settings.transport, size_bytes, listening))
        except TransportError as error:
            raise StartupError(str(error)) from error
        return started[0].memory

    engine = Engine(files, options, allocate)
    fingerprint = worker_pb2.Fingerprint(
        weights=engine.weights_digest,
        tokenizer=files.tokenizer_digest(),
        kv_dtype=engine.layout.dtype,
        block_size=engine.layout.block_size,
    )
    address = join_address(advertised, grpc_port)
    memory = PoolMemory(started[0], engine.layout)
    tickets = Tickets(address, fingerprint, memory.endpoints, settings)
    return Worker(role, engine, memory, tickets, settings)


def _reachable_name(host: str) -> str:
    """A server on all interfaces is reached at its host name's address, as in a container."""
    try:
        if not ipaddress.ip_address(host).is_unspecified:
            return host
    except ValueError:
        return host
    family = socket.AF_UNSPEC if ":" in host else socket.AF_INET
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None, family)[0][4][0])
    except OSError as error:
        raise StartupError(
            f"this host's name does not resolve ({error}): pass --advertise-host"
        ) from error
