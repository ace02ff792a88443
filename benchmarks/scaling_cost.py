"""Measures what a large fleet costs a coordinator: a decision, the prefix index and the reports.

    python -m benchmarks.scaling_cost

The coordinator's code is real. The workers are made up, each with a full pool of 32,768 blocks. For
the reports they are real gRPC servers in another process, which report as often as they may.
"""

import asyncio
import itertools
import logging
import multiprocessing
import os
import resource
import statistics
import time
from random import Random

import psutil
import uvloop

from kvferry.v1 import admin_pb2, worker_pb2, worker_pb2_grpc
from kvferry_common.generation.sampling import Sampling
from kvferry_common.generation.tokens import SequenceRequest
from kvferry_common.protocol.model_identity import ModelIdentity
from kvferry_common.protocol.rpc import new_server
from kvferry_common.protocol.wire import PROTOCOL_VERSION
from kvferry_common.runtime import Runtime
from kvferry_common.security.dialer import Dialer
from kvferry_coordinator.fleet import Fleet
from kvferry_coordinator.policy.roster import Roster, rounded_size, watch_request
from kvferry_coordinator.policy.routing import Router
from kvferry_coordinator.policy.settings import CoordinatorSettings
from kvferry_coordinator.policy.views import Placement, SequenceView, Tenure, WorkerView
from kvferry_worker.reports import Reports

BLOCKS, BLOCK_SIZE, STREAMS, DECISIONS = 32_768, 16, 8, 500
NEW_BLOCKS_PER_S = 1000
WATCH_S = 5
RATES = worker_pb2.Rates(
    prefill_token=5e-5, decode_token=5e-5, context_token=5e-8, fetch_token=2e-5
)


def description(index):
    return worker_pb2.WorkerDescription(
        protocol_version=PROTOCOL_VERSION,
        incarnation=str(index),
        fingerprint=worker_pb2.Fingerprint(block_size=BLOCK_SIZE),
        max_sequence_tokens=131_072,
        max_sequences=512,
        batch_sequences=256,
    )


def status(index):
    role = "decode" if index % 2 else "prefill"
    return admin_pb2.WorkerStatus(
        role=role, state="ready", total_blocks=BLOCKS, running=index % 50, address="10.0.0.1:50051"
    )


def hashes(count):
    return [os.urandom(16) for _ in range(count)]


def decisions(workers):
    """Each prompt has a system prompt that all have cached, and half of it is on one worker."""
    rng, request = Random(0), watch_request(rounded_size(workers))
    roster, views, before = Roster(rng), [], psutil.Process().memory_info().rss
    for index in range(workers):
        views.append(WorkerView("", description(index), roster.expected))
        cached = hashes(min(BLOCKS, request.max_hashes or BLOCKS))
        roster.update(
            views[-1], worker_pb2.WatchResponse(status=status(index), rates=RATES, cached=cached)
        )
    megabytes = (psutil.Process().memory_info().rss - before) / 2**20
    print(f"{workers} workers: {len(roster.cached):,} hashes indexed in {megabytes:.0f} MiB")

    def prompt(length):
        tokens = [1] * 256 + [rng.getrandbits(31)] * (length - 256)
        return SequenceView(SequenceRequest("", tokens, Sampling(256)))

    def cache(view, blocks):
        reports = Reports(request, BLOCKS, dict.fromkeys(blocks, True))
        roster.update(view, reports.next(view.status, RATES, None))

    for view in views:
        cache(view, prompt(257).hashes(BLOCK_SIZE))
        for _ in range(STREAMS):
            view.place(Placement(prompt(300), decodes=True, tenure=Tenure.SETTLED))
    router = Router(CoordinatorSettings())
    for length in (1024, 16_384):
        hashing, deciding = [], []
        for _ in range(DECISIONS):
            sequence, started = prompt(length), time.perf_counter()
            blocks = sequence.hashes(BLOCK_SIZE)
            hashing.append(1000 * (time.perf_counter() - started))
            cache(rng.choice(views), blocks[: len(blocks) // 2])
            started = time.perf_counter()
            router.route(sequence, roster, 0)
            deciding.append(1000 * (time.perf_counter() - started))
        print(
            f"  {length:6} tokens: decision p50 {statistics.median(deciding):.2f} ms, "
            f"p99 {statistics.quantiles(deciding, n=100)[-1]:.2f} ms; "
            f"hashing {statistics.median(hashing):.2f} ms"
        )


class BusyWorkers(worker_pb2_grpc.WorkerServiceServicer):
    def __init__(self, sent):
        self._sent, self._count = sent, 0

    async def Watch(self, request, context):
        index = self._count = self._count + 1
        changes = {}
        reports = Reports(request, BLOCKS, changes)
        yield reports.next(status(index), RATES, description(index))
        # Two sets of blocks evict each other, so that one process can play a thousand workers.
        sets = [hashes(round(NEW_BLOCKS_PER_S * reports.min_interval_s)) for _ in range(2)]
        messages = []
        for cached, evicted in (sets, sets[::-1]):
            changes |= dict.fromkeys(cached, True) | dict.fromkeys(evicted, False)
            messages.append(reports.next(status(index), RATES, None))
        for message in itertools.cycle(messages):
            self._sent[0] += 1
            self._sent[1] += message.ByteSize()
            yield message
            await asyncio.sleep(reports.min_interval_s)


def serve_workers(count, ports, sent):
    async def serve():
        server = new_server()
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(BusyWorkers(sent), server)
        bound = [server.add_insecure_port("127.0.0.1:0") for _ in range(count)]
        await server.start()
        ports.put(bound)
        await server.wait_for_termination()

    uvloop.run(serve())


async def watching(workers):
    spawn = multiprocessing.get_context("spawn")
    ports, sent = spawn.Queue(), spawn.RawArray("q", 2)
    process = spawn.Process(target=serve_workers, args=(workers, ports, sent), daemon=True)
    process.start()
    settings = CoordinatorSettings(failure_timeout_s=30)
    fleet = Fleet(ModelIdentity("", {}), settings, Dialer(), Runtime())
    # Hundreds of workers take seconds to join, and each would be logged as silent meanwhile.
    logging.disable(logging.WARNING)
    for port in ports.get():
        fleet.membership.add_name(f"127.0.0.1:{port}")
    while len(fleet.members) < workers:
        await fleet.changed()
    logging.disable(logging.NOTSET)
    await asyncio.sleep(3)
    before = [*sent, time.process_time()]
    await asyncio.sleep(WATCH_S)
    reports, size, cpu = [
        (b - a) / WATCH_S for a, b in zip(before, [*sent, time.process_time()], strict=True)
    ]
    print(f"{workers} workers: {reports:.0f} reports/s, {size / 1e6:.2f} MB/s, {cpu:.0%} of a core")
    await fleet.membership.close()
    process.kill()


if __name__ == "__main__":
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    for size in (16, 128, 1000):
        # In a process of its own, so that its memory can be seen.
        measuring = multiprocessing.get_context("spawn").Process(target=decisions, args=(size,))
        measuring.start()
        measuring.join()
    for size in (16, 128, 1000):
        uvloop.run(watching(size))
