"""What checkpoints ask of storage. An object store can do all of it: nothing renames a folder."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

Span = tuple[int, int]
"""The offset of a first byte, and of the one after the last."""
ReadInto = Callable[[int, memoryview], None]
"""Fills the memory from an offset of a file, or raises `DamagedFileError`."""


class DamagedFileError(RuntimeError):
    """Proof that a file is missing or is not what was written. A failure to read it is none."""


_PAUSES = (0, 0.1, 0.4, 1.5)


def attempts() -> Iterator[None]:
    """For looking at what another host has just written, or has long been able to see."""
    for seconds in _PAUSES:
        time.sleep(seconds)
        yield


class Sink(Protocol):
    """A new file, written from start to end."""

    def write(self, data: bytes | memoryview) -> None: ...

    def finish(self) -> None:
        """Once this returns, the file is stored for good."""

    def close(self) -> None:
        """Give up on it, unless it is finished."""


class Location(ABC):
    """A file or a folder, which need not exist. As text it never shows credentials."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def resolved(self) -> "Location":
        """The one spelling that all ways to name this place share."""

    @abstractmethod
    def for_user(self) -> Path | str:
        """What names it in another call."""

    @abstractmethod
    def names(self) -> list[str]:
        """All that is in this folder."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The files in this folder, from one listing."""

    @abstractmethod
    def size(self) -> int:
        """Of this file. For what is not one, it raises `FileNotFoundError`."""

    @abstractmethod
    def reading(self, spans: Sequence[Span]) -> AbstractContextManager[ReadInto]:
        """Open this file. `spans` are all that will be read, in order."""

    @abstractmethod
    def create(self) -> Sink: ...

    @abstractmethod
    def move_to(self, other: "Location") -> None:
        """Put this file in the place of another one."""

    @abstractmethod
    def remove(self) -> None:
        """Delete this file, if it exists."""

    @abstractmethod
    def make_folder(self) -> None:
        """With its parents, unless it exists."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Only if it is empty."""

    @abstractmethod
    def sync(self) -> None:
        """Store the names in this folder for good."""

    def is_link(self) -> bool:
        return False

    def link_targets(self) -> list["Location"]:
        """Where the links in this folder lead."""
        return []

    def identity(self) -> str:
        """The same for all spellings of this place, whatever their protocol's name."""
        return str(self.resolved())

    def contents(self) -> list[str]:
        """`names`, or none if the folder is proved absent. It never raises `FileNotFoundError`.

        Storage also says "not found" of a mistyped bucket, of a link to a disk that is not mounted,
        and now and then of what exists. So the listing of the folder above has to agree.
        """
        with contextlib.suppress(FileNotFoundError):
            return self.names()
        try:
            above = self.parent
        except ValueError:
            raise OSError(f"{self} does not exist. Check the bucket's name.") from None
        is_listed = False
        with contextlib.suppress(PermissionError):  # a policy may allow this prefix alone
            is_listed = above != self and self.name in above.contents()
        with contextlib.suppress(FileNotFoundError):
            return self.names()
        if is_listed and self.name in above.contents():
            raise OSError(f"{self} is listed but not found. Is it a link that leads nowhere?")
        return []

    def is_file(self) -> bool:
        try:
            self.size()
        except FileNotFoundError:
            return False
        return True

    def read(self, nbytes: int) -> bytearray:
        """The file's first bytes."""
        data = bytearray(nbytes)
        with self.reading([(0, nbytes)]) as read_into:
            read_into(0, memoryview(data))
        return data

    def write(self, data: bytes) -> None:
        sink = self.create()
        try:
            sink.write(data)
            sink.finish()
        finally:
            sink.close()
