"""A mounted file system: a disk, NFS, or a bucket that is made to look like one."""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location, ReadInto, Span

T = TypeVar("T")

_CORRUPT = (errno.EBADMSG, errno.ELOOP, getattr(errno, "EUCLEAN", errno.EBADMSG))
"""A file system's own check has failed. Not `EIO`, which is also how NFS reports a timeout."""
_NOT_IMPLEMENTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


@contextlib.contextmanager
def _naming(path: Path, *, reading: bool = False) -> Iterator[None]:
    """An error from an open file, such as a bad sector or a full disk, does not say which."""
    try:
        yield
    except OSError as error:
        if reading and error.errno in _CORRUPT:
            raise DamagedFileError(f"{path} cannot be read: {error.strerror}") from None
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _flush(descriptor: int) -> None:
    """Put an open file's contents on the disk."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync stops at the disk's cache
        import fcntl

        with contextlib.suppress(OSError):  # not every file system has it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@dataclass(frozen=True)
class LocalPath(Location):
    path: Path
    is_url: bool = field(default=False, compare=False)
    """Whether the user wrote it with `file://`."""

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalPath":
        return LocalPath(self.path / name, self.is_url)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "LocalPath":
        return replace(self, path=self.path.parent)

    def resolved(self) -> "LocalPath":
        return replace(self, path=Path(os.path.realpath(self.path)))

    def link_targets(self) -> list[Location]:
        return [(self / name).resolved() for name in self.names() if (self / name).is_link()]

    def for_user(self) -> Path | str:
        return self.path.as_uri() if self.is_url else self.path

    def _found(self, look: Callable[[Path], T]) -> T:
        """NFS remembers that a name was not there, until the folder above it is opened again."""
        try:
            return look(self.path)
        except FileNotFoundError:
            for folder in reversed(self.path.parents):
                with contextlib.suppress(OSError), os.scandir(folder):
                    pass
        return look(self.path)

    def names(self) -> list[str]:
        return self._found(os.listdir)

    def sizes(self) -> dict[str, int]:
        with self._found(os.scandir) as entries:
            return {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}

    def size(self) -> int:
        with contextlib.suppress(NotADirectoryError), _naming(self.path, reading=True):
            if stat.S_ISREG((status := self._found(os.stat)).st_mode):
                return status.st_size
        raise FileNotFoundError(errno.ENOENT, "There is no such file", str(self.path))

    @contextlib.contextmanager
    def reading(self, spans: Sequence[Span]) -> Iterator[ReadInto]:
        def read_into(offset: int, rest: memoryview) -> None:
            file.seek(offset)
            while len(rest):
                count = file.readinto(rest)
                if not count:
                    raise DamagedFileError(f"{self} ends early")
                rest = rest[count:]

        with _naming(self.path, reading=True), open(self.path, "rb", buffering=0) as file:
            yield read_into

    def create(self) -> "_NewFile":
        return _NewFile(self.path)

    def move_to(self, other: Location) -> None:
        assert isinstance(other, LocalPath)
        try:
            os.replace(self.path, other.path)  # on Windows, `move` would copy over an older file
        except OSError:
            shutil.move(self.path, other.path, copy_function=_copy)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def make_folder(self) -> None:
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            LocalPath(folder.parent).sync()

    def remove_folder(self) -> None:
        with contextlib.suppress(OSError):  # in a bucket, it went with its last file
            self.path.rmdir()

    def sync(self) -> None:
        if sys.platform == "win32":  # it cannot open a folder
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            _flush(descriptor)
        except OSError as error:
            if error.errno not in _NOT_IMPLEMENTED:  # a bucket has no folders to sync
                raise
        finally:
            os.close(descriptor)

    def is_link(self) -> bool:
        return self.path.is_symlink()


class _NewFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open(path, "xb", buffering=0)  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        with _naming(self._path):
            while len(rest):
                rest = rest[self._file.write(rest) :]

    def finish(self) -> None:
        with _naming(self._path):
            _flush(self._file.fileno())
            self._file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def _copy(source: str, target: str) -> None:
    """For a mounted bucket, which can neither rename a file nor write over one."""
    Path(target).unlink(missing_ok=True)
    with open(source, "rb") as old, contextlib.closing(_NewFile(Path(target))) as new:
        shutil.copyfileobj(old, new, 4 << 20)
        new.finish()
