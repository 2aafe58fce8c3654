"""The folder that holds a run's saves.

Note [Commit]
A save is written in a hidden folder with a random name, synced, and then renamed to `save-N`. So a
`save-N` was complete when it got its name, and no file in it is ever written again. Deletion is
the mirror image: a folder is hidden by a rename before its first file goes.
"""

import contextlib
import os
import re
import secrets
from pathlib import Path

MANIFEST = "checkpoint.json"
INDEX = "index.json"

_SAVE = re.compile(r"save-([0-9]{6,})")
_HIDDEN = re.compile(r"\.(?:saving|deleting)-[0-9a-f]{16}")
_OUR_FILE = re.compile(
    r"checkpoint\.json|index\.json|rank-[0-9]{5,}\.json"
    r"|(?:model|optimizer|extra)-[0-9]{5,}\.safetensors"
)


def local_path(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    if not text or "://" in text:
        raise ValueError(f"The path must name a folder on a mounted file system, not {text!r}.")
    return Path(text).expanduser().absolute()


def record_file(rank: int) -> str:
    return f"rank-{rank:05d}.json"


def tensor_file(section: str, rank: int) -> str:
    return f"{section}-{rank:05d}.safetensors"


def is_save(path: Path) -> bool:
    """Whether `path` is one save, whole or not, under whatever name."""
    return (path / record_file(0)).exists() or (
        (path / MANIFEST).exists() and (path / INDEX).exists()
    )


def _numbered(root: Path) -> list[tuple[int, Path]]:
    matches = (_SAVE.fullmatch(name) for name in os.listdir(root))
    return sorted(((int(match[1]), root / match[0]) for match in matches if match), reverse=True)


def saves_under(root: Path) -> list[Path]:
    """Newest first, damaged ones included. What pruning left to its owner is not a save."""

    def holds_only_foreign_files(path: Path) -> bool:
        with contextlib.suppress(OSError):
            names = os.listdir(path)
            return bool(names) and not any(map(_OUR_FILE.fullmatch, names))
        return False

    folders = (path for _, path in _numbered(root) if not path.is_file())
    return [path for path in folders if not holds_only_foreign_files(path)]


def find_saves(path: Path) -> list[Path]:
    """The one save that `path` names, or those under it, newest first."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}: it does not exist.")
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Pass the folder that was saved to.")
    if is_save(path):
        return [path]
    if saves := saves_under(path):
        return saves
    if _SAVE.fullmatch(path.name) and any(map(_OUR_FILE.fullmatch, os.listdir(path))):
        return [path]
    if (path / ".metadata").exists():
        raise ValueError(
            f"{path} was written by torch.distributed.checkpoint. Load it with get_state_dict, "
            "dcp.load and set_state_dict."
        )
    if (path / "model.safetensors").exists() or (path / "model.safetensors.index.json").exists():
        raise ValueError(f"{path} holds a model in Hugging Face's layout. Use load_pretrained.")
    raise FileNotFoundError(f"There is no complete save under {path}.")


def sync(path: Path) -> None:
    """Put a file, or the names in a folder, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Create a folder and its parents, durably."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync(folder.parent)


def begin(root: Path) -> Path:
    """A new hidden folder to write a save in. See Note [Commit]."""
    if is_save(root):
        raise ValueError(f"{root} is itself a save. Save to the folder above it, or to a new one.")
    make_folder(root)
    for name in filter(_HIDDEN.fullmatch, os.listdir(root)):  # what a killed job left
        with contextlib.suppress(OSError):
            delete(root / name)
    draft = root / f".saving-{secrets.token_hex(8)}"
    draft.mkdir()
    return draft


def commit(draft: Path) -> Path:
    sync(draft)
    last = max((number for number, _ in _numbered(draft.parent)), default=0)
    save = draft.rename(draft.with_name(f"save-{last + 1:06d}"))
    sync(save.parent)
    return save


def delete(folder: Path) -> None:
    """Remove our files, and the folder if that empties it. Links are left alone."""
    if folder.is_symlink() or not folder.is_dir():
        return
    hidden = folder.rename(folder.with_name(f".deleting-{secrets.token_hex(8)}"))
    sync(hidden.parent)
    for name in filter(_OUR_FILE.fullmatch, os.listdir(hidden)):
        (hidden / name).unlink()
    if os.listdir(hidden):
        hidden.rename(folder)
    else:
        hidden.rmdir()
