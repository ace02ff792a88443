import json

import pytest

from kvferry_cli.bench.errors import BenchError
from kvferry_cli.bench.prompts import Prompts
from kvferry_cli.bench.trace import read_trace
from tests.bench.prefixes import shared_length


def line(**fields):
    return json.dumps({"timestamp": 0, "input_length": 8, "output_length": 2} | fields)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "trace.jsonl").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace.jsonl").arrivals

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_requests_are_sorted_and_timed_from_the_earliest(read, encoding, newline):
    lines = [line(timestamp=9500, output_length=3.0, note="x"), " ", line(timestamp=8000), ""]
    arrivals = read(newline.join(lines), encoding)
    assert [(a.at_s, a.output_tokens) for a in arrivals] == [(0, 2), (1.5, 3)]


def test_equal_hash_ids_give_equal_blocks(read):
    shapes = [(1100, [1, 2, 3]), (600, [1, 2.0]), (1100, [1]), (1100, None)]
    arrivals = read("\n".join(line(input_length=n, hash_ids=ids) for n, ids in shapes))
    prompts = [Prompts("seed").build(arrival.prompt) for arrival in arrivals]
    assert [len(prompt) for prompt in prompts] == [1100, 600, 1100, 1100]
    assert [shared_length(prompts[0], other) for other in prompts[1:]] == [600, 512, 0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (line()[:-1], "not JSON"),
        ("[1]", "not a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"timestamp": 0}', "input_length is missing"),
        (line(timestamp=-1), "timestamp must be a number from 0"),
        (line(timestamp=float("nan")), "timestamp must be .* not NaN"),
        (line(input_length="8"), 'input_length must be .* not "8"'),
        (line(input_length=True), "input_length must be .* not true"),
        (line(output_length=0), "output_length must be a number from 1"),
        (line(output_length=1.5), "output_length must be a whole number"),
        (line(hash_ids=7), "hash_ids must be a list"),
        (line(hash_ids=[1, 2]), "2 hash_ids are too many for 8 tokens"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_line_is_named_with_its_cause(read, bad, message):
    with pytest.raises(BenchError, match=rf"trace\.jsonl, line 3: {message}"):
        read(f"{line()}\n\n{bad}\n")


def test_an_empty_trace_is_refused(read):
    with pytest.raises(BenchError, match="holds no requests"):
        read("\n")
