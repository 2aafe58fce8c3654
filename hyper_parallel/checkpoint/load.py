"""Loads a save onto any mesh. Everything is read and checked before anything changes."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from hyper_parallel.checkpoint import background
from hyper_parallel.checkpoint.format.listed_order import ListedOrder
from hyper_parallel.checkpoint.format.pieces import Reads
from hyper_parallel.checkpoint.format.store import Save
from hyper_parallel.checkpoint.model.access import shards_of
from hyper_parallel.checkpoint.model.changes import being_loaded, not_reentrant
from hyper_parallel.checkpoint.model.frozen import noting_load
from hyper_parallel.checkpoint.model.loading import ModelLoad
from hyper_parallel.checkpoint.model.stages import (
    Models,
    Optimizers,
    Stages,
    is_list_of_stages,
    listed,
    meshes_of,
)
from hyper_parallel.checkpoint.optimizer.loading import OptimizerLoad
from hyper_parallel.checkpoint.reading.choice import use_newest
from hyper_parallel.checkpoint.reading.extra import plan_extra
from hyper_parallel.checkpoint.reading.model import names_in_all_stages, plan_model, record_for
from hyper_parallel.checkpoint.reading.optimizers import plan_optimizers
from hyper_parallel.checkpoint.storage.paths import PathOrUrl, locate
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.device.discovery import on_rank_device


class _Read(NamedTuple):
    """This rank's part of a save, checked and in memory."""

    save: Save
    models: list[ModelLoad]
    optimizers: list[OptimizerLoad]
    extra: Any


@on_rank_device()
def load_checkpoint(
    path: PathOrUrl, model: Models, optimizer: Optimizers = None, *, strict: bool = True
) -> Any:
    """Load a save onto any mesh. Everything is read and checked before anything changes.

    All ranks of the model's mesh must call this; with a list of stages, all of the world.

    Args:
        path: A folder of saves, of which the newest undamaged one is loaded, or one save. It may
            be a URL.
        model: The model, sharded or not, or a list of this rank's pipeline stages. It may be on
            the meta device.
        optimizer: One or a list, whose state is loaded too.
        strict: `False` loads the names that both the save and the model have, and logs the rest.
            It also accepts ranks' own values that cannot follow to a new world or new stages.

    Returns:
        The `extra` that this rank saved, or rank 0's if the world size has changed.

    Raises:
        FileNotFoundError: No rank sees a save.
    """
    with not_reentrant():
        if (failure := background.wait()) is not None:
            message = f"The last non-blocking save failed: {failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        rank_set = RankSet.world()
        if not is_list_of_stages(model):
            (module,) = Stages.of(model).modules
            rank_set = RankSet.holding([*shards_of(module), *module.buffers()])
        rank_set.announce("loads a checkpoint")
        with rank_set.raising_together("All ranks must load in the same way.") as call:
            stages, optimizers, root = Stages.of(model), listed(optimizer), locate(path)
            call += [f"a list={stages.is_part}", f"optimizer={optimizer is not None}", f"{strict=}"]
        read = use_newest(
            root,
            stages.modules,
            rank_set,
            lambda save: _read(save, stages, optimizers, rank_set, strict),
        )
        with rank_set.raising_together():
            for load in read.models:
                load.materialize()
        with rank_set.raising_together(), stages.showing_shards(writing=True):
            _commit(read, stages, optimizers)
        return read.extra


def _read(
    save: Save, stages: Stages, optimizers: Sequence[Optimizer], rank_set: RankSet, strict: bool
) -> _Read:
    with rank_set.raising_together():
        loads = list(map(ModelLoad, stages.modules))
    held = names_in_all_stages(loads, rank_set) if stages.is_part else None
    with rank_set.raising_together():
        tensors = {name: tensor for load in loads for name, tensor in load.tensors.items()}
        save.listed_order = ListedOrder(meshes_of(tensors.values()))
        record, reads = record_for(save, stages, loads, strict), Reads()
        plan_model(save, record, loads, held, reads, strict=strict)
        extra = plan_extra(save, record["extra"]["value"], tensors, reads, strict)
        optimizer_loads = plan_optimizers(save, record, stages, optimizers, reads, strict=strict)
    with rank_set.raising_together():
        reads.run()
    return _Read(save, loads, optimizer_loads, extra)


def _commit(read: _Read, stages: Stages, optimizers: Sequence[Optimizer]) -> None:
    with noting_load(stages, read.save, bool(optimizers)), being_loaded(stages.modules, optimizers):
        for optimizer_load in read.optimizers:
            optimizer_load.commit()
        for load in read.models:
            load.commit()
