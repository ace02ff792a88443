"""Reads a JSONL trace in Mooncake's format."""

import json
import math
from pathlib import Path
from typing import Any

from kvferry_cli.bench.errors import BenchError
from kvferry_cli.bench.prompts import Segment
from kvferry_cli.bench.workloads import Arrival, Workload

_BLOCK_TOKENS = 512
_MAX_TOKENS = 10_000_000
_MAX_TIMESTAMP_MS = 10**14


def read_trace(path: Path) -> Workload:
    """The earliest request starts the run, so timestamps may count from any origin."""
    arrivals = []
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(_read_text(path).split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # Joined files have a mark on any line.
            try:
                arrivals.append(_parse(line, number))
            except ValueError as error:
                raise BenchError(f"{path}, line {number}: {error}") from error
    if not arrivals:
        raise BenchError(f"{path} holds no requests")
    arrivals.sort(key=lambda arrival: arrival.at_s)
    origin_s = arrivals[0].at_s
    return Workload(arrivals=tuple(a._replace(at_s=a.at_s - origin_s) for a in arrivals))


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    # The fields that are read are ASCII, so a stray byte elsewhere does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(line: str, number: int) -> Arrival:
    try:
        entry = json.loads(line, parse_float=_parse_float)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON ({error.msg}, column {error.colno}); write one object on each line"
        ) from error
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    if not isinstance(entry, dict):
        raise ValueError("not a JSON object; write one object on each line")
    at_s = _number(entry, "timestamp", 0, _MAX_TIMESTAMP_MS) / 1000
    prompt = _segments(entry.get("hash_ids"), _count(entry, "input_length"), number)
    return Arrival(at_s, prompt, _count(entry, "output_length"))


def _parse_float(text: str) -> float:
    """Data frames write 3 as 3.0."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _number(entry: dict[str, Any], name: str, least: int, most: int) -> float:
    if name not in entry:
        raise ValueError(f"{name} is missing; a line needs timestamp, input_length, output_length")
    value = entry[name]
    if type(value) not in (int, float) or not least <= value <= most:
        raise ValueError(
            f"{name} must be a number from {least} to {most:,}, not {json.dumps(value):.40}"
        )
    return float(value)


def _count(entry: dict[str, Any], name: str) -> int:
    value = _number(entry, name, 1, _MAX_TOKENS)
    if value % 1:
        raise ValueError(f"{name} must be a whole number, not {value}")
    return int(value)


def _segments(hash_ids: object, length: int, number: int) -> tuple[Segment, ...]:
    """One segment for each block that has an id, and one for the rest."""
    if hash_ids is None:
        hash_ids = []
    if not isinstance(hash_ids, list) or any(type(name) not in (int, str) for name in hash_ids):
        raise ValueError("hash_ids must be a list of integers or strings")
    if len(hash_ids) > math.ceil(length / _BLOCK_TOKENS):
        raise ValueError(
            f"{len(hash_ids)} hash_ids are too many for {length} tokens: "
            f"each stands for {_BLOCK_TOKENS}"
        )
    segments = [
        Segment(f"block {name}", min(_BLOCK_TOKENS, length - index * _BLOCK_TOKENS))
        for index, name in enumerate(hash_ids)
    ]
    if (rest := length - len(hash_ids) * _BLOCK_TOKENS) > 0:
        segments.append(Segment(f"line {number}", rest))
    return tuple(segments)
