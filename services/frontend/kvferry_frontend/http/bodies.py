"""OpenAI's request bodies. Types are checked here, and limits in `planning`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvferry_common.errors import InvalidRequestError
from kvferry_common.sampling import MAX_LOGPROBS
from kvferry_frontend.http.kv_transfer import read_tickets, wants_tickets
from kvferry_frontend.request import (
    MAX_MESSAGES,
    SAMPLING_SETTINGS,
    Chat,
    FieldNames,
    GenerationRequest,
    Message,
    Prompt,
)

_T = TypeVar("_T")
# One error for each item of a long list would take seconds to build.
_List = Annotated[list[_T], Field(fail_fast=True)]

_COMPLETION_MAX_TOKENS = 16
"""OpenAI's default, which chats do not have."""

_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
}
"""Fields that would change the answer, each with the values besides null that ask for nothing."""


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """Null means the default. A `description` completes the error "FIELD must be ..."."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    stop: str | _List[str] | None = Field(None, description="a string or a list of strings")
    stop_token_ids: _List[int] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool | None = None
    kv_transfer_params: Any = None
    disagg_prefill_resp: Any = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate_json(content)
        except ValidationError as error:
            raise cls._explain(error) from None
        extra = body.model_extra or {}
        for name, harmless in _UNSUPPORTED.items():
            if extra.get(name) is not None and extra[name] not in harmless:
                raise InvalidRequestError(f"{name} is not supported; leave it out", name)
        return body

    @classmethod
    def _explain(cls, error: ValidationError) -> InvalidRequestError:
        first = error.errors(include_url=False, include_input=False)[0]
        if not first["loc"]:
            return InvalidRequestError(f"the body must be a JSON object. {first['msg']}")
        name = str(first["loc"][0])
        if expected := cls.model_fields[name].description:
            return InvalidRequestError(f"{name} must be {expected}", name)
        return InvalidRequestError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", name)

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    def _request(self, prompt_field: str, **specific: Any) -> GenerationRequest:
        cap = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        settings = {name: getattr(self, name) for name in SAMPLING_SETTINGS}
        settings["logit_bias"] = _parse_logit_bias(self.logit_bias or {})
        return GenerationRequest(
            model=self.model or "",
            names=FieldNames(prompt_field, cap),
            settings={name: value for name, value in settings.items() if value is not None},
            n=1 if self.n is None else self.n,
            max_tokens=getattr(self, cap),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            cache_salt=self.cache_salt or "",
            lend=wants_tickets(self.kv_transfer_params),
            tickets=read_tickets(
                self.kv_transfer_params, self.disagg_prefill_resp, len(specific["prompts"])
            ),
            **specific,
        )


def _parse_logit_bias(given: Mapping[str, Any]) -> dict[int, float]:
    """By hand, to stop at the first bad entry."""
    try:
        return {int(token_id): float(bias) for token_id, bias in given.items()}
    except (OverflowError, TypeError, ValueError):
        message = "logit_bias must be a map of token ids to numbers"
        raise InvalidRequestError(message, "logit_bias") from None


class CompletionBody(Body):
    prompt: str | _List[int] | _List[str] | _List[_List[int]] = Field(
        description="a string, a list of token ids, or a list of either", union_mode="left_to_right"
    )
    logprobs: int | None = None

    def to_request(self) -> GenerationRequest:
        given: Any = self.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts: list[Prompt] = given if several else [given]
        return self._request(
            "prompt",
            prompts=prompts,
            logprobs=self.logprobs,
            default_max_tokens=_COMPLETION_MAX_TOKENS,
        )


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: str
    content: str | _List[_TextPart] | None = None
    tool_calls: list[Any] | None = None

    def to_message(self) -> Message:
        if self.tool_calls:
            raise InvalidRequestError("tool_calls in messages are not supported", "messages")
        if self.content is None:
            raise InvalidRequestError("each of messages must have a content", "messages")
        if isinstance(self.content, str):
            return Message(self.role, self.content)
        return Message(self.role, "\n".join(part.text for part in self.content))


class ChatBody(Body):
    messages: _List[_Message] = Field(
        max_length=MAX_MESSAGES,
        description=f"a list of at most {MAX_MESSAGES} objects, "
        "each with a role and a content of text or text parts",
    )
    logprobs: bool | None = None
    top_logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description=f"an integer between 0 and {MAX_LOGPROBS}"
    )

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self._request(
            "messages",
            prompts=[Chat([message.to_message() for message in self.messages])],
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
