"""GenerateResponse messages as plain Python values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvferry._errors import KvferryError
from kvferry.v1 import generation_pb2

FinishReason = Literal["stop", "length"]

_FINISH_REASONS: dict[int, FinishReason] = {
    generation_pb2.FINISH_REASON_STOP: "stop",
    generation_pb2.FINISH_REASON_LENGTH: "length",
}


class Candidate(NamedTuple):
    token_id: int
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """Under the model itself, before penalties, temperature and truncation."""

    logprob: float
    top: list[Candidate]
    """The likeliest tokens at this position, best first."""


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next piece of an answer. Only the last has a finish reason and usage."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None
    usage: Usage | None


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    """One for each token, if they were asked for."""
    finish_reason: FinishReason
    usage: Usage


def to_chunk(response: generation_pb2.GenerateResponse) -> Chunk:
    usage = None
    if response.HasField("usage"):
        counts = response.usage
        usage = Usage(counts.prompt_tokens, counts.completion_tokens, counts.cached_tokens)
    logprobs = [
        TokenLogprobs(entry.logprob, [Candidate(top.token_id, top.logprob) for top in entry.top])
        for entry in response.logprobs
    ]
    finish_reason = _FINISH_REASONS.get(response.finish_reason)
    return Chunk(response.text, list(response.token_ids), logprobs, finish_reason, usage)


def join_chunks(chunks: Sequence[Chunk]) -> Completion:
    if not chunks or chunks[-1].finish_reason is None or chunks[-1].usage is None:
        raise KvferryError("the server ended the answer before it was finished")
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        finish_reason=chunks[-1].finish_reason,
        usage=chunks[-1].usage,
    )
