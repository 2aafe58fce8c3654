"""Packing host buffers into few allocations whose sizes are powers of two.

torch's pinned allocator rounds each request up to a power of two, so asking for anything else
wastes up to half of the memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_RUN_ALIGNMENT = 64
_LARGEST_BLOCK = 1 << 30
_TOLERATED_WASTE = 0.04


@dataclass(frozen=True)
class Run:
    """Pieces `first` to `stop` of one buffer, side by side at `offset` in a block."""

    first: int
    stop: int
    block: int
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Packing:
    """The blocks to allocate, and where each buffer lies in them."""

    block_sizes: tuple[int, ...]
    runs: tuple[tuple[Run, ...], ...]
    """For each buffer, its runs in the order of its pieces."""


def _power_at_least(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _next_block_size(remaining: int, largest: int, total: int) -> int:
    """The power of two that takes all that remains, or half of it if that would waste too much."""
    size = _power_at_least(remaining)
    if size - remaining > _TOLERATED_WASTE * total:
        size //= 2
    return max(min(size, _LARGEST_BLOCK), _power_at_least(largest))


def pack(buffers: Sequence[Sequence[int]]) -> Packing:
    """Place buffers, each a list of piece sizes in bytes. A buffer is cut only between pieces."""
    halving = _pack(buffers, None)
    if sum(halving.block_sizes) <= (1 + 2 * _TOLERATED_WASTE) * sum(map(sum, buffers)):
        return halving
    # Large pieces leave holes in every block, so it may pay to round up once and stop.
    stopping = (_pack(buffers, last) for last in range(min(len(halving.block_sizes), 8)))
    return min(halving, *stopping, key=lambda packing: sum(packing.block_sizes))


def _pack(buffers: Sequence[Sequence[int]], last_block: int | None) -> Packing:
    """Fill ever smaller blocks, largest pieces first. `last_block` is sized for all the rest."""
    total = sum(map(sum, buffers))
    waiting = {index: list(range(len(pieces))) for index, pieces in enumerate(buffers) if pieces}
    runs: list[list[Run]] = [[] for _ in buffers]
    block_sizes: list[int] = []
    while waiting:
        largest = {b: max(buffers[b][piece] for piece in pieces) for b, pieces in waiting.items()}
        remaining = sum(buffers[b][piece] for b, pieces in waiting.items() for piece in pieces)
        size = _next_block_size(remaining, max(largest.values()), total)
        block, used = len(block_sizes), 0
        if block == last_block:
            size = _power_at_least(remaining)
        block_sizes.append(size)
        # Blocks shrink as we go, so the pieces that need a large one come first.
        for b in sorted(waiting, key=lambda b: -largest[b]):
            skipped = []
            for piece in waiting.pop(b):
                nbytes, last = buffers[b][piece], runs[b][-1] if runs[b] else None
                extends = last is not None and (last.block, last.stop) == (block, piece)
                start = used if extends else -(-used // _RUN_ALIGNMENT) * _RUN_ALIGNMENT
                if start + nbytes > size:
                    skipped.append(piece)
                    continue
                if last is not None and extends:
                    runs[b][-1] = Run(
                        last.first, piece + 1, block, last.offset, last.nbytes + nbytes
                    )
                else:
                    runs[b].append(Run(piece, piece + 1, block, start, nbytes))
                used = start + nbytes
            if skipped:
                waiting[b] = skipped
    ordered = (tuple(sorted(of_buffer, key=lambda run: run.first)) for of_buffer in runs)
    return Packing(tuple(block_sizes), tuple(ordered))
