"""One save on the disk: its manifest, index and records. docs/checkpoints.md has the format."""

import json
import logging
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from hyper_parallel.checkpoint.format import tensor_files, values
from hyper_parallel.checkpoint.format.folder import INDEX, MANIFEST, record_file
from hyper_parallel.checkpoint.format.tensor_files import (
    DamagedFileError,
    Piece,
    StoredTensor,
    naming,
)

FORMAT = "hyper-parallel checkpoint"
VERSION = 1
_SHARDING_INFO = "DCP_SHARDING_INFO"  # the name under which torch's reader looks for the offsets

Checksums = dict[str, dict[str, int]]
Record = dict[str, dict[str, Any]]
"""What a rank saved, encoded, by section and name."""


@dataclass
class HeldPiece:
    """A box of the tensor called `key`, in this rank's memory."""

    key: str
    start: tuple[int, ...]
    data: torch.Tensor


def write_pieces(path: Path, pieces: list[HeldPiece]) -> dict[str, int]:
    tensors, info = {}, {}
    for piece in pieces:
        tensors[piece.key] = piece.data
        info[piece.key] = {"saved_offsets": piece.start, "size": piece.data.shape}
    tensors = tensor_files.widest_first(tensors)
    with tensor_files.DurableFile(path) as file:
        file.write(tensor_files.make_header(tensors, {_SHARDING_INFO: json.dumps(info)}))
        for tensor in tensors.values():
            file.write_tensor(tensor)
        return file.finish()


def seal(draft: Path, files: Checksums, world_size: int, sharded: Mapping[str, int]) -> None:
    """Write the index and the manifest, once the ranks' files hold all of each sharded tensor."""
    pieces: dict[str, list[Any]] = {}
    for name in files:
        if name.endswith(".safetensors"):
            tensors, metadata = tensor_files.read_header(draft / name)
            for key, info in json.loads(metadata[_SHARDING_INFO]).items():
                piece = [name, tensors[key].pieces[0].offset, info["saved_offsets"], info["size"]]
                pieces.setdefault(key, []).append(piece)
    for key, numel in sharded.items():
        found = sum(math.prod(size) for *_, size in pieces.get(key, ()))
        if found != numel:
            raise ValueError(
                f"Cannot save {key}: the ranks hold {found} of its {numel} elements. All ranks "
                "must shard it in the same way."
            )
    index = {
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "torch": str(torch.__version__),
        "world_size": world_size,
        "pieces": pieces,
    }
    files = {INDEX: tensor_files.write_json(draft / INDEX, index), **files}
    manifest = {"format": FORMAT, "version": VERSION, "files": files}
    tensor_files.write_json(draft / MANIFEST, manifest, indent=1)
    Save(draft).check_sizes()


class NewerFormatError(RuntimeError):
    """Not damage, so never a reason to fall back to an earlier save."""


class Save:
    """A save, opened for reading. JSON files are checked as they are read, others by `check`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        file = path / MANIFEST
        try:
            with naming(file):
                text = file.read_bytes()
            self.fingerprint, manifest = zlib.crc32(text), json.loads(text)
            self.version: int = manifest["version"]
            if manifest["format"] != FORMAT or type(self.version) is not int or self.version < 1:
                raise ValueError("its format or version is unknown")
            if self.version > VERSION:
                raise NewerFormatError(
                    f"{file} is in checkpoint format version {self.version}, and this release "
                    f"reads up to version {VERSION}. Upgrade hyper-parallel."
                )
            self.files: dict[str, tuple[int, int]] = {
                tensor_files.file_in(path, name, file).name: (int(of["bytes"]), int(of["crc32"]))
                for name, of in manifest["files"].items()
            }
        except FileNotFoundError:
            raise DamagedFileError(f"{file} is missing") from None
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedFileError(f"{file} is damaged ({error!r})") from None

    def _listed(self, name: str) -> Path:
        if name not in self.files:
            raise DamagedFileError(f"{self.path / MANIFEST} does not list {name!r}")
        return self.path / name

    def _check_size(self, name: str) -> None:
        file = self._listed(name)
        if not file.is_file():
            raise DamagedFileError(f"{file} is missing")
        size, expected = file.stat().st_size, self.files[name][0]
        if size != expected:
            raise DamagedFileError(f"{file} has {size} bytes, and was written with {expected}")

    def _check_crc(self, name: str, crc: int) -> None:
        if crc != self.files[name][1]:
            raise DamagedFileError(f"{self.path / name} does not match its checksum")

    def needed_files(self, *, optimizer: bool) -> list[str]:
        return [name for name in self.files if optimizer or not name.startswith("optimizer-")]

    def nbytes(self, names: Iterable[str]) -> int:
        return sum(self.files[name][0] for name in names)

    def check_contents(self, rank: int = 0) -> None:
        """Check that the manifest lists every file, and the index every tensor, of `rank`."""
        self.index  # noqa: B018
        for reference in values.references(self.record(rank)):
            self.tensor(reference)

    def check_sizes(self) -> None:
        for name in self.files:
            self._check_size(name)

    def check(self, name: str, advance: Callable[[int], None] = lambda nbytes: None) -> None:
        self._check_size(name)
        crc, block = 0, memoryview(bytearray(min(self.files[name][0], tensor_files.BLOCK_BYTES)))
        with naming(self.path / name), open(self.path / name, "rb", buffering=0) as file:
            while count := file.readinto(block):
                crc = zlib.crc32(block[:count], crc)
                advance(count)
        self._check_crc(name, crc)

    def _read_json(self, name: str) -> Any:
        self._check_size(name)
        with naming(self.path / name):
            data = (self.path / name).read_bytes()
        self._check_crc(name, zlib.crc32(data))
        return json.loads(data)

    @cached_property
    def index(self) -> dict[str, Any]:
        index = self._read_json(INDEX)
        named = {piece[0] for pieces in index["pieces"].values() for piece in pieces}
        for name in (*named, *map(record_file, range(index["world_size"]))):
            self._listed(name)
        return index

    def record(self, rank: int) -> Record:
        """Rank 0's record, with what `rank` had of its own laid over it."""
        record: Record = self._read_json(record_file(0))
        if rank:
            for section, entries in self.differences(rank).items():
                record[section].update(entries)
        return record

    def differences(self, rank: int) -> Record:
        return self._read_json(record_file(rank))

    def differing(self, section: str) -> list[str]:
        """The entries that were not the same on all ranks."""
        ranks = range(1, self.index["world_size"])
        return list({name: None for rank in ranks for name in self.differences(rank)[section]})

    def tensor(self, reference: dict[str, Any]) -> StoredTensor:
        ((_, about),) = reference.items()
        pieces = [
            Piece(self.path / name, offset, start, size)
            for name, offset, start, size in self.index["pieces"].get(about["key"], ())
        ]
        tensor = StoredTensor(values.dtype_named(about["dtype"]), tuple(about["shape"]), pieces)
        if sum(math.prod(piece.size) for piece in pieces) != math.prod(tensor.shape):
            raise DamagedFileError(f"{self.path / INDEX} lacks part of {about['key']}")
        return tensor

    def outline(self, value: Any) -> Any:
        """A value, with a `StoredTensor` in place of each tensor."""
        return values.decode(value, self.tensor)

    def read(self, value: Any) -> Any:
        """A value, with its tensors whole on the host."""
        return values.decode(value, lambda reference: self.tensor(reference).read())

    def optimizer_state_dict(self, record: Record, states: Mapping[str, Any]) -> dict[str, Any]:
        """The layout of `Optimizer.state_dict()`, around each parameter's state by name."""
        groups = self.read(record["optimizer"]["param_groups"])
        numbers = {name: n for n, name in enumerate(n for group in groups for n in group["params"])}
        state = {numbers[name]: states[name] for name in numbers if states[name] is not None}
        return {
            **self.read(record["optimizer"]["other"]),
            "state": {**state, **self.read(record["optimizer"]["other_state"])},
            "param_groups": [{**g, "params": [numbers[n] for n in g["params"]]} for g in groups],
        }


def first_undamaged(paths: Sequence[Path], check: Callable[[Path], Save]) -> Save:
    """The first save that passes `check`, with a warning if that is not the first."""
    faults = []
    for path in paths:
        try:
            save = check(path)
        except DamagedFileError as error:
            faults.append(str(error))
            continue
        if faults:
            message = f"DAMAGED CHECKPOINT: {'; '.join(faults)}. Using the earlier save {path}."
            if warnings.filters and warnings.filters[0] == ("ignore", None, Warning, None, 0):
                logging.getLogger(__name__).error(message)  # many scripts silence all warnings
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return save
    raise DamagedFileError(f"No save is undamaged: {'; '.join(faults)}")
