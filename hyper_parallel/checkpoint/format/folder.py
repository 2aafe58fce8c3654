"""The folder that holds a run's saves.

Note [Commit]
Object stores cannot rename, so a save is written in its final place, and its manifest last. While
that goes on, an empty file beside the folder marks it as unfinished. Without a valid manifest, a
marked folder is no save, and an unmarked one is a damaged save. Deletion is the mirror image: the
mark, then the manifest, then the rest. The number of a killed save is never used again, because
ranks that outlived the kill may still be writing there.
"""

import contextlib
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from hyper_parallel.checkpoint.format.names import INDEX, MANIFEST, is_our_file, record_file
from hyper_parallel.checkpoint.format.opening import NewerFormatError, open_save
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location

_SAVE = re.compile(r"save-([0-9]{6,})")
_MARK = re.compile(r"\.unfinished-([0-9]{6,})-[0-9a-f]{16}")
_LEFT_BY_FORMAT_1 = re.compile(r"\.(?:saving|deleting)-[0-9a-f]{16}")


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


def is_save(path: Location) -> bool:
    """Whether `path` is one save, whole or not, under whatever name."""
    return (path / record_file(0)).is_file() or (
        (path / MANIFEST).is_file() and (path / INDEX).is_file()
    )


def _has_manifest(path: Location) -> bool:
    try:
        open_save(path)
    except NewerFormatError:
        return True
    except DamagedFileError:
        return False
    return True


def saves_under(root: Location) -> Iterator[Location]:
    """Newest first, damaged ones included. Each is looked at only when its turn comes."""
    names = root.names()
    marked = {f"save-{match[1]}" for match in map(_MARK.fullmatch, names) if match}
    for name in sorted(filter(_SAVE.fullmatch, names), key=lambda n: int(n[5:]), reverse=True):
        if _has_manifest(root / name) if name in marked else _was_a_save(root / name):
            yield root / name


def _was_a_save(path: Location) -> bool:
    """What pruning left to its owner is not one."""
    try:
        if (path / MANIFEST).is_file():
            return True
        names = path.names()
    except NotADirectoryError:
        return False
    except (DamagedFileError, OSError):  # opening it will say what is wrong
        return True
    is_renamed = all(any(n.startswith(ours) for n in names) for ours in (MANIFEST, INDEX))  # gzip
    return not names or is_renamed or any(map(is_our_file, names))


def find_saves(path: Location) -> Iterator[Location]:
    """The one save that `path` names, or those under it, newest first. There is at least one."""
    if is_save(path):
        yield path
        return
    try:
        saves = saves_under(path)
        newest = next(saves, None)
        names = path.names() if newest is None else []
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no checkpoint at {path}: it does not exist.") from None
    except NotADirectoryError:
        raise NotADirectoryError(f"{path} is a file. Pass the folder that was saved to.") from None
    if newest is not None:
        yield newest
        yield from saves
    elif _SAVE.fullmatch(path.name) and any(map(is_our_file, names)):
        yield path
    elif ".metadata" in names:
        raise ValueError(
            f"{path} was written by torch.distributed.checkpoint. Load it with get_state_dict, "
            "dcp.load and set_state_dict."
        )
    elif "model.safetensors" in names or "model.safetensors.index.json" in names:
        raise ValueError(f"{path} holds a model in Hugging Face's layout. Use load_pretrained.")
    else:
        raise FileNotFoundError(f"There is no complete save under {path}.")


def begin(root: Location) -> Draft:
    """Mark the next save as unfinished, and make room for it. See Note [Commit]."""
    if is_save(root):
        raise ValueError(f"{root} is itself a save. Save to the folder above it, or to a new one.")
    root.make_folder()
    names = []
    with contextlib.suppress(FileNotFoundError):  # a bucket has no empty folders
        names = root.names()
    numbers = (_SAVE.fullmatch(name) or _MARK.fullmatch(name) for name in names)
    last = max((int(match[1]) for match in numbers if match), default=0)
    _clear_leftovers(root, names, marks_too=False)
    return Draft.marked(root, f"save-{last + 1:06d}")


def unmark(draft: Draft) -> None:
    """After the manifest is written. The marks of killed saves have kept their numbers till now."""
    draft.mark.remove()
    _clear_leftovers(draft.root, draft.root.names(), marks_too=True)
    draft.root.sync()


def _clear_leftovers(root: Location, names: list[str], *, marks_too: bool) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            if _LEFT_BY_FORMAT_1.fullmatch(name):
                _empty(root / name)
            elif match := _MARK.fullmatch(name):
                if not _has_manifest(folder := root / f"save-{match[1]}"):
                    _empty(folder)
                if marks_too:
                    (root / name).remove()


def delete(save: Location) -> None:
    if not save.is_link():
        Draft.marked(save.parent, save.name).discard()


def _empty(folder: Location) -> None:
    """Remove our files, and the folder if that empties it. Links are left alone."""
    if folder.is_link():
        return
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = list(filter(is_our_file, folder.names()))
        if MANIFEST in names:
            (folder / MANIFEST).remove()
            folder.sync()
            names.remove(MANIFEST)
        for name in names:
            (folder / name).remove()
    folder.remove_folder()
