"""Copies from a device to host memory, which go on whatever becomes of their lease."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from kvferry_engine.backends.base import Limits
from kvferry_engine.scheduler import Budget, Lane, Scheduler
from kvferry_engine.topology import Ranks
from kvferry_worker.step_loop import StepLoop
from kvferry_worker.watchdog import Watchdog


def test_blocks_are_not_reused_while_a_copy_may_still_overwrite_them():
    may_end = threading.Event()

    async def abandon(thread):
        engine = SimpleNamespace(
            scheduler=Scheduler(4, 16, Limits(host_pool=False), Budget(1, 16, 16)),
            streams={Lane.BOTH: SimpleNamespace(thread=thread)},
            through_host=True,
            ranks=Ranks(),
            stage=lambda *_: may_end.wait(),
        )
        steps, pool = StepLoop(engine, Watchdog(60)), engine.scheduler.pool
        leased = pool.allocate(2)
        staging = asyncio.create_task(steps.stage(leased))
        await asyncio.sleep(0)
        staging.cancel()
        await asyncio.wait([staging])
        steps.release(leased)
        during = pool.pinned
        may_end.set()
        await steps.stage([])  # It queues behind the first.
        return during, pool.pinned

    with ThreadPoolExecutor(1) as thread:
        assert asyncio.run(abandon(thread)) == (2, 0)
