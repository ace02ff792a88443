"""Waits for something that another thread does."""

import time
from collections.abc import Callable

PATIENCE_S = 30.0
"""Only a failing test waits this long."""


def eventually(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
