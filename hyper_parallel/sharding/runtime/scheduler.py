"""The order of work in one module tree: a forward from its first call, then its backward.

The rare cases lie beside this file: failures in passes.py, pipelines in weight_backward.py and
finalization.py, and join.py, exposure.py and experts.py.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, ClassVar, NoReturn, TypeVar, cast

import torch
from torch import nn

from hyper_parallel.comm.order import Order
from hyper_parallel.host.groups import OFFLOADED_GROUPS
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.containers import Conversion, cast_floats
from hyper_parallel.sharding.params.step_log import steps
from hyper_parallel.sharding.runtime.backward import Backward
from hyper_parallel.sharding.runtime.experts import ExpertSlices, find_experts
from hyper_parallel.sharding.runtime.exposure import Exposure
from hyper_parallel.sharding.runtime.forward import Forward, Successors, hook_nodes
from hyper_parallel.sharding.runtime.keeping.reuse import Reuse
from hyper_parallel.sharding.runtime.passes import FINALIZING, FORWARD_FAILED, Passes
from hyper_parallel.sharding.runtime.reduction import ReduceQueue
from hyper_parallel.sharding.runtime.tape import Call, Graph, Tape, Tapes, Ticket, thread_token
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.torch_internals import autograd
from hyper_parallel.torch_internals.modules import compiler_is_on, frame_not_compiled
from hyper_parallel.torch_internals.tensors import current_stream_id, storage_key

_Method = TypeVar("_Method", bound=Callable[..., Any])


def communicates(method: _Method) -> _Method:
    """Keep the compiler out of a method, and turn a broken connection into why it broke."""

    @functools.wraps(method)
    def explained(self: Any, *args: Any) -> Any:
        try:
            return method(self, *args)
        except RuntimeError as error:
            for order in self.orders:
                order.raise_if_diverged(error)
            raise

    uncompiled = torch.compiler.disable(explained)

    @functools.wraps(method)
    @frame_not_compiled
    def quickly(*args: Any) -> Any:
        return (uncompiled if compiler_is_on() else explained)(*args)

    return cast(_Method, quickly)


def _refuse_backward_in_join(*_: Any) -> NoReturn:
    raise RuntimeError(
        "A backward cannot run through a forward that ran inside hp.join, or inside the block, "
        "since the other ranks may have no batch for it. Join only loops without gradients."
    )


class _EndOfBackward:
    """The engine calls this when a backward ends, and merely drops it when one fails."""

    def __init__(self, scheduler: "Scheduler", backward: Backward) -> None:
        self._scheduler, self._backward = scheduler, backward

    def __call__(self) -> None:
        self._scheduler.finish_backward()

    def __del__(self) -> None:
        if hasattr(self, "_backward"):  # an interrupt may have come before it was built
            self._scheduler.passes.interrupt(self._backward)


class Scheduler:
    """Runs the forwards and backwards of some units. Other code gets it through `recovered`."""

    in_use: ClassVar["weakref.WeakSet[Scheduler]"] = weakref.WeakSet()
    """All that have run a forward, since any backward in the process may enter one."""

    def __init__(self, unit: Unit) -> None:
        self.units = {unit: None}
        self.orders: Sequence[Order] = ()
        """Those of its meshes. There are none until lazy init."""
        self.experts: Sequence[ExpertSlices] = ()
        self.forward_id = 0
        """Changes whenever the user's code may have run, and changed a shard unseen."""
        self.tapes, self.queue, self._reuse = Tapes(), ReduceQueue(), Reuse()
        self.passes = Passes(self.units, self.tapes, self.queue, self._reuse)
        self.finalization: object = None
        """Identifies the latest call of `finalize_backward`."""
        self.leaf_storages: set[object] | None = None
        """Those of the leaves in its first backward, if it spans ranks."""
        self.wait_before_forward: Any = None
        """An event, from `set_post_optim_event`."""
        self.inputs_selected = False
        """Whether the coming backward has some of these parameters among its `inputs`."""
        self._successors: weakref.WeakKeyDictionary[nn.Module, Successors]
        self._successors = weakref.WeakKeyDictionary()
        """The order of calls in the last outermost forward of each module."""
        self._expected: Sequence[Tape] = ()
        """The tapes that the coming backward reaches."""
        self._exposure = Exposure()
        self._stream_id = -1
        """The stream that the last outermost forward began on."""

    def groups(self) -> list[HSDPParamGroup]:
        return groups_of(self.units)

    def absorb(self, other: "Scheduler") -> None:
        """Take over another scheduler's units. Lazy init must follow."""
        for group in other.groups():
            group.reshard()  # its forwards and tapes are numbered differently
            group.host.forget_cast()
            group.listener = self
        self.units.update(other.units)
        self.orders = ()

    def set_orders(self, orders: Sequence[Order]) -> None:
        """End lazy init."""
        self.orders, self.experts = orders, find_experts(self.units)

    def recovered(self) -> "Scheduler":
        """This scheduler, once it has rebuilt whatever a failure has left."""
        self.passes.recover()
        return self

    def is_inside_a_pass(self) -> bool:
        """Whether a call of a unit, made now, is part of a forward or backward of this tree."""
        return self.passes.forward is not None or self.passes.backward is not None

    def is_idle(self) -> bool:
        """See `GradientListener`."""
        return not (self.is_inside_a_pass() or self.tapes.any_open)

    def refuse_if_finalizing(self) -> None:
        if self.passes.phase is FINALIZING:
            raise RuntimeError(
                "The previous gradient reduction must be waited on first. Call wait() on the "
                "handle that finalize_backward(async_op=True) returned."
            )

    def between_passes(self, *, ends_cycle: bool = False) -> None:
        """Tell the orders that a pass begins or ends, and whether a whole step's are over."""
        for order in self.orders:
            order.end_pass(ends_cycle=ends_cycle)

    def expose(self, groups: Sequence[HSDPParamGroup]) -> None:
        """Note that the user may compute with these unsharded parameters outside any call."""
        self._exposure.groups.update(groups)

    # Forward

    def enter(self, call: Call, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Gather the call's unit, and return the arguments as it takes them."""
        unit, passes, recomputing = call.unit, self.passes, autograd.in_backward()
        passes.calls.append(call)
        device, policy = unit.mesh_info.device, unit.settings.mp_policy
        moves = passes.forward is None and not recomputing and device.type != "cpu"
        dtype = policy.param_dtype if policy.cast_forward_inputs else None
        if moves or dtype is not None:
            call.conversion = Conversion(device if moves else None, dtype)
            if not call.converts_in_hook:
                args, kwargs = call.conversion.of_arguments(args, kwargs)
                if not call.conversion.converted:  # as for every block but the first
                    call.conversion = None
        with autograd.outside_transforms():
            if unit.is_carried():
                call.is_passive = True
            elif not (recomputing and self._running_backward().replay(call)):
                call.groups, inputs = unit.groups_to_gather(), (args, kwargs)
                (passes.forward or self._begin_forward(call, module, inputs)).enter(call, inputs)
        unit.enter(call)
        if call.conversion is not None:
            call.conversion.begin()
        return args, kwargs

    def _begin_forward(self, call: Call, module: nn.Module, inputs: Any) -> Forward:
        if self.wait_before_forward is not None:
            self.wait_before_forward.wait()
            self.wait_before_forward = None
        self.in_use.add(self)
        unit, recomputes = call.unit, self.passes.backward is not None
        forward = Forward(
            self.forward_id,
            call,
            module,
            self.tapes.new(unit.name),
            self._successors.get(module, {}),
            self,
            recomputes=recomputes,
        )
        if not recomputes:
            self._follow_to_stream(unit.mesh_info.device)
            self.between_passes()
        self.passes.begin_forward(forward)
        if not recomputes:
            forward.adopt(self._reuse.begin_forward(unit, inputs, self.forward_id))
        if OFFLOADED_GROUPS or unit.settings.policy.offload:
            forward.start_casts()
        return forward

    def _follow_to_stream(self, device: torch.device) -> None:
        """Forget the streams of earlier forwards, if the model has left them for another."""
        if device.type != "cpu" and (current := current_stream_id(device)) != self._stream_id:
            self._stream_id = current
            for group in () if self.tapes.any_open else self.groups():
                if not group.holds_memory:
                    group.streams.restart()

    @communicates
    def exit(self, call: Call, output: Any) -> Any:
        """Reshard the call's unit as its settings say, and return the output for its caller."""
        passes = self.passes
        if passes.phase >= FORWARD_FAILED or passes.calls[-1] is not call:
            passes.recover()  # the user's code has caught the failure of a call inside this one
        unit, forward, backward = call.unit, passes.forward, passes.backward
        unit.leave(call)
        if call.conversion is not None:
            if call.conversion.end() and call.entered >= 0 and forward is not None:
                forward.holds_inputs = True
            else:
                call.conversion = None
        if (dtype := unit.settings.mp_policy.output_dtype) is not None and not call.via_submodule:
            output = cast_floats(dtype, output)
        if not call.is_passive:
            assert forward is not None
            output = forward.exit(call, output)
            if call is forward.outermost:
                self._end_forward(forward, output)
        elif call.repeats is not None and backward is not None and backward.tape is not None:
            ticket = Ticket(backward.tape, lambda tape: None)
            hook_nodes(output, functools.partial(self.input_reached, ticket, call.repeats.exited))
            backward.end_replay(call)
        passes.calls.pop()
        return output

    def _end_forward(self, forward: Forward, output: Any) -> None:
        tape = forward.tape
        if forward.outermost.unit.mesh_info.order.is_suspended:  # ranks differ inside `hp.join`
            hook_nodes(output, _refuse_backward_in_join)
        else:
            self._successors[forward.module] = forward.successors
        self.tapes.note_ended(tape)
        if self.passes.backward is not None:
            self.passes.backward.recomputed.append(tape)
        else:
            if tape.events:
                self.tapes.open(
                    tape, holds_inputs=forward.holds_inputs, is_micro_batch=forward.is_micro_batch
                )
            self._reuse.end_pass(awaits_backward=bool(tape.events))
            self.between_passes(ends_cycle=not tape.events)
        self.passes.end_forward()

    def graph_dropped(self, tape: Tape) -> None:
        """Note that the last of a forward's outputs is gone."""
        self.tapes.close(tape)
        for group in tape.first_call:
            group.graph_dropped(tape.serial)

    # Backward

    def tapes_in_reach(self) -> list[Tape]:
        """Those that a backward which is about to start may enter."""
        forward, backward = self.passes.forward, self.passes.backward
        if autograd.in_backward():
            return [] if backward is None else backward.recomputed
        if backward is not None and not backward.follows_tapes:
            return []
        self._expected = ()
        tapes = self.tapes.in_reach()
        return tapes if forward is None else [*tapes, forward.tape]

    def expect(self, graph: Graph, tapes: list[Tape], builds_graph: bool) -> bool:
        """Hook the nodes by which `graph` enters units. Returns whether it may enter any."""
        reached = graph.tapes_reached(tapes)
        if self._exposure.groups and not autograd.in_backward():
            self.recovered()._exposure.hold(graph, tapes, self.forward_id)
        running = None if self.passes.forward is None else self.passes.forward.tape
        if running is not None and running.thread is thread_token() and running in tapes:
            running.second_order |= builds_graph
        elif not reached:
            return False
        if not autograd.in_backward():
            self.recovered()._expected = reached
        if self.leaf_storages is None and any(unit.mesh_info.size > 1 for unit in self.units):
            self.leaf_storages = {storage_key(node.variable) for node in graph.leaves().values()}
        for tape in reached:
            nodes = graph.entry_nodes(tape)
            if len(self.orders) > 1:  # see Note [The cursor]
                nodes = chain(nodes, graph.nodes_after_calls(tape))
            for place, node in nodes:
                node.register_prehook(functools.partial(self.entry_reached, tape, place))
        return True

    def _running_backward(self) -> Backward:
        """The backward that this hook is part of. A nested one belongs to the one around it."""
        backward = self.passes.backward
        if backward is None:
            return self._begin_backward()
        if not backward.is_on_its_thread():
            raise RuntimeError(
                "This backward runs a sharded model on two of autograd's threads at once, since "
                "the engine was started directly. Use torch.autograd.backward, or start it under "
                "torch.autograd.set_multithreading_enabled(False)."
            )
        return backward

    def _begin_backward(self) -> Backward:
        self.recovered().refuse_if_finalizing()
        reduces = autograd.backward_accumulates_everywhere() or self.inputs_selected
        if reduces and not all(unit.settings.gradients_allowed for unit in self.units):
            for group in self.groups():
                group.show_shards()
            raise RuntimeError(
                "The model's gradient buffers are freed, so it cannot run a backward. Call "
                "build_grad_buffers() on it first."
            )
        if any(order.is_suspended for order in self.orders):
            _refuse_backward_in_join()
        backward = Backward(
            self.forward_id, self.tapes, self.queue, self.units, self._expected, reduces=reduces
        )
        self.inputs_selected, self._expected = False, ()
        if self.passes.forward is None:
            self.between_passes()
        end = _EndOfBackward(self, backward)
        autograd.call_after_backward(end)
        self.passes.begin_backward(backward, end)
        return backward

    @communicates
    def entry_reached(self, tape: Tape, place: int, gradients: Any) -> None:
        """The hook on a node by which the gradient enters a unit: move the cursor to `place`."""
        self._running_backward().reach(tape, place)

    @communicates
    def output_reached(self, ticket: Ticket, place: int, gradients: Any) -> None:
        """The hook on the node of a unit's output."""
        self._running_backward().reach(ticket.tape, place)

    @communicates
    def input_reached(self, ticket: Ticket, place: int, gradients: Any) -> None:
        """The hook on the node of a unit's input, which may also run without that unit."""
        backward = self.passes.backward
        if backward is not None and backward.tape is ticket.tape and backward.is_on_its_thread():
            backward.reach(ticket.tape, place)

    def on_unsharded_gradient(self, group: HSDPParamGroup, nbytes: int) -> None:
        """See `GradientListener`."""
        (self.passes.backward or self._begin_backward()).with_gradients[group] = None
        if group.streams.has_streams:
            group.streams.add_current()
            self.queue.note_gradient(nbytes)

    def on_outside_gradient(self, group: HSDPParamGroup) -> None:
        """See `GradientListener`."""
        (self.passes.backward or self._begin_backward()).postpone(group)
        group.streams.add_current()

    @communicates
    def finish_backward(self) -> None:
        """Reduce and reshard all that is left, and put every gradient in place."""
        backward, exposure = self.passes.backward, self._exposure
        assert backward is not None
        with torch.no_grad(), autograd.outside_transforms():
            if exposure.groups:
                exposure.release(backward)
            backward.finish()
            self._reuse.end_pass(awaits_backward=False, is_backward=True)
            for experts in self.experts if backward.reduces else ():
                if not experts.holders.isdisjoint(backward.outermost_units()):
                    experts.complete_gradients()
        if exposure.groups and not self.tapes.any_open:
            exposure.groups.clear()
        if self.passes.forward is None:
            self.between_passes(ends_cycle=next(iter(self.units)).settings.sync_gradients)
        self.passes.end_backward()
        steps.note_backward_ended()
