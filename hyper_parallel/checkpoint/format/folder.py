"""The folder that holds a run's saves.

Note [Commit]
Object stores cannot rename, so a save is written in its final place, and its manifest last. While
that goes on, an empty file beside the folder marks it as unfinished. Without a valid manifest, a
marked folder is no save, and an unmarked one is a damaged save. Deletion is the mirror image: the
mark, then the manifest, then the rest. The number of a killed save is never used again, because
ranks that outlived the kill may still be writing there.

A killed save cannot be told from one that another job is writing, as the old self of a requeued job
may be. So each side first writes and then looks. Whoever clears a save adds a mark of their own,
and then looks for the manifest. The writer writes the manifest, and then looks for such a mark. At
least one sees the other, so a save is spared or never acknowledged. Numbers are claimed likewise.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hyper_parallel.checkpoint.format.foreign import refuse_foreign
from hyper_parallel.checkpoint.format.names import INDEX, MANIFEST, is_our_file, record_file
from hyper_parallel.checkpoint.format.opening import NewerFormatError, open_save
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location, attempts

_SAVE = re.compile(r"save-([0-9]{6,})")
_MARK = re.compile(r"\.unfinished-([0-9]{6,})-[0-9a-f]{16}")
_LEFT_BY_FORMAT_1 = re.compile(r"\.(?:saving|deleting)-[0-9a-f]{16}")
_ANOTHER_JOB = "Another job is saving to this folder, and only one at a time may"


@dataclass(frozen=True)
class Draft:
    """A save that is being written or deleted."""

    root: Location
    name: str
    id: str

    @property
    def folder(self) -> Location:
        return self.root / self.name

    @property
    def mark(self) -> Location:
        return self.root / f".unfinished-{self.name.removeprefix('save-')}-{self.id}"

    @staticmethod
    def marked(root: Location, name: str) -> "Draft":
        draft = Draft(root, name, secrets.token_hex(8))
        draft.mark.write(b"")
        root.sync()
        return draft

    def discard(self) -> None:
        _empty(self.folder)
        self.root.sync()
        self.mark.remove()


def number_of(save: Location) -> int | None:
    match = _SAVE.fullmatch(save.name)
    return int(match[1]) if match else None


def _number_in(name: str) -> int:
    """Of a save or a mark. Anything else has -1."""
    match = _SAVE.fullmatch(name) or _MARK.fullmatch(name)
    return int(match[1]) if match else -1


def is_save(path: Location) -> bool:
    """Whether `path` is one save, whole or not, under whatever name."""
    return _has_files_of_a_save(lambda name: (path / name).is_file())


def _has_files_of_a_save(has: Callable[[str], bool]) -> bool:
    return has(record_file(0)) or (has(MANIFEST) and has(INDEX))


def _has_manifest(path: Location) -> bool:
    if MANIFEST not in path.contents():
        return False
    try:
        open_save(path)
    except NewerFormatError:
        return True
    except DamagedFileError:
        return False
    return True


def saves_under(root: Location, names: list[str] | None = None) -> Iterator[Location]:
    """Newest first, damaged ones included. Each is looked at only when its turn comes."""
    names = root.contents() if names is None else names
    marked = set(map(_number_in, filter(_MARK.fullmatch, names)))
    for name in sorted(filter(_SAVE.fullmatch, names), key=_number_in, reverse=True):
        if _has_manifest(root / name) if _number_in(name) in marked else _was_a_save(root / name):
            yield root / name


def _was_a_save(path: Location) -> bool:
    """What pruning left to its owner is not one."""
    try:
        names = path.contents()
    except NotADirectoryError:
        return False
    except OSError:  # opening it will say what is wrong, and pruning can go past it
        return True
    is_renamed = all(any(n.startswith(ours) for n in names) for ours in (MANIFEST, INDEX))  # gzip
    return not names or is_renamed or any(map(is_our_file, names))


def find_saves(path: Location) -> Iterator[Location]:
    """The one save that `path` names, or those under it, newest first. There is at least one.

    Raises:
        FileNotFoundError: Listings prove that there is none, and nobody else's checkpoint either.
    """
    try:
        names, earlier = path.contents(), None
    except NotADirectoryError:
        raise NotADirectoryError(f"{path} is a file. Pass the folder that was saved to.") from None
    if _has_files_of_a_save(names.__contains__) or (
        _SAVE.fullmatch(path.name) and any(map(is_our_file, names))
    ):
        yield path
        return
    # A writer may have replaced the listed saves by the time that we look at them.
    while (ours := {name for name in names if _number_in(name) >= 0}) != earlier:
        saves = saves_under(path, names)
        if (newest := next(saves, None)) is not None:
            yield newest
            yield from saves
            return
        names, earlier = path.contents() if ours else names, ours
    refuse_foreign(path, names)
    raise FileNotFoundError(f"There is no complete save under {path}.")


def begin(root: Location) -> Draft:
    """Mark the next save as unfinished, and make room for it. See Note [Commit]."""
    if is_save(root):
        raise ValueError(f"{root} is itself a save. Save to the folder above it, or to a new one.")
    root.make_folder()
    names = []
    with contextlib.suppress(FileNotFoundError):  # a bucket has no empty folders
        names = root.names()
    for _ in attempts():
        number = max([0, *map(_number_in, names)]) + 1
        draft = Draft.marked(root, f"save-{number:06d}")
        names = [name for name in root.names() if name != draft.mark.name]
        if (draft.folder / MANIFEST).is_file():  # a cached listing may lack the newest save
            names.append(draft.name)
        if all(_number_in(name) < number for name in names):
            _clear_leftovers(root, names, marks_too=False)
            return draft
        draft.mark.remove()
    raise OSError(_ANOTHER_JOB)


def confirm(draft: Draft) -> list[str]:
    """After the manifest is written, raise unless the save will stay. Returns the older names."""
    names, number = draft.root.names(), _number_in(draft.name)
    if {name for name in names if _number_in(name) == number} - {draft.name, draft.mark.name}:
        raise OSError(_ANOTHER_JOB)
    try:
        open_save(draft.folder).check_sizes()
    except DamagedFileError as error:
        raise OSError(f"{error}. {_ANOTHER_JOB}") from None
    return [name for name in names if _number_in(name) < number]


def unmark(draft: Draft, older: list[str]) -> None:
    """Once it is confirmed. The marks of killed saves have kept their numbers till now."""
    draft.mark.remove()
    _clear_leftovers(draft.root, older, marks_too=True)
    draft.root.sync()


def _clear_leftovers(root: Location, names: list[str], *, marks_too: bool) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            if _LEFT_BY_FORMAT_1.fullmatch(name):
                _empty(root / name)
            elif match := _MARK.fullmatch(name):
                if (folder := root / f"save-{match[1]}").name in names:
                    _clear_if_unfinished(folder)
                if marks_too:
                    (root / name).remove()


def _clear_if_unfinished(folder: Location) -> None:
    if not _has_manifest(folder):
        claim = Draft.marked(folder.parent, folder.name)
        if _has_manifest(folder):
            claim.mark.remove()
        else:
            claim.discard()


def delete(save: Location) -> None:
    if not save.is_link():
        Draft.marked(save.parent, save.name).discard()


def _empty(folder: Location) -> None:
    """Remove our files, and the folder if that empties it. Links are left alone."""
    if folder.is_link():
        return
    with contextlib.suppress(NotADirectoryError):
        names = list(filter(is_our_file, folder.contents()))
        if MANIFEST in names:
            (folder / MANIFEST).remove()
            folder.sync()
            names.remove(MANIFEST)
        for name in names:
            (folder / name).remove()
    folder.remove_folder()
