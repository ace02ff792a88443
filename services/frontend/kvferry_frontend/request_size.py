"""Bounds a request before it is parsed: that holds the GIL, and so stalls every stream."""

from kvferry_common.errors import InvalidRequestError

_MIN_BYTES = 4 << 20

_BYTES_PER_TOKEN = 32
"""Several times what a token takes as an id or as escaped JSON text."""


class RequestTooLargeError(InvalidRequestError):
    pass


def check_request_size(size_bytes: int, context_tokens: int) -> None:
    limit = max(_MIN_BYTES, context_tokens * _BYTES_PER_TOKEN)
    if size_bytes > limit:
        raise RequestTooLargeError(
            f"a request may have at most {limit} bytes, "
            f"as the context holds {context_tokens} tokens"
        )
