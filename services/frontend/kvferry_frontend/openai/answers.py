"""OpenAI's response bodies, whole and in chunks."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from kvferry_common.generation.tokens import FinishReason
from kvferry_frontend.choice import Usage
from kvferry_frontend.delta import Delta, Echo
from kvferry_frontend.http.endpoint import Exchange
from kvferry_frontend.http.json_pieces import Encoded, further_items, json_pieces, to_json
from kvferry_frontend.openai.bodies import Body, ChatBody
from kvferry_frontend.openai.kv_transfer import write_params
from kvferry_frontend.openai.logprob_formats import Json, LogprobFormats
from kvferry_frontend.text.tool_parser import CallDelta
from kvferry_frontend.text.vocabulary import Detokenizer

WHOLE_END = "]}"
"""What follows the last choice of a whole answer."""

_PIECE_TOKENS = 512


class Answer(ABC):
    """Formats the deltas of one request."""

    _id_prefix: ClassVar[str]
    _whole_object: ClassVar[str]
    _chunk_object: ClassVar[str]

    def __init__(self, exchange: Exchange, body: Body) -> None:
        self._with_metrics = exchange.settings.request_metrics
        model, self._running = exchange.model, exchange.running
        self._vocabulary, self._eos_token_ids = model.vocabulary, model.eos_token_ids
        self._formats = LogprobFormats(model.vocabulary, body)
        self._with_token_ids = body.return_token_ids
        is_asked = body.logprobs is not None and body.logprobs is not False
        self._with_logprobs = is_asked or bool(body.logprob_token_ids)
        self._with_prompt_logprobs = body.prompt_logprobs is not None
        self._head = {
            "id": f"{self._id_prefix}-{exchange.request_id}",
            "object": self._chunk_object,
            "created": int(time.time()),
            "model": model.name,
        }
        # All but the choice is the same in every chunk, so it is serialized once.
        self._chunk_head = {**self._head, "usage": None} if body.include_usage else self._head
        self._chunk_start = to_json(self._chunk_head).removesuffix("}") + ',"choices":['

    def chunk(self, delta: Delta, usage: Usage | None) -> str:
        choice = self._choice(delta, self._chunk_text(delta))
        if usage:
            return to_json({**self._head, "choices": [choice], "usage": _usage(usage)})
        return f"{self._chunk_start}{to_json(choice)}]}}"

    def long_chunk(self, delta: Delta, usage: Usage | None) -> Iterator[str]:
        """Gives what `chunk` would, in pieces. A delta that comes with a prompt needs this."""
        choice, chunk = self._choice(delta, self._chunk_text(delta)), dict(self._chunk_head)
        for holder, members in ((choice, self._of_choice), (chunk, self._of_answer)):
            holder |= {name: value for name, value in members(delta).items() if value is not None}
        chunk["choices"] = [choice]
        return json_pieces(chunk | {"usage": _usage(usage)} if usage else chunk)

    def usage_chunk(self) -> str:
        chunk = {**self._head, "choices": [], "usage": self._final_usage()}
        if metrics := self._metrics(is_streamed=True):
            chunk["metrics"] = {name: value for name, value in metrics.items() if value is not None}
        return to_json(chunk)

    def whole_start(self, first: Delta) -> Iterator[str]:
        """What comes before the first choice of a whole answer."""
        rest = {**self._head, "object": self._whole_object, "usage": self._final_usage()}
        if any(tickets := self._running.tickets):
            rest["kv_transfer_params"] = write_params(tickets)
        if metrics := self._metrics(is_streamed=False):
            rest["metrics"] = metrics
        yield to_json(rest).removesuffix("}")
        for name, value in self._of_answer(first).items():
            yield f',"{name}":'
            yield from json_pieces(value)
        yield ',"choices":['

    def whole_choice(self, delta: Delta) -> Iterable[str]:
        # vLLM's clients read these members whether or not they asked for them.
        choice = self._choice(delta, self._whole_text(delta)) | self._of_choice(delta)
        choice.setdefault("token_ids", None)
        choice.setdefault("stop_reason", None)
        return json_pieces(choice) if delta.is_long else [to_json(choice)]

    def _choice(self, delta: Delta, text: Json) -> Json:
        choice = {
            "index": delta.choice,
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
            **text,
        }
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        if delta.finish_reason is FinishReason.STOP and (stop := self._stop(delta)) is not None:
            choice["stop_reason"] = stop
        return choice

    def _stop(self, delta: Delta) -> str | int | None:
        """The string or the token that has ended a choice, unless it is the model's own end."""
        if stop_string := self._running.choices[delta.choice].stop_string:
            return stop_string
        return next((id_ for id_ in delta.token_ids[-1:] if id_ not in self._eos_token_ids), None)

    def _final_usage(self) -> Json:
        usage = _usage(self._running.usage)
        if thought := sum(choice.reasoning_tokens for choice in self._running.choices):
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage

    def _metrics(self, *, is_streamed: bool) -> Json | None:
        """Gives vLLM's timings of a request, which describe a single choice."""
        running = self._running
        if not self._with_metrics or len(running.choices) > 1 or not running.timings:
            return None
        start, first, first_text, last = running.timings
        tokens = running.usage.completion_tokens
        text_ms = 1000 * (first_text - start) if is_streamed and first_text is not None else None
        return {
            "queue_time_ms": 1000 * start,
            "time_to_first_token_ms": 1000 * (first - start),
            "time_to_first_content_token_ms": text_ms,
            "generation_time_ms": 1000 * (last - first),
            "mean_itl_ms": 1000 * (last - first) / (tokens - 1) if tokens > 1 else None,
            "tokens_per_second": tokens / (last - start) if last > start else None,
        }

    def _of_choice(self, delta: Delta) -> Json:
        """What a choice tells of its prompt."""
        return {}

    def _of_answer(self, delta: Delta) -> Json:
        """What the answer as a whole tells of its prompt."""
        return {}

    def _prompt_members(self, echo: Echo | None) -> Json:
        ids = iter(echo.token_ids) if echo and self._with_token_ids else None
        scores = None
        if echo and self._with_prompt_logprobs:
            rest = itertools.islice(echo.token_ids, 1, None)
            entries = further_items(map(self._formats.prompt_entry, rest, echo.logprobs))
            # Nothing predicts the first token.
            scores = _joined_list([",null"], self._shared(echo, "prompt_logprobs", entries))
        return {"prompt_token_ids": ids, "prompt_logprobs": scores}

    def _shared(self, echo: Echo, part: str, pieces: Iterable[str]) -> Iterable[str]:
        """Encodes part of a prompt once, however many choices repeat it."""
        return self._running.outbox.shared(echo, part, pieces)

    @abstractmethod
    def _whole_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionAnswer(Answer):
    _id_prefix = "cmpl"
    _whole_object = _chunk_object = "text_completion"

    def __init__(self, exchange: Exchange, body: Body) -> None:
        super().__init__(exchange, body)
        self._echoed_alternatives = body.logprobs if body.echo else None

    def _whole_text(self, delta: Delta) -> Json:
        return {"text": delta.echo.text + delta.text if delta.echo else delta.text}

    _chunk_text = _whole_text

    def _of_choice(self, delta: Delta) -> Json:
        return self._prompt_members(delta.echo)

    def _logprobs(self, delta: Delta) -> Json:
        own = self._formats.completion_columns(delta.token_ids, delta.logprobs, delta.text_offsets)
        if not (echo := delta.echo) or self._echoed_alternatives is None:
            return own
        before, after = echo.left_out
        start, end = max(1, before), len(echo.token_ids) - after
        prompt = self._formats.completion_columns(
            echo.token_ids[start:end],
            lambda: itertools.islice(echo.logprobs, start - 1, max(start, end) - 1),
            echo.text_offsets[start:end],
            self._echoed_alternatives,
        )
        # Nothing predicts the first token.
        firsts = self._formats.label(echo.token_ids[0]), None, None, 0
        return {
            name: _joined_list(
                further_items([first] if before == 0 < end else []),
                self._shared(echo, name, further_items(prompt[name])),
                further_items(own[name]),
            )
            for name, first in zip(own, firsts, strict=True)
        }


class ChatAnswer(Answer):
    _id_prefix = "chatcmpl"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, body: Body) -> None:
        super().__init__(exchange, body)
        assert isinstance(body, ChatBody)
        self._with_reasoning = body.include_reasoning is not False
        self._with_prompt_text = body.return_prompt_text
        self._calls_functions = bool(body.functions)
        self._begun: set[int] = set()

    def _whole_text(self, delta: Delta) -> Json:
        message = {"role": "assistant", **self._message(delta), "refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message, "finish_reason": self._finish_reason(delta)}

    def _chunk_text(self, delta: Delta) -> Json:
        message = self._message(delta)
        if delta.choice not in self._begun:
            self._begun.add(delta.choice)
            message = {"role": "assistant", **message}
        if delta.finish_reason:
            return {"delta": message, "finish_reason": self._finish_reason(delta)}
        return {"delta": message}

    def _message(self, delta: Delta) -> Json:
        message: Json = {"content": delta.echo.text + delta.text if delta.echo else delta.text}
        if delta.reasoning and self._with_reasoning:  # Clients know it by either name.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["content"] = message["content"] or None
            if self._calls_functions:
                message["function_call"] = _function_call(delta.tool_calls)
            else:
                message["tool_calls"] = list(map(_call, delta.tool_calls))
        return message

    def _finish_reason(self, delta: Delta) -> str | None:
        has_called = self._calls_functions and delta.finish_reason is FinishReason.TOOL_CALLS
        return "function_call" if has_called else delta.finish_reason

    def _of_answer(self, delta: Delta) -> Json:
        echo = None if delta.choice else delta.echo
        text = Encoded(self._text_pieces(echo)) if echo and self._with_prompt_text else None
        return {**self._prompt_members(echo), "prompt_text": text}

    def _shared(self, echo: Echo, part: str, pieces: Iterable[str]) -> Iterable[str]:
        return pieces  # No choice repeats a chat's prompt.

    def _text_pieces(self, echo: Echo) -> Iterator[str]:
        detokenizer = Detokenizer(self._vocabulary, frozenset())
        yield '"'
        for start in range(0, len(echo.token_ids), _PIECE_TOKENS):
            text = "".join(map(detokenizer.push, echo.token_ids[start : start + _PIECE_TOKENS]))
            yield to_json(text)[1:-1]
        yield to_json(detokenizer.flush())[1:]

    def _logprobs(self, delta: Delta) -> Json:
        content = map(self._formats.chat_entry, delta.token_ids, delta.logprobs())
        return {"content": content, "refusal": None}


def _joined_list(*runs: Iterable[str]) -> Encoded:
    """Each run is what `further_items` gives."""

    def pieces() -> Iterator[str]:
        items = itertools.chain(*runs)
        yield "[" + next(items, "").removeprefix(",")
        yield from items
        yield "]"

    return Encoded(pieces())


def _function_call(pieces: Sequence[CallDelta]) -> Json:
    """The older form of a call. A grammar sees to it that an answer has only one."""
    arguments = "".join(piece.arguments for piece in pieces)
    return (
        {"name": pieces[0].name, "arguments": arguments}
        if pieces[0].id
        else {"arguments": arguments}
    )


def _call(call: CallDelta) -> Json:
    if not call.id:
        return {"index": call.position, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.position, "id": call.id, "type": "function", "function": function}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
