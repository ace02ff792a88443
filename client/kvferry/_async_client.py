"""The asyncio client."""

from collections.abc import AsyncGenerator, Sequence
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


class AsyncClient:
    """Construct it inside the loop that uses it. Calls raise KvferryError."""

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
            self._channel = grpc.aio.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.aio.insecure_channel(address, options)
        self._generation = generation_pb2_grpc.GenerationServiceStub(self._channel)
        self._admin = admin_pb2_grpc.AdminServiceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Continues text or token ids, or answers a list of chat messages."""
        chunks = self.stream(prompt, timeout_s=timeout_s, **options)
        return join_chunks([chunk async for chunk in chunks])

    async def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """Like `generate`, piece by piece. Closing or dropping the generator cancels the call."""
        request = build_request(self._model, prompt, options)
        call = self._generation.Generate(
            request, timeout=timeout_s, metadata=self._key + trace_metadata()
        )
        try:
            async for response in call:
                yield to_chunk(response)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None
        finally:
            call.cancel()

    async def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        timeout_s: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> list[int]:
        """The token ids that `generate` would continue."""
        request = build_tokenize_request(self._model, prompt, options)
        try:
            response = await self._generation.Tokenize(
                request, timeout=timeout_s, metadata=self._key
            )
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> str:
        request = build_detokenize_request(self._model, token_ids)
        try:
            response = await self._generation.Detokenize(
                request, timeout=timeout_s, metadata=self._key
            )
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None
        return response.text

    async def status(self, *, timeout_s: float | None = 10.0) -> admin_pb2.StatusResponse:
        try:
            return await self._admin.Status(
                admin_pb2.StatusRequest(), timeout=timeout_s, metadata=self._key
            )
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
