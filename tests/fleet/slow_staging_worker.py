"""A prefix for a worker's command. Its copies to host memory wait, as they do behind a step."""

import runpy
import sys
import time

from kvferry_engine.engine import Engine
from tests.support.faulty_worker import faults

HELD = "a copy to host memory is held"

real_stage = Engine.stage


def stage(self, blocks, fetched_blocks):
    if faults().get("hang_staging"):
        print(HELD, file=sys.stderr, flush=True)
    while faults().get("hang_staging"):
        time.sleep(0.02)
    real_stage(self, blocks, fetched_blocks)


if __name__ == "__main__":
    Engine.stage = stage
    _, _python, _dash_m, *sys.argv = sys.argv
    del sys.modules[sys.argv[0]]  # Else runpy warns that it has been imported already.
    runpy.run_module(sys.argv[0], run_name="__main__")
