"""Which forward and backward are running in one module tree, and the way back from a failure.

Recovery does not undo steps. It starts from the calls that are really running, and drops the rest.
"""

import threading
import weakref
from collections.abc import Callable, Collection
from enum import IntEnum, auto

import torch

from hyper_parallel.comm.direct import wait_for_posted
from hyper_parallel.device.streams import join_streams
from hyper_parallel.diagnostics import transition
from hyper_parallel.sharding.runtime.backward import Backward
from hyper_parallel.sharding.runtime.forward import Forward
from hyper_parallel.sharding.runtime.keeping.reuse import Reuse
from hyper_parallel.sharding.runtime.reduction import ReduceQueue
from hyper_parallel.sharding.runtime.tape import Call, Tapes
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.torch_internals import autograd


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


class Passes:
    """Owns the phase, and the forward, backward and calls that are running."""

    def __init__(
        self, units: Collection[Unit], tapes: Tapes, queue: ReduceQueue, reuse: Reuse
    ) -> None:
        self._units, self._tapes, self._queue, self._reuse = units, tapes, queue, reuse
        self.phase = IDLE
        self.forward: Forward | None = None
        self.backward: Backward | None = None
        self.calls: list[Call] = []
        """Those whose forward is running, outermost first. Each is added first and removed last."""
        self._end_of_backward: Callable[[], object] = object
        self._interrupting = threading.RLock()

    def enter_phase(self, phase: Phase) -> None:
        self.phase = transition(self.phase, phase, _TRANSITIONS)

    def begin_forward(self, forward: Forward) -> None:
        if self.backward is None:
            self.enter_phase(FORWARD)
        self.forward = forward

    def end_forward(self) -> None:
        if self.phase is FORWARD:
            self.enter_phase(IDLE)
        self.forward = None

    def begin_backward(self, backward: Backward, end: object) -> None:
        """Start `backward`. It counts as failed if `end` is dropped before it has ended."""
        self.backward, self._end_of_backward = backward, weakref.ref(end)
        self.enter_phase(BACKWARD)

    def end_backward(self) -> None:
        self.enter_phase(IDLE if self.forward is None else FORWARD)
        self.backward = None

    @torch.compiler.disable
    def unwind(self) -> None:
        """Leave the calls that have failed. It does not communicate, and is safe to repeat."""
        while self.calls and (call := self.calls[-1]).has_failed:
            forward = self.forward
            call.unit.leave(call)
            if call.conversion is not None:
                call.conversion.swap(back=True)
                call.conversion = None
            for group in call.groups:
                group.release(call)
                group.show_shards()
            if forward is not None and not call.is_passive:
                forward.leave(call)
            is_over = forward is not None and call is forward.outermost
            if self.backward is None and (is_over or not call.in_user_code):
                self.enter_phase(max(self.phase, FORWARD_FAILED))
            if forward is not None and is_over:
                self._drop_forward(forward)
            self.calls.pop()

    def _drop_forward(self, forward: Forward) -> None:
        self._tapes.note_ended(forward.tape)
        for group in forward.touched:
            group.release(forward.tape.serial)
            group.show_shards()
        if self.backward is not None:  # a checkpoint ends its recomputation early by raising
            self.backward.adopt(forward.touched)
        self.forward = None

    def interrupt(self, backward: Backward) -> None:
        """Note that `backward` has failed, unless it has ended.

        This may run on any thread while an exception unwinds, so it must not communicate.
        """
        with self._interrupting:
            if self.backward is backward:
                for call in backward.calls:
                    backward.leave_inputs(call)
                self.enter_phase(BACKWARD_FAILED)
                self.backward = None
                self._keep_only_running_calls()

    def _keep_only_running_calls(self) -> None:
        for unit in self._units:
            unit.keep_only_calls(self.calls)
        for group in groups_of(self._units):
            group.release_calls_except(self.calls)

    def recover(self) -> None:
        """Rebuild what a failed forward or backward has left, if one has failed.

        That waits for collectives, so it happens at the next use and not while the exception
        unwinds, when the other ranks may never come.
        """
        if self.calls and self.calls[-1].has_failed:
            self.unwind()
        if (backward := self.backward) is not None and not autograd.in_backward():
            # One of the engine's own threads holds on to the end of a backward that has failed.
            is_over = self._end_of_backward() is None or backward.is_threaded
            if is_over:
                self.interrupt(backward)
        if self.phase >= FORWARD_FAILED:
            self._rebuild()

    def _rebuild(self) -> None:
        wait_for_posted()
        for device in {unit.mesh_info.device for unit in self._units}:
            join_streams(device)
        self._keep_only_running_calls()
        if self.phase is BACKWARD_FAILED:
            self._queue.abandon()
            self._reuse.abandon_backward()
        for group in groups_of(self._units):
            if self.phase is BACKWARD_FAILED:
                group.gradients.drop()
            group.recover()
        self.enter_phase(IDLE if self.forward is None else FORWARD)

    def reset(self) -> None:
        """Drop all that is gathered or in flight, and unreduced gradients."""
        self.enter_phase(BACKWARD_FAILED)
        self.recover()
        for group in groups_of(self._units):
            group.reshard()
