"""Safetensors files, written as a stream and read a box at a time.

The safetensors package needs NumPy to write, and a whole file's tensors in memory at once.
"""

import contextlib
import ctypes
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from hyper_parallel.device.discovery import HOST

BLOCK_BYTES = 4 << 20
"""The most that is staged at a time on the way to or from a file."""
_SKIPPED_ROW_BYTES = 32 << 10
"""Rows up to this size are read whole: a read for each row's slice would cost more."""
_MAX_HEADER_BYTES = 100_000_000

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


class DamagedFileError(RuntimeError):
    """A file is missing or is not what was written."""


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error from an open file, such as a bad sector or a full disk, does not say which."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


@dataclass(frozen=True)
class Piece:
    """A box of a tensor, lying in row-major order at `offset` in `file`."""

    file: Path
    offset: int
    start: Sequence[int]
    size: Sequence[int]


@dataclass(frozen=True)
class StoredTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Sequence[Piece]

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor of shape {self.shape}>"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device=HOST)
        self.read_into(whole, [0] * len(self.shape))
        return whole

    def read_into(self, target: torch.Tensor, start: Sequence[int]) -> None:
        """Fill `target`, of any dtype and device, with the box that begins at `start`."""
        if not target.numel():
            return
        chunks = [_chunk(piece.start, piece.size) for piece in self.pieces]
        saved = dcp.TensorStorageMetadata(
            dcp.TensorProperties(self.dtype), torch.Size(self.shape), chunks
        )
        overlaps = create_read_items_for_chunk_list("", saved, [_chunk(start, target.shape)])
        for overlap in overlaps:
            piece = self.pieces[overlap.storage_index.index or 0]
            spans = zip(overlap.dest_offsets, overlap.lengths, strict=True)
            part = target.detach()[tuple(slice(first, first + n) for first, n in spans)]
            try:
                with naming(piece.file), open(piece.file, "rb", buffering=0) as file:
                    self._read_box(file, piece.offset, piece.size, overlap.storage_offsets, part)
            except FileNotFoundError:  # which a script would take for "nothing saved yet"
                raise DamagedFileError(f"{piece.file} vanished while it was being read") from None

    def _read_box(
        self,
        file: BinaryIO,
        offset: int,
        size: Sequence[int],
        start: Sequence[int],
        target: torch.Tensor,
    ) -> None:
        if not size:
            target, size, start = target.unsqueeze(0), [1], [0]
        row_bytes = math.prod(size[1:]) * self.dtype.itemsize
        offset += start[0] * row_bytes
        whole_rows = tuple(target.shape[1:]) == tuple(size[1:])
        if whole_rows and target.is_cpu and target.dtype == self.dtype and target.is_contiguous():
            _read_exactly(file, offset, target)
        elif row_bytes > (BLOCK_BYTES if whole_rows else _SKIPPED_ROW_BYTES):
            for row, part in enumerate(target):
                self._read_box(file, offset + row * row_bytes, size[1:], start[1:], part)
        else:
            spans = zip(start[1:], target.shape[1:], strict=True)
            columns = [slice(first, first + n) for first, n in spans]
            for part in target.split(BLOCK_BYTES // row_bytes):
                rows = torch.empty([len(part), *size[1:]], dtype=self.dtype, device=HOST)
                _read_exactly(file, offset, rows)
                part.copy_(rows[(slice(None), *columns)].to(part.dtype).contiguous())
                offset += rows.nbytes


def _chunk(start: Sequence[int], size: Sequence[int]) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(start), torch.Size(size))


def _read_exactly(file: Any, offset: int, target: torch.Tensor) -> None:
    file.seek(offset)
    rest = memory_of(target)
    while len(rest):
        count = file.readinto(rest)
        if not count:
            raise DamagedFileError(f"{file.name} ends early")
        rest = rest[count:]


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, which the caller must keep alive."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def byte_blocks(tensor: torch.Tensor) -> Iterator[memoryview]:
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


class DurableFile:
    """A new file that knows its size and CRC-32, and is on the disk once `finish` returns."""

    def __init__(self, path: Path) -> None:
        self.path, self._size, self._crc = path, 0, 0
        self._file = open(path, "xb", buffering=0)  # noqa: SIM115

    def __enter__(self) -> "DurableFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def write(self, data: bytes | memoryview) -> None:
        self._crc = zlib.crc32(data, self._crc)
        self._size += len(data)
        rest = memoryview(data)
        with naming(self.path):
            while len(rest):
                rest = rest[self._file.write(rest) :]

    def write_tensor(self, tensor: torch.Tensor) -> None:
        for block in byte_blocks(tensor):
            self.write(block)

    def finish(self) -> dict[str, int]:
        with naming(self.path):
            os.fsync(self._file.fileno())
        self._file.close()
        return {"bytes": self._size, "crc32": self._crc}


def write_json(path: Path, content: Any, indent: int | None = None) -> dict[str, int]:
    with DurableFile(path) as file:
        file.write(json.dumps(content, indent=indent, allow_nan=False).encode() + b"\n")
        return file.finish()


def widest_first(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The order in which every tensor of a file is aligned, though the format allows no gaps."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def make_header(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """What precedes the bytes of `tensors`, which need only a `dtype` and a `shape`."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name, tensor in tensors.items():
        nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
        code = DTYPE_CODES.get(tensor.dtype)
        header[name] = {
            "dtype": code or "U8",
            "shape": list(tensor.shape) if code else [nbytes],
            "data_offsets": [offset, offset + nbytes],
        }
        offset += nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors in a file, and its metadata."""
    with open(path, "rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(file_size - 8, _MAX_HEADER_BYTES):
            raise DamagedFileError(
                f"{path} is not a safetensors file. It may be cut short, or a Git LFS pointer."
            )
        text = file.read(length)
    try:
        header = json.loads(text)
        metadata = header.pop("__metadata__", None) or {}
        tensors = {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name!r} has the unsupported dtype {entry['dtype']!r}")
            shape, (first, stop) = tuple(entry["shape"]), entry["data_offsets"]
            piece = Piece(path, 8 + length + first, [0] * len(shape), shape)
            tensors[name] = StoredTensor(_DTYPES[entry["dtype"]], shape, [piece])
            if min((first, *shape)) < 0 or stop - first != tensors[name].nbytes:
                raise ValueError(f"the bytes of {name!r} do not match its shape")
            if 8 + length + stop > file_size:
                raise ValueError(f"it ends before the end of {name!r}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(f"Cannot read {path}: {error}") from None
    return tensors, metadata


def file_in(folder: Path, name: object, listed_in: Path) -> Path:
    """The file that an index names. It may be a link, as in the hub's cache, but not a path."""
    if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\:\0"):
        raise DamagedFileError(f"{listed_in} names {name!r}, which is not a file in its folder")
    return folder / name
