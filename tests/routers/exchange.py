"""What the tests of routers share."""

import contextlib
import json
import uuid

import httpx

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def new_body(path, **fields):
    text = f"{uuid.uuid4()} is a name that no cache has seen, in a prompt of several blocks."
    prompt = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    return {**prompt, "max_tokens": 9, "seed": 7, "ignore_eos": True, **fields}


def post(url, path, body, headers=None):
    body = {name: value for name, value in body.items() if value is not ...}
    response = httpx.post(url + path, json=body, headers=headers, trust_env=False, timeout=60)
    assert response.status_code == 200, response.text
    return response


def texts(response):
    """By choice, from an answer that may have been streamed."""
    if response.text.startswith("{"):
        pieces = [response.json()]
    else:
        events = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        assert events.pop() == "[DONE]"
        pieces = map(json.loads, events)
    by_choice = {}
    for choice in (choice for piece in pieces for choice in piece["choices"]):
        message = choice.get("message") or choice.get("delta") or {}
        text = choice.get("text") or message.get("content") or ""
        by_choice[choice["index"]] = by_choice.get(choice["index"], "") + text
    assert all(by_choice.values())
    return by_choice


@contextlib.contextmanager
def kv_moves(decode, sequences=1):
    """A router drops the first token, so the decoder computes the prompt's last one again."""
    (before,) = decode.workers()
    yield
    (after,) = decode.workers()
    assert after["kv_bytes_received"] > before["kv_bytes_received"]
    assert after["failed_fetches"] == before["failed_fetches"]
    assert after["prefill_tokens"] - before["prefill_tokens"] == sequences
