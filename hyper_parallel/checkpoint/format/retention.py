"""Which saves `keep=` may delete: only those of a run that this process resumed or wrote.

A job that failed to see its run, and began again from step 0, must not delete that run. So each
save names its run, and a job takes on that name only by loading from the same folder.
"""

import secrets
from dataclasses import dataclass, field
from itertools import dropwhile

from hyper_parallel.checkpoint.format import folder
from hyper_parallel.checkpoint.format.opening import NewerFormatError, open_save
from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location
from hyper_parallel.text import listing


@dataclass
class _History:
    """This process's dealings with one folder."""

    runs: list[str] = field(default_factory=list)
    """New saves belong to the last."""
    damaged: set[str] = field(default_factory=set)


_histories: dict[str, _History] = {}


def _history(root: Location) -> _History:
    return _histories.setdefault(str(root.resolved()), _History())


def note_resumed(save: Save, passed_over: list[Location]) -> None:
    if (path := save.path.resolved()).name.startswith("save-"):
        history = _history(path.parent)
        history.runs.append(save.run)
        history.damaged.update(each.name for each in passed_over)


def run_in(root: Location) -> str:
    runs = _history(root).runs
    runs[:] = runs or [secrets.token_hex(8)]
    return runs[-1]


def prune(newest: Location, keep: int) -> list[str]:
    """Delete old saves, and return what to warn of. A damaged one neither counts nor goes."""
    history, others, problems = _history(newest.parent), [], []
    for path in list(dropwhile(newest.__ne__, folder.saves_under(newest.parent)))[1:]:
        try:
            save = open_save(path)
            if save.run not in history.runs:
                others.append(path)
                continue
            save.check_sizes()
        except (DamagedFileError, NewerFormatError, OSError):
            continue
        if path.name not in history.damaged and (keep := keep - 1) < 1:
            try:
                folder.delete(path)
            except OSError as error:
                problems.append(f"Could not delete the old save {path}: {error}")
    if others:
        problems.append(
            f"ANOTHER RUN has saves in {newest.parent}, which this job did not resume: "
            f"{listing([path.name for path in others])}. keep= leaves them, but a load of the "
            f"folder now takes this job's. To go back to that run, load {others[0]}. If it is not "
            "needed, delete its saves."
        )
    return problems
