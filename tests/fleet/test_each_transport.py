"""SmolLM2 over each transport, and what a decoder does when its source is lost in mid-transfer."""

import sys
from typing import NamedTuple

import pytest

from tests.support.cluster import Cluster, Server, Worker, until, wait_for_ready
from tests.support.fabrics import IN_NAMESPACE, KINDS, Kind, pass_on_libfabric
from tests.support.models import smollm2_folder
from tests.support.ports import unused_port
from tests.support.traffic import Stream, new_request

pytestmark = pytest.mark.extended

BLOCK_BYTES = 368_640
FLAGS = ["--kv-blocks=64", "--drain-seconds=0"]
COORDINATOR_FLAGS = ["--disaggregate=always", "--no-elastic"]


class Fleet(NamedTuple):
    kind: Kind
    prefill: Worker
    decode: Worker
    coordinator: Server


def start_fleet(cluster, kind, *prefill_flags, decode_prefix=()):
    prefill = cluster.worker("prefill", *FLAGS, *kind.flags, *prefill_flags)
    decode = cluster.worker("decode", *FLAGS, *kind.flags, prefix=decode_prefix)
    return Fleet(kind, prefill, decode, cluster.coordinator([prefill, decode], *COORDINATOR_FLAGS))


@pytest.fixture
def cluster(tmp_path):
    with Cluster(smollm2_folder(), tmp_path) as cluster:
        yield cluster


def colocated(request, worker):
    """The salt keeps it from using any KV that has travelled."""
    alone = request._replace(options={**request.options, "cache_salt": "colocated"})
    return alone.answer(worker)


def assert_hands_over(fleet):
    decode, request = fleet.decode, new_request(40, 4)
    before = decode.workers()[0]
    answer = request.answer(fleet.coordinator)
    assert decode["kv_bytes_received"] - before["kv_bytes_received"] == 3 * BLOCK_BYTES
    assert decode["prefill_tokens"] == before["prefill_tokens"]
    assert f'transport="{fleet.kind.name}"' in decode.get("/metrics")[1]
    assert answer == colocated(request, decode)


def hold_a_transfer(fleet):
    """Returns a stream whose KV the decoder is about to read, and one that is merely running."""
    fleet.decode.inject(transfer="late", step_s=0.5)
    bystander = Stream(fleet.decode, new_request(4, 12)).wait_for(1)
    stream = Stream(fleet.coordinator, new_request(20, 4)).wait_for(1)
    let_steps_pass(bystander)
    return stream, bystander


def let_steps_pass(bystander):
    bystander.wait_for(len(bystander.received) + 2)


def assert_right(streams, worker):
    worker.inject(step_s=0)
    for stream in streams:
        assert stream.result() == colocated(stream.request, worker)


@pytest.mark.parametrize("kind", [each for each in KINDS if each.id != "curve"])
def test_output_is_the_same_while_the_source_freezes_and_dies(cluster, kind):
    ports = [f"--grpc-port={unused_port()}", f"--kv-port={unused_port()}"]
    fleet = start_fleet(cluster, kind.require(), *ports)
    _, prefill, decode, coordinator = fleet
    assert_hands_over(fleet)

    streams = hold_a_transfer(fleet)
    prefill.freeze()
    decode.inject(transfer=None)
    assert_right(streams, decode)
    if kind.name == "nixl":
        until(lambda: decode["quarantined_blocks"] == decode["pinned_blocks"] == 2)
    assert decode["kv_bytes_received"] == 3 * BLOCK_BYTES, "the transfer was not interrupted"
    prefill.thaw()
    decode.wait_until_clean()
    assert decode["quarantined_blocks"] == 0
    wait_for_ready(coordinator, 2)
    until(lambda: not any(each["avoided_sources"] for each in coordinator.workers()))
    assert_hands_over(fleet)

    streams = hold_a_transfer(fleet)
    prefill.freeze()  # So that the read is posted, and still open at the death.
    decode.inject(transfer=None)
    let_steps_pass(streams[1])
    prefill.kill()
    assert_right(streams, decode)
    assert decode["kv_bytes_received"] == 6 * BLOCK_BYTES, "the transfer was not interrupted"
    decode.wait_until_clean()

    assert decode["state"] == "ready"

    if kind.name == "nixl":  # Only NIXL remembers a peer that has gone.
        restarted = cluster.worker("prefill", *FLAGS, *kind.flags, *ports)
        assert restarted.address == prefill.address
        until(lambda: restarted.process.pid in [each["pid"] for each in coordinator.workers()])
        wait_for_ready(coordinator, 2)
        assert_hands_over(fleet)


if IN_NAMESPACE:

    def test_a_decoder_that_is_stuck_over_libfabric_ends_its_streams_and_exits(cluster):
        deaf = [sys.executable, "-m", "tests.fleet.deaf_worker"]
        fleet = start_fleet(cluster, Kind("nixl"), decode_prefix=deaf)
        new_request(20, 2).answer(fleet.coordinator)
        streams = hold_a_transfer(fleet)
        fleet.prefill.kill()
        let_steps_pass(streams[1])
        fleet.decode.inject(transfer=None, hang_steps=True)

        until(lambda: fleet.decode["state"] == "draining")
        assert "the NIXL agent is stuck" in fleet.decode.log
        assert not streams[1].done
        fleet.decode.inject(hang_steps=False, step_s=0)
        answers = [stream.result() for stream in streams]
        assert fleet.decode.process.wait(60) == 1
        fresh = cluster.worker("decode", *FLAGS)
        assert answers == [stream.request.answer(fresh) for stream in streams]

else:

    def test_in_a_namespace(tmp_path):
        smollm2_folder()  # There is no network in there.
        pass_on_libfabric(tmp_path, __file__)
