"""The host's RDMA devices, found without loading any library."""

from pathlib import Path

DEVICES = Path("/sys/class/infiniband")


def rdma_drivers() -> dict[str, str]:
    """Maps each device's name to its driver's, which is "efa" for an EFA."""
    return {
        device.name: (device / "device" / "driver").resolve().name
        for device in sorted(DEVICES.glob("*"))
    }


def efa_devices() -> list[str]:
    return [device for device, driver in rdma_drivers().items() if driver == "efa"]
