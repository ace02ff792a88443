"""The kvferry client: `Client` and `AsyncClient`, over gRPC, and `local` for offline use."""

from kvferry._async_client import AsyncClient
from kvferry._channel import DEFAULT_ADDRESS
from kvferry._client import Client
from kvferry._errors import (
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    KvferryError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from kvferry._local import LocalClient, local
from kvferry._requests import Message, Options, Prompt
from kvferry._results import Candidate, Chunk, Completion, FinishReason, TokenLogprobs, Usage

__all__ = [
    "DEFAULT_ADDRESS",
    "AsyncClient",
    "AuthenticationError",
    "Candidate",
    "Chunk",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "FinishReason",
    "InvalidRequestError",
    "KvferryError",
    "LocalClient",
    "Message",
    "NotFoundError",
    "Options",
    "OverloadedError",
    "Prompt",
    "TokenLogprobs",
    "UnavailableError",
    "Usage",
    "local",
]
