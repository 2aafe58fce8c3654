"""Finds the save that all ranks will load. What only some of them see is an error."""

from collections.abc import Callable, Container, Sequence
from typing import TypeVar

from torch import nn

from hyper_parallel.checkpoint.format import folder, retention
from hyper_parallel.checkpoint.format.opening import open_save
from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location, attempts
from hyper_parallel.checkpoint.warning import warn_loudly
from hyper_parallel.comm.ranks import RankSet

T = TypeVar("T")

_MOST_OVERTAKEN = 10


def use_newest(
    path: Location, models: Sequence[nn.Module], rank_set: RankSet, use: Callable[[Save], T]
) -> T:
    """What `use` makes of the newest undamaged save. It must raise on all ranks or on none.

    After each failure it lists the folder again: a save that another job has pruned meanwhile was
    not damaged, and has a successor.
    """
    faults: dict[Location, str] = {}
    while True:
        saves = _down_to_untried(path, faults, rank_set)
        if saves[-1] in faults:
            raise DamagedFileError(f"No save is undamaged: {'; '.join(faults[s] for s in saves)}")
        *damaged, candidate = saves
        if len(faults) - len(damaged) >= _MOST_OVERTAKEN:
            raise OSError(f"The saves in {path} are deleted faster than they load. Raise keep=.")
        try:
            save = _open(candidate, rank_set)
            result = use(save)
        except DamagedFileError as error:
            faults[candidate] = str(error)
            continue
        if damage := "; ".join(faults[each] for each in damaged):
            warn_loudly(f"DAMAGED CHECKPOINT: {damage}. Using the earlier save {candidate}.")
        retention.note_resumed(save, damaged, models)
        return result


def _down_to_untried(
    path: Location, tried: Container[Location], rank_set: RankSet
) -> list[Location]:
    """The saves from the newest to the first that is not in `tried`. Older ones cost nothing."""
    absent: list[FileNotFoundError] = []

    def look() -> list[str]:
        names = []
        try:
            for save in folder.find_saves(path):
                names.append(save.name if save != path else "")
                if save not in tried:
                    break
        except FileNotFoundError as error:
            absent.append(error)
        return names

    for _ in attempts():
        views = rank_set.run(look)
        if len(views) == 1:
            break
    if not any(view.value for view in views):
        raise DamagedFileError(f"{path} vanished while it was being read") if tried else absent[-1]
    seeing = next(view for view in views if view.value)
    if blind := [view for view in views if not view.value]:
        raise _unshared(path, seeing.ranks[0], blind[0].ranks[0])
    # Another job may be saving there, so that no two listings are alike.
    names = sorted({name for view in views for name in view.value}, key=lambda n: (len(n), n))
    saves = [path / name if name else path for name in reversed(names)]
    return saves[: next((n for n, save in enumerate(saves, 1) if save not in tried), None)]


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
