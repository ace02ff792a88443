"""Compares `serve --topology shared-device` with two processes, on the real model.

    python -m benchmarks.shared_device [REPEATS]

The two servers take turns under the mixed workload. Before that, each has answered one prompt, so
its workers' memory is then their weights and their code, with almost no KV.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.cluster import Cluster, until
from tests.support.models import smollm2_folder
from tests.support.traffic import new_request

MIB = 1 << 20


def measure(cluster, repeats):
    servers = {
        name: cluster.serve(f"--topology={name}", "--no-lend-cores", "--speculate=off")
        for name in ("separate", "shared-device")
    }
    weights = sum(path.stat().st_size for path in cluster.model.glob("*.safetensors"))
    print(f"The weights are {weights // MIB} MiB.")
    for name, server in servers.items():
        new_request(64, 4).answer(server)
        workers = [psutil.Process(each["pid"]) for each in server.workers()]
        private = [each.memory_full_info().uss // MIB for each in workers]
        print(f"{name}: its workers' private memory is {private} MiB")

    targets = [f"{name}={server.url}" for name, server in servers.items()]
    bench = [sys.executable, "-m", "kvferry_cli", "bench", *targets, "--workload=mixed"]
    sys.stdout.flush()
    subprocess.run([*bench, f"--repeat={repeats}"], check=True)

    for name, server in servers.items():
        until(lambda server=server: not any(each["running"] for each in server.workers()))
        moved = sum(each["kv_bytes_received"] for each in server.workers())
        print(f"{name}: {moved:,} bytes of KV moved")


if __name__ == "__main__":
    # All workers of both servers would map one file of weights, which is private to none of them.
    os.environ["KVFERRY_WEIGHTS_CACHE_GIB"] = "0"
    with tempfile.TemporaryDirectory() as folder, Cluster(smollm2_folder(), Path(folder)) as fleet:
        measure(fleet, int(sys.argv[1]) if sys.argv[1:] else 5)
