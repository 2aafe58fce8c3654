"""An emulated driver, on which the CUDA build of torch runs unchanged with no GPU.

`scripts/emulate-cuda COMMAND` runs a command on it, and this package then reads what it has seen.
Importing the package changes nothing, and does not import torch. See README.md beside it.
"""

from .observe import counters, counting, finish_ready_work, is_active, take_faults

__all__ = ["counters", "counting", "finish_ready_work", "is_active", "take_faults"]
