"""Real kvferry processes on free ports."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

import kvferry
from tests.support import fork_server

ROOT = Path(__file__).parents[2]
_PORTS = re.compile(r"gRPC on (?P<grpc>\S+), HTTP on (?P<http>\S+)")
_SERVE_PORTS = re.compile(r"OpenAI API at http://(?P<http>[^/]+)/v1, gRPC at (?P<grpc>\S+)\. ")
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(condition, timeout_s=60):
    """Returns the condition's first true value. The limit only ends a test that has hung."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, command, log_path, env=(), cwd=ROOT, *, forked=False):
        self.log_path = log_path
        self._pattern = _SERVE_PORTS if "serve" in command else _PORTS
        self._addresses = self._client = None
        command, env = list(map(str, command)), os.environ | dict(env)
        with log_path.open("w") as log:
            if forked:
                self.process = fork_server.Fork(command, log_path, log_path, env, cwd)
            else:
                self.process = subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log)

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def address(self):
        return self._started()["grpc"]

    @property
    def url(self):
        return f"http://{self._started()['http']}"

    @property
    def client(self):
        self._client = self._client or kvferry.Client(self.address)
        return self._client

    def connect(self, *others, **options):
        """Gives `client` those options, and other servers to go on with."""
        self._client = kvferry.Client([each.address for each in (self, *others)], **options)

    def get(self, path):
        try:
            with _HTTP.open(self.url + path, timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def workers(self):
        return json.loads(self.get("/status")[1])["workers"]

    def metric(self, name):
        lines = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics")[1], re.MULTILINE)
        return sum(map(float, lines))

    def signal(self, number):
        self.process.send_signal(number)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        if self._client:
            self._client.close()

    def _started(self):
        def announced():
            assert self.process.poll() is None, self.log
            return self._pattern.search(self.log)

        # The first start compiles the kernels.
        self._addresses = self._addresses or until(announced, timeout_s=240)
        return self._addresses


class Worker(Server):
    def __init__(self, command, log_path, faults, env, cwd, *, forked):
        self._faults_path = log_path.with_suffix(".json")
        self.faults = {}
        self.inject(**faults)
        env = {"FAULTS_FILE": str(self._faults_path), **dict(env)}
        super().__init__(command, log_path, env, cwd, forked=forked)

    def inject(self, **faults):
        self.faults.update(faults)
        draft = self._faults_path.with_suffix(".new")
        draft.write_text(json.dumps(self.faults))
        draft.replace(self._faults_path)

    def __getitem__(self, field):
        return self.workers()[0][field]

    def wait_until_clean(self):
        until(lambda: self["running"] == self["pinned_blocks"] == 0, timeout_s=20)


class Cluster:
    """Ends every process that it started, and fails if one logged a stack trace."""

    def __init__(self, model, folder, env=(), cwd=ROOT):
        self.model, self.folder = model, folder
        self._env, self._cwd = dict(env), cwd
        self.servers = []
        self.wrapper = []
        """A module that runs each server's own, which it is given as its first argument."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.close()
        for server in self.servers:
            crash = re.search("Traceback| ERROR (?!coordinator giving up)", server.log)
            assert not crash, server.log[crash.start() :][:4000]

    def worker(self, role, *flags, model=None, prefix=(), env=(), **faults):
        command = self._command(prefix, "tests.support.faulty_worker", role, model, "--threads=1")
        env, log_path = self._env | dict(env), self._log_path(role)
        forked = not prefix and self._may_fork(env)
        return self._add(
            Worker([*command, *flags], log_path, faults, env, self._cwd, forked=forked)
        )

    def coordinator(self, workers, *flags, names=(), ready=None, env=()):
        """Returns once `ready` workers are, which is all of them unless it is given."""
        names = [*names, *(worker.address for worker in workers)]
        command = self._command((), "kvferry_cli", "coordinator", None, *flags)
        command += [f"--worker={name}" for name in names]
        env, log_path = self._env | dict(env), self._log_path("coordinator")
        server = self._add(Server(command, log_path, env, self._cwd, forked=self._may_fork(env)))
        if count := len(workers) if ready is None else ready:
            wait_for_ready(server, count)
        return server

    def serve(self, *flags, env=()):
        command = self._command((), "kvferry_cli", "serve", None, *flags)
        return self._add(Server(command, self._log_path("serve"), self._env | dict(env), self._cwd))

    def _may_fork(self, env):
        return fork_server.can_fork(env) and not self.wrapper

    def _command(self, prefix, module, command, model, *flags):
        ports = ["--port=0", "--grpc-port=0"]
        python = [*prefix, sys.executable, "-m", *self.wrapper]
        return [*python, module, command, model or self.model, *ports, *flags]

    def _log_path(self, name):
        return self.folder / f"{len(self.servers)}-{name}.log"

    def _add(self, server):
        self.servers.append(server)
        return server


def ready_addresses(coordinator):
    return {each["address"] for each in coordinator.workers() if each["state"] == "ready"}


def wait_for_ready(coordinator, count):
    until(lambda: len(ready_addresses(coordinator)) == count)


def state_of(coordinator, worker):
    states = {each["address"]: each["state"] for each in coordinator.workers()}
    return states.get(worker.address)


def run_kvferry(*arguments, env=(), forked=True):
    """A fork hides what imports print, how the interpreter ends, and children that outlive it."""
    command, env = (
        [sys.executable, "-m", "kvferry_cli", *map(str, arguments)],
        os.environ | dict(env),
    )
    if forked and fork_server.can_fork(env):
        return fork_server.run(command, env, timeout_s=240)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
