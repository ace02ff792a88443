"""What shared memory adds to the contract: it has no name, and ends with its process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvferry_transport.base import Span
from kvferry_transport.region import Region
from tests.support.fabrics import Kind
from tests.transport.peer import REGION_SIZES, content
from tests.transport.waiting import PATIENCE_S, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shm needs Linux")

EVERYTHING = [Span(0, 0, 0, REGION_SIZES[0])]


@pytest.fixture(scope="module")
def kind():
    return Kind("shm")


def segments_mapped_by(pid):
    """The device and inode of each KV segment."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {tuple(line.split()[3:5]) for line in lines if "kvferry-kv" in line}


def own_namespaces(flag, setup):
    """A prefix that starts a command in new namespaces, where the system allows that."""
    prefix = ["unshare", "--map-root-user", flag, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.call([*prefix, "true"], stderr=subprocess.DEVNULL):
        pytest.skip("this system does not let a test make namespaces")
    return prefix


def test_no_segment_or_socket_outlives_a_killed_process(transport, start_peer):
    doomed = start_peer()
    transport.read(doomed.endpoint, EVERYTHING, PATIENCE_S).result()
    segments = segments_mapped_by(doomed.pid)
    assert len(segments) == len(REGION_SIZES)
    assert segments <= segments_mapped_by("self")

    doomed.kill()
    # A segment has no name, so the reader's mapping is all that could keep it alive.
    assert eventually(lambda: not segments & segments_mapped_by("self"))
    assert not transport.reaches(doomed.endpoint)


def test_a_segment_has_no_name_in_any_file_system():
    region = Region(4096, shareable=True)
    assert os.fstat(region.fd).st_nlink == 0


def test_a_peer_that_holds_the_descriptor_can_neither_write_nor_shrink_a_segment():
    region = Region(4096, shareable=True)
    with pytest.raises(PermissionError):
        os.pwrite(region.fd, b"x", 0)
    with pytest.raises(PermissionError):
        os.ftruncate(region.fd, 0)


def test_a_tiny_dev_shm_does_no_harm(transport, memory, start_peer):
    cramped = start_peer(prefix=own_namespaces("--mount", "mount -t tmpfs -o size=4k x /dev/shm"))
    transport.read(cramped.endpoint, EVERYTHING, PATIENCE_S).result()
    assert bytes(memory) == content(cramped.seed)


def test_a_peer_in_another_network_namespace_is_not_reached(transport, start_peer):
    assert not transport.reaches(start_peer(prefix=own_namespaces("--net", "true")).endpoint)
