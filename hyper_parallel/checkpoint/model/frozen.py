"""Which parameters `frozen=False` may leave out: those that a resumed job will have anyway."""

import contextlib
from collections.abc import Iterator, Sequence

from torch.optim import Optimizer

from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.model.stages import Stages
from hyper_parallel.checkpoint.model.starting import drawn
from hyper_parallel.checkpoint.storage.location import Location
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.sharding import param_of

LEFT_OUT = "(frozen)"
"""What a save holds under the name of a parameter that was left out."""

_LOADED = "_hyper_parallel_loaded"
"""A module's attribute: its parameters that a save gave it, each with a folder that must keep it.

Weights that were only loaded to start from are kept in their own folder, where a newer save takes
their place. What a job resumed is kept in any, for which there is `None`.
"""


@contextlib.contextmanager
def noting_load(stages: Stages, save: Save, with_optimizer: bool) -> Iterator[None]:
    """Around the load of `save`: note what later saves must keep for it."""
    saved, names = save.record()["model"], stages.parameter_names()
    is_resume = with_optimizer or LEFT_OUT in saved.values()
    folder = None if is_resume else save.path.resolved().parent.identity()
    held = {p for p, own in names.items() if saved.get(own[0], LEFT_OUT) != LEFT_OUT}
    for module, leaf, shard in stages.places():
        if shard in held:
            vars(module).setdefault(_LOADED, set()).add((leaf, folder))
    others = (param_of(shard) for shard in names if shard not in held)
    unchanged = [ours.history for ours in others if ours and not ours.history.has_changed]
    yield
    for history in unchanged:  # the load has copied them onto themselves
        history.has_changed = False
    for ours in filter(None, map(param_of, names)) if is_resume else ():
        ours.history.note_resumed()


def left_out(stages: Stages, optimizers: Sequence[Optimizer], root: Location) -> set[str]:
    """The names that a save in `root` does without. All ranks of the world call this."""
    states = (getattr(optimizer, "state", {}) for optimizer in optimizers)
    needed = {param for state in states for param, entry in state.items() if entry}
    needed, folder = needed.union(*map(drawn, stages.modules)), root.identity()
    names = stages.parameter_names()
    is_sharded = any(map(param_of, names))
    for module, leaf, shard in stages.places():
        # Nothing is known of a parameter in no unit, which might be a teacher beside the model.
        may_differ = ours.history.may_differ() if (ours := param_of(shard)) else is_sharded
        is_loaded = not {(leaf, None), (leaf, folder)}.isdisjoint(vars(module).get(_LOADED, ()))
        if shard.requires_grad or may_differ or is_loaded:
            needed.add(shard)
    # One rank alone may have written its shard.
    kept = RankSet.world().distinct([n for p, own in names.items() if p in needed for n in own])
    return {name for own in names.values() for name in own}.difference(*(k.value for k in kept))
