"""One backward: walks the tapes of its forwards in reverse.

Note [The cursor]
The order in which autograd's hooks fire depends on each rank's graph, so hooks must not choose
the collectives. The engine runs nodes from the newest to the oldest. A hook on a node that existed
at some place on the tape therefore proves that everything after that place is done, and all it
does is to move the cursor there. The cursor gathers a unit when it passes the unit's exit, and
reduces it when it passes its first entry, whether or not this rank's graph went through the unit.
So every rank issues the same collectives in the same order.

Where units are on different meshes, as experts are, the model's own collectives run between ours.
Every event must then come before all older nodes, even on a rank whose graph bypasses the unit, so
the first node after each call is hooked too.

"Newest first" holds only within one of the engine's threads, and it has one for the host and one
for each device. So a backward that may enter a unit runs all its nodes on the caller's thread.
"""

import threading
from collections.abc import Collection, Iterable, Sequence

import torch

from hyper_parallel.sharding.group.holds import POSSIBLE_BACKWARD, RUNNING
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.step_log import steps
from hyper_parallel.sharding.runtime.reduction import ReduceQueue
from hyper_parallel.sharding.runtime.tape import Call, Tape, Tapes
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.torch_internals import autograd


class Backward:
    """Moves the cursor, from the first hook that fires until the engine has finished."""

    follows_tapes = True

    def __init__(
        self,
        forward_id: int,
        tapes: Tapes,
        queue: ReduceQueue,
        units: Collection[Unit],
        expected: Sequence[Tape],
        *,
        reduces: bool,
    ) -> None:
        """`units` are those of its scheduler, and `expected` the tapes that its graph reaches."""
        self._forward_id, self._tapes, self._queue, self._units = forward_id, tapes, queue, units
        self.reduces = reduces
        self._retains = autograd.backward_retains_graph() or torch.is_grad_enabled()
        """A graph that it builds needs the parameters again, as a retained one does."""
        self._thread = threading.get_ident() if autograd.engine_uses_threads() else None
        self._expected = expected
        self.tape: Tape | None = None
        self._cursor = 0
        self.walked: dict[Tape, None] = {}
        self.recomputed: list[Tape] = []
        """The tapes of forwards that ran inside it, other than a checkpoint's replays."""
        self.calls: list[Call] = []
        """Those that the cursor is inside, outermost first."""
        self.with_gradients: dict[HSDPParamGroup, None] = {}
        """The groups that autograd has given gradients since they were last reduced."""
        self._postponed: dict[HSDPParamGroup, None] = {}
        """The groups that are owed a reduction, as when an older forward has used them too."""
        self._used_earlier: set[HSDPParamGroup] = set()
        self._touched: dict[HSDPParamGroup, None] = {}
        self._reduced_early: list[HSDPParamGroup] = []
        self._complete: list[HSDPParamGroup] = []
        """The groups whose first call on some tape it has left."""
        self._has_gathered = False
        steps.note_backward_begun()

    @property
    def is_threaded(self) -> bool:
        """Whether the engine was started directly, and may run it on a thread of its own."""
        return self._thread is not None

    def is_on_its_thread(self) -> bool:
        return self._thread is None or self._thread == threading.get_ident()

    def outermost_units(self) -> Iterable[Unit]:
        return (tape.events[0].unit for tape in self.walked)

    def adopt(self, groups: Iterable[HSDPParamGroup]) -> None:
        """Reshard these too at the end, unless something else needs them."""
        self._touched.update(dict.fromkeys(groups))

    def postpone(self, group: HSDPParamGroup) -> None:
        """Reduce `group` at the end, unless the cursor does so first."""
        self._postponed[group] = None

    def reach(self, tape: Tape, place: int) -> None:
        """Move the cursor back to `place` on `tape`, finishing any newer tape first."""
        if tape is not self.tape:
            if tape in self.walked:
                return
            with autograd.outside_transforms():
                self._begin(tape)
        if self._cursor > place:
            with autograd.outside_transforms():
                self._walk_to(place)

    def _begin(self, tape: Tape) -> None:
        self._walk_to(0)
        self.tape, self._cursor, self.walked[tape] = tape, len(tape.events), None
        tape.second_order |= torch.is_grad_enabled()
        age = self._tapes.count - tape.serial
        which = f" (the one {age} before the last)" if age else ""
        tape.events[0].unit.mention(f"starts the backward of {tape.name}{which}")
        if all(g.is_gathered or g.mesh_info.shards is None for g in tape.first_call):
            # The forward may have sent nothing, and so never have been compared.
            for place, call in enumerate(tape.events):
                if call.entered == place:
                    call.unit.mention(f"runs {call.unit.name}\0before this backward")
        # A parameter's gradient is complete only when its oldest forward has been walked.
        earlier = [each for each in self._expected if each.serial < tape.serial]
        self._used_earlier = {group for each in earlier for group in each.first_call}

    def _walk_to(self, place: int) -> None:
        tape = self.tape
        while tape is not None and self._cursor > place:
            self._cursor -= 1
            call = tape.events[self._cursor]
            if call.exited == self._cursor:
                self._open_call(tape, call)
            elif call in self.calls:  # or else its forward is still running, and called this
                self._close_call(tape, call)

    def _request(self, groups: Iterable[HSDPParamGroup]) -> None:
        for group in groups:
            self._touched[group] = None
            self._has_gathered |= group.request(self._forward_id, for_backward=True)

    def _acquire(self, groups: Sequence[HSDPParamGroup], holder: object) -> None:
        self._request(groups)
        for group in groups:
            group.acquire(holder)

    def _open_call(self, tape: Tape, call: Call) -> None:
        """At a call's exit: gather its groups, and prefetch those of the call before it."""
        unit = call.unit
        if unit.settings.unshard_in_backward:
            self._acquire(call.groups, call)
        else:
            self.adopt(call.groups)
            for group in call.groups:
                group.keep(call, RUNNING)
        self.calls.append(call)
        if call.conversion is not None:
            call.conversion.swap(back=False)
        for group in call.groups if tape.second_order else ():
            group.keep(tape.serial, POSSIBLE_BACKWARD)
        if not call.via_submodule:
            unit.enter(call, backward=True)
        if unit.backward_prefetch is not None:
            for other in unit.backward_prefetch:
                if other in self._units:
                    self._request(other.groups_to_gather())
        elif (following := tape.exit_before(call.exited)) is not None:
            self._request(following.groups if following.unit.settings.unshard_in_backward else ())
        if len(self.calls) > 1 and call.exited == self.calls[-2].exited - 1:
            self._reduce_trailing(tape, self.calls[-2])

    def _reduce_trailing(self, tape: Tape, call: Call) -> None:
        """Reduce what a call has used after its last inner unit. See Note [Trailing groups]."""
        if self.reduces and not (tape.second_order or call.is_reentrant):
            trailing = [g for g in call.groups if g.is_trailing and tape.first_call[g] is call]
            self._reduced_early += (ready := [g for g in trailing if g not in self._used_earlier])
            self._reduce(ready)

    def leave_inputs(self, call: Call) -> None:
        """Give the containers among a call's inputs the caller's own tensors back."""
        if call.conversion is not None:
            call.conversion.swap(back=True)

    def _close_call(self, tape: Tape, call: Call) -> None:
        """At a call's entry: reshard its groups, and reduce those that no earlier call used."""
        self.leave_inputs(call)
        self.calls.remove(call)
        for group in call.groups:
            group.release(call)
        call.unit.leave(call)
        complete = due = [group for group in call.groups if tape.first_call[group] is call]
        if self._reduced_early:
            for group in set(complete).intersection(self._reduced_early):
                self._reduced_early.remove(group)
                group.is_trailing = group not in self.with_gradients
                due = [each for each in due if each is not group or not group.is_trailing]
        if self.reduces:
            self._postponed.update(dict.fromkeys(due))
        if tape.second_order:
            return
        retains = self._retains and tape not in self.recomputed
        following = tape.exit_before(call.entered) if len(complete) < len(call.groups) else None
        for group in call.groups:
            if group in complete:
                group.end_backward(None if retains else tape.serial)
            elif len(call.unit.modules) == 1 and group not in (following or call).groups:
                group.trim()
        if self.reduces:
            earlier = () if call.is_reentrant else self._used_earlier
            self._reduce([group for group in due if group not in earlier])
            self._complete += () if call.is_reentrant or self.recomputed else complete
            if due and self._queue.has_hooks_to_run:
                self._queue.run_hooks(set(filter(self._is_done_with, self._complete)))

    def _is_done_with(self, group: HSDPParamGroup) -> bool:
        """Whether a hook may step the group now. An offloaded one's gradients arrive at the end."""
        is_owed = group in self._postponed or group in self.with_gradients
        return not (is_owed or group in self._used_earlier or group.is_offloaded or group.is_kept())

    def _reduce(self, groups: Sequence[HSDPParamGroup], *, at_end: bool = False) -> None:
        """Push `groups` into the queue. Those that await more are reduced again at the end."""
        unfinished = [group for group in groups if not at_end and group.gradients.awaits_outside()]
        for group in groups:
            self._postponed.pop(group, None)
            self.with_gradients.pop(group, None)
        self._postponed.update(dict.fromkeys(unfinished))
        is_last = self._cursor == 0 and not self._used_earlier
        self._queue.push(groups, self._has_gathered, is_last, unfinished)

    def replay(self, call: Call) -> bool:
        """Gather for a checkpoint's second forward. Returns whether `call` repeats an earlier one.

        Where it could repeat several it is the latest, which can only make the cursor lag.
        """
        if (tape := self.tape) is None:
            return False
        running = (each for each in reversed(self.calls) if each.unit is call.unit)
        if (first := next(running, None) or tape.exit_before(self._cursor, call.unit)) is None:
            return False
        while first not in self.calls and tape.events[self._cursor - 1].exited == self._cursor - 1:
            self._walk_to(self._cursor - 1)
        call.is_passive, call.repeats, call.groups = True, first, first.groups
        self._acquire(call.groups, call)
        for group in call.groups:
            group.streams.add_current()
        return True

    def end_replay(self, call: Call) -> None:
        """Reshard a replayed unit, unless its backward is near: a checkpoint may span many."""
        upcoming = self.tape.exit_before(self._cursor) if self.tape else None
        after_that = self.tape.exit_before(upcoming.exited) if self.tape and upcoming else None
        near = [group for each in (upcoming, after_that) if each for group in each.groups]
        for group in call.groups:
            group.release(call)
            if group not in near:
                group.trim()

    def finish(self) -> None:
        """Walk what is left, and put every gradient in place. It needs nothing of the engine."""
        last = self._tapes.last
        if self.with_gradients and not self.walked and self.reduces and last is not None:
            self._begin(last)  # the other ranks' gradients may have gone further than ours
        self._walk_to(0)
        for tape in () if self._retains else self.walked:
            self._tapes.close(tape)
            for group in tape.first_call if tape.second_order else ():
                group.end_backward(tape.serial)
        self._reduce_the_rest()
        if self._queue.drain():
            for group in self._touched:
                group.note_host_has_waited()
        for tape in self.recomputed:
            for group in tape.first_call:
                group.release(tape.serial)
                self._touched[group] = None
        for group in self._touched:
            group.trim()
            group.show_shards()
        if self.walked:
            tape = next(iter(self.walked))
            tape.events[0].unit.mention(f"ends the backward of {tape.name}")

    def _reduce_the_rest(self) -> None:
        """Reduce the groups that the cursor has left out, in an order that all ranks share."""
        late = list(self.with_gradients)
        if self.reduces:  # also those that only an earlier micro-batch used
            late += [group for group in groups_of(self._units) if group.is_due_for_sync()]
        late.sort(key=lambda group: (group.label.serial, group.params[0].name))
        for group in dict.fromkeys([*self._postponed, *late]):
            self._reduce([group], at_end=True)
