"""Which parameters `frozen=False` may leave out: those that a resumed job will have anyway."""

import weakref
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.model.stages import Stages
from hyper_parallel.checkpoint.model.starting import drawn
from hyper_parallel.checkpoint.storage.location import Location
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.sharding import param_of

LEFT_OUT = "(frozen)"
"""What a save holds under the name of a parameter that was left out."""

_resumed: weakref.WeakKeyDictionary[nn.Module, set[tuple[str, str | None]]]
_resumed = weakref.WeakKeyDictionary()
"""A module's parameters that a save gave it, each with the folder whose saves must keep it.

That is the save's own, where a newer one takes its place. It is `None`, for any folder, if the save
left others out, since it then had a reason to keep this one.
"""


def note_resumed(stages: Stages, save: Save) -> None:
    saved = save.record()["model"]
    folder = None if LEFT_OUT in saved.values() else save.path.resolved().parent.identity()
    names = stages.parameter_names()
    for module, leaf, shard in stages.places():
        if saved.get(names[shard][0], LEFT_OUT) != LEFT_OUT:
            _resumed.setdefault(module, set()).add((leaf, folder))


def left_out(stages: Stages, optimizers: Sequence[Optimizer], root: Location) -> set[str]:
    """The names that a save in `root` does without. All ranks of the world call this."""
    states = (getattr(optimizer, "state", {}) for optimizer in optimizers)
    needed = {param for state in states for param, entry in state.items() if entry}
    needed, folder = needed.union(*map(drawn, stages.modules)), root.identity()
    for module, leaf, shard in stages.places():
        has_changed = (ours := param_of(shard)) is not None and ours.may_have_changed
        is_resumed = not {(leaf, None), (leaf, folder)}.isdisjoint(_resumed.get(module, ()))
        if shard.requires_grad or has_changed or is_resumed:
            needed.add(shard)
    names = stages.parameter_names()
    # One rank alone may have written its shard.
    kept = RankSet.world().distinct([n for p, own in names.items() if p in needed for n in own])
    return {name for own in names.values() for name in own}.difference(*(k.value for k in kept))
