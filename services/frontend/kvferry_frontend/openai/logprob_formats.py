"""Writes logprobs in the three forms that answers have: a completion's, a chat's and a prompt's.

Wide logprobs are written lazily, since a whole vocabulary's at once would hold up the event loop.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from kvferry_common.generation.logprobs import (
    NARROW_BYTES,
    alternatives_in,
    chosen_logprob,
    rank_of,
    unpack_logprobs,
)
from kvferry_common.generation.tokens import Logprobs
from kvferry_frontend.http.json_pieces import Encoded, json_pieces, long_object
from kvferry_frontend.openai.bodies import Body
from kvferry_frontend.text.vocabulary import Vocabulary

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class LogprobFormats:
    """Names tokens and lists their alternatives as one request has asked."""

    def __init__(self, vocabulary: Vocabulary, body: Body) -> None:
        self._vocabulary = vocabulary
        self.label = _id_label if body.return_tokens_as_token_ids else vocabulary.label
        self._lists_alternatives = bool(body.logprob_token_ids)
        self._prompt_alternatives = _unless_all(body.prompt_logprobs)

    def completion_columns(
        self,
        ids: Sequence[int],
        logprobs: Callable[[], Iterable[Logprobs]],
        offsets: Iterable[int],
        alternatives: int | None = None,
    ) -> Json:
        most = itertools.repeat(_unless_all(alternatives))
        return {
            "tokens": map(self.label, ids),
            "token_logprobs": map(_finite, map(chosen_logprob, logprobs())),
            "top_logprobs": map(self._top, ids, logprobs(), most),
            "text_offset": iter(offsets),
        }

    def chat_entry(self, token_id: int, logprobs: Logprobs) -> Json | Encoded:
        if len(logprobs) > NARROW_BYTES:
            entry = self._with_bytes(token_id, chosen_logprob(logprobs))
            entry["top_logprobs"] = itertools.starmap(self._with_bytes, alternatives_in(logprobs))
            return Encoded(json_pieces(entry))
        chosen, top = unpack_logprobs(logprobs)
        if self._lists_alternatives:  # Only then does vLLM put the chosen token among them.
            top = list(dict([(token_id, chosen), *top]).items())
        others = [self._with_bytes(*other) for other in top]
        return {**self._with_bytes(token_id, chosen), "top_logprobs": others}

    def prompt_entry(self, token_id: int, logprobs: Logprobs) -> dict[int, Json] | Encoded:
        members = self._ranked(token_id, logprobs)
        return long_object(members) if len(logprobs) > NARROW_BYTES else dict(members)

    def _top(self, token_id: int, logprobs: Logprobs, most: int | None) -> Json | Encoded:
        """The chosen token is always the first of them here, and wins over any that reads alike."""
        if len(logprobs) > NARROW_BYTES:
            return long_object(self._distinct(token_id, logprobs, most))
        label, (chosen, top) = self.label, unpack_logprobs(logprobs)
        own = token_id, chosen
        return {label(id_): _finite(value) for id_, value in (own, *top[:most], own)}

    def _distinct(
        self, token_id: int, logprobs: Logprobs, most: int | None
    ) -> Iterator[tuple[str, float]]:
        own, seen = (token_id, chosen_logprob(logprobs)), set()
        for id_, logprob in itertools.chain([own], alternatives_in(logprobs, most)):
            if (label := self.label(id_)) not in seen:
                seen.add(label)
                yield label, _finite(logprob)

    def _with_bytes(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self.label(token_id),
            "logprob": _finite(logprob),
            "bytes": list(self._vocabulary.piece(token_id)),
        }

    def _ranked(self, token_id: int, logprobs: Logprobs) -> Iterator[tuple[int, Json]]:
        """Workers rank only the alternatives, so a token that is not among them has no rank."""
        label, most = self._vocabulary.label, self._prompt_alternatives

        def member(id_: int, logprob: float, rank: int | None) -> tuple[int, Json]:
            return id_, {"logprob": _finite(logprob), "rank": rank, "decoded_token": label(id_)}

        yield member(token_id, chosen_logprob(logprobs), rank_of(token_id, logprobs, most))
        for rank, (id_, logprob) in enumerate(alternatives_in(logprobs, most), 1):
            if id_ != token_id:
                yield member(id_, logprob, rank)


def _unless_all(alternatives: int | None) -> int | None:
    return None if alternatives == -1 else alternatives


def _id_label(token_id: int) -> str:
    return f"token_id:{token_id}"


def _finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)
