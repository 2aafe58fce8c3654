"""Reads an optimizer's state so that every sharded tensor in it is a DTensor."""

import copy
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.optimizer.initial_state import (
    InitialState,
    UnknownInitialState,
    is_negative_zero,
)
from hyper_parallel.checkpoint.optimizer.members import Member
from hyper_parallel.checkpoint.tensors.placement import state_device
from hyper_parallel.comm.ranks import RankSet, tensor_digest
from hyper_parallel.comm.regions import check_layout, sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.nesting import Path, dotted, leaves, map_leaves
from hyper_parallel.sharding import steps
from hyper_parallel.torch_internals.dtensor import local_or_self, spec_of


def describe(member: Member, path: Path) -> str:
    return f"the state {dotted(path)!r} of {member}"


def read_optimizer(
    optimizer: torch.optim.Optimizer,
    members: Sequence[Member],
    rank_set: RankSet,
    *,
    with_initial: bool = False,
    initial_on_host: bool = False,
) -> dict[str, Any]:
    """`optimizer.state_dict()` in new containers, which hold the optimizer's own tensors.

    All ranks of `rank_set` call this. `with_initial` gives initial state to the trainable
    parameters that have none.
    """
    hint = "All ranks must build and step their optimizers alike."
    with rank_set.raising_together(hint) as facts:
        saved = map_leaves(
            lambda _, x: x if isinstance(x, torch.Tensor) else copy.deepcopy(x),
            optimizer.state_dict(),
        )
        if with_initial:
            _add_initial(saved["state"], optimizer, members, initial_on_host)
        sharded = {m.index: m for m in members if isinstance(m.param, DTensor)}
        tensors = {
            (member, path): value
            for index, member in sharded.items()
            for path, value in leaves(saved["state"].get(index, {})).items()
            if isinstance(value, torch.Tensor)
        }
        layouts = {
            (spec_of(tensor), local_or_self(tensor).shape): key
            for key, tensor in reversed(tensors.items())
            if isinstance(tensor, DTensor)
        }
        for key in layouts.values():  # one of each, since training may be waiting
            check_layout(describe(*key), tensors[key])
        facts += [f"{describe(*key)} ({_kind(tensor)})" for key, tensor in tensors.items()]
    bare = {key: t for key, t in tensors.items() if not isinstance(t, DTensor) and t.ndim}
    for (member, path), shard in _shards_among(bare, rank_set).items():
        saved["state"][member.index] = _replace(saved["state"][member.index], path, shard)
    return saved


def _kind(tensor: torch.Tensor) -> str:
    return "a DTensor" if isinstance(tensor, DTensor) else "plain" if tensor.ndim else "a scalar"


def _replace(entry: Any, path: Path, value: Any) -> Any:
    return map_leaves(lambda at, old: value if at == path else old, entry)


def _shards_among(
    bare: Mapping[tuple[Member, Path], torch.Tensor], rank_set: RankSet
) -> dict[tuple[Member, Path], torch.Tensor]:
    """Of the plain tensors that sharded parameters have, those that are shards, as DTensors.

    One rank cannot tell: its shard may happen to be the whole parameter, or a single element.
    """
    if not bare:
        return {}
    objections: list[int] = []
    for (member, _), tensor in bare.items():
        objections.append(tensor.shape != local_or_self(member.param).shape)
        objections.append(tensor.shape != member.param.shape and tensor.numel() != 1)
    objections = rank_set.max(objections)
    shards, means = {}, {}
    for (key, tensor), not_shard, not_whole in zip(
        bare.items(), objections[::2], objections[1::2], strict=True
    ):
        if not not_shard:
            shards[key] = sharded_like(key[0].param, tensor)
        elif not_whole:
            is_mean = tuple(tensor.shape) in combinations(key[0].param.shape, tensor.ndim)
            means[key] = tensor_digest(tensor) if is_mean else None
    # Means of the whole gradient over some dimensions, as Adafactor's, are equal on all ranks.
    all_ranks = rank_set.gather_objects(list(means.values())) if means else []
    for key, *digests in zip(means, *all_ranks, strict=True):
        if None in digests or len(set(digests)) > 1:
            raise ValueError(
                f"Cannot put together {describe(*key)}: it is a plain tensor that is no mean of "
                f"the whole, and has neither the parameter's shape {tuple(key[0].param.shape)} "
                "nor its shard's. Keep it as a DTensor, which says how it is sharded."
            )
    return shards


def _add_initial(
    state: dict[Any, Any],
    optimizer: torch.optim.Optimizer,
    members: Sequence[Member],
    on_host: bool,
) -> None:
    initial = InitialState(optimizer, optimizer.param_groups, at_full_size=True)
    has_begun = any(state.values()) or optimizer in steps.latest
    for member in {member.index: member for member in members}.values():
        if state.get(member.index):
            if optimizer.param_groups[member.group].get("dampening"):
                state[member.index] = map_leaves(_unmarked, state[member.index])
        elif member.param.requires_grad:
            device = HOST if on_host else state_device(optimizer, member.param)
            try:
                entry = initial.make(member.param, member.group, device)
            except UnknownInitialState as error:
                if has_begun:  # what it has not stepped has no state
                    continue
                raise ValueError(
                    f"The initial state of {type(optimizer).__name__} is unknown ({error}), so "
                    "its state dict would be empty, and as a template would load nothing. Use "
                    "hp.load_checkpoint, which needs no template, or take a step first."
                ) from error
            if entry:
                state[member.index] = entry


def _unmarked(_: Path, value: Any) -> Any:
    """Real state must not pass for initial state. See Note [Negative zero]."""
    if isinstance(value, torch.Tensor) and is_negative_zero(local := local_or_self(value)):
        return sharded_like(value, torch.zeros_like(local))
    return value
