"""Which gathered weights outlive their use, and whether a later forward may use them.

Note [Keeping weights]
Each group keeps nothing, its part of its node's copy, or all. By default it keeps what FSDP2 would:
all, from one forward to the next, if it does not reshard after forward. With a memory budget it
keeps as much as fits, for as long as its shards stay unchanged.

A change must never be missed, and versions miss writes through aliases. So a group that is to keep
its weights seals its shards as it gathers them: see `Shards.seal`. A single rank may write, so a
forward that could use kept weights begins with one tiny exchange, in which the ranks agree on the
groups that all have left alone, and on the room that the fullest of them has.
"""

import math
import os
from collections.abc import Sequence
from operator import neg
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.containers import collect_tensors
from hyper_parallel.sharding.runtime.keeping import advice
from hyper_parallel.sharding.runtime.keeping.budget import Budget, budget_of
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.torch_internals.tensors import no_torch_function, version_of

_OPTIMIZER_COPIES = 3
"""Until it has stepped, an optimizer may yet make two moments and a temporary of each shard."""


def _ranks_in_node(group: HSDPParamGroup, node_size: int) -> int:
    """How many of the ranks that shard it are in each node, or 0 if that would save nothing."""
    shards = group.mesh_info.shards
    if shards is None or group.mesh_info.device.type == "cpu":
        return 0
    nodes = [rank // node_size for rank in dist.get_process_group_ranks(shards.group)]
    count = nodes.count(nodes[0])
    is_regular = nodes == [node for node in dict.fromkeys(nodes) for _ in range(count)]
    return count if is_regular and 1 < count < len(nodes) else 0


def share_out(groups: Sequence[HSDPParamGroup], room: int, node_size: int) -> list[int]:
    """For each group, over how many ranks to keep it in `room` bytes: 1 is whole, and 0 nothing.

    A node's copy saves the most traffic for each byte, so those come first. So do frozen weights,
    which outlast a step.
    """
    if sum([group.whole_bytes for group in groups]) <= room:
        return [1] * len(groups)
    counts = {each: _ranks_in_node(each, node_size) for each in groups}
    kept_on = dict.fromkeys(groups, 0)
    in_order = sorted(groups, key=lambda group: any(group.registration.trainable()))
    for group, count in [*((g, counts[g]) for g in in_order), *((g, 1) for g in in_order)]:
        if count and (more := group.bytes_on(count) - group.bytes_on(kept_on[group])) <= room:
            kept_on[group], room = count, room - more
    return list(kept_on.values())


class Reuse:
    """Decides what the groups of one scheduler keep. See Note [Keeping weights]."""

    def __init__(self) -> None:
        self._awaits_backward = self._repeats_forwards = False
        self._until_backward: dict[HSDPParamGroup, None] = {}
        """The groups that keep their weights by default."""
        self._budget: Budget | None = None
        self._largest: dict[object, int] = {}
        """The most elements in the inputs of each kind of forward whose memory was measured."""
        self._being_measured: dict[object, int] = {}
        self._first_versions: dict[Unit, int] = {}
        self._forwards = 0
        self._advice: advice.Advice | None = None
        self._node_size = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)

    def begin_forward(self, root: Unit, inputs: Any, forward_id: int) -> Sequence[HSDPParamGroup]:
        """Decide what stays, and admit what has stayed. Collective, if anything may have.

        Returns the groups that were admitted to this forward.
        """
        self._repeats_forwards |= self._awaits_backward and torch.is_grad_enabled()
        by_default = self._repeats_forwards or not torch.is_grad_enabled()
        size = root.settings.memory
        self._forwards += 1
        if self._advice is not None or (self._forwards == advice.FIRST_FORWARD and size is None):
            self._advise(root)
        if size is None and not (by_default or self._until_backward):
            return ()
        units = root.subtree()
        groups = [group for group in groups_of(units) if group.can_keep_weights]
        if root.mesh_info.order.is_suspended or all(group.is_pinned for group in groups):
            return ()  # ranks may run unequal numbers of such forwards
        unresharded = set(groups_of([unit for unit in units if unit.reshard_policy() is False]))
        is_reusable, kept_on = [False] * len(groups), [0] * len(groups)
        if size is not None or any(g in self._until_backward and not g.is_pinned for g in groups):
            room = 0 if size is None else self._room(size, units, groups, inputs)
            is_reusable, room, node_size = self._agree(root, groups, room)
            kept_on = share_out(groups, room, node_size) if size is not None else kept_on
        replanned = self._budget if kept_on != [group.kept_on for group in groups] else None
        if replanned is not None:
            replanned.groups.update(groups)
        for group, reusable, count in zip(groups, is_reusable, kept_on, strict=True):
            stays = group in unresharded
            group.keep_weights(count, until_backward=stays and by_default)
            group.admit(forward_id if reusable else None, if_only_once=stays)
            if stays and by_default:
                self._until_backward[group] = None
            elif group in self._until_backward:
                del self._until_backward[group]
        if replanned is not None:
            replanned.restart()
        return [group for group in groups if group.is_gathered]

    def _advise(self, root: Unit) -> None:
        """Begin or end the timing of what a budget would gain, on the first rank."""
        if self._advice is None:
            groups = [group for group in groups_of(root.subtree()) if group.can_keep_weights]
            if groups and root.children and dist.get_rank() == 0:
                self._advice = advice.Advice(groups, root.mesh_info.device)
        elif self._forwards >= advice.LAST_FORWARD and self._advice.conclude():
            self._advice = None

    def _agree(
        self, root: Unit, groups: Sequence[HSDPParamGroup], room: int
    ) -> tuple[list[bool], int, int]:
        """Which groups all ranks have kept alike and unchanged, the least room, a node's size."""
        mine = [self._node_size, *map(HSDPParamGroup.unchanged_form, groups)]
        numbers = [room, *mine, *map(neg, mine)]
        action = f"runs {root.name}{'' if torch.is_grad_enabled() else ' without gradients'}"
        for order in dict.fromkeys([root.mesh_info.order, *[g.mesh_info.order for g in groups]]):
            order.announce(f"{action}, and compares kept weights\0{root.label.serial}")
            numbers = order.least(numbers)
        room, *least = numbers
        node_size, *forms = [a * (a == -b) for a, b in zip(least, least[len(mine) :], strict=False)]
        return list(map(bool, forms)), room, node_size or 1

    def _room(
        self, size: int | str, units: list[Unit], groups: list[HSDPParamGroup], inputs: Any
    ) -> int:
        """The bytes that this rank can spare for `groups`, having freed others' if it must."""
        root, trains = units[0], torch.is_grad_enabled()
        self._budget = budget = budget_of(root.mesh_info.device)
        kind = root, trains, trains and root.settings.sync_gradients
        count = 1 + sum(tensor.numel() for tensor in collect_tensors(inputs, []))
        self._being_measured[kind] = max(count, self._being_measured.get(kind, 0))
        growth = count / self._largest[kind] if kind in self._largest else math.inf
        room = budget.room(size, groups, growth) - (
            self._optimizer_allowance(units) if trains else 0
        )
        if room < 0:
            idle = [g for g in budget.groups - set(groups) if g.kept_bytes and g.listener.is_idle()]
            for group in idle:
                room += group.give_back()
            if idle:
                budget.restart()
        return room

    def _optimizer_allowance(self, units: list[Unit]) -> int:
        """The bytes to leave for an optimizer's state, unless a step has been seen."""
        if self._first_versions.get(units[0]) == -1:
            return 0
        params = [p for unit in units for group in unit.groups for p in group.params]
        with no_torch_function():
            versions = sum(version_of(param.sharded_param) for param in params)
            if self._first_versions.setdefault(units[0], versions) != versions:
                self._first_versions[units[0]] = -1
                return 0
            stepped = (p for p in params if p.sharded_param.requires_grad and not p.policy.offload)
            return _OPTIMIZER_COPIES * sum(p.split.slot * max(4, p.dtype.itemsize) for p in stepped)

    def abandon_backward(self) -> None:
        """Keep nothing more for a backward that has failed: on other ranks it may have ended."""
        for group in self._until_backward:
            group.keep_weights(group.kept_on)
        self._until_backward, self._awaits_backward = {}, False

    def end_pass(self, *, awaits_backward: bool, is_backward: bool = False) -> None:
        """Note the end of an outermost forward, or of a backward."""
        if is_backward or awaits_backward:
            self._awaits_backward = awaits_backward
        while is_backward and self._until_backward:
            self._until_backward.popitem()[0].end_backward()
        if self._budget is not None:
            self._budget.note_pass()
            while self._being_measured and not self._awaits_backward:
                kind, count = self._being_measured.popitem()
                self._largest[kind] = max(count, self._largest.get(kind, 0))
