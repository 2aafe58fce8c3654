"""The order of work in one module tree: which forward and backward are running."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum, auto
from itertools import chain
from typing import Any, NoReturn, TypeVar, cast

import torch

from hyper_parallel.comm.direct import wait_for_posted
from hyper_parallel.comm.order import Order
from hyper_parallel.device.streams import join_streams
from hyper_parallel.diagnostics import transition
from hyper_parallel.host.groups import OFFLOADED_GROUPS
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.group.residency import SHARDED
from hyper_parallel.sharding.params.containers import Conversion, cast_floats
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.runtime.backward import Backward
from hyper_parallel.sharding.runtime.experts import ExpertSlices, find_experts
from hyper_parallel.sharding.runtime.forward import Forward, RecordedOrder, hook_nodes
from hyper_parallel.sharding.runtime.reduction import ReduceQueue
from hyper_parallel.sharding.runtime.tape import Call, Graph, Tape, Tapes, Ticket, thread_token
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.sharding.runtime.weight_backward import WeightBackward
from hyper_parallel.torch_internals import autograd, patches
from hyper_parallel.torch_internals.modules import compiler_is_on, frame_not_compiled
from hyper_parallel.torch_internals.streams import current_stream_id
from hyper_parallel.torch_internals.tensors import storage_key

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
    IDLE: (FORWARD, BACKWARD, FINALIZING, FORWARD_FAILED, BACKWARD_FAILED),
    FORWARD: (IDLE, BACKWARD, FORWARD_FAILED, BACKWARD_FAILED),
    BACKWARD: (IDLE, FORWARD, BACKWARD_FAILED),
    FINALIZING: (IDLE, BACKWARD_FAILED),
    FORWARD_FAILED: (IDLE, FORWARD, BACKWARD_FAILED),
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

    uncompiled = torch.compiler.disable(explained)

    @functools.wraps(method)
    @frame_not_compiled
    def quickly(*args: Any) -> Any:
        return (uncompiled if compiler_is_on() else explained)(*args)

    return cast(_Method, quickly)


def hook_entry_nodes(roots: Sequence[Any], builds_graph: bool) -> bool:
    """Call before the engine starts from `roots`. Returns whether it will enter a unit."""
    in_reach = {each: tapes for each in _with_tapes if (tapes := each.tapes_in_reach())}
    if not in_reach:
        return False
    graph = Graph(roots)
    return any([each.expect(graph, tapes, builds_graph) for each, tapes in in_reach.items()])


def trains_beside_a_unit(tensor: torch.Tensor) -> bool:
    """Whether it was a leaf in the first backward through some model that spans ranks."""
    return any(storage_key(tensor) in (each.leaf_storages or ()) for each in _with_tapes)


def watch_streams(device: torch.device) -> None:
    """Tell running units of the streams that they enter. See Note [Compute streams]."""
    if device.type != "cpu":
        patches.on_stream_entered(device.type, _note_stream)


@frame_not_compiled
def _note_stream() -> None:
    for scheduler in _with_tapes:
        scheduler.note_stream()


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
            self._scheduler.interrupt(self._backward)


class Scheduler:
    """Owns the phase. Code outside the runtime reaches it only through `recovered`."""

    def __init__(self, unit: Unit) -> None:
        self.units = {unit: None}
        self.orders: Sequence[Order] = ()
        """Those of its meshes. There are none until lazy init."""
        self._experts: Sequence[ExpertSlices] = ()
        self.phase = IDLE
        self.forward_id = 0
        self.tapes = Tapes()
        self._queue = ReduceQueue()
        self._forward: Forward | None = None
        self._backward: Backward | None = None
        self._recorded_orders: weakref.WeakKeyDictionary[torch.nn.Module, RecordedOrder]
        self._recorded_orders = weakref.WeakKeyDictionary()
        """By the module that an outermost forward was called on."""
        self._outermost: tuple[Call | None, Any] = None, None
        """The call that began the running forward, and its module."""
        self._calls: list[Call] = []
        """Those whose forward is running, outermost first. Each is added first and removed last."""
        self._end_of_backward: Callable[[], object] = object
        self._expected: Sequence[Tape] = ()
        self.leaf_storages: set[object] | None = None
        self._exposed: weakref.WeakSet[HSDPParamGroup] = weakref.WeakSet()
        self._held: list[HSDPParamGroup] = []
        self._finalizations = 0
        self._inputs_selected = False
        self._wait_before_forward: Any = None
        self._stream_id = -1
        """The stream that the last outermost forward began on."""
        self._interrupting = threading.RLock()

    def _enter_phase(self, phase: Phase) -> None:
        self.phase = transition(self.phase, phase, _TRANSITIONS)

    def groups(self) -> list[HSDPParamGroup]:
        return groups_of(self.units)

    @property
    def reducing_bytes(self) -> int:
        return self._queue.held_bytes

    def absorb(self, other: "Scheduler") -> None:
        for group in other.groups():
            group.residency.reshard()  # its forwards and tapes are numbered differently
            group.host.forget_cast()
            group.listener = self
        self.units.update(other.units)
        self.orders = ()

    def set_orders(self, orders: Sequence[Order]) -> None:
        self.orders, self._experts = orders, find_experts(self.units)

    def distrust_gathered(self) -> None:
        """The user's code has run since the last forward, and may have changed any shard."""
        self.forward_id += 1

    def wait_before_forward(self, event: Any) -> None:
        self._wait_before_forward = event

    def expose(self, groups: Sequence[HSDPParamGroup]) -> None:
        """The user may compute with their unsharded parameters where no tape tells of it."""
        self._exposed.update(groups)

    def select_inputs(self) -> None:
        """The coming backward has some of these parameters among its `inputs`."""
        self._inputs_selected = True

    def is_inside_a_pass(self) -> bool:
        """Whether a call of a unit, made now, is part of a forward or backward of this tree."""
        return self._forward is not None or self._backward is not None

    def enter(self, call: Call, module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Gather the call's unit, and return the arguments as it takes them."""
        unit, recomputing = call.unit, autograd.in_backward()
        self._calls.append(call)
        device, policy = unit.mesh_info.device, unit.settings.mp_policy
        moves = self._forward is None and not recomputing and device.type != "cpu"
        dtype = policy.param_dtype if policy.cast_forward_inputs else None
        if moves or dtype is not None:
            call.conversion = Conversion(device if moves else None, dtype)
            args, kwargs = call.conversion.of_arguments(args, kwargs)
        with autograd.outside_transforms():
            if unit.is_carried():
                call.is_passive = True
            elif recomputing and (original := self._running_backward().replay(unit)) is not None:
                call.is_passive, call.repeats, call.groups = True, original, original.groups
                for group in call.groups:
                    group.residency.enter(call)
                    group.note_stream()
            else:
                call.groups = unit.groups_to_gather()
                (self._forward or self._begin_forward(call, module)).enter(call, (args, kwargs))
        unit.enter(call)
        if call.conversion is not None:
            call.conversion.begin()
        return args, kwargs

    def _begin_forward(self, call: Call, module: torch.nn.Module) -> Forward:
        if self._wait_before_forward is not None:
            self._wait_before_forward.wait()
            self._wait_before_forward = None
        _with_tapes.add(self)
        unit, recomputes = call.unit, self._backward is not None
        tape, last_order = self.tapes.new(unit.name), self._recorded_orders.get(module, {})
        forward = Forward(
            self.forward_id,
            tape,
            last_order,
            self,
            self.units,
            recomputes=recomputes,
            is_micro_batch=unit.settings.manual_finalization and not recomputes,
        )
        if OFFLOADED_GROUPS or unit.settings.policy.offload:
            forward.start_casts(unit)
        if not recomputes:
            self._follow_to_stream(unit.mesh_info.device)
            self._hush()
            self._enter_phase(FORWARD)
        self._forward, self._outermost = forward, (call, module)
        return forward

    def _follow_to_stream(self, device: torch.device) -> None:
        """Forget the streams of earlier forwards, if the model has left them for another."""
        if device.type != "cpu" and (current := current_stream_id(device)) != self._stream_id:
            self._stream_id = current
            for group in () if self.tapes.any_open else self.groups():
                if group.residency.state is SHARDED:
                    group.streams.restart()

    @frame_not_compiled
    def note_stream(self) -> None:
        """Add the current stream to those of the running calls, if it is they who entered it."""
        forward = self._forward
        if forward is not None and self._calls and self._calls[-1].in_user_code:
            self._note_stream_in(forward)

    @torch.compiler.disable
    def _note_stream_in(self, forward: Forward) -> None:
        if forward.tape.thread is thread_token():
            for group in (group for call in self._calls for group in call.groups):
                group.note_stream()

    @communicates
    def exit(self, call: Call, output: Any) -> Any:
        if self.phase >= FORWARD_FAILED or self._calls[-1] is not call:
            self.recovered()  # the user's code has caught the failure of a call inside this one
        unit, forward, backward = call.unit, self._forward, self._backward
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
            output = forward.exit(call, output, is_outermost=call is self._outermost[0])
            if call is self._outermost[0]:
                self._end_forward(forward, output)
        elif call.repeats is not None and backward is not None and backward.tape is not None:
            ticket = Ticket(backward.tape, lambda tape: None)
            hook_nodes(output, functools.partial(self.input_reached, ticket, call.repeats.exited))
            for group in call.groups:
                group.residency.leave(call)
            backward.end_replay(call)
        self._calls.pop()
        return output

    def _end_forward(self, forward: Forward, output: Any) -> None:
        tape, (call, module) = forward.tape, self._outermost
        assert call is not None
        if call.unit.mesh_info.order.is_suspended:  # what happens here differs between ranks
            hook_nodes(output, _refuse_backward_in_join)
        else:
            self._recorded_orders[module] = forward.order
        self.tapes.note_ended(tape)
        if self._backward is not None:
            self._backward.recomputed.append(tape)
        else:
            if tape.events:
                self.tapes.open(
                    tape, holds_inputs=forward.holds_inputs, is_micro_batch=forward.is_micro_batch
                )
            self._hush(ends_cycle=not tape.events)
        if self.phase is FORWARD:
            self._enter_phase(IDLE)
        self._forward, self._outermost = None, (None, None)

    @torch.compiler.disable
    def unwind(self) -> None:
        """Leave the calls that have failed. It does not communicate, and is safe to repeat."""
        while self._calls and (call := self._calls[-1]).has_failed:
            forward, backward = self._forward, self._backward
            call.unit.leave(call)
            if call.conversion is not None:
                call.conversion.swap(back=True)
                call.conversion = None
            for group in call.groups:
                group.residency.leave(call)
                group.residency.register_shards_if_idle()
            if forward is not None and not call.is_passive:
                forward.leave(call)
            is_over = forward is not None and call is self._outermost[0]
            if backward is None and (is_over or not call.in_user_code):
                self._enter_phase(max(self.phase, FORWARD_FAILED))
            if forward is not None and is_over:
                self._drop_forward(forward)
            self._calls.pop()

    def _drop_forward(self, forward: Forward) -> None:
        self.tapes.note_ended(forward.tape)
        for group in forward.touched:
            group.residency.forget_backward(forward.tape.serial)
            group.residency.register_shards_if_idle()
        if self._backward is not None:  # a checkpoint ends its recomputation early by raising
            self._backward.adopt(forward.touched)
        self._forward, self._outermost = None, (None, None)

    def _hush(self, *, ends_cycle: bool = False) -> None:
        for order in self.orders:
            order.hush(ends_cycle=ends_cycle)

    def graph_dropped(self, tape: Tape) -> None:
        self.tapes.close(tape)
        for group in tape.first_call:
            group.residency.graph_dropped(tape.serial)

    def tapes_in_reach(self) -> list[Tape]:
        """Those that a backward which is about to start may enter."""
        if autograd.in_backward():
            return [] if self._backward is None else self._backward.recomputed
        if type(self._backward) is WeightBackward:
            return []
        self._expected = ()
        tapes = self.tapes.in_reach()
        return tapes if self._forward is None else [*tapes, self._forward.tape]

    def expect(self, graph: Graph, tapes: list[Tape], builds_graph: bool) -> bool:
        """Hook the nodes by which `graph` enters units. Returns whether it may enter any."""
        reached = graph.tapes_reached(tapes)
        if self._exposed and not autograd.in_backward():
            self.recovered()._hold(graph.groups_used_outside(self._exposed, tapes))
        running = self._forward.tape if self._forward is not None else None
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

    def _hold(self, groups: list[HSDPParamGroup]) -> None:
        """For the whole of the coming backward, since no tape says when it needs them."""
        self._held += groups
        for group in groups:
            if not group.residency.is_current():
                group.start_gather(self.forward_id)
            group.wait_for_gather()
            group.residency.enter(self)

    def _release_held(self, backward: Backward) -> None:
        backward.adopt(self._held)
        for group in self._held:
            group.residency.leave(self)
        self._held = []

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
        if any(order.is_suspended for order in self.orders):
            _refuse_backward_in_join()
        backward = Backward(
            self.forward_id, self.tapes, self._queue, self.units, self._expected, reduces=reduces
        )
        self._inputs_selected, self._expected = False, ()
        if self._forward is None:
            self._hush()
        end = _EndOfBackward(self, backward)
        autograd.call_after_backward(end)
        self._backward, self._end_of_backward = backward, weakref.ref(end)
        self._enter_phase(BACKWARD)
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

    def on_unsharded_gradient(self, group: HSDPParamGroup, nbytes: int) -> None:
        (self._backward or self._begin_backward()).with_gradients[group] = None
        if self._queue.room is not None:
            self._queue.note_gradient(nbytes)

    def before_sharded_gradient(self, param: HSDPParamV2) -> None:
        self._queue.before_sharded_gradient(param)

    @communicates
    def finish_backward(self) -> None:
        backward = self._backward
        assert backward is not None
        with torch.no_grad(), autograd.outside_transforms():
            if self._exposed:
                self._release_held(backward)
            backward.finish()
            for experts in self._experts if backward.reduces else ():
                if not experts.holders.isdisjoint(backward.outermost_units()):
                    experts.complete_gradients()
        if self._exposed and not self.tapes.any_open:
            self._exposed.clear()
        if self._forward is None:
            self._hush(ends_cycle=next(iter(self.units)).settings.sync_gradients)
        self._enter_phase(IDLE if self._forward is None else FORWARD)
        self._backward = None

    @contextlib.contextmanager
    def weight_backward(
        self, groups: Sequence[HSDPParamGroup], conversions: Sequence[Conversion]
    ) -> Iterator[None]:
        """Inside, the caller computes and assigns the gradients of the unsharded parameters."""
        self.recovered().refuse_if_finalizing()
        backward = WeightBackward(
            self.forward_id, self.tapes, self._queue, self.units, groups, conversions
        )
        try:
            with torch.autograd.set_multithreading_enabled(False):
                self._begin_weight_backward(backward)
                yield
            self.finish_backward()
        except BaseException:
            backward.restore_inputs()
            self.interrupt(backward)
            raise

    @communicates
    def _begin_weight_backward(self, backward: WeightBackward) -> None:
        self._hush()
        self._backward, self._end_of_backward = backward, weakref.ref(backward)
        self._enter_phase(BACKWARD)
        backward.begin()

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
        self._hush()
        try:
            with torch.no_grad():
                units = root.subtree()
                for group in groups_of(u for u in units if u.settings.reshard_after_backward):
                    if group.residency.is_unsharded and self.tapes.any_open:
                        self.expose([group])
                    group.residency.reshard_unless_running()
                self.tapes.drop_oldest_inputs()
                for unit in reversed(units):
                    self._queue.push([group for group in unit.groups if group.is_due_for_sync()])
                self._queue.issue_all()
        except BaseException:
            self.phase = BACKWARD_FAILED
            raise
        return functools.partial(self._end_finalization, self._finalizations)

    @communicates
    def _end_finalization(self, number: int) -> None:
        if self.phase is not FINALIZING or number != self._finalizations:
            raise RuntimeError("This gradient reduction handle was invalidated by a reset.")
        self._enter_phase(BACKWARD_FAILED)  # unless it gets to the end
        with torch.no_grad():
            self._queue.drain()
            for experts in self._experts:
                experts.complete_gradients()
        self._hush(ends_cycle=True)
        self._enter_phase(IDLE)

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
                for call in backward.calls:
                    backward.leave_inputs(call)
                self._enter_phase(BACKWARD_FAILED)
                self._backward = None
                self._keep_only_running_calls()

    def _keep_only_running_calls(self) -> None:
        for unit in self.units:
            unit.keep_only_calls(self._calls)
        for group in self.groups():
            group.residency.keep_only_calls(self._calls)
            group.residency.register_shards_if_idle()

    def recovered(self) -> "Scheduler":
        """The one entry for recovery: it rebuilds what a failed forward or backward left.

        That waits for collectives, so it happens at the next use and not while the exception
        unwinds, when the other ranks may never come.
        """
        if self._calls and self._calls[-1].has_failed:
            self.unwind()
        if (backward := self._backward) is not None and not autograd.in_backward():
            # One of the engine's own threads holds on to the end of a backward that has failed.
            is_over = self._end_of_backward() is None or backward.is_threaded
            if is_over:
                self.interrupt(backward)
        if self.phase >= FORWARD_FAILED:
            self._rebuild()
        return self

    def _rebuild(self) -> None:
        wait_for_posted()
        for device in {unit.mesh_info.device for unit in self.units}:
            join_streams(device)
        self._keep_only_running_calls()
        if self.phase is BACKWARD_FAILED:
            self._queue.abandon()
        for group in self.groups():
            if self.phase is BACKWARD_FAILED:
                group.gradients.drop()
            group.residency.rebuild()
        self._enter_phase(IDLE if self._forward is None else FORWARD)

    def reset(self) -> None:
        """Drop all that is gathered or in flight, and unreduced gradients."""
        self._enter_phase(BACKWARD_FAILED)
        for group in self.recovered().groups():
            group.residency.reshard()
            group.residency.drop_share()
