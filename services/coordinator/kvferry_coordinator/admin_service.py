"""What operators ask of a coordinator."""

from typing import Any

import grpc

from kvferry.v1 import admin_pb2
from kvferry_coordinator.coordinator import Coordinator

_Context = grpc.aio.ServicerContext[Any, Any]
_NOT_A_WORKER = "this is a coordinator: call the worker itself, at the address in its status"


class AdminService:
    """It changes nothing, because every client can reach it."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    async def Status(self, request: object, context: _Context) -> admin_pb2.StatusResponse:
        return self._coordinator.status()

    async def Drain(self, request: object, context: _Context) -> None:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, _NOT_A_WORKER)

    async def SetRole(self, request: object, context: _Context) -> None:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, _NOT_A_WORKER)
