"""Reads format 1, which has one CRC for each file and an index of every rank's pieces.

A rank that needs part of a file goes through all of it once, and notes the digests of its blocks
on the way. So the bytes that it then loads are those that passed the CRC.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from hyper_parallel.checkpoint.format import checksums, values
from hyper_parallel.checkpoint.format.checksums import Checksums, Digester, as_damage, digest_of
from hyper_parallel.checkpoint.format.names import INDEX, MANIFEST, record_file
from hyper_parallel.checkpoint.format.pieces import StoredPiece, StoredTensor
from hyper_parallel.checkpoint.format.store import Advance, Record, Save
from hyper_parallel.checkpoint.format.tensor_files import file_in
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location
from hyper_parallel.comm.regions import Region


class SaveVersion1(Save):
    version = 1
    run = "format 1"  # it does not say, so all of them in a folder count as one run

    def __init__(self, path: Location, manifest: dict[str, Any]) -> None:
        super().__init__(path)
        self._files = {
            file_in(path, name, path / MANIFEST).name: (int(of["bytes"]), int(of["crc32"]))
            for name, of in manifest["files"].items()
        }
        self.id = digest_of(json.dumps(self._files).encode())
        self.nbytes = sum(nbytes for nbytes, _ in self._files.values())
        self._scanned: dict[str, Checksums] = {}
        with as_damage(path / INDEX):
            index = self._read_json(INDEX)
            self.world_size, self.created = index["world_size"], index["created"]
            self._pieces: dict[str, list[Any]] = index["pieces"]
            self._most_pieces = max(map(len, self._pieces.values()), default=0)
            for name in {piece[0] for pieces in self._pieces.values() for piece in pieces}:
                self._listed(name)
            for rank in range(self.world_size):
                self._listed(record_file(rank))

    def _listed(self, name: str) -> Location:
        if name not in self._files:
            raise DamagedFileError(f"{self.path / MANIFEST} does not list {name!r}")
        return self.path / name

    def _checked_size(self, name: str) -> int:
        checksums.check_size(self._listed(name), size := self._files[name][0])
        return size

    def _check_crc(self, name: str, crc: int) -> None:
        if crc != self._files[name][1]:
            raise DamagedFileError(f"{self.path / name} does not match its checksum")

    def _read_json(self, name: str) -> Any:
        size = self._checked_size(name)
        with as_damage(self.path / name):
            data = (self.path / name).read(size)
            self._check_crc(name, zlib.crc32(data))
            return json.loads(data)

    def _scan(self, name: str, advance: Advance = lambda nbytes: None) -> Checksums:
        if name not in self._scanned:
            size, file, step = self._checked_size(name), self.path / name, checksums.BLOCK_BYTES
            crc, digester, memory = 0, Digester(), memoryview(bytearray(min(size, step)))
            with as_damage(file), file.reading([(0, size)]) as read_into:
                for offset in range(0, size, step):
                    read_into(offset, block := memory[: size - offset])
                    crc = zlib.crc32(block, crc)
                    digester.add(block)
                    advance(len(block))
            self._check_crc(name, crc)
            self._scanned[name] = Checksums(0, size, step, digester.digests())
        return self._scanned[name]

    @cached_property
    def _first_record(self) -> Record:
        return self._read_json(record_file(0))

    def record(self, rank: int | None = None) -> Record:
        with as_damage(self.path / record_file(rank or 0)):
            own = self._read_json(record_file(rank)) if rank else {}
            record = {
                section: {**self._first_record[section], **own.get(section, {})}
                for section in ("model", "state", "optimizer", "extra")
            }
        if about := record["optimizer"]:  # later versions have one entry for each optimizer
            record["optimizer"] = {"only": {"dict": [list(pair) for pair in about.items()]}}
        return record

    def differing(self) -> list[str]:
        files = map(record_file, range(1, self.world_size))
        return list({name: None for file in files for name in self._read_json(file)["model"]})

    def check_sizes(self) -> None:
        for name in self._files:
            self._checked_size(name)

    def _checks(self, advance: Advance) -> Iterator[Callable[[], object]]:
        yield from (partial(self._scan, name, advance) for name in self._files)
        yield lambda: [
            self.tensor(reference)
            for entries in self.record().values()
            for reference in values.references(entries.values())
        ]

    def _tensor(self, kind: str, about: dict[str, Any]) -> StoredTensor:
        with as_damage(self.path / INDEX):
            listed = sorted(self._pieces.get(about["key"], ()), key=lambda piece: piece[2])
            pieces = {
                int(name.rpartition("-")[2].removesuffix(".safetensors")): StoredPiece(
                    self.path / name, offset, Region(tuple(start), tuple(size))
                )
                for name, offset, start, size in listed
            }
        if sum(piece.box.numel for piece in pieces.values()) != math.prod(about["shape"]):
            raise DamagedFileError(f"{self.path / INDEX} lacks part of {about['key']}")

        def may_ascend(ranks: list[int]) -> bool:
            """Two cuts along one dimension interleave the ranks, and the cuts are not recorded.

            But the lowest has the first box and, unless a shard is empty, the highest the last.
            """
            is_complete = len(ranks) == self._most_pieces > 0
            return not is_complete or (ranks[0], ranks[-1]) == (min(ranks), max(ranks))

        def pieces_in(box: Region) -> Iterator[StoredPiece]:
            holders = self.listed_order.holders(about["key"], list(pieces), may_ascend)
            for rank, named in pieces.items():
                if named.box.overlap(box).numel:
                    piece = pieces[holders[rank]]
                    yield replace(piece, box=named.box, checksums=self._scan(piece.file.name))

        return StoredTensor(values.dtype_named(about["dtype"]), tuple(about["shape"]), pieces_in)
