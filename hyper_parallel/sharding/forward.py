"""One outermost forward: gathers, prefetches, and leaves a tape for backward."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from hyper_parallel.comm.order import Order
from hyper_parallel.comm.pool import HOST_POOL
from hyper_parallel.sharding.containers import collect_tensors, map_tensors
from hyper_parallel.sharding.param_group import HSDPParamGroup
from hyper_parallel.sharding.tape import Call, Tape, Ticket
from hyper_parallel.torch_internals import autograd
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import base_of, storage_id

if TYPE_CHECKING:
    from hyper_parallel.sharding.scheduler import Scheduler
    from hyper_parallel.sharding.state import HSDPStateV2

Visit = tuple["HSDPStateV2", int]
"""A unit, and how many times it has been entered before in the same forward."""


def hook_nodes(value: Any, hook: Callable[[Any], None], skip: int = -1) -> int:
    """Call `hook` before each node that made a tensor in `value`. See Note [The cursor].

    Returns the last node's id, which as `skip` saves hooking it twice in a row.
    """
    for tensor in collect_tensors(value, []):
        # Changing a view in place cuts its own node out of the graph, but not its base's.
        for holder in (base_of(tensor), tensor):
            node = None if holder is None else holder.grad_fn
            if node is not None and (node_id := autograd.node_id(node)) != skip:
                skip = node_id
                node.register_prehook(hook)
    return skip


class Forward:
    def __init__(
        self, scheduler: "Scheduler", entry: "HSDPStateV2", tape: Tape, habit: dict[Visit, Visit]
    ) -> None:
        """`habit` is what followed each visit the last time that the same module was called."""
        self._scheduler, self._entry, self.tape, self._habit = scheduler, entry, tape, habit
        self._ticket = Ticket(tape, scheduler.graph_dropped)
        self._with_gradients = torch.is_grad_enabled()
        self._recomputes = scheduler.backward is not None
        self.observed: dict[Visit, Visit] = {}
        self._counts: dict[HSDPStateV2, int] = {}
        self._visit: Visit | None = None
        self._touched: dict[HSDPParamGroup, None] = {}
        self._guessed: Sequence[HSDPParamGroup] = ()
        self._depth = 0
        self._last_hooked = -1

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    def start_casts(self) -> None:
        """In the order of use, so that the worker stays ahead of the uploads."""
        for unit, _ in ((self._entry, 0), *self._habit.values()):
            for group in unit.groups_to_gather():
                group.start_cast(self._scheduler.epoch)

    def _is_stale(self, group: HSDPParamGroup) -> bool:
        # Nothing tells us that a shard changed, so an earlier forward's values do not count.
        epoch = self._scheduler.epoch
        return group.epoch is None or not (group.epoch == epoch or group.held or group.users)

    def _request(self, groups: Sequence[HSDPParamGroup], announced_on: Order | None = None) -> None:
        for group in groups:
            self._touched[group] = None
            if self._is_stale(group):
                group.drop_share()
                group.start_gather(self._scheduler.epoch, announced_on)

    def _reshards(self, call: Call) -> bool | int:
        if self._recomputes and call.entered == 0:
            return False  # its backward follows at once
        return call.unit.reshard_policy()

    def enter(self, call: Call, inputs: Any) -> None:
        unit = call.unit
        records = torch.is_grad_enabled() or (
            self._with_gradients and autograd.in_custom_function()
        )
        visit = (unit, self._counts.get(unit, 0))
        self._counts[unit] = visit[1] + 1
        if self._visit is not None:
            self.observed[self._visit] = visit
        self._visit = visit
        prefetched, self._guessed = self._guessed, self._guess(visit)
        for group in prefetched:
            if group not in call.groups:
                group.release_if_idle()
        order = self._announce(call, prefetched, records)
        self._request(call.groups, order)
        for group in call.groups:
            group.wait_for_gather()
        self._request(self._guessed, order)
        for other in unit.forward_prefetch or ():
            if other.scheduler is self._scheduler:
                self._request(other.groups_to_gather())
            else:
                other.prefetch()
        for group in call.groups:
            group.users += 1
            group.show_full()

        if records:
            self.tape.enter(call)
            reached = functools.partial(self._scheduler.input_reached, self._ticket, call.entered)
            self._last_hooked = hook_nodes(inputs, reached, self._last_hooked)
        self._depth += 1

    def _guess(self, visit: Visit) -> Sequence[HSDPParamGroup]:
        following = self._habit.get(visit)
        if following is None or visit[0].forward_prefetch is not None:
            return ()
        groups = following[0].groups_to_gather()
        return () if any(group.parked for group in groups) else groups

    def _announce(self, call: Call, prefetched: Sequence[HSDPParamGroup], records: bool) -> Order:
        """One action for the call and its gathers, the same whether or not they are prefetched.

        It names only what departs from the plan, which follows from the earlier forwards.
        """
        unit = call.unit
        planned = [(group, group not in prefetched) for group in call.groups]
        planned += [(group, True) for group in self._guessed]
        unusual = [group.name for group, due in planned if self._is_stale(group) != due]
        mode = "" if records else " without gradients"
        if unit.forward_prefetch is not None:
            mode += " with its own prefetch list"
        if unusual:
            mode += f" (with {', '.join(unusual)} gathered at another time)"
        unit.parallel.order.announce(f"runs {unit.name}{mode}\0{unit.serial}")
        return unit.parallel.order

    def exit(self, call: Call, output: Any, *, failed: bool = False) -> Any:
        self._depth -= 1
        recorded = call.entered >= 0
        for group in call.groups:
            group.users -= 1
            group.held = group.unsharded_by_user  # a prefetch is good for one forward
        output = self._unalias(call, output)
        if recorded:
            self.tape.exit(call)
            reached = functools.partial(self._scheduler.output_reached, self._ticket, call.exited)
            self._last_hooked = call.hooked_node = hook_nodes(output, reached)
        policy = self._reshards(call)
        if failed:
            return output
        if policy is not False:
            self._reshard(call, None if policy is True or not recorded else policy)
        elif recorded:
            for group in call.groups:
                group.keepers[self.tape.serial] = True
        if recorded and not self._recomputes and self._visit not in self._habit:
            HOST_POOL.clear()  # no unit follows, and the activations are about to peak
        return output

    def _unalias(self, call: Call, output: Any) -> Any:
        """An output that is a view of a parameter must not be freed with it."""
        storages = [group.gathered_storage for group in call.groups]

        def own_memory(tensor: torch.Tensor) -> torch.Tensor:
            found = storage_id(local_or_self(tensor))
            return tensor.clone() if found is not None and found in storages else tensor

        return map_tensors(own_memory, output)

    def _reshard(self, call: Call, keep_on: int | None) -> None:
        unit = call.unit
        if self._counts[unit] % len(unit.modules):
            return  # the other modules of its list are still to run
        for group in call.groups:
            if group.users:
                continue
            if group.keepers or group in self._guessed:
                group.show_shards()
            else:
                group.release(keep_on)

    def finish(self) -> None:
        entry = self._entry
        for group in self._touched:
            group.release_if_idle()
            group.keep_edits()
            if self.tape.serial not in group.keepers:
                group.show_shards_if_idle()
        mode = "" if self.tape.events else " without gradients"
        entry.parallel.order.announce(f"ends the forward of {entry.name}{mode}\0{entry.serial}")
        if not self.tape.events:
            for group in self._touched:
                group.wait_for_upload()  # no backward will, and the user may write next
