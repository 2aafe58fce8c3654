"""Fresh host memory costs a fault for every page. Huge pages make those 512 times fewer."""

import ctypes
import mmap

import torch

_WORTHWHILE_BYTES = 4 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def prefer_huge_pages(storage: torch.UntypedStorage) -> None:
    """For memory that is about to be written whole. The kernel is free to say no."""
    if (
        _ADVICE is not None
        and storage.nbytes() >= _WORTHWHILE_BYTES
        and storage.device.type == "cpu"
    ):
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        _madvise(storage.data_ptr() + skipped, storage.nbytes() - skipped, _ADVICE)
