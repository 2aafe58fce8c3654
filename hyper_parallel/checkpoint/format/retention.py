"""Which saves `keep=` may delete: those that this process wrote, and those that it resumed.

A job that failed to see its run, and began again from step 0, must not delete that run. So each
save names its run, and a model takes on that name only by being loaded from the same folder.
"""

import secrets
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import NamedTuple

from torch import nn

from hyper_parallel.checkpoint.format import folder
from hyper_parallel.checkpoint.format.opening import NewerFormatError, open_save
from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location
from hyper_parallel.text import listing


class _Resume(NamedTuple):
    run: str
    number: int
    """The save's. Later ones of its run are not what the model grew from."""
    modules: weakref.WeakSet[nn.Module]


@dataclass
class _History:
    """This process's dealings with one folder."""

    new_run: str = field(default_factory=lambda: secrets.token_hex(8))
    resumes: list[_Resume] = field(default_factory=list)
    written: set[str] = field(default_factory=set)
    damaged: set[str] = field(default_factory=set)


_histories: dict[str, _History] = {}


def _history(root: Location) -> _History:
    return _histories.setdefault(root.identity(), _History())


def _within(models: Iterable[nn.Module]) -> list[nn.Module]:
    """A model may be wrapped between its load and its save."""
    return [module for model in models for module in model.modules()]


def note_resumed(save: Save, passed_over: list[Location], models: Sequence[nn.Module]) -> None:
    if (number := folder.number_of(path := save.path.resolved())) is not None:
        history = _history(path.parent)
        history.resumes.append(_Resume(save.run, number, weakref.WeakSet(_within(models))))
        history.damaged.update(each.name for each in passed_over)


class Lineage:
    """The saves in one folder that a model has come from."""

    def __init__(self, root: Location, models: Sequence[nn.Module]) -> None:
        self.root, self._history = root, _history(root)
        modules = _within(models) if self._history.resumes else []
        self._resumes = [r for r in self._history.resumes if not r.modules.isdisjoint(modules)]
        self.run = self._resumes[-1].run if self._resumes else self._history.new_run

    def note_written(self, save_id: str) -> None:
        self._history.written.add(save_id)

    def _has(self, save: Save) -> bool:
        number = folder.number_of(save.path) or 0
        return save.id in self._history.written or any(
            save.run == resume.run and number <= resume.number for resume in self._resumes
        )

    def prune(self, newest: Location, keep: int) -> list[str]:
        """Delete old saves, and return what to warn of. A damaged one neither counts nor goes."""
        others, problems, linked = [], [], self.root.link_targets()
        for path in list(dropwhile(newest.__ne__, folder.saves_under(self.root)))[1:]:
            if path.name in self._history.damaged:
                continue
            try:
                if not self._has(save := open_save(path)):
                    others.append(path)
                    continue
                save.check_sizes()
            except (DamagedFileError, NewerFormatError, OSError):
                continue
            if (keep := keep - 1) < 1 and path.resolved() not in linked:
                try:
                    folder.delete(path)
                except OSError as error:
                    problems.append(f"Could not delete the old save {path}: {error}")
        if others:
            problems.append(
                f"ANOTHER RUN has saves in {self.root}, which this model was not resumed from: "
                f"{listing([path.name for path in others])}. keep= leaves them, but a load of the "
                f"folder now takes this job's. To go back to that run, load {others[0]}. If it is "
                "not needed, delete its saves."
            )
        return problems
