"""A response of server-sent events."""

import asyncio
import time
from collections.abc import Mapping

from starlette.types import Send

HEARTBEAT_S = 15.0
"""Well inside the 60 s after which common proxies drop a silent response."""

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Or nginx would collect the events.
}


class EventStream:
    """The status line waits for the first write, so an earlier failure can still have its own."""

    def __init__(self, send: Send, headers: Mapping[str, str]) -> None:
        self._send = send
        self._headers = {**_HEADERS, **headers}
        self._last_write = time.monotonic()
        self.started = False

    async def send(self, data: str) -> None:
        """Waits while the client's connection is full."""
        await self._write(f"data: {data}\n\n".encode())

    async def keep_alive(self) -> None:
        """Fills silences with comments, until it is cancelled."""
        while True:
            await asyncio.sleep(self._last_write + HEARTBEAT_S - time.monotonic())
            if time.monotonic() - self._last_write >= HEARTBEAT_S:
                await self._write(b": keep-alive\n\n")

    async def close(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _write(self, body: bytes) -> None:
        self._last_write = time.monotonic()
        if not self.started:
            self.started = True
            headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
