"""A simulated accelerator, so that streams, offload and device-only backends are tested on a CPU.

`install()` registers the device `sim`, the module `torch.sim` and the backend `simccl`. That lasts
for the process and changes what `torch.accelerator` reports, so call it in a child process.
Importing this package registers nothing, and does not import torch. See README.md beside it.
"""

from .compiler import build, unavailable_reason
from .modes import Report, hccl_limits, watch
from .pacing import HostCosts, Speeds, Timeline, paced

__all__ = [
    "HostCosts",
    "Report",
    "Speeds",
    "Timeline",
    "build",
    "hccl_limits",
    "install",
    "paced",
    "unavailable_reason",
    "watch",
]


def install():
    """Register the device with torch, building it first if need be. Later calls do nothing."""
    from .registration import register

    register()
