"""GenerationService, which only translates."""

import asyncio
import time
from typing import Any

import grpc

from kvferry.v1 import generation_pb2, generation_pb2_grpc
from kvferry_common.errors import InvalidRequestError
from kvferry_common.rpc import GrpcService, rpc_scope
from kvferry_common.wire import FINISH_REASON_TO_PROTO, logprobs_to_proto
from kvferry_frontend.choice import Delta
from kvferry_frontend.frontend import Frontend, new_request_id
from kvferry_frontend.report import Operation
from kvferry_frontend.request import (
    MAX_MESSAGES,
    SAMPLING_SETTINGS,
    Chat,
    FieldNames,
    GenerationRequest,
    Message,
    Prompt,
)
from kvferry_frontend.request_size import check_request_size

_SERVICE = generation_pb2.DESCRIPTOR.services_by_name["GenerationService"].full_name


def generation_service(frontend: Frontend) -> GrpcService:
    return GrpcService(
        _SERVICE,
        generation_pb2_grpc.add_GenerationServiceServicer_to_server,
        _GenerationServicer(frontend),
    )


class _GenerationServicer:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def Generate(
        self,
        request: generation_pb2.GenerateRequest,
        context: grpc.aio.ServicerContext[Any, generation_pb2.GenerateResponse],
    ) -> None:
        """gRPC cancels this task when the caller leaves or its deadline passes."""
        request_id = new_request_id()
        operation = Operation.CHAT if request.HasField("chat") else Operation.COMPLETION
        remaining_s = context.time_remaining()
        deadline = None if remaining_s is None else time.monotonic() + remaining_s
        context.set_trailing_metadata((("x-request-id", request_id),))

        async def emit(delta: Delta) -> None:
            response = generation_pb2.GenerateResponse(text=delta.text, token_ids=delta.token_ids)
            if delta.scores:
                response.logprobs.extend(logprobs_to_proto(s.logprobs) for s in delta.scores)
            if delta.finish_reason:
                response.finish_reason = FINISH_REASON_TO_PROTO[delta.finish_reason]
                response.usage.CopyFrom(generation_pb2.Usage(**job.usage._asdict()))
            try:
                await context.write(response)
            except grpc.aio.InternalError as error:
                # A write can find the caller gone just before gRPC cancels the task.
                raise asyncio.CancelledError from error

        async with (
            rpc_scope(f"{_SERVICE}/Generate", request_id, context),
            self._frontend.open_job(request_id, "grpc", operation) as job,
        ):
            check_request_size(request.ByteSize(), self._frontend.model.max_model_len)
            await job.run(_translate(request), emit, deadline)


def _translate(message: generation_pb2.GenerateRequest) -> GenerationRequest:
    options = message.sampling
    given = {field.name: value for field, value in options.ListFields()}
    given["logit_bias"] = dict(options.logit_bias)
    field, prompt = _prompt(message)
    return GenerationRequest(
        model=message.model,
        prompts=[prompt],
        names=FieldNames(field),
        settings={name: given[name] for name in SAMPLING_SETTINGS.intersection(given)},
        max_tokens=given.get("max_tokens"),
        logprobs=given.get("logprobs"),
        stop=tuple(message.stop),
        stop_token_ids=options.stop_token_ids,
        ignore_eos=options.ignore_eos,
        cache_salt=message.cache_salt,
    )


def _prompt(message: generation_pb2.GenerateRequest) -> tuple[str, Prompt]:
    match message.WhichOneof("prompt"):
        case "text":
            return "text", message.text
        case "chat" if len(message.chat.messages) > MAX_MESSAGES:
            raise InvalidRequestError(f"messages may hold at most {MAX_MESSAGES}", "messages")
        case "chat":
            return "messages", Chat([Message(m.role, m.content) for m in message.chat.messages])
        case "token_ids":
            return "token_ids", tuple(message.token_ids.ids)
        case _:
            return "prompt", ""
