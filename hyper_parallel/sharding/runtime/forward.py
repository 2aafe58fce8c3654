"""One outermost forward: gathers, prefetches, and leaves a tape for backward."""

import functools
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch

from hyper_parallel.comm.order import Order
from hyper_parallel.comm.pool import HOST_POOL
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.group.residency import Pin
from hyper_parallel.sharding.params.containers import collect_tensors, map_tensors
from hyper_parallel.sharding.runtime.tape import Call, Tape, Ticket
from hyper_parallel.sharding.runtime.unit import Unit
from hyper_parallel.torch_internals import autograd
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import base_of, storage_id

CallKey = tuple[Unit, int]
"""A unit, and how many times it has been entered before in the same forward."""
RecordedOrder = dict[CallKey, CallKey]
"""The call that followed each call."""


class GraphListener(Protocol):
    """Told what happens to the graph that a forward builds."""

    def input_reached(self, ticket: Ticket, place: int, gradients: Any) -> None: ...

    def output_reached(self, ticket: Ticket, place: int, gradients: Any) -> None: ...

    def graph_dropped(self, tape: Tape) -> None: ...

    def expose(self, groups: Sequence[HSDPParamGroup]) -> None: ...


def hook_nodes(value: Any, hook: Callable[[Any], None], skip: int = -1, mark: object = None) -> int:
    """Call `hook` before each node that made a tensor in `value`. See Note [The cursor].

    Returns the last node's id, which as `skip` saves hooking it twice in a row. `mark` goes
    into each node's metadata.
    """
    for tensor in collect_tensors(value, []):
        # Changing a view in place cuts its own node out of the graph, but not its base's.
        for holder in (base_of(tensor), tensor):
            node: Any = None if holder is None else holder.grad_fn
            if node is not None and (node_id := autograd.node_id(node)) != skip:
                skip = node_id
                node.register_prehook(hook)
                if mark is not None:
                    node.metadata[mark] = None
    return skip


class Forward:
    def __init__(
        self,
        forward_id: int,
        tape: Tape,
        last_order: RecordedOrder,
        listener: GraphListener,
        units: Collection[Unit],
        *,
        recomputes: bool,
        is_micro_batch: bool,
    ) -> None:
        """`units` are those of its scheduler. With `recomputes`, a backward has called it.

        With `is_micro_batch`, it is one of many in a step that `finalize_backward` will end.
        """
        self.is_micro_batch = is_micro_batch
        self._id, self.tape, self._last_order = forward_id, tape, last_order
        self._listener, self._units, self._recomputes = listener, units, recomputes
        self._ticket = Ticket(tape, listener.graph_dropped)
        self._with_gradients = torch.is_grad_enabled()
        self.order: RecordedOrder = {}
        self.holds_inputs = False
        self._counts: dict[Unit, int] = {}
        self._key: CallKey | None = None
        self.touched: dict[HSDPParamGroup, None] = {}
        self._prefetched: Sequence[HSDPParamGroup] = ()
        self._lingering: Sequence[HSDPParamGroup] = ()
        """Those of the unit that ran last, which backward needs first unless another follows."""
        self._last_hooked = -1

    def start_casts(self, first: Unit) -> None:
        """In the order of use, so that the worker stays ahead of the uploads."""
        for unit, _ in ((first, 0), *self._last_order.values()):
            for group in unit.groups_to_gather():
                if not group.residency.is_fresh_for(self._id):
                    group.start_cast(self._id)

    def _request(self, groups: Sequence[HSDPParamGroup], mentioned_on: Order | None = None) -> None:
        for group in groups:
            self.touched[group] = None
            if not group.residency.is_fresh_for(self._id):
                group.residency.drop_share()
                group.start_gather(self._id, mentioned_on)
                group.residency.register_shards_if_idle()  # the gather would undo an edit

    def enter(self, call: Call, inputs: Any) -> None:
        unit = call.unit
        if self._lingering:
            self._linger(())
        records = torch.is_grad_enabled()
        if not records and self._with_gradients:
            records = call.is_reentrant = autograd.in_custom_function()
        records &= not unit.mesh_info.order.is_suspended
        key = (unit, self._counts.get(unit, 0))
        self._counts[unit] = key[1] + 1
        if self._key is not None:
            self.order[self._key] = key
        self._key = key
        arrived, self._prefetched = self._prefetched, self._to_prefetch(key)
        for group in arrived:
            if group not in call.groups:
                group.residency.reshard_if_free()
        for group in call.groups:
            if group.streams.has_streams:
                group.streams.begin_call()
        stale = [group for group in call.groups if not group.residency.is_fresh_for(self._id)]
        self._mention(call, stale, arrived, records)
        self.touched.update(dict.fromkeys(call.groups))
        if stale:
            self._request(stale, unit.mesh_info.order)
        for group in call.groups:
            group.wait_for_gather()
        self._request(self._prefetched, unit.mesh_info.order)
        for other, prefetch in (unit.forward_prefetch or {}).items():
            if other in self._units:
                self._request(other.groups_to_gather())
            else:
                prefetch()
        for group in call.groups:
            group.residency.enter(call)
            group.residency.registration.use_unsharded()

        if records:
            self.tape.enter(call)
            reached = functools.partial(self._listener.input_reached, self._ticket, call.entered)
            self._last_hooked = hook_nodes(inputs, reached, self._last_hooked)

    def _to_prefetch(self, key: CallKey) -> Sequence[HSDPParamGroup]:
        following = self._last_order.get(key)
        if following is None or key[0].forward_prefetch is not None:
            return ()
        groups = following[0].groups_to_gather()
        for group in groups:
            if not group.host.is_resident:
                return ()
        return groups

    def _mention(
        self,
        call: Call,
        stale: Sequence[HSDPParamGroup],
        arrived: Sequence[HSDPParamGroup],
        records: bool,
    ) -> None:
        """One action for the call and its gathers, the same whether or not they are prefetched.

        It names only what departs from the plan, which follows from the earlier forwards.
        """
        unit, unusual = call.unit, []
        for group in call.groups:
            if (group in stale) == (group in arrived):
                unusual.append(group.name)
        for group in self._prefetched:
            if group.residency.is_fresh_for(self._id):
                unusual.append(group.name)
        mode = "" if records else " without gradients"
        if unit.forward_prefetch is not None:
            mode += " with its own prefetch list"
        if unusual:
            mode += f" (with {', '.join(unusual)} gathered at another time)"
        unit.mention(f"runs {unit.label.name}{mode}")

    def exit(self, call: Call, output: Any, *, is_outermost: bool) -> Any:
        recorded = call.entered >= 0
        output = self._unalias(call, output)
        self.leave(call)
        if recorded:
            reached = functools.partial(self._listener.output_reached, self._ticket, call.exited)
            self._last_hooked = call.hooked_node = hook_nodes(output, reached, mark=self.tape)
        elif self._with_gradients:
            self._listener.expose(call.groups)
        # The backward of a recomputation follows at once.
        policy = False if self._recomputes and call.entered == 0 else call.unit.reshard_policy()
        with autograd.outside_transforms():
            is_last = recorded and not self._recomputes and self._key not in self._last_order
            if policy is True and is_last and not is_outermost and self._may_linger(call):
                self._linger(call.groups)
            elif policy is not False:
                self._reshard(call, None if policy is True or not recorded else policy)
            elif recorded:
                for group in call.groups:
                    group.residency.keep_for_backward(self.tape.serial)
                    if self.is_micro_batch:
                        group.residency.pin(Pin.NEXT_FORWARD)
            if is_last:
                HOST_POOL.clear()  # no unit follows, and the activations are about to peak
            if is_outermost:
                self._finish(call, output)
        return output

    def leave(self, call: Call) -> None:
        """Also for a call that failed, at whichever point."""
        for group in call.groups:
            group.residency.leave_forward(call)
        if call.entered >= 0 and call.exited < 0:
            self.tape.exit(call)

    def _unalias(self, call: Call, output: Any) -> Any:
        """An output that is a view of a parameter must not be freed with it."""
        storages = [group.residency.storage for group in call.groups]

        def own_memory(tensor: torch.Tensor) -> torch.Tensor:
            found = storage_id(local_or_self(tensor))
            return tensor.clone() if found is not None and found in storages else tensor

        return map_tensors(own_memory, output)

    def _reshard(self, call: Call, keep_on: int | None) -> None:
        unit = call.unit
        if self._counts[unit] % len(unit.modules):
            return  # the other modules of its list are still to run
        for group in call.groups:
            residency = group.residency
            if residency.may_reshard(despite_pin=True) and group not in self._prefetched:
                group.reshard_to(keep_on)
            elif residency.may_reshard(despite_pin=True, despite_backwards=True):
                residency.registration.use_sharded()

    def _may_linger(self, call: Call) -> bool:
        unit, settings = call.unit, call.unit.settings
        is_wanted = settings.reshard_after_forward is None and settings.unshard_in_backward
        is_over = not self._counts[unit] % len(unit.modules)
        return is_wanted and is_over and all(g.residency.may_reshard() for g in call.groups)

    def _linger(self, groups: Sequence[HSDPParamGroup]) -> None:
        """Nothing keeps them, so whatever would drop a wrong prefetch drops them too."""
        earlier, self._lingering = self._lingering, groups
        for group in earlier:
            if group not in groups:
                group.residency.reshard_if_free()
        for group in groups:
            group.residency.keep_edits()
            group.residency.registration.use_sharded()

    def _peak_may_follow(self, outermost: Call, output: Any) -> bool:
        """Whether the caller is likely to compute a loss over a vocabulary, where memory peaks.

        All ranks must say the same, so it goes by the weights' sizes and not by the batch's.
        """
        if any(each.requires_grad and not each.ndim for each in collect_tensors(output, [])):
            return False
        tail = [*outermost.groups, *self._lingering]
        body = [group.most_rows for group in self.touched if group not in tail]
        return max(group.most_rows for group in tail) > statistics.median_low(body or [0])

    def _finish(self, call: Call, output: Any) -> None:
        outermost = call.unit
        if self._lingering and self._peak_may_follow(call, output):
            self._lingering = ()
        for group in self.touched:
            residency = group.residency
            if group not in self._lingering:
                residency.reshard_if_free()
            residency.keep_edits()
            if not residency.expects_backward(self.tape.serial):
                residency.register_shards_if_idle()
        mode = "" if self.tape.events else " without gradients"
        outermost.mention(f"ends the forward of {outermost.name}{mode}")
        if not self.tape.events:
            for group in self.touched:
                group.host.wait_for_upload()  # no backward will, and the user may write next
