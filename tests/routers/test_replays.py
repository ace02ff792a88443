"""The requests that each router makes of its workers, replayed against real ones.

A field whose value is ... is left out.
"""

import base64

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.routers.exchange import CHAT, COMPLETIONS, kv_moves, new_body, post, texts

pytestmark = pytest.mark.extended

ONE_TOKEN = {"max_tokens": 1, "stream": False, "stream_options": ...}
REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}
REMOTE_DECODE |= dict.fromkeys(f"remote_{n}" for n in ("engine_id", "block_ids", "host", "port"))
SHARED_ID = {"x-request-id": "the same for every request"}


def production_stack(prefill, path, body):
    """It leaves min_tokens above the new maximum."""
    limits = {"max_completion_tokens": 1} if "max_completion_tokens" in body else {}
    first = {**body, **ONE_TOKEN, **limits, "kv_transfer_params": REMOTE_DECODE}
    params = post(prefill.url, path, first, SHARED_ID).json()["kv_transfer_params"]
    return {**body, "kv_transfer_params": {**params, "remote_host": "rewritten.invalid"}}


def aibrix_shfs(prefill, path, body):
    first = {**body, **ONE_TOKEN, "max_completion_tokens": 1, "min_tokens": ...}
    answer = post(prefill.url, path, {**first, "kv_transfer_params": REMOTE_DECODE}, SHARED_ID)
    params = {**answer.json()["kv_transfer_params"], "remote_host": "rewritten.invalid"}
    return {**body, "kv_transfer_params": params}


def aibrix_nixl(prefill, path, body):
    """Nothing marks the first request, and the second holds its whole answer."""
    first = {**body, **ONE_TOKEN, "max_completion_tokens": 1, "min_tokens": ...}
    return {**body, "disagg_prefill_resp": post(prefill.url, path, first, SHARED_ID).json()}


def llm_d(prefill, path, body):
    first = {**body, **ONE_TOKEN, "max_completion_tokens": 1, "kv_transfer_params": REMOTE_DECODE}
    answer = post(prefill.url, path, first, SHARED_ID).json()
    return {**body, "kv_transfer_params": answer["kv_transfer_params"]}


@pytest.mark.parametrize("router", [production_stack, aibrix_shfs, aibrix_nixl, llm_d])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"min_tokens": 5}),
        (COMPLETIONS, {"n": 3, "stream": True}),
        (CHAT, {"stream": True, "stream_options": {"include_usage": True}}),
        (CHAT, {"max_tokens": ..., "max_completion_tokens": 6}),
    ],
    ids=["min_tokens", "n", "stream", "max_completion_tokens"],
)
def test_kv_moves_and_the_text_is_that_of_one_worker(pair, solo, router, path, fields):
    (prefill, decode), body = pair, new_body(path, **fields)
    with kv_moves(decode, fields.get("n", 1)):
        answer = post(decode.url, path, router(prefill, path, body), SHARED_ID)
    assert texts(answer) == texts(post(solo.url, path, body))


def test_each_prompt_of_a_list_has_a_ticket(pair, solo):
    prefill, decode = pair
    body = new_body(COMPLETIONS, prompt=[new_body(COMPLETIONS)["prompt"] for _ in range(3)])
    with kv_moves(decode, 3):
        answer = post(decode.url, COMPLETIONS, llm_d(prefill, COMPLETIONS, body))
    assert texts(answer) == texts(post(solo.url, COMPLETIONS, body))


def test_the_prefill_worker_reports_its_own_cache_hits(pair):
    first = new_body(COMPLETIONS, max_tokens=1, kv_transfer_params=REMOTE_DECODE)
    usages = [post(pair[0].url, COMPLETIONS, first).json()["usage"] for _ in range(2)]
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert cached == [0, (usages[0]["prompt_tokens"] - 1) // 16 * 16]


def test_an_unclaimed_ticket_frees_its_blocks_and_is_then_stale(pair, solo):
    (prefill, decode), body = pair, new_body(COMPLETIONS)
    prefill.wait_until_clean()
    second = llm_d(prefill, COMPLETIONS, body)
    assert prefill["pinned_blocks"]
    prefill.wait_until_clean()
    assert_computed_locally(decode, second, solo)


def test_a_claimed_ticket_does_not_wait_for_its_lease_to_end(shared_cluster, pair):
    patient, decode = shared_cluster.worker("prefill", "--lease-seconds=1000"), pair[1]
    with kv_moves(decode):
        post(decode.url, COMPLETIONS, llm_d(patient, COMPLETIONS, new_body(COMPLETIONS)))
    patient.wait_until_clean()


@pytest.mark.parametrize(
    "params",
    [
        None,
        {"do_remote_prefill": True, "remote_block_ids": [[1]], "remote_engine_id": "a vLLM"},
        {"kvferry_tickets": [base64.b64encode(b"made up").decode()]},
    ],
    ids=["missing", "foreign", "made up"],
)
def test_without_a_good_ticket_the_decoder_prefills(pair, solo, params):
    assert_computed_locally(pair[1], new_body(COMPLETIONS, kv_transfer_params=params), solo)


@pytest.mark.parametrize("change", [{"prompt": "Another. " * 30}, {"cache_salt": "another tenant"}])
def test_a_ticket_is_only_for_its_own_prompt_and_tenant(pair, solo, change):
    second = llm_d(pair[0], COMPLETIONS, new_body(COMPLETIONS))
    assert_computed_locally(pair[1], second | change, solo)


def test_tickets_that_anyone_could_make_are_not_exchanged(shared_cluster, pair, solo):
    trusting = shared_cluster.worker("prefill", "--allow-unauthenticated")
    first = new_body(COMPLETIONS, max_tokens=1, kv_transfer_params=REMOTE_DECODE)
    assert "kv_transfer_params" not in post(trusting.url, COMPLETIONS, first).json()
    assert_computed_locally(trusting, llm_d(pair[0], COMPLETIONS, new_body(COMPLETIONS)), solo)
    assert trusting["failed_fetches"] == 0
    assert "until workers have a cluster secret" in trusting.log


def assert_computed_locally(decode, body, solo):
    received, computed = decode["kv_bytes_received"], decode["prefill_tokens"]
    answer = post(decode.url, COMPLETIONS, body)
    assert texts(answer) == texts(post(solo.url, COMPLETIONS, {**body, "kv_transfer_params": ...}))
    assert decode["kv_bytes_received"] == received
    assert decode["prefill_tokens"] - computed == answer.json()["usage"]["prompt_tokens"]


def test_routers_find_vllms_metrics(pair):
    prefill, decode = pair

    def scrape(worker):
        families = text_string_to_metric_families(worker.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {each.name[5:]: each for each in samples if each.name.startswith("vllm:")}

    body, before = new_body(COMPLETIONS), scrape(decode)
    second = llm_d(prefill, COMPLETIONS, body)
    lending = scrape(prefill)
    usage = post(decode.url, COMPLETIONS, second).json()["usage"]
    after = scrape(decode)

    def rise(name):
        return after[name].value - (before[name].value if name in before else 0)

    assert 0 < lending["kv_cache_usage_perc"].value == lending["gpu_cache_usage_perc"].value < 1
    assert lending["cache_config_info"].labels["block_size"] == "16"
    assert after["num_requests_running"].value == after["num_requests_waiting"].value == 0
    assert rise("generation_tokens_total") == 9
    assert rise("prompt_tokens_total") == usage["prompt_tokens"]
    assert rise("gpu_prefix_cache_queries_total") == usage["prompt_tokens"]
    assert rise("prefix_cache_hits_total") == usage["prompt_tokens"] - 1
    assert (
        rise("time_to_first_token_seconds_count") == rise("e2e_request_latency_seconds_count") == 1
    )
    assert after["avg_generation_throughput_toks_per_s"].value > 0
    assert 0 < after["gpu_prefix_cache_hit_rate"].value < 1
