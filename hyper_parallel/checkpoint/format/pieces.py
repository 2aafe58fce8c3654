"""Tensors that lie in files in pieces, and reading any box of them."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from hyper_parallel.checkpoint.format.checksums import CheckedReader, Checksums, missing_as_damage
from hyper_parallel.checkpoint.storage.location import Location, ReadInto, Span
from hyper_parallel.checkpoint.tensors import subclasses
from hyper_parallel.comm.regions import Region
from hyper_parallel.device.discovery import HOST

BLOCK_BYTES = 4 << 20
"""The most that is staged at a time on the way to or from a file."""
_SKIPPED_ROW_BYTES = 32 << 10
"""Rows up to this size are read whole: a read for each row's slice would cost more."""


@dataclass(frozen=True)
class StoredPiece:
    """A box of a tensor, lying in row-major order at `offset` in `file`."""

    file: Location
    offset: int
    box: Region
    checksums: Checksums | None = None


@dataclass(frozen=True)
class SubclassPiece:
    """A box that was a tensor subclass, such as a block-quantized one. It cannot be cut."""

    name: str
    box: Region
    class_name: str
    stride: Sequence[int]
    inner: dict[str, "StoredTensor"]
    context: Callable[[], Any] | None
    """Reads what else `__tensor_flatten__` gave, if that could be saved."""
    settings: str | None
    """The same as text, for comparing with a model's own."""

    def read(self, device: torch.device = HOST) -> torch.Tensor:
        if self.context is None:
            raise ValueError(f"{self.name} loads only into a model that has a {self.class_name}.")
        reads = Reads()
        inner = {name: reads.new(stored, None, device) for name, stored in self.inner.items()}
        reads.run()
        cls = subclasses.imported_class(self.class_name, self.name)
        return cls.__tensor_unflatten__(
            inner, self.context(), torch.Size(self.box.sizes), tuple(self.stride)
        )


@dataclass(frozen=True, eq=False)
class StoredTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces_in: Callable[[Region], Iterable[StoredPiece | SubclassPiece]]
    """At least those that overlap a box. It may have to open files to find them."""

    @staticmethod
    def of(dtype: torch.dtype, shape: Sequence[int], pieces: Sequence[Any]) -> "StoredTensor":
        return StoredTensor(dtype, tuple(shape), lambda _: pieces)

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor of shape {self.shape}>"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def box(self) -> Region:
        return Region((0,) * len(self.shape), self.shape)

    def subclass_at(self, box: Region) -> SubclassPiece | None:
        """The subclass that was saved for just this box, if one was."""
        for piece in self.pieces_in(box) if box.numel else ():
            if isinstance(piece, SubclassPiece) and piece.box == box:
                return piece
        return None

    def read(self) -> torch.Tensor:
        """All of it, as a plain tensor on the host."""
        whole = torch.empty(self.shape, dtype=self.dtype, device=HOST)
        self.read_into(whole, self.box.offsets)
        return whole

    def read_into(self, target: torch.Tensor, start: Sequence[int]) -> None:
        reads = Reads()
        reads.add(self, target, start)
        reads.run()


class _Part(NamedTuple):
    """What one piece gives to one target."""

    piece: StoredPiece
    dtype: torch.dtype
    start: Sequence[int]
    """From the piece's own corner."""
    target: torch.Tensor

    def span(self) -> Span:
        first = last = 0
        for start, count, size in zip(
            self.start, self.target.shape, self.piece.box.sizes, strict=True
        ):
            first, last = first * size + start, last * size + start + count - 1
        row = math.prod(self.piece.box.sizes[1:])  # short rows are read whole
        first, end = first - first % row, last - last % row + row
        start, end = (self.piece.offset + n * self.dtype.itemsize for n in (first, end))
        return self.piece.checksums.around((start, end)) if self.piece.checksums else (start, end)


class Reads:
    """Reads that wait for `run`, which opens each file once and goes through it in order."""

    def __init__(self) -> None:
        self._parts: dict[Location, list[_Part]] = defaultdict(list)

    def new(
        self, stored: StoredTensor, box: Region | None = None, device: torch.device = HOST
    ) -> torch.Tensor:
        """A tensor that will hold this box, by default the whole."""
        box = box or stored.box
        if (piece := stored.subclass_at(box)) is not None:
            return piece.read(device)
        target = torch.empty(box.sizes, dtype=stored.dtype, device=device)
        self.add(stored, target, box.offsets)
        return target

    def add(self, stored: StoredTensor, target: torch.Tensor, start: Sequence[int]) -> None:
        """Fill `target`, of any dtype and device, with the box that begins at `start`."""
        wanted = Region(tuple(start), tuple(target.shape))
        for piece in stored.pieces_in(wanted) if wanted.numel else ():
            shared = piece.box.overlap(wanted)
            if not shared.numel:
                continue
            if isinstance(piece, SubclassPiece):
                raise ValueError(
                    f"{piece.name} was saved as a {piece.class_name}, in shards of shape "
                    f"{piece.box.sizes}, which cannot be resharded or made plain tensors. Load it "
                    "with the classes and the sharding that saved it, or leave it out."
                )
            part = (
                target.detach() if shared == wanted else shared.within(wanted).of(target.detach())
            )
            offsets = shared.within(piece.box).offsets
            self._parts[piece.file].append(_Part(piece, stored.dtype, offsets, part))

    def run(self) -> None:
        while self._parts:
            file, parts = self._parts.popitem()
            parts.sort(key=lambda part: part.piece.offset)
            spans = [part.span() for part in parts]
            with missing_as_damage(file), file.reading(spans) as read_into:
                reader = CheckedReader(file, read_into)
                for piece, dtype, start, target in parts:
                    read = partial(reader.read_into, piece.checksums)
                    _read_box(read, dtype, piece.offset, piece.box.sizes, start, target)


def _read_box(
    read: ReadInto,
    dtype: torch.dtype,
    offset: int,
    size: Sequence[int],
    start: Sequence[int],
    target: torch.Tensor,
) -> None:
    if not size:
        target, size, start = target.unsqueeze(0), [1], [0]
    row_bytes = math.prod(size[1:]) * dtype.itemsize
    offset += start[0] * row_bytes
    whole_rows = tuple(target.shape[1:]) == tuple(size[1:])
    if whole_rows and target.is_cpu and target.dtype == dtype and target.is_contiguous():
        read(offset, memory_of(target))
    elif row_bytes > (BLOCK_BYTES if whole_rows else _SKIPPED_ROW_BYTES):
        for row, part in enumerate(target):
            _read_box(read, dtype, offset + row * row_bytes, size[1:], start[1:], part)
    else:
        spans = zip(start[1:], target.shape[1:], strict=True)
        columns = [slice(first, first + n) for first, n in spans]
        for part in target.split(BLOCK_BYTES // row_bytes):
            rows = torch.empty([len(part), *size[1:]], dtype=dtype, device=HOST)
            read(offset, memory_of(rows))
            part.copy_(rows[(slice(None), *columns)].to(part.dtype).contiguous())
            offset += rows.nbytes


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, which the caller must keep alive."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def byte_blocks(tensor: torch.Tensor) -> Iterable[memoryview]:
    """Any tensor's bytes in row-major order. Each block is valid until the next."""
    if tensor.nbytes <= BLOCK_BYTES:
        if tensor.numel():
            block = tensor.resolve_conj().resolve_neg().contiguous().to(HOST)
            yield memory_of(block)
    elif len(tensor) == 1:
        yield from byte_blocks(tensor[0])
    else:
        for rows in tensor.split(max(1, BLOCK_BYTES * len(tensor) // tensor.nbytes)):
            yield from byte_blocks(rows)
