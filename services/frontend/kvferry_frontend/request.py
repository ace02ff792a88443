"""What a client asks for, whichever protocol carried it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]


Prompt = str | Chat | Sequence[int]

MAX_MESSAGES = 10_000
"""Each protocol checks this before it translates them, which is what takes the time."""

SAMPLING_SETTINGS = frozenset(
    {
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "seed",
        "min_tokens",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
        "logit_bias",
    }
)
"""The fields that have one name and one meaning in HTTP, in gRPC and in `Sampling`."""


class FieldNames(NamedTuple):
    """What the client called the fields whose names vary, so that errors can name them."""

    prompt: str
    max_tokens: str = "max_tokens"


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    """Well typed, but not yet checked against the model or any limit."""

    model: str
    """Empty means the model that is served."""
    prompts: Sequence[Prompt]
    names: FieldNames
    settings: Mapping[str, Any]
    """Those of SAMPLING_SETTINGS that the client gave."""
    n: int = 1
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    """Applies without `max_tokens`, as far as it fits. None fills the context."""
    logprobs: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    lend: bool = False
    """Whether an outside router wants a ticket for each prompt's KV."""
    tickets: Sequence[bytes] = ()
    """What such a router brings: one for each prompt, or none."""
