"""Turns a prompt into token ids that the model can continue."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from kvferry_common.errors import InvalidRequestError
from kvferry_common.sampling import check_token_ids
from kvferry_frontend.request import Chat, Prompt
from kvferry_frontend.served_model import ServedModel

_INLINE_CHARS = 1000
"""Up to here, tokenizing costs about as much as a hop to another thread."""

_CHARS_PER_MESSAGE = 50
"""Roughly what a template adds, so that many empty messages also count as long."""


class Limit(NamedTuple):
    """The most tokens that a prompt and its answer may have together."""

    tokens: int
    cause: str

    def __str__(self) -> str:
        return f"{self.cause} holds {self.tokens} tokens"


async def encode_prompt(
    model: ServedModel, prompt: Prompt, field: str, limit: Limit
) -> Sequence[int]:
    """Leaves room for at least one token of answer, or raises InvalidRequestError."""
    if not (prompt.messages if isinstance(prompt, Chat) else prompt):
        raise InvalidRequestError(f"{field} must not be empty", field)
    ids: Sequence[int]
    if not isinstance(prompt, str | Chat):
        ids = prompt
    elif _approximate_chars(prompt) <= _INLINE_CHARS:
        ids = _tokenize(model, prompt, field, limit)
    else:
        ids = await asyncio.to_thread(_tokenize, model, prompt, field, limit)
    if not ids:
        raise InvalidRequestError(f"{field} must have at least 1 token", field)
    if len(ids) >= limit.tokens:
        raise _too_long(field, f"{len(ids)} tokens", limit)
    check_token_ids(field, (min(ids), max(ids)), model.vocab_size)
    return ids


def _approximate_chars(prompt: str | Chat) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(len(message.content) + _CHARS_PER_MESSAGE for message in prompt.messages)


def _tokenize(model: ServedModel, prompt: str | Chat, field: str, limit: Limit) -> list[int]:
    if isinstance(prompt, str):
        text = prompt
    elif model.chat_template:
        text = model.chat_template.render(prompt.messages)
    else:
        raise InvalidRequestError(
            f"{field} cannot be used: {model.name} has no chat template, so send plain text", field
        )
    # Tokenizing takes far more memory than the text does, so a hopeless prompt is not tried.
    if len(text) > limit.tokens * model.longest_token_chars:
        raise _too_long(field, f"{len(text)} characters", limit)
    # A template writes its own special tokens. Only the batch calls release the GIL.
    [encoding] = model.tokenizer.encode_batch_fast(
        [text], add_special_tokens=isinstance(prompt, str)
    )
    ids: list[int] = encoding.ids
    return ids


def _too_long(field: str, size: str, limit: Limit) -> InvalidRequestError:
    return InvalidRequestError(f"{field} has {size}, but {limit}, the answer included", field)
