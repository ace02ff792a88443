"""Memory that a transport can serve."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref
from typing import NamedTuple

_F_SEAL_FUTURE_WRITE = 0x10  # The fcntl module has it only from Python 3.13.


class Region:
    """Zeroed, page-aligned memory that is committed only as it is touched.

    A shareable region is an anonymous file. It has no name, so it cannot outlive the processes
    that hold it, and it does not count against the size of /dev/shm.
    """

    def __init__(self, size_bytes: int, *, shareable: bool = False) -> None:
        self.fd: int | None = None
        if shareable:
            if not hasattr(os, "memfd_create"):
                raise OSError("this system has no memfd_create, which needs Linux")
            self.fd = os.memfd_create("kvferry-kv", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, size_bytes)
            memory = mmap.mmap(self.fd, size_bytes)
            _seal(self.fd)
        else:
            memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Huge pages are Linux's, and optional.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.view = memoryview(memory)
        self.size_bytes = size_bytes
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))


class DeviceRegion(NamedTuple):
    """Memory that a back end owns, and keeps in place for as long as the transport lasts."""

    address: int
    size_bytes: int
    device: int


def _seal(fd: int) -> None:
    """Leaves the existing mapping as the only way to change the file, so a peer can only read."""
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    with contextlib.suppress(OSError):  # This one needs Linux 5.1.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _F_SEAL_FUTURE_WRITE)
