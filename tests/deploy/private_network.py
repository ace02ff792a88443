"""A network of hosts with a name server, which nothing outside can reach or be reached from."""

import contextlib
import ctypes
import itertools
import os
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from tests.deploy.programs import run, unavailable

GATEWAY = "192.0.2.1"
_CLONE_NEWNET = 0x40000000
_TYPE_A = 1


@contextlib.contextmanager
def private_network():
    """Moves this thread there, and so the threads and processes that it starts."""
    libc = ctypes.CDLL(None)
    if sys.platform != "linux":
        unavailable("this needs Linux")
    with Path("/proc/thread-self/ns/net").open() as home:
        if libc.unshare(_CLONE_NEWNET):
            unavailable("this needs root, for network namespaces")
        try:
            with contextlib.closing(Network()) as network:
                yield network
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


class Network:
    def __init__(self):
        self.resolve = lambda name: []
        self._numbers = itertools.count(2)
        self._holders = []
        _configure([], "link add name hub type bridge", *_bring_up("hub", GATEWAY))
        self._names = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._names.bind((GATEWAY, 53))
        self._name_server = threading.Thread(target=self._answer_queries, daemon=True)
        self._name_server.start()

    def add_host(self):
        """Returns its address, and the prefix of a command that runs there."""
        # cat keeps the namespace open, and ends with this process.
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holder.stdout.readline()
        self._holders.append(holder)
        number = next(self._numbers)
        address, prefix = f"192.0.2.{number}", ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        cable = f"link add name port{number} type veth peer name eth0 netns {holder.pid}"
        _configure([], cable, f"link set port{number} master hub up")
        _configure(prefix, *_bring_up("eth0", address))
        return address, prefix

    def close(self):
        self._names.sendto(b"", (GATEWAY, 53))
        self._name_server.join()
        self._names.close()
        for holder in self._holders:
            holder.communicate()

    def _answer_queries(self):
        while (received := self._names.recvfrom(512))[0]:
            query, asker = received
            labels, at = [], 12
            while length := query[at]:
                labels.append(query[at + 1 : at + 1 + length].decode())
                at += 1 + length
            addresses = self.resolve(".".join(labels))
            flags = 0x8580 if addresses else 0x8583  # The second is "no such name".
            if int.from_bytes(query[at + 1 : at + 3]) != _TYPE_A:
                addresses = []
            reply = query[:2] + struct.pack("!5H", flags, 1, len(addresses), 0, 0)
            record = struct.pack("!3HIH", 0xC00C, _TYPE_A, 1, 0, 4)
            records = b"".join(record + socket.inet_aton(each) for each in addresses)
            self._names.sendto(reply + query[12 : at + 5] + records, asker)


def _bring_up(device, address):
    return f"addr add {address}/24 dev {device}", f"link set {device} up", "link set lo up"


def _configure(prefix, *lines):
    run(*prefix, "ip", "-batch", "-", stdin=os.linesep.join(lines))
