"""What the clients raise."""

from typing import cast

import grpc


class KvferryError(Exception):
    """A call failed. `request_id` finds it in the server's log, if it got that far."""

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class InvalidRequestError(KvferryError):
    """The message names the field and its limit."""


class AuthenticationError(KvferryError):
    """The API key is missing or wrong."""


class NotFoundError(KvferryError):
    """The server has another model."""


class OverloadedError(KvferryError):
    """The server's queues are full. Trying again shortly may work."""


class UnavailableError(KvferryError):
    """The server cannot be reached, has no worker or is shutting down."""


class DeadlineExceededError(KvferryError):
    """The call took longer than its `timeout_s`."""


_BY_CODE = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def from_rpc_error(error: grpc.RpcError, address: str) -> KvferryError:
    trailers = dict(cast("tuple[tuple[str, str], ...]", error.trailing_metadata() or ()))
    request_id = trailers.get("x-request-id")
    message = error.details() or error.code().name
    if error.code() is grpc.StatusCode.UNAVAILABLE and request_id is None:
        message = f"cannot reach a kvferry server at {address}: {message}"
    return _BY_CODE.get(error.code(), KvferryError)(message, request_id)
