"""Memory that this process writes, and that its peers on the host may read.

All of it is in one Linux memory file. That has no name, so only a process that is handed its
descriptor can map it, and the kernel frees it with the last of those, however they end. It takes
no room in /dev/shm, which containers keep small and data loaders need.
"""

import ctypes
import functools
import mmap
import os
import sys
import threading
from typing import Any

import torch

from hyper_parallel.layout.buckets import round_up

_MAP_FIXED = 0x10  # Python's mmap module lacks it
_READ_AND_WRITE = 0x3
_MOVE_TO_FIXED = 0x3  # MREMAP_MAYMOVE | MREMAP_FIXED
_NO_FILE = -1
NOT_LINUX = "does not run on Linux"


def obstacle() -> str | None:
    """Why this process should share no memory, if there is a reason, as a predicate of "rank"."""
    if sys.platform != "linux":
        return NOT_LINUX
    if not hasattr(os, "memfd_create"):
        return "runs on a Python without memfd_create"
    import resource  # Windows lacks it

    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return "has a limit on its address space (ulimit -v), where it would map the whole model"
    return None


@functools.cache
def _libc() -> Any:
    """The C library's mapping calls. Python's `mmap` keeps a descriptor open for each mapping."""
    libc = ctypes.CDLL(None, use_errno=True)
    span, number = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_int
    libc.mmap.argtypes = (*span, number, number, number, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes, libc.madvise.argtypes = span, (*span, number)
    libc.mremap.argtypes = (*span, ctypes.c_size_t, number, ctypes.c_void_p)
    libc.mremap.restype = ctypes.c_ssize_t
    libc.memcmp.argtypes = (ctypes.c_void_p, *span)
    return libc


class _Mapping:
    """Pages of a memory file, or private ones, mapped for as long as this object lives."""

    def __init__(self, file: int, offset: int, nbytes: int, access: int) -> None:
        self._libc, self.address = _libc(), -1
        kind = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if file == _NO_FILE else mmap.MAP_SHARED
        self.nbytes, flags = nbytes, kind | mmap.MAP_POPULATE
        self.address = self._libc.mmap(None, nbytes, access, flags, file, offset)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def move_to(self, address: int) -> None:
        """Replace the pages there with these, which whoever owns that address then frees."""
        if self._libc.mremap(self.address, self.nbytes, self.nbytes, _MOVE_TO_FIXED, address) != -1:
            self.address = -1

    def __del__(self) -> None:
        if getattr(self, "address", -1) != -1:
            self._libc.munmap(self.address, self.nbytes)


class _Block(_Mapping):
    """A mapping of this process's own file, whose pages go when it does."""

    def __init__(self, arena: "Arena", offset: int, nbytes: int) -> None:
        self._places, self._advice = arena.places, mmap.MADV_REMOVE
        super().__init__(arena.file, offset, nbytes, _READ_AND_WRITE)
        self._places[self.address] = offset, nbytes

    def __del__(self) -> None:
        if hasattr(self, "address") and self._places.pop(self.address, None) is not None:
            # Peers that still map these pages do not keep them.
            self._libc.madvise(self.address, self.nbytes, self._advice)
        super().__del__()


def _bytes_of(mapping: _Mapping) -> torch.Tensor:
    memory: Any = (ctypes.c_char * mapping.nbytes).from_address(mapping.address)
    memory.mapping = mapping
    return torch.frombuffer(memory, dtype=torch.uint8)


def map_to_read(file: int, offset: int, nbytes: int) -> torch.Tensor:
    """The bytes of a block in any process's arena, which this neither writes nor keeps alive."""
    return _bytes_of(_Mapping(file, offset, nbytes, mmap.PROT_READ))


class Arena:
    """This process's memory file. An offset in it is never used twice, so it names one block."""

    def __init__(self) -> None:
        self.places: dict[int, tuple[int, int]] = {}
        """Each live block's offset and size, by its address."""
        self.shortage: str | None = None
        """Why a block could not be had, if that has happened."""
        self.copies: dict[int, _Mapping] = {}
        """The blocks at the last fork, by offset. Children that are forked in a row share them."""
        self._end, self._lock = 0, threading.Lock()

    @functools.cached_property
    def file(self) -> int:
        file = os.memfd_create("hyper_parallel")
        os.fchmod(file, 0o600)
        return file

    @property
    def nbytes(self) -> int:
        return sum(nbytes for _, nbytes in list(self.places.values()))

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor | None:
        """A flat tensor, or `None` if there is no room, or an `obstacle`."""
        if (problem := obstacle()) is not None:
            self.shortage = problem
            return None
        nbytes = numel * dtype.itemsize
        try:
            with self._lock:
                offset, size = self._end, round_up(nbytes, mmap.PAGESIZE)
                # Pages that are only promised would be refused at first touch, by a bus error.
                os.posix_fallocate(self.file, offset, size)
                self._end += size
            block = _Block(self, offset, nbytes)
        except OSError as error:
            self.shortage = f"could not get {nbytes:,} bytes of it ({error.strerror or error})"
            return None
        return torch.empty(0, dtype=dtype, device="cpu").set_(_bytes_of(block).untyped_storage())

    def offset_of(self, tensor: torch.Tensor) -> int | None:
        """Where `tensor` lies in the file, or `None` unless it is the whole of a block."""
        offset, nbytes = self.places.get(tensor.data_ptr(), (None, None))
        return offset if nbytes == tensor.nbytes else None

    def copy_for_child(self) -> None:
        """Copy every block before a fork. A private mapping would show the parent's later steps."""
        for offset, nbytes in list(self.places.values()):
            block, copy = (
                _Mapping(self.file, offset, nbytes, mmap.PROT_READ),
                self.copies.get(offset),
            )
            if copy is None or _libc().memcmp(copy.address, block.address, nbytes):
                self.copies.pop(offset, None)
                copy = _Mapping(_NO_FILE, 0, nbytes, _READ_AND_WRITE)
                ctypes.memmove(copy.address, block.address, nbytes)
                self.copies[offset] = copy

    def leave_to_parent(self) -> None:
        """Give a forked child private blocks, so that its writes and frees spare the parent's."""
        for address, (offset, nbytes) in list(self.places.items()):
            flags = mmap.MAP_PRIVATE | _MAP_FIXED
            _libc().mmap(address, nbytes, _READ_AND_WRITE, flags, self.file, offset)
            if offset in self.copies:
                self.copies[offset].move_to(address)
        self.places.clear()
        self.copies.clear()
        if (file := vars(self).pop("file", None)) is not None:
            os.close(file)
        self._end, self._lock = 0, threading.Lock()


ARENA = Arena()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=ARENA.copy_for_child, after_in_child=ARENA.leave_to_parent)
