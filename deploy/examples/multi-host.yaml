# Each decode worker spans two pods. It needs the LeaderWorkerSet controller.
worker:
  flags:
    backend: torch
decode:
  hosts: 2
  flags:
    tensor-parallel-size: 2
