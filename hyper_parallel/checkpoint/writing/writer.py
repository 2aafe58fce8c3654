"""Writes a snapshot. It touches neither the model nor the default process group."""

import builtins
import contextlib
from collections.abc import Callable
from typing import Any

from hyper_parallel.checkpoint.format import folder, version_2
from hyper_parallel.checkpoint.format.retention import Lineage
from hyper_parallel.checkpoint.storage.location import attempts
from hyper_parallel.checkpoint.warning import warn_loudly
from hyper_parallel.checkpoint.writing.division import Division
from hyper_parallel.checkpoint.writing.snapshot import Snapshot
from hyper_parallel.comm.failures import Failure
from hyper_parallel.comm.ranks import RankSet, SharedValue


class Writer:
    """All ranks run one together. See Note [Commit] in format/folder.py."""

    def __init__(
        self, lineage: Lineage, snapshot: Snapshot, keep: int | None, rank_set: RankSet
    ) -> None:
        self._lineage, self._root = lineage, lineage.root
        self._snapshot, self._keep, self._rank_set = snapshot, keep, rank_set
        self._draft: folder.Draft | None = None
        """On rank 0, until it is committed."""

    def run(self) -> Any:
        try:
            division = Division(self._snapshot, self._rank_set.rank, self._on_all)
            draft = folder.Draft(self._root, *self._on_first(self._begin))
            written: list[int] = []
            self._on_all(lambda: written.append(self._write(draft, division)))
            written = self._rank_set.gather_numbers(written)
            problems = self._on_first(lambda: self._commit(draft, division, written))
        finally:
            self._snapshot.release()  # a kept exception must not keep a copy of the model
        for problem in problems if self._rank_set.rank == 0 else ():
            warn_loudly(problem)
        return draft.folder.for_user()

    def _begin(self) -> tuple[str, str]:
        self._draft = folder.begin(self._root)
        return self._draft.name, self._draft.id

    def _write(self, draft: folder.Draft, division: Division) -> int:
        if not any(draft.mark.is_file() for _ in attempts()):
            raise FileNotFoundError(
                "This rank cannot see the folder that rank 0 made. All ranks must pass the same "
                "path, on a file system that they share"
            )
        draft.folder.make_folder()
        part = division.own_part()
        written = version_2.write_rank(draft.folder, draft.id, self._rank_set.rank, part)
        self._snapshot.check_unchanged()
        return written

    def _commit(self, draft: folder.Draft, division: Division, written: list[int]) -> list[str]:
        """Returns what to warn of: once the save exists, nothing makes it fail."""
        self._lineage.note_written(draft.id)
        version_2.seal(draft.folder, draft.id, self._lineage.run, division.index(), written)
        older = folder.confirm(draft)
        self._draft = None
        try:
            folder.unmark(draft, older)
            return [] if self._keep is None else self._lineage.prune(draft.folder, self._keep)
        except OSError as error:
            return [f"{draft.folder} is complete, but tidying up after it failed: {error}"]

    def _on_first(self, action: Callable[[], Any]) -> Any:
        return self._on_all(action if self._rank_set.rank == 0 else tuple)[0].value

    def _on_all(self, action: Callable[[], Any]) -> list[SharedValue]:
        return self._rank_set.run(action, self._give_up)

    def _give_up(self, failure: Failure) -> Exception:
        """All ranks have stopped writing. Had one died instead, the draft would keep its mark."""
        if self._draft is not None:
            with contextlib.suppress(OSError):
                self._draft.discard()
        kind = getattr(builtins, failure.name, RuntimeError)
        if not issubclass(kind, OSError) and kind is not ValueError:
            kind = RuntimeError
        return kind(
            f"Saving to {self._root} failed on rank {failure.rank}: "
            f"{failure.text.rstrip('.') or failure.name}. Earlier saves are untouched."
        )
