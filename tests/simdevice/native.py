"""The binding to the compiled library."""

import ctypes
import functools

from .compiler import build


class Counters(ctypes.Structure):
    """Mirrors `Counters` in csrc/memory.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "allocated",
            "peak",
            "highest",
            "capacity",
            "pinned_bytes",
            "pinned_allocations",
            "h2d_bytes",
            "d2h_bytes",
            "h2d_copies",
            "d2h_copies",
        )
    )


FindRanks = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))


@functools.cache
def library():
    """The loaded library. Loading it registers nothing."""
    loaded = ctypes.CDLL(str(build()))
    loaded.sim_register.restype = None
    loaded.sim_counters.restype = ctypes.POINTER(Counters)
    loaded.sim_set_hccl_limits.argtypes = [ctypes.c_bool]
    loaded.sim_set_hccl_limits.restype = ctypes.c_bool
    loaded.sim_start_watch.restype = ctypes.c_bool
    loaded.sim_stop_watch.restype = ctypes.c_char_p
    doubles = ctypes.POINTER(ctypes.c_double)
    loaded.sim_start_pacing.argtypes = [doubles, doubles, FindRanks, ctypes.c_bool]
    loaded.sim_start_pacing.restype = ctypes.c_bool
    loaded.sim_stop_pacing.restype = ctypes.c_char_p
    loaded.sim_occupy.argtypes = [ctypes.c_double, ctypes.c_char_p]
    loaded.sim_occupy.restype = None
    loaded.sim_spend.argtypes = [ctypes.c_double]
    loaded.sim_spend.restype = None
    return loaded


def counters():
    return library().sim_counters().contents
