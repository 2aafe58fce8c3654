"""This rank's share of the host's cores."""

import contextlib
import math
import os
import threading
from pathlib import Path

import torch

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def _cores_of(pid: int) -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1


def share_of_cores() -> int:
    """The launcher's cores, split among its ranks, but no more than this rank is bound to."""
    mine = shared = _cores_of(0)
    with contextlib.suppress(OSError):
        shared = max(mine, _cores_of(os.getppid()))
    with contextlib.suppress(OSError, ValueError):  # "max" stands for no quota
        quota, period = map(int, _QUOTA.read_text().split())
        shared = min(shared, math.ceil(quota / period))
    return max(1, min(mine, shared // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)))


def take_share_of_cores() -> None:
    """Let this thread's operators use the rank's share of the cores, and leave other threads' be.

    OpenMP keeps a count for each thread, but torch also hands the last one that was set to every
    new thread. A thread that then ends sets that back.
    """
    users, share = torch.get_num_threads(), share_of_cores()
    if share > users and torch.backends.openmp.is_available():
        torch.set_num_threads(share)
        restore = threading.Thread(target=torch.set_num_threads, args=(users,))
        restore.start()
        restore.join()
