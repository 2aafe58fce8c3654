"""Loads a save onto any mesh. Everything is checked before anything changes."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.checkpoint import background
from hyper_parallel.checkpoint.format import folder, values
from hyper_parallel.checkpoint.format.store import Record, Save, first_undamaged
from hyper_parallel.checkpoint.format.tensor_files import StoredTensor
from hyper_parallel.checkpoint.model.loading import ModelLoad
from hyper_parallel.checkpoint.model.names import parameter_names
from hyper_parallel.checkpoint.optimizer.forms import from_named
from hyper_parallel.checkpoint.optimizer.loading import OptimizerLoad
from hyper_parallel.checkpoint.optimizer.members import members_of
from hyper_parallel.checkpoint.tensors.source import Remote, Saved, StateSource
from hyper_parallel.comm.agreement import (
    RankSet,
    check_same,
    raise_on_all_ranks,
    this_rank,
    world_size,
)
from hyper_parallel.comm.groups import gather_objects
from hyper_parallel.comm.regions import region_of
from hyper_parallel.sharding import shards_on_all_ranks
from hyper_parallel.text import listing
from hyper_parallel.torch_internals.dtensor import local_or_self

# These choose a kernel for the machine at hand, which need not be the one that saved.
_NOT_RESTORED = ("foreach", "fused", "capturable", "differentiable")


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Load a save onto any mesh. Everything is checked before anything changes.

    All ranks of the model's mesh must call this.

    Args:
        path: A folder of saves, of which the newest undamaged one is loaded, or one save.
        model: The model, sharded or not. It may be on the meta device.
        optimizer: If given, its state is loaded too.

    Returns:
        The `extra` that this rank saved, or rank 0's if the world size has changed.

    Raises:
        FileNotFoundError: There is no save.
    """
    if (failure := background.wait()) is not None:
        warnings.warn(f"The last non-blocking save failed: {failure}", RuntimeWarning, stacklevel=2)
    load = ModelLoad(model)
    rank_set = load.rank_set.announce("loads a checkpoint")
    save = _choose(path, rank_set, with_optimizer=optimizer is not None)
    with raise_on_all_ranks(rank_set.groups):
        record = _record_for(save, model, load)
        _plan_model(save, record, load)
        extra = save.read(record["extra"]["value"])
        if optimizer is not None and load.is_meta:  # a rehearsal, which allocates nothing
            _plan_optimizer(save, record, model, optimizer, _FromFiles(save, rank_set))
    with raise_on_all_ranks(rank_set.groups):
        load.materialize()
    with shards_on_all_ranks(model, writing=True):
        optimizer_load = None
        with raise_on_all_ranks(rank_set.groups):
            if optimizer is not None:
                source = _FromFiles(save, rank_set)
                optimizer_load = _plan_optimizer(save, record, model, optimizer, source)
                source.complete()
        with raise_on_all_ranks(rank_set.groups):
            if optimizer_load is not None:
                optimizer_load.commit()
            load.commit()
    return extra


def _choose(path: str | os.PathLike[str], rank_set: RankSet, *, with_optimizer: bool) -> Save:
    position = rank_set.ranks.index(this_rank())
    with raise_on_all_ranks(rank_set.groups):
        found = folder.find_saves(folder.local_path(path))
    # Ranks may see a folder at different moments, so the first one's list counts.
    names = gather_objects(None if position else [p.name for p in found], rank_set.groups)
    candidates = [found[0].parent / name for name in next(filter(None, names))]

    def check(path: Path) -> Save:
        with raise_on_all_ranks(rank_set.groups):
            save = Save(path)
            save.check_contents(_saved_rank(save))
        facts = [f"{path.name} ({save.fingerprint:08x})", f"optimizer={with_optimizer}"]
        check_same(facts, rank_set.groups, hint="All must pass the same path and the same kinds.")
        with raise_on_all_ranks(rank_set.groups):
            files = sorted(save.needed_files(optimizer=with_optimizer), key=save.files.__getitem__)
            for name in files[position :: len(rank_set.ranks)]:
                save.check(name)
        return save

    return first_undamaged(candidates, check)


def _saved_rank(save: Save) -> int:
    return this_rank() if save.index["world_size"] == world_size() else 0


def _record_for(save: Save, model: nn.Module, load: ModelLoad) -> Record:
    """This rank's own values, where it can have its own."""
    record, first = save.record(_saved_rank(save)), save.record(0)
    sharded = {name for name, tensor in load.tensors.items() if isinstance(tensor, DTensor)}
    for section in ("model", "state"):
        record[section].update({name: first[section][name] for name in sharded & {*first[section]}})
    same_world = save.index["world_size"] == world_size()
    merged = [
        name
        for names in parameter_names(model).values()
        for name in names
        if "tensor" in (first["model"].get(name) or ()) and (name in sharded or not same_world)
    ]
    if merged and this_rank() == load.rank_set.ranks[0]:
        differing = set(save.differing("model"))
        if lost := [name for name in merged if name in differing]:
            warnings.warn(
                f"The ranks that saved {save.path} each had their own {listing(lost)}. "
                "All now get rank 0's.",
                stacklevel=3,
            )
    return record


def _plan_model(save: Save, record: Record, load: ModelLoad) -> None:
    saved = record["model"]
    missing = [name for name in load.keys if name not in saved]
    unexpected = [name for name in saved if name not in load.keys]
    if missing or unexpected:
        raise ValueError(
            f"{save.path} was saved from another model."
            + (f" It lacks {listing(missing)}." if missing else "")
            + (f" The model lacks {listing(unexpected)}." if unexpected else "")
        )
    sources = {name: save.outline(saved[name]) for name in load.tensors}
    if wrong := [name for name, value in sources.items() if not isinstance(value, StoredTensor)]:
        raise ValueError(f"In {save.path}, {listing(wrong)} is not a tensor.")
    load.plan_files(sources, save.path)
    for name in load.keys:
        if name not in sources:  # such as extra state
            load.add_value(name, save.read(saved[name]))


class _FromFiles(StateSource):
    """Gives each rank its parts from a save's files, rather than from another rank."""

    def __init__(self, save: Save, rank_set: RankSet) -> None:
        super().__init__(None, None, rank_set)
        self._save = save
        self._stored: list[StoredTensor] = []
        self._reads: list[tuple[StoredTensor, torch.Tensor]] = []

    def stand_in(self, reference: dict[str, Any]) -> Saved:
        stored = self._save.tensor(reference)
        if not stored.shape:
            return stored.read()
        self._stored.append(stored)
        return Remote(len(self._stored) - 1, torch.Size(stored.shape), stored.dtype)

    def part(
        self, name: str, value: Saved, like: torch.Tensor | None, device: torch.device | None
    ) -> torch.Tensor:
        part = super().part(name, value, like, device)
        if isinstance(value, Remote):
            self._reads.append((self._stored[value.number], part))
        return part

    def complete(self) -> None:
        for stored, part in self._reads:
            stored.read_into(local_or_self(part), region_of(part).offsets)


def _plan_optimizer(
    save: Save, record: Record, model: nn.Module, optimizer: Optimizer, source: _FromFiles
) -> OptimizerLoad:
    about = {key: save.read(value) for key, value in record["optimizer"].items()}
    if not about:
        raise ValueError(f"{save.path} was saved without an optimizer. Load the model alone.")
    members = list(members_of(optimizer, parameter_names(model)))
    saved = record["state"]
    if new := [
        member.name
        for member in members
        if member.param.requires_grad and not any(name in saved for name in member.names)
    ]:
        raise ValueError(
            f"The optimizer in {save.path} did not have {listing(new)}. Build the optimizer as it "
            "was, and add new parameters after loading with add_param_group."
        )
    own = {name for member in members for name in member.names}
    if left := [name for name, state in saved.items() if state is not None and name not in own]:
        warnings.warn(
            f"The optimizer lacks {listing(left)}, whose state is left out.", stacklevel=3
        )
    state = {
        name: values.decode(entry, source.stand_in)
        for name, entry in saved.items()
        if entry is not None and name in own
    }
    named = {"state": state, "param_groups": about["param_groups"]}
    indexed = from_named(named, optimizer, members, strict=False)
    indexed["state"].update(about["other_state"])
    for group, current in zip(indexed["param_groups"], optimizer.param_groups, strict=True):
        group.update({key: current[key] for key in _NOT_RESTORED if key in current})
        for key, value in group.items():
            if isinstance(value, torch.Tensor) and isinstance(current.get(key), torch.Tensor):
                group[key] = value.to(current[key].device)
    try:
        return OptimizerLoad(optimizer, members, {**about["other"], **indexed}, source)
    except ValueError as error:
        raise ValueError(f"{save.path} was saved with {about['class']}. {error}") from None
