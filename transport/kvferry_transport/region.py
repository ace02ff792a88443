"""Host memory that a transport can serve."""

import contextlib
import mmap
import os

CAN_SHARE = hasattr(os, "memfd_create")


class Region:
    """Zeroed, page-aligned memory that is committed only as it is touched.

    A shareable region is an anonymous file. It has no name, so it cannot outlive the processes
    that hold it, and it does not count against the size of /dev/shm.
    """

    def __init__(self, size_bytes: int, *, shareable: bool = False) -> None:
        self.fd: int | None = None
        if shareable:
            self.fd = os.memfd_create("kvferry-kv")
            os.ftruncate(self.fd, size_bytes)
            memory = mmap.mmap(self.fd, size_bytes)
        else:
            memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Huge pages are Linux's, and optional.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.view = memoryview(memory)
