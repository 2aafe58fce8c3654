"""Finds the save that all ranks will load. What only some of them see is an error."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from torch import nn

from hyper_parallel.checkpoint.format import folder, retention
from hyper_parallel.checkpoint.format.opening import first_undamaged, open_save
from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location, attempts
from hyper_parallel.comm.ranks import RankSet

T = TypeVar("T")


def use_newest(
    path: Location, models: Sequence[nn.Module], rank_set: RankSet, use: Callable[[Save], T]
) -> T:
    """What `use` makes of the newest undamaged save. It must raise on all ranks or on none."""
    tried = []

    def attempt(candidate: Location) -> tuple[Save, T]:
        tried.append(candidate)
        save = _open(candidate, rank_set)
        return save, use(save)

    save, result = first_undamaged(_candidates(path, rank_set), attempt)
    retention.note_resumed(save, tried[:-1], models)
    return result


def _candidates(path: Location, rank_set: RankSet) -> Iterator[Location]:
    mine: list[Location] = []
    absent: list[FileNotFoundError] = []

    def look() -> list[str]:
        try:
            mine[:] = folder.find_saves(path)
        except FileNotFoundError as error:
            mine.clear()
            absent.append(error)
        return [save.name if save != path else "" for save in mine]

    for _ in attempts():
        views = rank_set.run(look)
        if len(views) == 1:
            break
    if not any(view.value for view in views):
        raise absent[-1]
    seeing = next(view for view in views if view.value)
    if blind := [view for view in views if not view.value]:
        raise _unshared(path, seeing.ranks[0], blind[0].ranks[0])
    # Another job may be saving there, so that no two listings are alike.
    names = {name for view in views for name in view.value}
    return (path / n if n else path for n in sorted(names, key=lambda n: (len(n), n), reverse=True))


def _open(path: Location, rank_set: RankSet) -> Save:
    found: list[Save | DamagedFileError] = []

    def look() -> str | None:
        try:
            found.append(save := open_save(path))
        except DamagedFileError as error:
            found.append(error)
            return None
        return save.id

    for _ in attempts():
        first, *others = views = rank_set.run(look)
        if not others:
            if isinstance(found[-1], DamagedFileError):
                raise found[-1]
            return found[-1]
        if all(view.value for view in views):
            raise ValueError(
                f"Ranks {first.ranks[0]} and {others[0].ranks[0]} have different saves at {path}. "
                "All must pass the same path, on storage that they share."
            )
    seeing, *_, blind = sorted(views, key=lambda view: view.value is None)
    raise _unshared(path, seeing.ranks[0], blind.ranks[0])


def _unshared(path: Location, seeing: int, blind: int) -> Exception:
    """Never a `FileNotFoundError`, on which a script would begin again from step 0."""
    return RuntimeError(
        f"Rank {seeing} sees a save, and rank {blind} does not. Check that all pass the same path "
        f"(here it is {path}), and that it is mounted on every host."
    )
