"""Gives each optimizer its parameters' state, whichever optimizer or stage saved it."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.checkpoint.format import values
from hyper_parallel.checkpoint.format.pieces import Reads, StoredTensor
from hyper_parallel.checkpoint.format.store import Record, Save
from hyper_parallel.checkpoint.model.stages import Stages
from hyper_parallel.checkpoint.optimizer.forms import from_named
from hyper_parallel.checkpoint.optimizer.loading import OptimizerLoad
from hyper_parallel.checkpoint.optimizer.members import Member, members_of
from hyper_parallel.checkpoint.tensors.source import Remote, Saved, StateSource
from hyper_parallel.checkpoint.warning import refuse_if_strict
from hyper_parallel.comm.ranks import RankSet, this_rank
from hyper_parallel.comm.regions import check_layout, region_of, sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.nesting import leaves
from hyper_parallel.text import listing

# These choose a kernel for the machine at hand, which need not be the one that saved.
_NOT_RESTORED = ("foreach", "fused", "capturable", "differentiable")


class _FromFiles(StateSource):
    """Gives each rank its parts from a save's files. They have values once `reads` has run."""

    def __init__(self, save: Save, reads: Reads, rank_set: RankSet) -> None:
        super().__init__(None, None, rank_set)
        self._save, self._reads = save, reads
        self._stored: list[StoredTensor] = []

    def outline(self, encoded: Mapping[str, Any]) -> dict[str, Any]:
        """The values, with a `Remote` for each tensor but the scalars."""
        scalars = Reads()

        def stand_in(reference: dict[str, Any]) -> Saved:
            stored = self._save.tensor(reference)
            if not stored.shape:
                return scalars.new(stored)
            self._stored.append(stored)
            return Remote(len(self._stored) - 1, torch.Size(stored.shape), stored.dtype)

        outlined = {name: values.decode(value, stand_in) for name, value in encoded.items()}
        scalars.run()
        return outlined

    def part(
        self, name: str, value: Saved, like: torch.Tensor | None, device: torch.device | None
    ) -> torch.Tensor:
        if not isinstance(value, Remote):
            return super().part(name, value, like, device)
        stored = self._stored[value.number]
        if not isinstance(like, DTensor):
            return self._reads.new(stored, None, device or HOST)
        check_layout(name, like)
        return sharded_like(like, self._reads.new(stored, region_of(like), device or HOST))


def plan_optimizers(
    save: Save,
    record: Record,
    stages: Stages,
    optimizers: Sequence[Optimizer],
    reads: Reads,
    *,
    strict: bool,
) -> list[OptimizerLoad]:
    if not optimizers:
        return []
    if not record["optimizer"]:
        raise ValueError(f"{save.path} was saved without an optimizer. Load the model alone.")
    abouts = list(map(save.read, record["optimizer"].values()))
    names, saved = _with_saved_ties(stages.parameter_names(), record), record["state"]
    members = [list(members_of(optimizer, names)) for optimizer in optimizers]
    if new := [
        member.name
        for its in members
        for member in its
        if member.param.requires_grad and not any(name in saved for name in member.names)
    ]:
        lack = f"The optimizer in {save.path} did not have {listing(new)}."
        is_first = this_rank() == stages.ranks_holding(names).ranks[0]
        refuse_if_strict(lack, "they start without state", strict, logs=is_first)
    taken = {name for its in members for member in its for name in member.names}
    here = {name for each in names.values() for name in each}
    if left := [n for n in saved if saved[n] is not None and n in here and n not in taken]:
        warnings.warn(
            f"The optimizer lacks {listing(left)}, whose state is left out.", stacklevel=1
        )
    loads = []
    for optimizer, its in zip(optimizers, members, strict=True):
        own = {name for member in its for name in member.names}
        sharing = [
            a for a in abouts if any(own.intersection(g["params"]) for g in a["param_groups"])
        ]
        source = _FromFiles(save, reads, RankSet.holding(member.param for member in its))
        state = source.outline({n: e for n, e in saved.items() if e is not None and n in own})
        if len(abouts) == 1:
            sharing = abouts
        try:
            loads.append(_plan(optimizer, its, state, sharing, source))
        except ValueError as error:
            classes = " and ".join(dict.fromkeys(about["class"] for about in sharing))
            raise ValueError(f"{save.path} was saved with {classes}. {error}") from None
    return loads


def _with_saved_ties(
    names: Mapping[torch.Tensor, list[str]], record: Record
) -> dict[torch.Tensor, list[str]]:
    """State is saved under a tie's first name, and the last stage has only the second."""
    stateful = {}
    keys = {
        n: about["key"] for n, v in record["model"].items() if (about := values.tensor_about(v))
    }
    for name in record["state"].keys() & keys.keys():
        stateful[keys[name]] = name
    return {
        param: own
        if any(name in record["state"] for name in own) or keys.get(own[0]) not in stateful
        else [*own, stateful[keys[own[0]]]]
        for param, own in names.items()
    }


def _plan(
    optimizer: Optimizer,
    members: Sequence[Member],
    state: dict[str, Any],
    abouts: Sequence[Mapping[str, Any]],
    source: _FromFiles,
) -> OptimizerLoad:
    groups = [group for about in abouts for group in about["param_groups"]]
    indexed = from_named({"state": state, "param_groups": groups}, optimizer, members, strict=False)
    indexed["state"].update(common_part(abouts, "other_state"))
    for group, current in zip(indexed["param_groups"], optimizer.param_groups, strict=True):
        group.update({key: current[key] for key in _NOT_RESTORED if key in current})
    return OptimizerLoad(optimizer, members, {**common_part(abouts, "other"), **indexed}, source)


def common_part(abouts: Sequence[Mapping[str, Any]], part: str) -> dict[Any, Any]:
    """What belongs to no parameter, such as a count of all steps, of optimizers that become one."""

    def comparable(value: Any) -> str:
        flat = leaves(value).items()
        return repr([(at, x.tolist() if hasattr(x, "tolist") else x) for at, x in flat])

    merged: dict[Any, Any] = {}
    for about in abouts:
        for key, value in about[part].items():
            if key in merged and comparable(merged[key]) != comparable(value):
                raise ValueError(
                    f"Its optimizers each had their own {key!r}, so they cannot become one. Split "
                    "the parameters among optimizers as they were."
                )
            merged[key] = value
    return merged
