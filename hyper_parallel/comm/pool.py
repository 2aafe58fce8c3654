"""Buffers whose memory comes and goes while their views stay valid.

A device's caching allocator makes that cheap. On the host, fresh memory costs a page fault for
every 4 KiB, so a few freed blocks are kept for the next unit, and large ones ask for huge pages.
"""

import ctypes
import mmap

import torch

from hyper_parallel.torch_internals.tensors import CAN_SWAP_MEMORY, access_switches, swap_memory

_KEPT_OF_A_SIZE = 2  # one for the unit that runs, and one for the next
_WORTHWHILE_BYTES = 4 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def prefer_huge_pages(memory: torch.Tensor | torch.UntypedStorage) -> None:
    """Ask for huge pages under host memory that is about to be written whole, if it is large."""
    nbytes = memory.nbytes if isinstance(memory, torch.Tensor) else memory.nbytes()
    if _ADVICE is not None and nbytes >= _WORTHWHILE_BYTES and memory.device.type == "cpu":
        skipped = -memory.data_ptr() % mmap.PAGESIZE
        _madvise(memory.data_ptr() + skipped, nbytes - skipped, _ADVICE)


class HostPool:
    """Lends host memory to storages, and keeps a few freed blocks for the next of their size.

    Idle and lent bytes together never exceed the most that was ever lent at once.
    """

    def __init__(self) -> None:
        self._idle: dict[int, list[torch.UntypedStorage]] = {}
        self._shells: list[torch.UntypedStorage] = []  # empty, and slow to make
        self._lent = self._most_lent = 0
        self.idle_bytes = 0

    def fill(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        self._lent += nbytes
        if self._idle.get(nbytes):
            block = self._idle[nbytes].pop()
            swap_memory(storage, block)
            self._shells.append(block)
            self.idle_bytes -= nbytes
            return
        self._most_lent = max(self._most_lent, self._lent)
        for size, blocks in sorted(self._idle.items()):  # the small ones are cheapest to get again
            while blocks and self._lent + self.idle_bytes > self._most_lent:
                blocks.pop()
                self.idle_bytes -= size
        storage.resize_(nbytes)
        prefer_huge_pages(storage)

    def reclaim(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        self._lent -= nbytes
        blocks = self._idle.setdefault(nbytes, [])
        if len(blocks) < _KEPT_OF_A_SIZE:
            block = self._shells.pop() if self._shells else torch.UntypedStorage(device="cpu")
            swap_memory(storage, block)
            blocks.append(block)
            self.idle_bytes += nbytes
        else:
            storage.resize_(0)

    def write_off(self, nbytes: int) -> None:
        """Forget a loan whose borrower is gone, and free the idle blocks that were kept for it."""
        self._lent -= nbytes
        self.clear()

    def clear(self) -> None:
        self._idle, self.idle_bytes, self._most_lent = {}, 0, self._lent


HOST_POOL = HostPool()
"""One for the process: a pool for each model or unit would keep a block for each."""


class Buffer:
    """A flat tensor whose memory can be freed and got again. It starts out with memory."""

    def __init__(
        self, numel: int, dtype: torch.dtype, device: torch.device, if_freed: str | None = None
    ) -> None:
        """`if_freed` is the error for reading a view without memory, which would else crash."""
        self._nbytes = numel * dtype.itemsize
        self._pool = HOST_POOL if device.type == "cpu" and CAN_SWAP_MEMORY and numel else None
        self.tensor = torch.empty(0, dtype=dtype, device=device)
        self._storage = self.tensor.untyped_storage()
        switches = access_switches(self._storage, if_freed) if if_freed else None
        self._forbid_access = switches[0] if switches else None
        self._allow_access = switches[1] if switches else None
        self.acquire()
        self.tensor.set_(self._storage, 0, (numel,), (1,))

    def acquire(self) -> None:
        if self._storage.nbytes():
            return
        if self._allow_access:
            self._allow_access()
        if self._pool is None:
            self._storage.resize_(self._nbytes)
        else:
            self._pool.fill(self._storage, self._nbytes)

    def release(self) -> None:
        if not self._storage.nbytes():
            return
        if self._pool is None:
            self._storage.resize_(0)
        else:
            self._pool.reclaim(self._storage, self._nbytes)
        if self._forbid_access:
            self._forbid_access()

    def __del__(self) -> None:
        if getattr(self, "_pool", None) is not None:
            HOST_POOL.write_off(self._storage.nbytes())
