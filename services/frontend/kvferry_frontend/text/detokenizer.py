"""Turns a stream of tokens into a stream of whole characters."""

import codecs

from kvferry_frontend.text.vocabulary import Vocabulary


class Detokenizer:
    """Holds back an unfinished character only; bytes that cannot become one yield U+FFFD."""

    def __init__(self, vocabulary: Vocabulary, hidden_ids: frozenset[int]) -> None:
        self._hidden_ids = hidden_ids
        self._vocabulary = vocabulary
        self._unfinished = b""

    def push(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        data = self._unfinished + self._vocabulary.piece(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
