"""What the emulator has counted, and the faults that it has found, in this process."""

import collections
import contextlib
import ctypes
import functools
import sys


def is_active():
    """Whether this process was started on the emulator."""
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "emu_counters")


def counters():
    """The totals so far: kernels, host_syncs, cudaMalloc, nccl_launches and more."""
    lines = (line.split("\t") for line in _driver().emu_counters().decode().splitlines())
    return collections.Counter({name: int(value) for name, value in lines})


@contextlib.contextmanager
def counting():
    """Give a Counter, which at the end holds what the block added."""
    before, added = counters(), collections.Counter()
    yield added
    added.update(counters() - before)


def take_faults():
    """The races and other faults since the last call. A process that ends with any fails."""
    return _driver().emu_take_faults().decode().splitlines()


def finish_ready_work():
    """Complete all work that waits for no other rank. Some faults show only at a copy's end."""
    _driver().emu_finish_ready_work()


@functools.cache
def _driver():
    driver = ctypes.CDLL(None)
    driver.emu_counters.restype = driver.emu_take_faults.restype = ctypes.c_char_p
    return driver
