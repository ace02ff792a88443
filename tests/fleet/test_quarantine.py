"""Reads that cannot be cancelled: NIXL's, from a source that is frozen while they are posted."""

import contextlib

import pytest

from tests.fleet.test_tickets import (
    FAILED,
    FETCHED,
    assert_outcome,
    decoding,
    new_sequence,
    prefilled,
)
from tests.support.cluster import until
from tests.support.fabrics import Kind
from tests.support.traffic import Stream, assert_undisturbed, new_request

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def pair(shared_cluster, solo):
    flags = Kind("nixl", "UCX").require().flags
    prefill = shared_cluster.worker("prefill", *flags)
    decode = shared_cluster.worker("decode", *flags, "--kv-blocks=40", "--watchdog-seconds=10")
    with prefilled(prefill, sequence := new_sequence(40)) as ticket:
        assert_outcome(decode, sequence, ticket, FETCHED, solo)
    return prefill, decode


@contextlib.contextmanager
def interrupted(prefill, decode, sequences):
    """Gives the Decode calls, whose fetches have failed, with the source still frozen."""
    with contextlib.ExitStack() as stack:
        tickets = [stack.enter_context(prefilled(prefill, each)) for each in sequences]
        decode.inject(transfer="late")
        pairs = zip(sequences, tickets, strict=True)
        calls = [stack.enter_context(decoding(decode, *each)) for each in pairs]
        until(lambda: decode["running"] == len(calls))
        new_request(4, 50).answer(decode)  # By its end, the ranges have long been announced.
        prefill.freeze()
        stack.callback(prefill.thaw)
        decode.inject(transfer=None)
        assert [next(call).fetch_ended.outcome for call in calls] == [FAILED] * len(calls)
        yield calls
    decode.wait_until_clean()
    assert decode["quarantined_blocks"] == 0


def tokens_of(call):
    return [token for response in call for token in response.tokens.tokens]


def undisturbed(solo, sequence):
    with decoding(solo, sequence) as call:
        return tokens_of(call)


def test_a_source_ties_up_a_quarter_of_the_pool_and_its_late_bytes_harm_nobody(pair, solo):
    prefill, decode = pair
    sequences = [new_sequence(160), new_sequence(200)]
    with interrupted(prefill, decode, sequences) as calls:
        assert list(map(tokens_of, calls)) == [undisturbed(solo, each) for each in sequences]
        until(lambda: decode["pinned_blocks"] == decode["quarantined_blocks"] == 10)
        assert decode.metric("kvferry_blocks_quarantined") == 10

        decode.inject(step_s=0.1)
        in_all_other_blocks = Stream(decode, new_request(400, 80)).wait_for(1)
        prefill.thaw()
        until(lambda: decode["quarantined_blocks"] == 0)
        decode.inject(step_s=0)
        assert_undisturbed([in_all_other_blocks], solo)


def test_work_that_needs_quarantined_blocks_waits_and_in_the_end_asks_for_a_restart(pair, solo):
    prefill, decode = pair
    sequence = new_sequence(500)
    with interrupted(prefill, decode, [sequence]) as (call,):
        until(lambda: decode.get("/live")[0] != 200)
        assert (decode["waiting"], decode["pinned_blocks"]) == (1, 10)
        prefill.thaw()
        assert tokens_of(call) == undisturbed(solo, sequence)
        assert decode.get("/live")[0] == 200
