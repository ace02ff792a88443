"""Starts servers as forks of a process that has imported kvferry, which is most of a start's time.

Forks share the hash seed, and whatever a library has read from the environment at import.
"""

import atexit
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

_SET_BY_MAIN = {"GRPC_ENABLE_FORK_SUPPORT": "0", "OPENBLAS_NUM_THREADS": "1"}
"""The `kvferry` command sets these before its imports."""
_READ_LATER = ("KVFERRY_", "PYTEST_", "TORCH", "UCX_", "FI_", "GLOO_", "NCCL_", "MASTER_", "NEURON")
"""None of those imports reads a variable whose name begins so."""

_environment = {}


def allow():
    """Tests call this. Benchmarks do not, as they measure a server's start and its memory."""
    _environment.update(os.environ)
    multiprocessing.set_forkserver_preload(["tests.support.warm_start"])


def can_fork(env):
    """Says no if a test has changed or added a variable that the imports might have read."""
    changes = _environment.items() ^ (os.environ | env).items()
    return all(name.startswith(_READ_LATER) for name, _ in changes)


class Fork:
    """Runs `python -m MODULE ...`, and has as much of `subprocess.Popen` as tests use."""

    def __init__(self, command, stdout_path, stderr_path, env, cwd):
        self.args, arguments = command, command[2:]
        with mock.patch.dict(os.environ, _SET_BY_MAIN):
            forkserver.ensure_running()
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_become, args=(arguments, stdout_path, stderr_path, env, cwd)
        )
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def run(command, env, timeout_s):
    """Like `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        fork = Fork(command, *outputs, env, Path.cwd())
        try:
            status = fork.wait(timeout_s)
        finally:
            fork.kill()
        return subprocess.CompletedProcess(command, status, *map(Path.read_text, outputs))


def _become(arguments, stdout_path, stderr_path, env, cwd):
    for path, stream in ((stdout_path, sys.stdout), (stderr_path, sys.stderr)):
        with path.open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = arguments
    try:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.
