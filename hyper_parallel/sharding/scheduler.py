"""The order of work in one module tree: which forward and backward are running."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from hyper_parallel.comm.order import Order
from hyper_parallel.sharding import entrances, first_use
from hyper_parallel.sharding.backward import Backward
from hyper_parallel.sharding.containers import cast_floats
from hyper_parallel.sharding.forward import Forward, Visit, hook_nodes
from hyper_parallel.sharding.param_group import HSDPParamGroup, groups_of
from hyper_parallel.sharding.pipeline import Pipeline
from hyper_parallel.sharding.tape import Call, Tape, Ticket
from hyper_parallel.torch_internals import autograd

if TYPE_CHECKING:
    from hyper_parallel.sharding.state import HSDPStateV2

_Method = TypeVar("_Method", bound=Callable[..., Any])
_MOST_RECENT_TAPES = 256
_MOST_CLOSED_TAPES = 64


def communicates(method: _Method) -> _Method:
    """Keeps the compiler out, and turns a broken connection into the reason why it broke."""

    @functools.wraps(method)
    def explained(self: "Scheduler", *args: Any) -> Any:
        try:
            return method(self, *args)
        except RuntimeError as error:
            for order in self.orders:
                order.raise_if_diverged(error)
            raise

    return torch.compiler.disable(explained)


class _EndOfBackward:
    """The engine calls this when a backward ends, and merely drops it when one fails."""

    def __init__(self, scheduler: "Scheduler", backward: Backward) -> None:
        self._scheduler, self._backward = scheduler, backward

    def __call__(self) -> None:
        self._scheduler.finish_backward(self._backward)

    def __del__(self) -> None:
        self._scheduler.interrupt(self._backward)


class Scheduler:
    def __init__(self, unit: "HSDPStateV2") -> None:
        self.units = [unit]
        self.orders: list[Order] = []
        self.ready = False
        self.epoch = self.tapes_made = 0
        self.pipeline = Pipeline()
        self.forward: Forward | None = None
        self.backward: Backward | None = None
        self.inputs_selected = False
        """The coming backward has some of these parameters among its `inputs`."""
        self.wait_before_forward: Any = None
        self.open_tapes: dict[Tape, None] = {}
        """The forwards whose backward can still come."""
        self._closed_tapes: deque[Tape] = deque(maxlen=_MOST_CLOSED_TAPES)
        self._entry_key = 0
        self._habits: dict[int, dict[Visit, Visit]] = {}
        self._recent: deque[Tape] = deque(maxlen=_MOST_RECENT_TAPES)
        self._last_tape: Tape | None = None
        self._tapes_walked_after: dict[int, int] = {}
        self._forward_failed = self._backward_failed = False
        self._interrupting = threading.RLock()
        self._finalization: object | None = None
        """Stands for a `finalize_backward` that has not been waited for."""

    def groups(self) -> list[HSDPParamGroup]:
        return groups_of(self.units)

    def merge(self, other: "Scheduler") -> "Scheduler":
        if other is self:
            return self
        if len(other.units) > len(self.units):
            return other.merge(self)
        for group in other.groups():
            group.release()  # its epochs and tapes are numbered differently
            if group.mirror is not None:
                group.mirror.invalidate()
        for unit in other.units:
            unit.scheduler = self
        self.units += other.units
        self.ready = False
        return self

    @property
    def is_idle(self) -> bool:
        return self.forward is None and self.backward is None

    @communicates
    def prepare(self, unit: "HSDPStateV2") -> None:
        """Before `unit` is used from outside any forward or backward. Collective at first."""
        self.recover()
        self.refuse_if_finalizing()
        if not self.is_idle:
            return
        self.epoch += 1
        if not self.ready:
            orders = first_use.initialize(self.units)
            unit.scheduler.orders, unit.scheduler.ready = orders, True
        elif changed := [each for each in unit.subtree() if each.refresh()]:
            first_use.revalidate(changed)
            if not unit.scheduler.ready:  # it has gained a unit
                unit.scheduler.prepare(unit)

    @communicates
    def enter(
        self, unit: "HSDPStateV2", module: torch.nn.Module, inputs: Any, via_submodule: bool
    ) -> tuple[Call, Any]:
        recomputing = autograd.in_backward()
        if self.forward is None and not (recomputing and self.backward is not None):
            self.prepare(unit)
            if unit.scheduler is not self:
                return unit.scheduler.enter(unit, module, inputs, via_submodule)
        inputs = unit.convert_inputs(inputs, outermost=self.forward is None and not recomputing)
        call = Call(unit, unit.groups_to_gather(), via_submodule)
        if unit.is_carried():
            call.is_passive = True
        elif recomputing and (original := self.running_backward().replay(unit)) is not None:
            call.is_passive, call.exited = True, original.exited
        else:
            self._enter_forward(call, module, inputs)
        unit.occupy()
        unit.running += 1
        return call, inputs

    def _enter_forward(self, call: Call, module: torch.nn.Module, inputs: Any) -> None:
        unit = call.unit
        if self.forward is None:
            if self.wait_before_forward is not None:
                self.wait_before_forward.wait()
                self.wait_before_forward = None
            entrances.SCHEDULERS.add(self)
            self._entry_key = id(module)
            tape = Tape(self.tapes_made + 1, unit.name)
            self.forward = Forward(self, unit, tape, self._habits.get(self._entry_key, {}))
            if unit.settings.storage.offload:
                self.forward.start_casts()
        try:
            self.forward.enter(call, inputs)
        except BaseException:
            self._drop_forward_if_over(failed=True)
            raise

    @communicates
    def exit(self, call: Call, output: Any, failed: bool) -> Any:
        unit, forward = call.unit, self.forward
        unit.running -= 1
        unit.vacate()
        if (dtype := unit.settings.mp_policy.output_dtype) is not None and not call.via_submodule:
            output = cast_floats(dtype, output)
        if call.is_passive:
            if call.exited >= 0 and self.backward is not None and self.backward.tape is not None:
                ticket = Ticket(self.backward.tape, lambda tape: None)
                hook_nodes(output, functools.partial(self.input_reached, ticket, call.exited))
            return output
        assert forward is not None
        try:
            output = forward.exit(call, output, failed=failed)
            if not (failed or forward.is_running):
                forward.finish()
        except BaseException:
            failed = True
            raise
        finally:
            self._drop_forward_if_over(failed=failed)
        return output

    def _drop_forward_if_over(self, *, failed: bool) -> None:
        forward = self.forward
        if forward is None or forward.is_running:
            return
        self.forward, tape = None, forward.tape
        self.tapes_made += bool(tape.events)
        if failed:
            self._forward_failed = True
            for group in self.groups():
                group.keepers.pop(tape.serial, None)
            self._show_shards()
            return
        self._habits[self._entry_key] = forward.observed
        if self.backward is not None:
            self.backward.recomputed.append(tape)
        elif tape.events:
            self._recent.append(tape)
            self.open_tapes[tape] = None
            self._last_tape = tape
        else:
            self._end_cycle()

    def _show_shards(self) -> None:
        for group in self.groups():
            group.show_shards_if_idle()

    def _end_cycle(self) -> None:
        for order in self.orders:
            order.end_cycle()

    def graph_dropped(self, tape: Tape) -> None:
        """When this happens differs between ranks, so it must not change what is gathered."""
        self.close_tape(tape)
        for group in tape.first_call:
            if tape.serial in group.keepers:
                group.keepers[tape.serial] = False
                if not any(group.keepers.values()):
                    group.show_shards_if_idle()

    def close_tape(self, tape: Tape) -> None:
        """Its outputs are used or gone, but a loss left on a module may still lead into it."""
        if tape in self.open_tapes:
            del self.open_tapes[tape]
            self._closed_tapes.append(tape)

    def tapes_in_reach(self, builds_graph: bool) -> list[Tape]:
        """Those that a backward which is about to start may enter."""
        if autograd.in_backward():  # its thread may number nodes apart from the forward's
            return [] if self.backward is None else self.backward.recomputed
        tapes = [*self.open_tapes, *self._closed_tapes]
        if self.forward is not None:
            self.forward.tape.second_order |= builds_graph
            tapes.append(self.forward.tape)
        return tapes

    def running_backward(self) -> Backward:
        """Only from inside a backward. A nested one belongs to the one around it."""
        if self.backward is None:
            self.recover()
            self.refuse_if_finalizing()
            reduces = autograd.backward_accumulates_everywhere() or self.inputs_selected
            if reduces and not all(unit.gradients_allowed for unit in self.units):
                self._show_shards()
                raise RuntimeError(
                    "The model's gradient buffers are freed, so it cannot run a backward. Call "
                    "build_grad_buffers() on it first."
                )
            count = self._tapes_walked_after.get(len(self._recent), 1)
            self.inputs_selected = False
            self.backward = Backward(self, list(self._recent)[-count:], reduces)
            autograd.call_after_backward(_EndOfBackward(self, self.backward))
        elif not self.backward.is_on_its_thread():
            raise RuntimeError(
                "This backward runs a sharded model on two of autograd's threads at once, since "
                "the engine was started directly. Use torch.autograd.backward, or start it under "
                "torch.autograd.set_multithreading_enabled(False)."
            )
        return self.backward

    @communicates
    def output_reached(self, ticket: Ticket, place: int, gradients: Any) -> None:
        self.running_backward().reach(ticket.tape, place)

    @communicates
    def input_reached(self, ticket: Ticket, place: int, gradients: Any) -> None:
        # The input's node may be running for another reason, with this forward left out.
        backward = self.backward
        if backward is not None and backward.tape is ticket.tape and backward.is_on_its_thread():
            backward.reach(ticket.tape, place)

    @communicates
    def entrance_reached(self, tape: Tape, place: int, gradients: Any) -> None:
        self.running_backward().reach(tape, place)

    def notice_gradient(self, group: HSDPParamGroup) -> None:
        self.running_backward().dirty[group] = None
        group.has_new_gradients = True

    @communicates
    def make_room(self) -> None:
        self.pipeline.make_room()

    @communicates
    def finish_backward(self, backward: Backward) -> None:
        with torch.no_grad():
            backward.finish(self._last_tape)
        if backward.walked:
            tape = next(iter(backward.walked))
            unit = tape.events[0].unit
            unit.parallel.order.announce(f"ends the backward of {tape.name}\0{unit.serial}")
        self.backward = None
        if backward.reduces:
            walked = sum(tape in backward.walked for tape in self._recent)
            self._tapes_walked_after[len(self._recent)] = max(walked, 1)
            self._recent.clear()
        if self.forward is None and self.units[0].settings.sync_gradients:
            self._end_cycle()

    @communicates
    def finalize(self, root: "HSDPStateV2") -> Callable[[], None]:
        """Reduce and reshard what earlier backwards left, as the settings now say.

        Returns the call that waits for it.
        """
        self.recover()
        self.refuse_if_finalizing()
        if not self.is_idle:
            raise RuntimeError("finalize_backward must be called after backward completes.")
        ticket = self._finalization = object()
        with torch.no_grad():
            for unit in reversed(root.subtree()):
                for group in unit.param_groups:
                    if unit.settings.reshard_after_backward:
                        group.held = group.unsharded_by_user = False
                        group.release_if_idle()
                self.pipeline.push([g for g in unit.param_groups if g.is_due_for_sync()])
            self.pipeline.issue_all()
        return functools.partial(self._end_finalization, ticket)

    @communicates
    def _end_finalization(self, ticket: object) -> None:
        if self._finalization is not ticket:
            raise RuntimeError("This gradient reduction handle was invalidated by a reset.")
        with torch.no_grad():
            self.pipeline.drain()
        self._finalization = None
        self._recent.clear()
        self._end_cycle()

    def refuse_if_finalizing(self) -> None:
        if self._finalization is not None:
            raise RuntimeError(
                "The previous gradient reduction must be waited on first. Call wait() on the "
                "handle that finalize_backward(async_op=True) returned."
            )

    def interrupt(self, backward: Backward) -> None:
        """May run on any thread while an exception unwinds, so it only shows the shards again."""
        with self._interrupting:
            if self.backward is backward:
                backward.unwind()
                self._show_shards()
                self.backward, self._backward_failed = None, True

    def recover(self) -> None:
        """Clear away what a failed forward or backward left."""
        if self.backward is not None and not autograd.in_backward():
            self.interrupt(self.backward)
        if self._backward_failed or self._forward_failed:
            gradients_lost, self._backward_failed = self._backward_failed, False
            self._forward_failed = False
            if gradients_lost:
                self.pipeline.abandon()
                self._recent.clear()
            for group in self.groups():
                if gradients_lost:
                    group.drop_pending_gradients()
                group.release_if_idle()

    def reset(self) -> None:
        self._backward_failed, self._finalization = True, None
        self.recover()
        for group in self.groups():
            group.release()
            group.drop_share()
