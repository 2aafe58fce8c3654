"""Checksums of blocks of a file, and JSON files that carry their own.

A rank that needs part of a piece reads only the blocks around that part, and checks them in the
memory into which it has read them. XXH3 is used because it is several times as fast as that read;
zlib's CRC is slower than the read.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location, ReadInto, Span

BLOCK_BYTES = 1 << 20
MAX_JSON_BYTES = 256 << 20
_DIGITS = 16

digest_of = xxh3_64_hexdigest


@dataclass(frozen=True, eq=False)
class Checksums:
    """The digests, joined, of the blocks into which `nbytes` from `offset` of a file are cut."""

    offset: int
    nbytes: int
    block_bytes: int
    digests: str

    def around(self, span: Span) -> Span:
        """The whole blocks that hold `span`."""
        start, end = (each - self.offset for each in span)
        end = min(end + -end % self.block_bytes, self.nbytes)
        return self.offset + start - start % self.block_bytes, self.offset + end


class Digester:
    """Makes `Checksums.digests` from bytes that come in runs of any length."""

    def __init__(self) -> None:
        self._digests: list[str] = []
        self._block, self._filled = xxh3_64(), 0

    def add(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while len(rest):
            part = rest[: BLOCK_BYTES - self._filled]
            self._block.update(part)
            rest, self._filled = rest[len(part) :], (self._filled + len(part)) % BLOCK_BYTES
            if not self._filled:
                self._digests.append(self._block.hexdigest())
                self._block.reset()

    def digests(self) -> str:
        return "".join(self._digests) + (self._block.hexdigest() if self._filled else "")


class CheckedReader:
    """Reads one file. No byte reaches the caller's memory but by way of a check."""

    def __init__(self, file: Location, read_into: ReadInto) -> None:
        self._file, self._read_into = file, read_into
        self._kept: tuple[Span, memoryview] | None = None
        """The last block of which only a part was wanted. The next read often wants another."""

    def read_into(self, checksums: Checksums | None, offset: int, rest: memoryview) -> None:
        if checksums is None:
            self._read_into(offset, rest)
            return
        while len(rest):
            start, end = span = checksums.around((offset, offset + 1))
            count = min(end - offset, len(rest))
            if count <= 0:
                raise DamagedFileError(f"{self._file} is too short for what it should hold")
            if count == end - start:
                self._read_block(checksums, start, rest[:count])
            else:
                if self._kept is None or self._kept[0] != span:
                    self._kept = span, memoryview(bytearray(end - start))
                    self._read_block(checksums, start, self._kept[1])
                rest[:count] = self._kept[1][offset - start :][:count]
            offset, rest = offset + count, rest[count:]

    def _read_block(self, checksums: Checksums, start: int, block: memoryview) -> None:
        self._read_into(start, block)
        first = (start - checksums.offset) // checksums.block_bytes * _DIGITS
        if digest_of(block) != checksums.digests[first : first + _DIGITS]:
            raise DamagedFileError(f"{self._file} does not match its checksum")


@contextlib.contextmanager
def missing_as_damage(file: Location) -> Iterator[None]:
    """Around reading a file of a save. "Not found" is damage if the folder's listing agrees.

    It never stays a `FileNotFoundError`, which a script would take for "nothing saved yet".
    """
    try:
        yield
    except FileNotFoundError:
        with contextlib.suppress(FileNotFoundError):
            if file.name not in file.parent.contents() or file.name not in file.parent.sizes():
                raise DamagedFileError(f"{file} is missing") from None
        if file.name not in file.parent.contents():  # it was being deleted
            raise DamagedFileError(f"{file} is missing") from None
        raise OSError(f"{file} is listed, but was not found when it was read. Try again.") from None


@contextlib.contextmanager
def as_damage(file: Location) -> Iterator[None]:
    """Around reading a file of a save, and taking apart what it holds."""
    try:
        with missing_as_damage(file):
            yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise DamagedFileError(f"{file} is damaged ({repr(error)[:200]})") from None


def check_size(file: Location, expected: int) -> None:
    with as_damage(file):
        if (size := file.size()) != expected:
            raise DamagedFileError(f"{file} has {size} bytes, and was written with {expected}")


def read_whole(file: Location, most: int) -> bytearray:
    with as_damage(file):
        if (size := file.size()) > most:
            raise DamagedFileError(f"{file} has {size} bytes, more than such a file can")
        return file.read(size)


def _seal(body: bytes | bytearray) -> bytes:
    return f', "xxh3": "{digest_of(body)}"}}\n'.encode()


_SEAL_BYTES = len(_seal(b""))


def write_sealed(file: Location, content: dict[str, Any]) -> int:
    """Write a JSON object whose last member is the digest of all before it. Returns its size."""
    body = json.dumps(content, allow_nan=False).encode()[:-1]
    if len(body) + _SEAL_BYTES > MAX_JSON_BYTES:
        raise ValueError(
            f"What is not a tensor would take {len(body) >> 20} MiB in {file.name}, and the limit "
            f"is {MAX_JSON_BYTES >> 20}. Make large arrays and byte strings tensors"
        )
    file.write(body + _seal(body))
    return len(body) + _SEAL_BYTES


def is_sealed(data: bytes | bytearray) -> bool:
    return data[-_SEAL_BYTES:] == _seal(data[:-_SEAL_BYTES])
