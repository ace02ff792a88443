"""What the fork server does once, and every server would otherwise do for itself as it starts."""

import gc
from importlib import import_module

from numba.core.registry import cpu_target

from kvferry_engine.simd.compiler import source_digest

_MODULES = (
    "kvferry_cli.main",
    "kvferry_cli.launch.coordinator",
    "kvferry_cli.launch.worker",
    "kvferry_engine.runners.cpu.loader",
    "typer._adapters",
)
_KERNELS = ("runners.cpu.kernels.float_product", "runners.cpu.kernels.forward", "sampling.kernels")

for name in _MODULES:
    import_module(name)
for name in _KERNELS:
    source_digest(f"kvferry_engine.{name}")
cpu_target.target_context.refresh()
# Or a fork's first collection would write to every page that it shares.
gc.freeze()
