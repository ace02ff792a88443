"""Hosts in network namespaces, joined by a switch that delays and drops their packets.

The switch is ours because not every kernel has netem. Use it within a namespace of your own.
"""

import collections
import fcntl
import os
import select
import socket
import struct
import subprocess
import threading
import time

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Network:
    def __init__(self):
        self.delay_s = 0.0
        self.cuts = set()
        """Pairs of hosts, as frozensets, between which nothing gets through."""
        self._devices = {}
        self._holders = []
        self.own_host = self._attach([], os.getpid())
        threading.Thread(target=self._switch, daemon=True).start()

    def add_host(self):
        """Returns its address, and the prefix of a command that runs there."""
        # cat keeps the namespace open, and ends with this process.
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holder.stdout.readline()
        self._holders.append(holder)
        prefix = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        return self._attach(prefix, holder.pid), prefix

    def isolate(self, host):
        self.cuts = {frozenset([host, other]) for other in self._devices}

    def _attach(self, prefix, pid):
        number = len(self._devices) + 1
        name, host = f"wire{number}", f"192.0.2.{number}"
        device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
        subprocess.run(["ip", "link", "set", name, "netns", str(pid)], check=True)
        script = f"addr add {host}/24 dev {name}\nlink set {name} mtu 9000 up\nlink set lo up\n"
        subprocess.run([*prefix, "ip", "-batch", "-"], input=script, text=True, check=True)
        self._devices[host] = device
        return host

    def _switch(self):
        on_the_way = collections.deque()
        while True:
            wait_s = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else 0.05
            for device in select.select(list(self._devices.values()), [], [], wait_s)[0]:
                packet = os.read(device, 65536)
                source, target = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
                routable = packet[0] >> 4 == 4 and target in self._devices
                if routable and frozenset([source, target]) not in self.cuts:
                    on_the_way.append((time.monotonic() + self.delay_s, target, packet))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                _, target, packet = on_the_way.popleft()
                os.write(self._devices[target], packet)
