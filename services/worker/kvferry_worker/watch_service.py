"""Tells each coordinator what this worker is, how busy it is and what it has cached."""

import asyncio
import contextlib

import grpc

from kvferry.v1 import worker_pb2
from kvferry_common.fleet import HEARTBEAT_S
from kvferry_worker.worker import Worker

_MIN_INTERVAL_S = 0.05


class WatchService:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Watch(
        self,
        request: worker_pb2.WatchRequest,
        context: grpc.aio.ServicerContext[worker_pb2.WatchRequest, worker_pb2.WatchResponse],
    ) -> None:
        worker, changed = self._worker, asyncio.Event()
        message = worker_pb2.WatchResponse(description=worker.description())
        worker.watchers.add(changed)
        try:
            with worker.steps.scheduler.pool.journal() as changes:
                while True:
                    changed.clear()
                    message.status.CopyFrom(worker.own_status())
                    for block_hash, cached in changes.items():
                        (message.cached if cached else message.evicted).append(block_hash)
                    changes.clear()
                    try:
                        await context.write(message)
                    except grpc.aio.BaseError:  # The coordinator has left.
                        return
                    message = worker_pb2.WatchResponse()
                    await asyncio.sleep(_MIN_INTERVAL_S)
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), HEARTBEAT_S - _MIN_INTERVAL_S)
        finally:
            worker.watchers.remove(changed)
