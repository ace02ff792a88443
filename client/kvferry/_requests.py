"""Python arguments as GenerateRequest messages."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from kvferry._errors import InvalidRequestError
from kvferry.v1 import generation_pb2


class Message(TypedDict):
    role: str
    content: str


Prompt = str | Sequence[int] | Sequence[Message]
"""Text or token ids to continue, or a conversation to answer."""


class Options(TypedDict, total=False):
    """One that is left out or None takes the server's default; generation.proto has the limits."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    logprobs: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    cache_salt: str | None


def build_request(model: str, prompt: Prompt, options: Options) -> generation_pb2.GenerateRequest:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}")
    request = generation_pb2.GenerateRequest(model=model)
    for name, value in {"prompt": prompt, **options}.items():
        if value is not None:
            try:
                request.MergeFrom(generation_pb2.GenerateRequest(**_fields(name, value)))
            except (KeyError, TypeError, ValueError) as error:
                # Protobuf's own message does not say which field it means.
                raise InvalidRequestError(f"{name} cannot be sent: {error!r}") from error
    return request


def _fields(name: str, value: Any) -> dict[str, Any]:
    match name:
        case "prompt" if isinstance(value, str):
            return {"text": value}
        case "prompt" if len(value) and isinstance(value[0], Mapping):
            messages = [{"role": turn["role"], "content": turn["content"]} for turn in value]
            return {"chat": {"messages": messages}}
        case "prompt":
            return {"token_ids": {"ids": value}}
        case "stop":
            return {"stop": [value] if isinstance(value, str) else value}
        case "cache_salt":
            return {"cache_salt": value}
        case _:
            return {"sampling": {name: value}}
