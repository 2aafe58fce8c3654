"""Safetensors files, written as a stream.

The safetensors package needs NumPy to write, and a whole file's tensors in memory at once.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from hyper_parallel.checkpoint.format.checksums import Digester
from hyper_parallel.checkpoint.format.pieces import StoredPiece, StoredTensor, byte_blocks
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location, Sink
from hyper_parallel.comm.regions import Region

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


def write_tensor(sink: Sink, tensor: torch.Tensor) -> str:
    """Returns the digests of its blocks."""
    digester = Digester()
    for block in byte_blocks(tensor):
        digester.add(block)
        sink.write(block)
    return digester.digests()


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


def read_header(path: Location) -> dict[str, StoredTensor]:
    """The tensors in a file."""
    file_size = path.size()
    length = int.from_bytes(path.read(min(8, file_size)), "little")
    if not 0 < length <= min(file_size - 8, _MAX_HEADER_BYTES):
        raise DamagedFileError(
            f"{path} is not a safetensors file. It may be cut short, or a Git LFS pointer."
        )
    text = path.read(8 + length)[8:]
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name!r} has the unsupported dtype {entry['dtype']!r}")
            shape, (first, stop) = tuple(entry["shape"]), entry["data_offsets"]
            piece = StoredPiece(path, 8 + length + first, Region((0,) * len(shape), shape))
            tensors[name] = StoredTensor.of(_DTYPES[entry["dtype"]], shape, [piece])
            if min((first, *shape)) < 0 or stop - first != tensors[name].nbytes:
                raise ValueError(f"the bytes of {name!r} do not match its shape")
            if 8 + length + stop > file_size:
                raise ValueError(f"it ends before the end of {name!r}")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DamagedFileError(f"Cannot read {path}: {error}") from None
    return tensors


def file_in(folder: Location, name: object, listed_in: Location) -> Location:
    """The file that an index names. It may be a link, as in the hub's cache, but not a path."""
    if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\:\0"):
        raise DamagedFileError(f"{listed_in} names {name!r}, which is not a file in its folder")
    return folder / name
