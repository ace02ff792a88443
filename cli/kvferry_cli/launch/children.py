"""Starts kvferry commands as processes that cannot outlive this one."""

import ctypes
import signal
import socket
import subprocess
import sys

from kvferry_engine.resources import usable_memory_bytes

_PR_SET_PDEATHSIG = 1


def spawn(command: str, arguments: list[str]) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Returns the process, and this end of its lifeline."""
    ours, theirs = socket.socketpair()
    with theirs:
        program = [sys.executable, "-P", "-m", "kvferry_cli", command]
        process = subprocess.Popen(
            [*program, f"--lifeline-fd={theirs.fileno()}", *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            # Ctrl-C must reach the parent alone, which then stops things in order.
            start_new_session=True,
        )
    return process, ours


def die_with_parent() -> None:
    """The lifeline cannot end a process that is stopped, or stuck with the GIL. Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def describe_exit(code: int, *, killed_by_us: bool = False) -> str:
    if code == -signal.SIGKILL and not killed_by_us:
        # The kernel tells nobody why it kills a process.
        limit = f"this host or container has {usable_memory_bytes() // 2**20:,} MiB"
        return f"was ended by signal 9 (memory may have run out: {limit})"
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
