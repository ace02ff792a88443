"""The blocking client."""

from collections.abc import Generator, Sequence
from typing import Self, Unpack

import grpc

from kvferry._channel import DEFAULT_ADDRESS, channel_options, key_metadata, trace_metadata
from kvferry._errors import from_rpc_error
from kvferry._requests import (
    Message,
    Options,
    Prompt,
    PromptOptions,
    build_detokenize_request,
    build_request,
    build_tokenize_request,
)
from kvferry._results import Chunk, Completion, join_chunks, to_chunk
from kvferry.v1 import admin_pb2, admin_pb2_grpc, generation_pb2_grpc


class Client:
    """Connects at the first call, and may be shared by threads. Calls raise KvferryError."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        model: str = "",
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        server_name: str | None = None,
    ) -> None:
        """With `model`, a server that has another one refuses every request.

        `credentials` turn on TLS. The certificate must then be for `server_name`, or the address.
        """
        self._address = address
        self._model = model
        self._key = key_metadata(api_key)
        options = channel_options(server_name)
        if credentials:
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._generation = generation_pb2_grpc.GenerationServiceStub(self._channel)
        self._admin = admin_pb2_grpc.AdminServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Continues text or token ids, or answers a list of chat messages."""
        return join_chunks(list(self.stream(prompt, timeout_s=timeout_s, **options)))

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, piece by piece. Closing or dropping the generator cancels the call."""
        request = build_request(self._model, prompt, options)
        call = self._generation.Generate(
            request, timeout=timeout_s, metadata=self._key + trace_metadata()
        )
        try:
            yield from map(to_chunk, call)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None
        finally:
            call.cancel()

    def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        timeout_s: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> list[int]:
        """The token ids that `generate` would continue."""
        request = build_tokenize_request(self._model, prompt, options)
        try:
            response = self._generation.Tokenize(request, timeout=timeout_s, metadata=self._key)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None
        return list(response.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> str:
        request = build_detokenize_request(self._model, token_ids)
        try:
            response = self._generation.Detokenize(request, timeout=timeout_s, metadata=self._key)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None
        return response.text

    def status(self, *, timeout_s: float | None = 10.0) -> admin_pb2.StatusResponse:
        try:
            return self._admin.Status(
                admin_pb2.StatusRequest(), timeout=timeout_s, metadata=self._key
            )
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
