"""A GGUF model in a fleet."""

import json

import openai
import pytest

from tests.support.cluster import Cluster, run_kvferry, until
from tests.support.gguf_files import convert
from tests.support.in_process import Fleet, in_virtual_time, request, undisturbed

CHAT = {"messages": [{"role": "user", "content": "Say something."}], "temperature": 0}


@in_virtual_time
async def test_a_stream_is_the_same_split_moved_and_through_a_crash(tiny_model, tmp_path):
    path, asked = convert(tiny_model, tmp_path / "tiny.gguf", "Q8_0"), request(300, 120, logprobs=2)
    [expected] = await undisturbed(path, asked)
    async with Fleet(path) as fleet:
        prefiller, first = await fleet.add("prefill"), await fleet.add("decode")
        stream = fleet.stream(asked)
        await stream.gain(20)
        second = await fleet.add("decode")
        first.start_draining()
        await first.drained()
        await stream.gain(20)
        statuses = [each.own_status() for each in (prefiller, first, second)]
        assert [each.prefill_tokens for each in statuses] == [300, 0, 0]
        assert all(each.kv_bytes_received for each in statuses[1:])
        third = await fleet.add("decode")
        fleet.kill(second)
        assert await stream == expected
        assert third.own_status().generated_tokens > 0


@pytest.mark.extended
def test_a_split_file_chats_and_follows_a_grammar_across_two_workers(tiny_model, tmp_path):
    path = convert(tiny_model, tmp_path / "tiny.gguf", "Q8_0", tensors_per_part=8)
    with Cluster(path, tmp_path) as cluster:
        server = cluster.serve("--disaggregate=always", "--threads=1", "--kv-blocks=64")
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            schema = {"name": "word", "schema": {"enum": ["left", "right"]}}
            answer = client.chat.completions.create(
                model=str(path),
                max_tokens=40,
                response_format={"type": "json_schema", "json_schema": schema},
                **CHAT,
            )
        assert json.loads(answer.choices[0].message.content) in ("left", "right")
        assert answer.choices[0].finish_reason == "stop"
        # The coordinator knows a worker's counts only from its next report.
        _, decode = until(lambda: (found := server.workers())[1]["generated_tokens"] and found)
        assert decode["kv_bytes_received"] > 0
        assert decode["prefill_tokens"] == decode["failed_fetches"] == 0


@pytest.mark.extended
def test_another_tokenizer_reaches_every_process(tiny_model, tmp_path):
    path = convert(tiny_model, tmp_path / "tiny.gguf", "F16", keys={"tokenizer.ggml.pre": "novel"})
    refused = run_kvferry("prepare", path)
    assert refused.returncode == 1
    assert "pass --tokenizer" in refused.stderr.splitlines()[-1]
    with Cluster(path, tmp_path) as cluster:
        server = cluster.serve(f"--tokenizer={tiny_model}", "--prefill=0", "--threads=1")
        assert server.client.generate("Hello", max_tokens=3, ignore_eos=True).choices[0].token_ids
