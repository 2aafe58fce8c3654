"""One outermost forward: gathers, prefetches, and leaves a tape for backward."""

import functools
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from hyper_parallel.comm.order import Order
from hyper_parallel.comm.pool import HOST_POOL
from hyper_parallel.sharding.group.holds import BACKWARD, NEXT_FORWARD, USER
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.containers import collect_tensors, map_tensors
from hyper_parallel.sharding.runtime.tape import Call, Tape, Ticket
from hyper_parallel.sharding.runtime.trailing import DeferredWait
from hyper_parallel.sharding.runtime.unit import Unit
from hyper_parallel.torch_internals import autograd
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import base_of, storage_id

CallKey = tuple[Unit, int]
"""A unit, and how many times it has been entered before in the same forward."""
Successors = dict[CallKey, CallKey]
"""The call that followed each call."""


class GraphListener(Protocol):
    """The scheduler, which is told what happens to the graph that a forward builds."""

    @property
    def units(self) -> Collection[Unit]: ...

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
    """Enters and exits the calls of units, from the `outermost` one, of `module`, to its end."""

    def __init__(
        self,
        forward_id: int,
        outermost: Call,
        module: nn.Module,
        tape: Tape,
        last_successors: Successors,
        listener: GraphListener,
        *,
        recomputes: bool,
    ) -> None:
        """With `recomputes`, a backward has called it."""
        self._id, self.outermost, self.module, self.tape = forward_id, outermost, module, tape
        self._listener, self._recomputes = listener, recomputes
        self.is_micro_batch = outermost.unit.settings.manual_finalization and not recomputes
        """Whether it is one of many in a step that `finalize_backward` will end."""
        self._ticket = Ticket(tape, listener.graph_dropped)
        self._with_gradients = torch.is_grad_enabled()
        self._last_successors = last_successors
        self.successors: Successors = {}
        self.holds_inputs = False
        self._counts: dict[Unit, int] = {}
        self._key: CallKey | None = None
        self.touched: dict[HSDPParamGroup, bool] = {}
        """The groups that it has used or prefetched, and whether it has trimmed them since."""
        self._prefetched: Sequence[HSDPParamGroup] = ()
        self._deferred: Sequence[HSDPParamGroup] = ()
        """Those of the unit that ran last, which backward needs first unless another follows."""
        self._deferred_wait: DeferredWait | None = None
        self._last_hooked = -1

    def adopt(self, groups: Sequence[HSDPParamGroup]) -> None:
        """Reshard these too at the end, unless something keeps them."""
        self.touched.update(dict.fromkeys(groups, False))

    def start_casts(self) -> None:
        """Start the host's work on offloaded shards, in the order of use, ahead of the uploads."""
        for unit, _ in ((self.outermost.unit, 0), *self._last_successors.values()):
            for group in unit.groups_to_gather():
                if not group.is_fresh(self._id):
                    group.start_cast(self._id)

    def enter(self, call: Call, inputs: Any) -> None:
        """Gather the call's groups, prefetch the next call's, and put its entry on the tape."""
        unit, order = call.unit, call.unit.mesh_info.order
        if self._deferred:
            self._defer_reshard(())
        records = torch.is_grad_enabled()
        if not records and self._with_gradients:
            records = call.is_reentrant = autograd.in_custom_function()
        records &= not order.is_suspended
        key = (unit, self._counts.get(unit, 0))
        self._counts[unit] = key[1] + 1
        if self._key is not None:
            self.successors[self._key] = key
        self._key = key
        arrived, self._prefetched = self._prefetched, self._to_prefetch(key)
        for group in arrived:
            if group not in call.groups:
                group.trim()
        stale = []
        for group in call.groups:
            self.touched[group] = False
            if group.streams.has_streams:
                group.streams.begin_call()
            if not group.is_fresh(self._id):
                stale.append(group)
        self._mention(call, stale, arrived, records)
        trailing = self._trailing_groups(call, stale) if unit.children else ()
        for group in stale:
            if group not in trailing:
                group.request(self._id, order)
        if is_early := self._prefetched and self._prefetched[0].fills_ahead:
            self._prefetch(self._prefetched, order)
        for group in call.groups:
            if group not in trailing:
                group.acquire(call)
        if not is_early:  # it can have the memory that the wait has freed
            self._prefetch(self._prefetched, order)
        for other, prefetch in (unit.forward_prefetch or {}).items():
            if other in self._listener.units:
                self._prefetch(other.groups_to_gather())
            else:
                prefetch()
        if trailing:
            self._prefetch(trailing, order)
            self._deferred_wait = DeferredWait(call, trailing)
            self._deferred_wait.begin()
        if records:
            self.tape.enter(call)
            reached = functools.partial(self._listener.input_reached, self._ticket, call.entered)
            self._last_hooked = hook_nodes(inputs, reached, self._last_hooked)

    def _trailing_groups(self, call: Call, stale: list[HSDPParamGroup]) -> Sequence[HSDPParamGroup]:
        """Those of `stale` that need not be waited for yet. See Note [Trailing groups]."""
        if call.is_compiled or call.via_submodule or self._deferred_wait is not None:
            return ()
        return [group for group in call.unit.groups if group.is_trailing and group in stale]

    def _to_prefetch(self, key: CallKey) -> Sequence[HSDPParamGroup]:
        """The groups of the call that followed this one last time."""
        following = self._last_successors.get(key)
        if following is None or key[0].forward_prefetch is not None:
            return ()
        groups = following[0].groups_to_gather()
        for group in groups:
            if not group.host.is_resident:
                return ()
        return groups

    def _prefetch(self, groups: Sequence[HSDPParamGroup], order: Order | None = None) -> None:
        for group in groups:
            self.touched[group] = False
            group.request(self._id, order)

    def _mention(
        self,
        call: Call,
        stale: Sequence[HSDPParamGroup],
        arrived: Sequence[HSDPParamGroup],
        records: bool,
    ) -> None:
        """Name the call and its gathers as one action, whether or not they were prefetched.

        It lists only the gathers that depart from what the earlier forwards lead all to expect.
        """
        unit, unusual = call.unit, []
        for group in call.groups:
            if (group in stale) == (group in arrived):
                unusual.append(group.name)
        for group in self._prefetched:
            if group.is_fresh(self._id):
                unusual.append(group.name)
        mode = "" if records else " without gradients"
        if unit.forward_prefetch is not None:
            mode += " with its own prefetch list"
        if unusual:
            mode += f" (with {', '.join(unusual)} gathered at another time)"
        unit.mention(f"runs {unit.label.name}{mode}")

    def exit(self, call: Call, output: Any) -> Any:
        """Put the call's exit on the tape, and reshard its groups or keep them for backward."""
        recorded, is_outermost = call.entered >= 0, call is self.outermost
        if self._deferred_wait is not None:
            self._deferred_wait.wait()
            self._deferred_wait = None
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
            is_last = recorded and not self._recomputes and self._key not in self._last_successors
            if policy is True and is_last and not is_outermost and self._may_defer(call):
                self._defer_reshard(call.groups)
            elif policy is not False:
                self._reshard(call, None if policy is True or not recorded else policy)
            elif recorded:
                for group in call.groups:
                    group.keep(self.tape.serial, BACKWARD)
                    if self.is_micro_batch:
                        group.keep(USER, NEXT_FORWARD)
            if is_last:
                HOST_POOL.clear()  # no unit follows, and the activations are about to peak
            if is_outermost:
                self._finish(output)
        return output

    def leave(self, call: Call) -> None:
        """Release the call's groups and close it on the tape, even if it failed half way."""
        if self._deferred_wait is not None and self._deferred_wait.call is call:
            self._deferred_wait.cancel()
            self._deferred_wait = None
        for group in call.groups:
            group.release(call)
            group.release(USER, NEXT_FORWARD)
        if call.entered >= 0 and call.exited < 0:
            self.tape.exit(call)

    def _unalias(self, call: Call, output: Any) -> Any:
        """Copy any output that is a view of a parameter, so that it is not freed with that."""
        storages = [group.storage for group in call.groups]

        def own_memory(tensor: torch.Tensor) -> torch.Tensor:
            found = storage_id(local_or_self(tensor))
            return tensor.clone() if found is not None and found in storages else tensor

        return map_tensors(own_memory, output)

    def _reshard(self, call: Call, keep_on: int | None) -> None:
        unit = call.unit
        if self._counts[unit] % len(unit.modules):
            return  # the other modules of its list are still to run
        for group in call.groups:
            group.release(USER)
            if group not in self._prefetched:
                group.trim(keep_on)
                self.touched[group] = True
            group.show_shards()

    def _may_defer(self, call: Call) -> bool:
        unit, settings = call.unit, call.unit.settings
        is_wanted = settings.reshard_after_forward is None and settings.unshard_in_backward
        is_over = not self._counts[unit] % len(unit.modules)
        return is_wanted and is_over and not any(group.is_kept() for group in call.groups)

    def _defer_reshard(self, groups: Sequence[HSDPParamGroup]) -> None:
        """Leave these groups gathered for now, and reshard the ones deferred before.

        No reason keeps them, so they go like a wrong prefetch if nobody uses them.
        """
        earlier, self._deferred = self._deferred, groups
        for group in earlier:
            if group not in groups:
                group.trim()
        for group in groups:
            group.keep_edits()
            group.show_shards()

    def _peak_may_follow(self, output: Any) -> bool:
        """Whether the caller is likely to compute a loss over a vocabulary, where memory peaks.

        All ranks must say the same, so it goes by the weights' sizes and not by the batch's.
        """
        if any(each.requires_grad and not each.ndim for each in collect_tensors(output, [])):
            return False
        tail = [*self.outermost.groups, *self._deferred]
        body = [group.most_rows for group in self.touched if group not in tail]
        return max(group.most_rows for group in tail) > statistics.median_low(body or [0])

    def _finish(self, output: Any) -> None:
        """Free what was prefetched in vain, and show the shards where no backward is pending."""
        if self._deferred and self._peak_may_follow(output):
            self._deferred = ()
        for group, is_trimmed in self.touched.items():
            if not is_trimmed and group not in self._deferred:
                group.trim()
            if group.is_kept() or group in self._deferred:
                group.keep_edits()
                if not group.is_kept(self.tape.serial):
                    group.show_shards()
        unit, mode = self.outermost.unit, "" if self.tape.events else " without gradients"
        unit.mention(f"ends the forward of {unit.name}{mode}")
        if not self.tape.events:
            for group in self.touched:
                group.host.wait_for_upload()  # no backward will, and the user may write next
