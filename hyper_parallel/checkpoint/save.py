"""All-or-nothing sharded saves. See Note [Commit] in format/folder.py."""

import builtins
import contextlib
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from torch import nn
from torch.optim import Optimizer

from hyper_parallel.checkpoint import background
from hyper_parallel.checkpoint.format import folder, store
from hyper_parallel.checkpoint.format.tensor_files import DamagedFileError, write_json
from hyper_parallel.checkpoint.model.names import check_is_model
from hyper_parallel.checkpoint.snapshot import Snapshot
from hyper_parallel.comm.agreement import (
    Failure,
    Gather,
    RankSet,
    check_same,
    raise_on_all_ranks,
    run_on_all_ranks,
    this_rank,
)
from hyper_parallel.comm.groups import gather_objects

T = TypeVar("T")


@overload
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    blocking: Literal[True] = True,
    keep: int | None = None,
) -> Path: ...


@overload
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    blocking: Literal[False],
    keep: int | None = None,
) -> Future[Path]: ...


@overload
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    blocking: bool,
    keep: int | None = None,
) -> Path | Future[Path]: ...


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    blocking: bool = True,
    keep: int | None = None,
) -> Path | Future[Path]:
    """Add a save to the folder `path`. It is either complete and on the disk, or does not exist.

    All ranks of the world must call this, and an error on one is raised on all.

    Args:
        path: A folder on a file system that all ranks share.
        model: The model, sharded or not.
        optimizer: If given, its state is saved too.
        extra: This rank's own values, which `load_checkpoint` returns.
        blocking: With `False`, return once the state has been copied to the host, and write it in
            the background. A failure is then raised by the future, and again by the next save.
        keep: If given, delete all but this many of the newest saves afterwards.

    Returns:
        The save's own folder, or with `blocking=False` a future of it.
    """
    groups = RankSet.world().announce("saves a checkpoint").groups
    with raise_on_all_ranks(groups):
        background.raise_failure()
        check_is_model(model)
        root = folder.local_path(path)
        if keep is not None and (isinstance(keep, bool) or not isinstance(keep, int) or keep < 1):
            raise ValueError(f"keep must be None or a whole number from 1 up, not {keep!r}.")
    snapshot = Snapshot.take(model, optimizer, extra, copy=not blocking)
    check_same(
        [f"blocking={bool(blocking)}", f"optimizer={optimizer is not None}", *snapshot.facts],
        groups,
        hint="All ranks must save the same model in the same way.",
    )
    if blocking:
        return _Writer(root, snapshot, keep, lambda mine: gather_objects(mine, groups)).run()
    with raise_on_all_ranks(groups):
        gather = background.own_gather()
    return background.start(_Writer(root, snapshot, keep, gather).run)


class _Writer:
    """Writes a snapshot. It touches neither the model nor the default process group."""

    def __init__(self, root: Path, snapshot: Snapshot, keep: int | None, gather: Gather) -> None:
        self._root, self._snapshot, self._keep, self._gather = root, snapshot, keep, gather
        self._rank = this_rank()

    def run(self) -> Path:
        try:
            draft = self._root / self._on_first(lambda: folder.begin(self._root).name)
            try:
                digests = self._on_all(lambda: self._look(draft))
                written = self._on_all(lambda: self._write(draft, digests))
                name = self._on_first(lambda: self._commit(draft, written))
            except Exception:
                if self._rank == 0:
                    with contextlib.suppress(OSError):
                        folder.delete(draft)
                raise
            return self._root / name
        finally:
            self._snapshot.release()  # a kept exception must not keep a copy of the model

    def _look(self, draft: Path) -> Any:
        if not draft.is_dir():
            raise FileNotFoundError(
                "This rank cannot see the folder that rank 0 made. All ranks must pass the same "
                "path, on a file system that they share"
            )
        return self._snapshot.digests()

    def _write(self, draft: Path, digests: list[Any]) -> store.Checksums:
        record, pieces = self._snapshot.own_part(digests)
        files = {}
        for section, held in pieces.items():
            name = folder.tensor_file(section, self._rank)
            files[name] = store.write_pieces(draft / name, held)
        name = folder.record_file(self._rank)
        return {**files, name: write_json(draft / name, record)}

    def _commit(self, draft: Path, written: list[store.Checksums]) -> str:
        files = {name: checksum for part in written for name, checksum in part.items()}
        store.seal(draft, files, len(written), self._snapshot.sharded_sizes)
        save = folder.commit(draft)
        if self._keep is not None:
            _prune(save, self._keep)
        return save.name

    def _on_first(self, action: Callable[[], str]) -> str:
        return self._on_all(action if self._rank == 0 else str)[0]

    def _on_all(self, action: Callable[[], T]) -> list[T]:
        return run_on_all_ranks(action, self._gather, self._rank, self._error)

    def _error(self, failure: Failure) -> Exception:
        kind = getattr(builtins, failure.name, RuntimeError)
        if not issubclass(kind, OSError) and kind is not ValueError:
            kind = RuntimeError
        return kind(
            f"Saving to {self._root} failed on rank {failure.rank}: "
            f"{failure.text.rstrip('.') or failure.name}. Earlier saves are untouched."
        )


def _prune(newest: Path, keep: int) -> None:
    """Delete old saves. One that cannot be read neither counts nor goes: it may not be ours."""
    saves = folder.saves_under(newest.parent)
    for path in saves[saves.index(newest) + 1 :]:
        try:
            store.Save(path).check_sizes()
        except (DamagedFileError, store.NewerFormatError, OSError):
            continue
        keep -= 1
        if keep < 1:
            try:
                folder.delete(path)
            except OSError as error:
                warnings.warn(f"Could not delete the old save {path}: {error}", stacklevel=1)
