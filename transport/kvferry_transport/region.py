"""Memory that a transport can serve."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref
from typing import NamedTuple

# conda's Python is built against headers that lack these, and has no `os.memfd_create`.
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x1, 0x2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_FUTURE_WRITE = 0x2, 0x4, 0x10


class Region:
    """Zeroed, page-aligned memory that is committed only as it is touched.

    A shareable region is an anonymous file. It has no name, so it cannot outlive the processes
    that hold it, and it does not count against the size of /dev/shm.
    """

    def __init__(self, size_bytes: int, *, shareable: bool = False) -> None:
        self.fd: int | None = None
        if shareable:
            self.fd = _anonymous_file()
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


def _anonymous_file() -> int:
    if not hasattr(_LIBC, "memfd_create"):
        raise OSError("this system has no memfd_create, which needs Linux")
    fd: int = _LIBC.memfd_create(b"kvferry-kv", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def _seal(fd: int) -> None:
    """Leaves the existing mapping as the only way to change the file, so a peer can only read."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    with contextlib.suppress(OSError):  # This one needs Linux 5.1.
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_FUTURE_WRITE)
