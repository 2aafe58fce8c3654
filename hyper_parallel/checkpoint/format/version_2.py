"""Writes and reads format 2, in which no file grows with the number of ranks.

The index has a rule for which rank wrote each box. That rank's own JSON file says where the piece
lies, and has its checksums. So a reader opens the files of just the ranks whose boxes it needs.
Each JSON file carries its own checksum and the save's id, and so needs no list to vouch for it.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property, partial
from typing import Any

import torch

from hyper_parallel.checkpoint.format import checksums, tensor_files, values
from hyper_parallel.checkpoint.format.checksums import (
    CheckedReader,
    Checksums,
    as_damage,
    digest_of,
)
from hyper_parallel.checkpoint.format.grid import Grid
from hyper_parallel.checkpoint.format.names import (
    FILE_OF_SECTION,
    FORMAT,
    INDEX,
    MANIFEST,
    is_our_file,
    record_file,
    tensor_file,
)
from hyper_parallel.checkpoint.format.pieces import StoredPiece, StoredTensor, SubclassPiece
from hyper_parallel.checkpoint.format.store import Advance, Record, Save
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location
from hyper_parallel.comm.regions import Region

VERSION = 2
_SHARDING_INFO = "DCP_SHARDING_INFO"  # the name under which torch's reader looks for the offsets


@dataclass
class HeldPiece:
    """A box of the tensor called `key`, in this rank's memory."""

    key: str
    start: tuple[int, ...]
    data: torch.Tensor


@dataclass
class RankPart:
    """What one rank writes."""

    record: Record = field(default_factory=dict)
    """The entries in which it differs from the index."""
    pieces: dict[str, list[HeldPiece]] = field(default_factory=dict)
    """By the kind of file."""
    subclasses: dict[str, Any] = field(default_factory=dict)
    """By a sharded tensor's key, this rank's box of it if that is an opaque subclass."""


@dataclass
class Index:
    record: Record
    grids: Mapping[str, Grid]
    """By each sharded tensor's key."""
    differing: list[str] = field(default_factory=list)
    copies: dict[str, list[Any]] = field(default_factory=dict)


def listing_sum(sizes: Mapping[str, int]) -> int:
    """Stands for a set of files and their sizes. Ranks add theirs up, and so need send no list."""
    texts = (f"{name} {size}" for name, size in sizes.items() if is_our_file(name))
    return sum(int(digest_of(text.encode())[:8], 16) for text in texts)


def write_rank(folder: Location, save_id: str, rank: int, part: RankPart) -> int:
    """Returns the `listing_sum` of the files."""
    files, pieces = {}, {}
    for kind, held in part.pieces.items():
        files[kind], its_pieces = write_pieces(folder / tensor_file(kind, rank), held)
        pieces.update({key: [kind, *where] for key, where in its_pieces.items()})
    content = {"files": files, "pieces": pieces, "subclasses": part.subclasses}
    content = {"id": save_id, "rank": rank, "record": part.record, **content}
    sizes = {tensor_file(kind, rank): about["bytes"] for kind, about in files.items()}
    sizes[record_file(rank)] = checksums.write_sealed(folder / record_file(rank), content)
    return listing_sum(sizes)


def write_pieces(file: Location, held: list[HeldPiece]) -> tuple[dict[str, Any], dict[str, Any]]:
    info = {piece.key: {"saved_offsets": piece.start} for piece in held}
    tensors = tensor_files.widest_first({piece.key: piece.data for piece in held})
    header = tensor_files.make_header(tensors, {_SHARDING_INFO: json.dumps(info)})
    offset, pieces = len(header), {}
    with contextlib.closing(file.create()) as sink:
        sink.write(header)
        for key, tensor in tensors.items():
            pieces[key] = [offset, tensor.nbytes, tensor_files.write_tensor(sink, tensor)]
            offset += tensor.nbytes
        sink.finish()
    return {"bytes": offset, "header": [len(header), digest_of(header)]}, pieces


def seal(folder: Location, save_id: str, run: str, index: Index, written: list[int]) -> None:
    """Write the index and then the manifest, given what each rank's `write_rank` returned."""
    numbers = {grid: number for number, grid in enumerate(dict.fromkeys(index.grids.values()))}
    content = {
        "id": save_id,
        "grids": [grid._asdict() for grid in numbers],
        "sharded": {key: numbers[grid] for key, grid in index.grids.items()},
        "record": index.record,
        "differing": index.differing,
        "copies": index.copies,
    }
    expected = sum(written) + listing_sum({INDEX: checksums.write_sealed(folder / INDEX, content)})
    folder.sync()
    sizes = folder.sizes()
    if listing_sum(sizes) != expected:
        raise OSError(
            "The folder does not hold the files that the ranks wrote. All must share one file "
            "system, and one job at a time may save there"
        )
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "id": save_id,
        "run": run,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "torch": str(torch.__version__),
        "world_size": len(written),
        "block_bytes": checksums.BLOCK_BYTES,
        "bytes": sum(sizes.values()),
        "listing": expected,
        "group_order": True,
    }
    checksums.write_sealed(folder / MANIFEST, manifest)
    folder.sync()


class SaveVersion2(Save):
    version = VERSION

    def __init__(self, path: Location, manifest: dict[str, Any]) -> None:
        super().__init__(path)
        self.id, self.run, self.created = manifest["id"], manifest["run"], manifest["created"]
        self.world_size, self.nbytes = manifest["world_size"], manifest["bytes"]
        self._block_bytes, self._listing = manifest["block_bytes"], manifest["listing"]
        self._is_in_group_order = manifest.get("group_order", False)
        self._holders: dict[int, dict[int, int]] = {}
        self._tables: dict[int, dict[str, Any]] = {}
        self._files: dict[tuple[str, int], Location] = {}

    def _read_json(self, name: str, **expected: Any) -> dict[str, Any]:
        data = checksums.read_whole(file := self.path / name, checksums.MAX_JSON_BYTES)
        if not checksums.is_sealed(data):
            raise DamagedFileError(f"{file} does not match its checksum")
        with as_damage(file):
            content = json.loads(data)
            if any(content[key] != value for key, value in {"id": self.id, **expected}.items()):
                raise DamagedFileError(f"{file} belongs to another save or rank")
        return content

    @cached_property
    def _index(self) -> dict[str, Any]:
        return self._read_json(INDEX)

    def _table(self, rank: int) -> dict[str, Any]:
        if rank not in self._tables:
            self._tables[rank] = self._read_json(record_file(rank), rank=rank)
        return self._tables[rank]

    def _sized(self, kind: str, rank: int) -> Location:
        file = tensor_files.file_in(
            self.path, tensor_file(kind, rank), self.path / record_file(rank)
        )
        with as_damage(file):
            checksums.check_size(file, self._table(rank)["files"][kind]["bytes"])
        return file

    def _file(self, kind: str, rank: int) -> Location:
        """We need nothing from its header. But other readers do, so a wrong one is damage."""
        if (kind, rank) not in self._files:
            with as_damage(file := self._sized(kind, rank)):
                nbytes, digest = self._table(rank)["files"][kind]["header"]
                if digest_of(file.read(nbytes)) != digest:
                    raise DamagedFileError(f"{file} does not match its checksum")
            self._files[kind, rank] = file
        return self._files[kind, rank]

    def record(self, rank: int | None = None) -> Record:
        with as_damage(self.path / INDEX):
            first, own = self._index["record"], {} if rank is None else self._table(rank)["record"]
            return {name: {**first[name], **own.get(name, {})} for name in FILE_OF_SECTION}

    def differing(self) -> list[str]:
        return self._index["differing"]

    def copies(self) -> Mapping[str, Any]:
        return self._index["copies"]

    def check_sizes(self) -> None:
        sizes = self.path.sizes()
        sizes.pop(MANIFEST, None)
        if listing_sum(sizes) != self._listing:  # find the file that is to blame
            self.record()
            for rank in range(self.world_size):
                for kind in self._table(rank)["files"]:
                    self._sized(kind, rank)

    def _checks(self, advance: Advance) -> Iterator[Callable[[], object]]:
        yield self.record
        for rank in range(self.world_size):
            for kind in dict.fromkeys(FILE_OF_SECTION.values()):
                yield partial(self._check_file, kind, rank, advance)
            self._tables.pop(rank, None)

    def _check_file(self, kind: str, rank: int, advance: Advance) -> None:
        table = self._table(rank)
        if kind not in table["files"]:
            return
        file, (header, _) = self._file(kind, rank), table["files"][kind]["header"]
        advance(header)
        step, size = self._block_bytes, table["files"][kind]["bytes"]
        block = memoryview(bytearray(min(step, size)))
        with as_damage(file), file.reading([(header, size)]) as read_into:
            reader = CheckedReader(file, read_into)
            for its_kind, offset, nbytes, digests in table["pieces"].values():
                expected = Checksums(offset, nbytes, step, digests)
                for done in range(0, nbytes if its_kind == kind else 0, step):
                    reader.read_into(expected, offset + done, block[: nbytes - done])
                    advance(min(step, nbytes - done))

    def _tensor(self, kind: str, about: dict[str, Any]) -> StoredTensor:
        key, dtype, shape = about["key"], values.dtype_named(about["dtype"]), tuple(about["shape"])
        whole = Region((0,) * len(shape), shape)
        if kind == "subclass":
            return StoredTensor.of(dtype, shape, [self._subclass(key, about, whole)])

        def pieces_in(box: Region) -> Iterable[StoredPiece | SubclassPiece]:
            if kind == "tensor":
                return [self._piece(key, about["rank"], whole)]
            with as_damage(self.path / INDEX):
                grid = Grid(**self._index["grids"][number := self._index["sharded"][key]])
                found = list(grid.boxes_in(box, whole))
            if not self._is_in_group_order:
                if number not in self._holders:
                    holders = self.listed_order.holders(key, grid.writers(), grid.ascends)
                    self._holders[number] = holders
                found = [(self._holders[number][rank], its_box) for rank, its_box in found]
            return [self._piece(key, rank, its_box) for rank, its_box in found]

        return StoredTensor(dtype, shape, pieces_in)

    def _piece(self, key: str, rank: int, box: Region) -> StoredPiece | SubclassPiece:
        table = self._table(rank)
        if key in table["subclasses"]:
            return self._subclass(key, table["subclasses"][key]["subclass"], box)
        if key not in table["pieces"]:
            raise DamagedFileError(f"{self.path / record_file(rank)} lacks its part of {key}")
        kind, offset, nbytes, digests = table["pieces"][key]
        expected = Checksums(offset, nbytes, self._block_bytes, digests)
        return StoredPiece(self._file(kind, rank), offset, box, expected)

    def _subclass(self, key: str, about: dict[str, Any], box: Region) -> SubclassPiece:
        inner = {name: self.tensor(reference) for name, reference in about["inner"].items()}
        context = partial(self.read, about["context"]) if "context" in about else None
        return SubclassPiece(
            key, box, about["class"], about["stride"], inner, context, about.get("settings")
        )
