"""An object store, or whatever else fsspec opens. Retries and paged listings are its driver's."""

import bisect
import contextlib
import errno
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location, ReadInto, Span

_REQUEST_BYTES = 32 << 20
"""The most that one request fetches, and so the most that a reader holds."""
_GAP_BYTES = 16 << 10
"""Spans this close share a request: the bytes between them cost far less than another one."""
_KEPT_ERRORS = (FileNotFoundError, NotADirectoryError, PermissionError)


@dataclass(frozen=True)
class Url(Location):
    fs: Any = field(compare=False, repr=False)
    path: str
    """As `fs` takes it."""
    text: str = field(repr=False)
    """As the user takes it, with any credentials."""
    secrets: tuple[str, ...] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return without(self.secrets, self.text)

    def __truediv__(self, name: str) -> "Url":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}", text=f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Url":
        if self.text.count("/") < 3:
            raise ValueError(f"There is nothing above {self}.")
        return replace(self, path=posixpath.dirname(self.path), text=posixpath.dirname(self.text))

    def resolved(self) -> "Url":
        return self

    def identity(self) -> str:
        host = self.text.split("/")[2].rpartition("@")[2]  # of a server, unless `path` has it
        return f"{type(self.fs).__name__} {'' if host in self.path else host} {self.path}"

    def for_user(self) -> str:
        return self.text

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """Drivers raise errors of their own classes, which may quote the whole URL."""
        try:
            yield
        except Exception as error:
            kind = next((kind for kind in _KEPT_ERRORS if isinstance(error, kind)), OSError)
            text = without(self.secrets, str(error)) or type(error).__name__
            raise kind(f"{self}: {text}") from None

    def _entries(self) -> dict[str, dict[str, Any]]:
        with self._asking():
            self.fs.invalidate_cache()  # other ranks have written since
            entries = self.fs.ls(self.path, detail=True)
            own = self.path.strip("/")
            if [(e["name"].lstrip("/"), e["type"]) for e in entries] == [(own, "file")]:
                raise NotADirectoryError(errno.ENOTDIR, "It is a file")
        inside = (entry for entry in entries if entry["name"].strip("/") != own)
        return {posixpath.basename(entry["name"].rstrip("/")): entry for entry in inside}

    def names(self) -> list[str]:
        return list(self._entries())

    def sizes(self) -> dict[str, int]:
        return {name: e["size"] for name, e in self._entries().items() if e["type"] == "file"}

    def size(self) -> int:
        with self._asking():
            self.fs.invalidate_cache()
            info = self.fs.info(self.path)
            if info["type"] != "file":
                raise FileNotFoundError("There is no such file")
        return info["size"]

    @contextlib.contextmanager
    def reading(self, spans: Sequence[Span]) -> Iterator[ReadInto]:
        ends = _ends_of_runs(spans)
        held, first = memoryview(b""), 0

        def read_into(offset: int, rest: memoryview) -> None:
            nonlocal held, first
            while len(rest):
                if not first <= offset < first + len(held):
                    end = min(ends[bisect.bisect_right(ends, offset)], offset + _REQUEST_BYTES)
                    held = memoryview(b"")  # the old goes before the new comes
                    held, first = self._fetch(offset, end), offset
                part = held[offset - first :][: len(rest)]
                rest[: len(part)] = part
                offset, rest = offset + len(part), rest[len(part) :]

        yield read_into

    def _fetch(self, start: int, end: int) -> memoryview:
        from fsspec.implementations.arrow import ArrowFSWrapper

        # For a read from the start, the driver of hdfs:// opens a stream, and then seeks in it.
        options = {"seekable": True} if isinstance(self.fs, ArrowFSWrapper) else {}
        with self._asking():
            data = memoryview(self.fs.cat_file(self.path, start=start or None, end=end, **options))
        if len(data) == end - start:
            return data
        if self.size() < end:
            raise DamagedFileError(f"{self} ends early")
        raise OSError(f"{self}: the store sent {len(data)} bytes in place of {end - start}")

    def create(self) -> "_Upload":
        return _Upload(self)

    def move_to(self, other: Location) -> None:
        assert isinstance(other, Url)
        with self._asking():
            self.fs.cp_file(self.path, other.path)  # not `mv`, which takes names for patterns
        self.remove()

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._asking():
            self.fs.rm_file(self.path)

    def make_folder(self) -> None:
        # Asked for a folder in a bucket that does not exist, a driver makes the bucket.
        top, _, below = self.path[1:].partition("/")
        with self._asking():
            if below and self.fs.exists(self.path[0] + top):
                self.fs.makedirs(self.path, exist_ok=True)

    def remove_folder(self) -> None:
        with contextlib.suppress(OSError):  # in a bucket, it went with its files
            if self.names():  # some drivers would remove those too
                return
            with contextlib.suppress(OSError), self._asking():
                self.fs.rmdir(self.path)
            with self._asking():  # the object by which a mount or a console marks a folder
                self.fs.rm_file(f"{self.path}/")

    def sync(self) -> None:
        pass


class _Upload:
    def __init__(self, url: Url) -> None:
        self._url = url
        with url._asking():
            self._file = url.fs.open(url.path, "wb")

    def write(self, data: bytes | memoryview) -> None:
        with self._url._asking():
            self._file.write(data)

    def finish(self) -> None:
        with self._url._asking():
            self._file.close()

    def close(self) -> None:
        if not self._file.closed:
            with contextlib.suppress(Exception):
                self._file.discard()
            with contextlib.suppress(Exception):  # or its finaliser would upload what it has
                self._file.closed = True


def _ends_of_runs(spans: Sequence[Span]) -> list[int]:
    ends: list[int] = []
    for start, end in sorted(spans):
        if ends and start <= ends[-1] + _GAP_BYTES:
            ends[-1] = max(ends[-1], end)
        else:
            ends.append(end)
    return ends


def without(secrets: Sequence[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text
