"""The order of work in one module tree: which forward and backward are running."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import Any, TypeVar, cast

import torch

from hyper_parallel.comm.order import Order
from hyper_parallel.diagnostics import transition
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.runtime.backward import Backward
from hyper_parallel.sharding.runtime.containers import cast_floats, convert_inputs
from hyper_parallel.sharding.runtime.forward import Forward, RecordedOrder, hook_nodes
from hyper_parallel.sharding.runtime.reduction import ReduceQueue
from hyper_parallel.sharding.runtime.tape import Call, Graph, Tape, Tapes, Ticket
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.torch_internals import autograd

_Method = TypeVar("_Method", bound=Callable[..., Any])
_with_tapes: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


class Phase(IntEnum):
    IDLE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    """Also while it recomputes a forward, and when a forward has called it."""
    FINALIZING = auto()
    """From `finalize_backward` until its handle has been waited on."""
    FORWARD_FAILED = auto()
    BACKWARD_FAILED = auto()
    """Its gradients are incomplete, so those of earlier micro-batches are worthless too."""


IDLE, FORWARD, BACKWARD, FINALIZING, FORWARD_FAILED, BACKWARD_FAILED = Phase
_TRANSITIONS = {
    IDLE: (FORWARD, BACKWARD, FINALIZING, BACKWARD_FAILED),
    FORWARD: (IDLE, BACKWARD, FORWARD_FAILED, BACKWARD_FAILED),
    BACKWARD: (IDLE, FORWARD, BACKWARD_FAILED),
    FINALIZING: (IDLE, BACKWARD_FAILED),
    FORWARD_FAILED: (IDLE, BACKWARD_FAILED),
    BACKWARD_FAILED: (IDLE, FORWARD),
}


def communicates(method: _Method) -> _Method:
    """Keeps the compiler out, and turns a broken connection into the reason why it broke."""

    @functools.wraps(method)
    def explained(self: Any, *args: Any) -> Any:
        try:
            return method(self, *args)
        except RuntimeError as error:
            for order in self.orders:
                order.raise_if_diverged(error)
            raise

    return cast(_Method, torch.compiler.disable(explained))


def hook_entry_nodes(roots: Sequence[Any], builds_graph: bool) -> bool:
    """Call before the engine starts from `roots`. Returns whether it may enter a unit."""
    tapes = [(each, tape) for each in _with_tapes for tape in each.tapes_in_reach(builds_graph)]
    if not tapes:
        return False
    graph = Graph(roots)
    for scheduler, tape in tapes:
        for place, node in graph.entry_nodes(tape):
            node.register_prehook(functools.partial(scheduler.entry_reached, tape, place))
    return True


class _EndOfBackward:
    """The engine calls this when a backward ends, and merely drops it when one fails."""

    def __init__(self, scheduler: "Scheduler", backward: Backward) -> None:
        self._scheduler, self._backward = scheduler, backward

    def __call__(self) -> None:
        self._scheduler.finish_backward()

    def __del__(self) -> None:
        self._scheduler.interrupt(self._backward)


class Scheduler:
    """Owns the phase. Code outside the runtime reaches it only through `recovered`."""

    def __init__(self, unit: Unit) -> None:
        self.units = {unit: None}
        self.orders: Sequence[Order] = ()
        """Those of its meshes. There are none until lazy init."""
        self.phase = IDLE
        self.forward_id = 0
        self.tapes = Tapes()
        self._queue = ReduceQueue()
        self._forward: Forward | None = None
        self._backward: Backward | None = None
        self._recorded_orders: dict[int, RecordedOrder] = {}
        """By the id of the module that an outermost forward was called on."""
        self._outermost = 0
        self._finalizations = 0
        self._inputs_selected = False
        self._wait_before_forward: Any = None
        self._interrupting = threading.RLock()

    def _enter_phase(self, phase: Phase) -> None:
        self.phase = transition(self.phase, phase, _TRANSITIONS)

    def groups(self) -> list[HSDPParamGroup]:
        return groups_of(self.units)

    def absorb(self, other: "Scheduler") -> None:
        for group in other.groups():
            group.residency.reshard()  # its forwards and tapes are numbered differently
            group.host.forget_cast()
            group.listener = self
        self.units.update(other.units)
        self.orders = ()

    def set_orders(self, orders: Sequence[Order]) -> None:
        self.orders = orders

    def distrust_gathered(self) -> None:
        """The user's code has run since the last forward, and may have changed any shard."""
        self.forward_id += 1

    def wait_before_forward(self, event: Any) -> None:
        self._wait_before_forward = event

    def select_inputs(self) -> None:
        """The coming backward has some of these parameters among its `inputs`."""
        self._inputs_selected = True

    def is_inside_a_pass(self) -> bool:
        """Whether a call of a unit, made now, is part of a forward or backward of this tree."""
        return self._forward is not None or self._backward is not None

    def enter(self, call: Call, module: torch.nn.Module, inputs: Any) -> Any:
        """Gather the call's unit, and return the inputs as it takes them."""
        unit, recomputing = call.unit, autograd.in_backward()
        outermost = self._forward is None and not recomputing
        inputs = convert_inputs(inputs, unit.mesh_info.device, unit.settings.mp_policy, outermost)
        if unit.is_carried():
            call.is_passive = True
        elif recomputing and (original := self._running_backward().replay(unit)) is not None:
            call.is_passive, call.exited = True, original.exited
        else:
            forward = self._forward or self._begin_forward(unit, module)
            try:
                forward.enter(call, inputs)
            except BaseException:
                self._end_forward_if_over(failed=True)
                raise
        unit.enter(call)
        return inputs

    def _begin_forward(self, unit: Unit, module: torch.nn.Module) -> Forward:
        if self._wait_before_forward is not None:
            self._wait_before_forward.wait()
            self._wait_before_forward = None
        _with_tapes.add(self)
        self._outermost, recomputes = id(module), self._backward is not None
        tape, last_order = self.tapes.new(unit.name), self._recorded_orders.get(id(module), {})
        forward = Forward(
            self.forward_id, tape, last_order, self, self.units, recomputes=recomputes
        )
        if unit.settings.policy.offload:
            forward.start_casts(unit)
        if not recomputes:
            self._enter_phase(FORWARD)
        self._forward = forward
        return forward

    @communicates
    def exit(self, call: Call, output: Any, failed: bool) -> Any:
        unit, backward = call.unit, self._backward
        unit.leave(call)
        if (dtype := unit.settings.mp_policy.output_dtype) is not None and not call.via_submodule:
            output = cast_floats(dtype, output)
        if call.is_passive:
            if call.exited >= 0 and backward is not None and backward.tape is not None:
                ticket = Ticket(backward.tape, lambda tape: None)
                hook_nodes(output, functools.partial(self.input_reached, ticket, call.exited))
            return output
        assert self._forward is not None
        try:
            return self._forward.exit(call, output, failed=failed)
        except BaseException:
            failed = True
            raise
        finally:
            self._end_forward_if_over(failed=failed)

    def _end_forward_if_over(self, *, failed: bool) -> None:
        forward, backward = self._forward, self._backward
        if forward is None or forward.calls:
            return
        self._forward, tape = None, forward.tape
        self.tapes.note_ended(tape)
        if self.phase is FORWARD:
            self._enter_phase(FORWARD_FAILED if failed else IDLE)
        if failed:
            for group in self.groups():
                group.residency.forget_backward(tape.serial)
                group.residency.register_shards_if_idle()
            if backward is not None:  # a checkpoint ends its recomputation early by raising
                backward.adopt(forward.touched)
            return
        self._recorded_orders[self._outermost] = forward.order
        if backward is not None:
            backward.recomputed.append(tape)
        elif tape.events:
            self.tapes.open(tape)
        else:
            self._end_cycle()

    def _end_cycle(self) -> None:
        for order in self.orders:
            order.end_cycle()

    def graph_dropped(self, tape: Tape) -> None:
        self.tapes.close(tape)
        for group in tape.first_call:
            group.residency.graph_dropped(tape.serial)

    def tapes_in_reach(self, builds_graph: bool) -> list[Tape]:
        """Those that a backward which is about to start may enter."""
        if autograd.in_backward():
            return [] if self._backward is None else self._backward.recomputed
        tapes = self.tapes.in_reach()
        if self._forward is not None:
            self._forward.tape.second_order |= builds_graph
            tapes.append(self._forward.tape)
        return tapes

    def _running_backward(self) -> Backward:
        """Only from inside a backward. A nested one belongs to the one around it."""
        if self._backward is None:
            return self._begin_backward()
        if not self._backward.is_on_its_thread():
            raise RuntimeError(
                "This backward runs a sharded model on two of autograd's threads at once, since "
                "the engine was started directly. Use torch.autograd.backward, or start it under "
                "torch.autograd.set_multithreading_enabled(False)."
            )
        return self._backward

    def _begin_backward(self) -> Backward:
        self.recovered().refuse_if_finalizing()
        reduces = autograd.backward_accumulates_everywhere() or self._inputs_selected
        if reduces and not all(unit.settings.gradients_allowed for unit in self.units):
            for group in self.groups():
                group.residency.register_shards_if_idle()
            raise RuntimeError(
                "The model's gradient buffers are freed, so it cannot run a backward. Call "
                "build_grad_buffers() on it first."
            )
        self._inputs_selected = False
        backward = Backward(self.forward_id, self.tapes, self._queue, self.units, reduces=reduces)
        autograd.call_after_backward(_EndOfBackward(self, backward))
        self._enter_phase(BACKWARD)
        self._backward = backward
        return backward

    @communicates
    def output_reached(self, ticket: Ticket, place: int, gradients: Any) -> None:
        self._running_backward().reach(ticket.tape, place)

    @communicates
    def input_reached(self, ticket: Ticket, place: int, gradients: Any) -> None:
        # The input's node may be running for another reason, with this forward left out.
        backward = self._backward
        if backward is not None and backward.tape is ticket.tape and backward.is_on_its_thread():
            backward.reach(ticket.tape, place)

    @communicates
    def entry_reached(self, tape: Tape, place: int, gradients: Any) -> None:
        self._running_backward().reach(tape, place)

    def on_unsharded_gradient(self, group: HSDPParamGroup, numel: int) -> None:
        (self._backward or self._begin_backward()).note_gradient(group, numel)

    def before_sharded_gradient(self, param: HSDPParamV2) -> None:
        self._queue.before_sharded_gradient(param)

    @communicates
    def finish_backward(self) -> None:
        backward = self._backward
        assert backward is not None
        with torch.no_grad():
            backward.finish()
        if backward.reduces:
            self.tapes.note_reduced(list(backward.walked))
        self._enter_phase(IDLE if self._forward is None else FORWARD)
        self._backward = None
        if self._forward is None and next(iter(self.units)).settings.sync_gradients:
            self._end_cycle()

    @communicates
    def finalize(self, root: Unit) -> Callable[[], None]:
        """From outside any backward, reduce and reshard what earlier ones left.

        Returns the call that waits for it.
        """
        self.refuse_if_finalizing()
        if self.phase is not IDLE:
            raise RuntimeError("finalize_backward must be called after backward completes.")
        self._enter_phase(FINALIZING)
        self._finalizations += 1
        with torch.no_grad():
            for unit in reversed(root.subtree()):
                for group in unit.groups if unit.settings.reshard_after_backward else ():
                    group.residency.unpin()
                    group.residency.reshard_if_free()
                self._queue.push([group for group in unit.groups if group.is_due_for_sync()])
            self._queue.issue_all()
        return functools.partial(self._end_finalization, self._finalizations)

    @communicates
    def _end_finalization(self, number: int) -> None:
        if self.phase is not FINALIZING or number != self._finalizations:
            raise RuntimeError("This gradient reduction handle was invalidated by a reset.")
        with torch.no_grad():
            self._queue.drain()
        self._enter_phase(IDLE)
        self.tapes.forget_recent()
        self._end_cycle()

    def refuse_if_finalizing(self) -> None:
        if self.phase is FINALIZING:
            raise RuntimeError(
                "The previous gradient reduction must be waited on first. Call wait() on the "
                "handle that finalize_backward(async_op=True) returned."
            )

    def interrupt(self, backward: Backward) -> None:
        """May run on any thread while an exception unwinds, so it must not communicate."""
        with self._interrupting:
            if self._backward is backward:
                self._backward = None
                self._enter_phase(BACKWARD_FAILED)
                self._keep_only_running_calls()

    def _keep_only_running_calls(self) -> None:
        running = self._forward.calls if self._forward is not None else ()
        for unit in self.units:
            unit.keep_only_calls(running)
        for group in self.groups():
            group.residency.keep_only_calls(running)
            group.residency.register_shards_if_idle()

    def recovered(self) -> "Scheduler":
        """The one entry for recovery: it rebuilds what a failed forward or backward left.

        That waits for collectives, so it happens at the next use and not while the exception
        unwinds, when the other ranks may never come.
        """
        if self._backward is not None and not autograd.in_backward():
            self.interrupt(self._backward)
        if self.phase >= FORWARD_FAILED:
            self._keep_only_running_calls()
            if self.phase is BACKWARD_FAILED:
                self._queue.abandon()
                self.tapes.forget_recent()
            for group in self.groups():
                if self.phase is BACKWARD_FAILED:
                    group.gradients.drop()
                group.residency.reshard_if_free()
            self._enter_phase(IDLE if self._forward is None else FORWARD)
        return self

    def reset(self) -> None:
        """Drop all that is gathered or in flight, and unreduced gradients."""
        self._enter_phase(BACKWARD_FAILED)
        for group in self.recovered().groups():
            group.residency.reshard()
            group.residency.drop_share()
