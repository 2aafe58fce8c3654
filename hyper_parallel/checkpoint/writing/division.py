"""Which rank writes what.

Note [Written once]
A DTensor's placements say which ranks hold the same box, and the first of them writes it. Nothing
says that of plain values: BatchNorm's statistics and `extra` differ from rank to rank, an unsharded
model's weights do not. So the first rank that has a name writes its value, and the others compare
digests and write only what differs. Between stages, a difference is an error.

Of the ranks that have the same layout, one speaks for all. So what a rank sends and receives
grows with the number of stages, not of ranks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hyper_parallel.checkpoint.format import values
from hyper_parallel.checkpoint.format.grid import Grid
from hyper_parallel.checkpoint.format.names import FILE_OF_SECTION
from hyper_parallel.checkpoint.format.version_2 import Index, RankPart
from hyper_parallel.checkpoint.writing.entries import Plain
from hyper_parallel.checkpoint.writing.snapshot import Name, Snapshot, clash
from hyper_parallel.comm.ranks import SharedValue

OnAllRanks = Callable[[Callable[[], Any]], list[SharedValue]]
"""Runs an action, and gives its distinct results. An error on one rank is raised on all."""

Sharded = tuple[str, Grid]
"""A DTensor's key and grid."""


class _Contents(NamedTuple):
    entries: dict[Name, tuple[Sharded, ...]]
    span: list[int]
    copies: dict[str, list[Any]]

    @staticmethod
    def of(snapshot: Snapshot) -> "_Contents":
        entries = snapshot.entries
        extra = entries.get(("extra", "value")) if snapshot.is_part else None
        found = values.dicts_in(extra.encoded) if extra and extra.shards else ()
        copies = {path: [p for p in pairs if values.copy_of(p[1])] for path, pairs in found}
        return _Contents(
            {name: tuple((s.key, s.grid) for s in entry.shards) for name, entry in entries.items()},
            sorted(snapshot.span) if snapshot.is_part else [],
            {path: pairs for path, pairs in copies.items() if pairs},
        )

    def stage(self) -> object:
        return {name for section, name in self.entries if section == "model"}, self.span


class Division:
    """All ranks make one together."""

    def __init__(self, snapshot: Snapshot, rank: int, on_all: OnAllRanks) -> None:
        self._snapshot, self._rank = snapshot, rank
        self._layouts = on_all(lambda: _Contents.of(snapshot))
        self._mine = next(alike for alike in self._layouts if rank in alike.ranks)
        self.holders: dict[Name, SharedValue] = {}
        """The first layout that has each name, with its ranks."""
        self._grids: dict[str, Grid] = {}
        for alike in self._layouts:
            for name, sharded in alike.value.entries.items():
                self.holders.setdefault(name, alike)
                for key, grid in sharded:
                    self._grids.setdefault(key, grid)
        self._digests: dict[Name, int] = {}
        self._firsts = {
            name: first for alike in on_all(self._publish) for name, first in alike.value.items()
        }
        self._differing = {name: None for alike in on_all(self._compare) for name in alike.value}
        if repeated := self._repeated():
            self._compare_boxes(on_all(lambda: self._box_digests(repeated)))

    def _is_first(self, name: Name) -> bool:
        return self.holders[name].ranks[0] == self._rank

    def _publish(self) -> dict[Name, tuple[int, Any]]:
        """The digest and the value of each entry that this rank is the first to have."""
        self._check_complete()
        entries = self._snapshot.entries
        is_alone = len(self._layouts) == len(self._mine.ranks) == 1
        first = {entry for name, entry in entries.items() if self._is_first(name)}
        digests = {}
        for entry in dict.fromkeys(entries.values()):
            digests[entry] = 0 if is_alone else entry.digest()
            self._label(entry.plain, "" if entry in first else f"rank{self._rank}.")
        self._digests = {name: digests[entry] for name, entry in entries.items()}
        return {n: (self._digests[n], e.encoded) for n, e in entries.items() if self._is_first(n)}

    def _label(self, held: Sequence[Plain], prefix: str) -> None:
        for about, piece in held:
            piece.key = prefix + piece.key
            about.update(key=piece.key, rank=self._rank)

    def _check_complete(self) -> None:
        """The ranks that this one expects to write a DTensor's boxes must have that DTensor."""
        if len(self._layouts) == 1:
            return
        held = [
            {s for each in alike.value.entries.values() for s in each} for alike in self._layouts
        ]
        layout_of = {rank: n for n, alike in enumerate(self._layouts) for rank in alike.ranks}
        writers: dict[Grid, set[int]] = {}
        for key, grid in sorted(held[layout_of[self._rank]], key=lambda sharded: sharded[0]):
            if grid not in writers:
                writers[grid] = {layout_of[rank] for rank in grid.writers()}
            for number in writers[grid]:
                if (key, grid) not in held[number]:
                    raise ValueError(
                        f"Cannot save {key}: rank {self._layouts[number].ranks[0]} lacks its part. "
                        "All ranks of its mesh must have it, and shard it in the same way."
                    )

    def _own(self) -> list[Name]:
        return [name for name, digest in self._digests.items() if digest != self._firsts[name][0]]

    def _compare(self) -> list[str]:
        """The model's entries of which this rank has its own."""
        snapshot, own = self._snapshot, self._own()
        stage = self._mine.value.stage()
        others = [alike for alike in self._layouts if alike.value.stage() != stage]
        for name in own if snapshot.is_part else ():
            # Nothing but their values tells unsharded stages with the same names from replicas.
            is_replica = not snapshot.span and name[1] in snapshot.parameters
            first = self.holders[name]
            if name[0] in ("model", "state") and (is_replica or any(first is t for t in others)):
                raise clash(name, f"ranks {first.ranks[0]} and {self._rank}")
        return [name for section, name in own if section == "model"]

    def _repeated(self) -> set[tuple[Name, int]]:
        """The DTensors that are on more than one mesh, by their entry and their place in it."""
        return {
            (name, place)
            for alike in self._layouts[1:]
            for name, sharded in alike.value.entries.items()
            for place, pair in enumerate(
                zip(sharded, self.holders[name].value.entries[name], strict=False)
            )
            if pair[0] != pair[1] and name[0] != "extra"
        }

    def _box_digests(self, repeated: set[tuple[Name, int]]) -> dict[Any, int]:
        return {
            (name, place, shard.key, shard.grid): shard.digest()
            for name, entry in self._snapshot.entries.items()
            for place, shard in enumerate(entry.shards)
            if (name, place) in repeated and shard.is_first_replica
        }

    def _compare_boxes(self, found: Sequence[SharedValue]) -> None:
        sums: dict[Any, Counter[Sharded]] = defaultdict(Counter)
        for alike in found:
            for (name, place, key, grid), digest in alike.value.items():
                sums[name, place][key, grid] += digest
        for (name, _), by_mesh in sums.items():
            ((key, grid), first), *others = by_mesh.items()
            for (_, other), digest in others:
                if digest != first and self._snapshot.is_part:
                    raise clash(name, f"ranks {grid.ranks[0]} and {other.ranks[0]}")
                if digest != first:
                    raise ValueError(
                        f"{key} has other values on ranks outside its mesh, and a save holds one "
                        "model. Shard it on a mesh of all ranks, or pass a pipeline's stages as a "
                        "list."
                    )

    def own_part(self) -> RankPart:
        entries, own = self._snapshot.entries, self._own()
        part = RankPart(pieces=defaultdict(list))
        for section, name in own:
            part.record.setdefault(section, {})[name] = entries[section, name].encoded
        written = {entries[name] for name in (*own, *filter(self._is_first, entries))}
        for entry in dict.fromkeys(entries.values()):
            pieces = [piece for _, piece in entry.plain] if entry in written else []
            for shard in entry.shards:
                if not shard.is_first_replica or shard.grid != self._grids[shard.key]:
                    continue
                if shard.subclass is None:
                    shard.held[0].piece.key, shard.held[0].piece.start = shard.key, shard.start
                else:
                    self._label(shard.held, f"rank{self._rank}.")
                    part.subclasses[shard.key] = shard.subclass
                pieces += [piece for _, piece in shard.held]
            if pieces:
                part.pieces[FILE_OF_SECTION[entry.section]] += pieces
        return part

    def index(self) -> Index:
        index = Index({section: {} for section in FILE_OF_SECTION}, self._grids, [*self._differing])
        for section, name in self.holders:
            index.record[section][name] = self._firsts[section, name][1]
        for alike in self._layouts:
            for path, pairs in alike.value.copies.items():
                index.copies.setdefault(path, []).extend(pairs)
        return index
