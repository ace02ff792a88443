"""Checks a request and fills in its defaults, which leaves one sequence for each choice."""

import secrets
from dataclasses import replace

from kvferry_common.errors import InvalidRequestError, NotFoundError
from kvferry_common.sampling import Sampling
from kvferry_common.tokens import SequenceRequest, TokenSource
from kvferry_frontend.prompts import Limit, encode_prompt
from kvferry_frontend.request import GenerationRequest
from kvferry_frontend.served_model import ServedModel
from kvferry_frontend.text.stop_strings import check_stop_strings

MAX_CHOICES = 128
MAX_CACHE_SALT_CHARS = 1024


def check_model_name(model: ServedModel, name: str) -> None:
    if name and name != model.name:
        raise NotFoundError(
            f"model {name[:200]!r} is not served here; this server has {model.name!r}", "model"
        )


async def plan_sequences(
    request_id: str, request: GenerationRequest, model: ServedModel, source: TokenSource
) -> list[SequenceRequest]:
    """In the order of the answer's choices: all those of the first prompt, then the next's."""
    check_model_name(model, request.model)
    _check_sizes(request)
    sampling = _shared_sampling(request, model)
    limit = min(
        Limit(model.max_model_len, "the context"),
        Limit(source.max_sequence_tokens, "a worker's KV pool"),
        key=lambda candidate: candidate.tokens,
    )
    alone = len(request.prompts) == request.n == 1
    sequences: list[SequenceRequest] = []
    for index, prompt in enumerate(request.prompts):
        ids = await encode_prompt(model, prompt, request.names.prompt, limit)
        max_tokens = _max_tokens(request, sampling.min_tokens, len(ids), limit)
        for choice in range(request.n):
            sequences.append(
                SequenceRequest(
                    request_id=request_id if alone else f"{request_id}-{len(sequences)}",
                    prompt=ids,
                    sampling=replace(sampling, max_tokens=max_tokens, choice=choice),
                    cache_salt=request.cache_salt,
                    lend=request.lend and not choice,
                    ticket=request.tickets[index] if request.tickets else b"",
                )
            )
    return sequences


def _check_sizes(request: GenerationRequest) -> None:
    if not 1 <= request.n <= MAX_CHOICES:
        raise InvalidRequestError(f"n must be between 1 and {MAX_CHOICES}, not {request.n}", "n")
    if len(request.prompts) * request.n > MAX_CHOICES:
        raise InvalidRequestError(
            f"prompt holds {len(request.prompts)} prompts and n is {request.n}, "
            f"but a request may have at most {MAX_CHOICES} choices",
            "prompt",
        )
    if request.max_tokens is not None and request.max_tokens < 1:
        field = request.names.max_tokens
        raise InvalidRequestError(f"{field} must be at least 1, not {request.max_tokens}", field)
    if len(request.cache_salt) > MAX_CACHE_SALT_CHARS:
        raise InvalidRequestError(
            f"cache_salt may have at most {MAX_CACHE_SALT_CHARS} characters", "cache_salt"
        )
    check_stop_strings(request.stop)


def _shared_sampling(request: GenerationRequest, model: ServedModel) -> Sampling:
    """All but `max_tokens` and `choice`, so that a bad value is refused before tokenizing."""
    settings = {"seed": secrets.randbits(63), **request.settings}
    if settings.get("top_k") == -1:  # vLLM's other way to keep every token.
        settings["top_k"] = 0
    if request.lend and request.max_tokens and settings.get("min_tokens", 0) > request.max_tokens:
        settings["min_tokens"] = request.max_tokens  # A router has lowered only the maximum.
    eos_token_ids = frozenset() if request.ignore_eos else model.eos_token_ids
    sampling = Sampling(
        max_tokens=model.max_model_len,
        logprobs=request.logprobs,
        stop_token_ids=eos_token_ids.union(request.stop_token_ids),
        **settings,
    )
    sampling.check_vocabulary(model.vocab_size)
    return sampling


def _max_tokens(
    request: GenerationRequest, min_tokens: int, prompt_tokens: int, limit: Limit
) -> int:
    room = limit.tokens - prompt_tokens
    if request.max_tokens is None:
        return min(room, max(request.default_max_tokens or room, min_tokens))
    if request.max_tokens > room:
        field = request.names.max_tokens
        raise InvalidRequestError(
            f"{field} must be at most {room}, not {request.max_tokens}: "
            f"the prompt has {prompt_tokens} tokens and {limit}",
            field,
        )
    return request.max_tokens
