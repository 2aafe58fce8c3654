"""One backward: walks the tapes of its forwards in reverse.

Note [The cursor]
The order in which autograd's hooks fire depends on each rank's graph, so hooks must not choose
the collectives. The engine runs nodes from the newest to the oldest. A hook on a node that existed
at some place on the tape therefore proves that everything after that place is done, and all it
does is to move the cursor there. The cursor gathers a unit when it passes the unit's exit, and
reduces it when it passes its first entry, whether or not this rank's graph went through the unit.
So every rank issues the same collectives in the same order.

"Newest first" holds only within one of the engine's threads, and it has one for the host and one
for each device. So a backward that may enter a unit runs all its nodes on the caller's thread.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from hyper_parallel.sharding.param_group import HSDPParamGroup
from hyper_parallel.sharding.tape import Call, Tape
from hyper_parallel.torch_internals import autograd

if TYPE_CHECKING:
    from hyper_parallel.sharding.scheduler import Scheduler
    from hyper_parallel.sharding.state import HSDPStateV2


class Backward:
    def __init__(self, scheduler: "Scheduler", expected: Sequence[Tape], reduces: bool) -> None:
        """`expected` are the tapes that it will probably walk."""
        self._scheduler, self._expected, self.reduces = scheduler, expected, reduces
        self._retains = autograd.backward_retains_graph()
        self.tape: Tape | None = None
        self._cursor = 0
        self.walked: dict[Tape, None] = {}
        self.recomputed: list[Tape] = []
        self.dirty: dict[HSDPParamGroup, None] = {}
        self._postponed: dict[HSDPParamGroup, None] = {}
        self._used_earlier: set[HSDPParamGroup] = set()
        self._touched: dict[HSDPParamGroup, None] = {}
        self._open: list[Call] = []
        self._thread = threading.get_ident() if autograd.engine_uses_threads() else None

    def is_on_its_thread(self) -> bool:
        return self._thread is None or self._thread == threading.get_ident()

    def reach(self, tape: Tape, place: int) -> None:
        if tape is not self.tape:
            if tape in self.walked:
                return
            self._begin(tape)
        self._walk_to(place)

    def _begin(self, tape: Tape) -> None:
        self._walk_to(0)
        self.tape, self._cursor, self.walked[tape] = tape, len(tape.events), None
        tape.second_order |= torch.is_grad_enabled()
        unit, age = tape.events[0].unit, self._scheduler.tapes_made - tape.serial
        which = f" (the one {age} before the last)" if age else ""
        unit.parallel.order.announce(f"starts the backward of {tape.name}{which}\0{unit.serial}")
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
            elif call.is_open:  # or else its forward is still running, and called this backward
                self._close_call(tape, call)

    def _request(self, groups: Iterable[HSDPParamGroup]) -> None:
        for group in groups:
            self._touched[group] = None
            if group.epoch is None:
                group.start_gather(self._scheduler.epoch)

    def _show(self, groups: Sequence[HSDPParamGroup]) -> None:
        self._request(groups)
        for group in groups:
            group.wait_for_gather()
            group.show_full()

    def _open_call(self, tape: Tape, call: Call) -> None:
        unit = call.unit
        if unit.settings.unshard_in_backward:
            self._show(call.groups)
        call.is_open = True
        self._open.append(call)
        for group in call.groups:
            group.users += 1
            self._touched[group] = None
            if tape.second_order:
                group.keepers.setdefault(tape.serial, False)
        if not call.via_submodule:
            unit.occupy()
        if unit.backward_prefetch is not None:
            for other in unit.backward_prefetch:
                if other.scheduler is self._scheduler:
                    self._request(other.groups_to_gather())
            return
        following = tape.exit_before(call.exited)
        if following is not None and following.unit.settings.unshard_in_backward:
            self._request(following.groups)

    def _leave(self, call: Call) -> None:
        call.is_open = False
        for group in call.groups:
            group.users -= 1
        if not call.via_submodule:
            call.unit.vacate()

    def _close_call(self, tape: Tape, call: Call) -> None:
        self._open.remove(call)
        self._leave(call)
        complete = [group for group in call.groups if tape.first_call[group] is call]
        if tape.second_order:
            if self.reduces:
                self._postponed.update(dict.fromkeys(complete))
            return
        following = tape.exit_before(call.entered) if len(complete) < len(call.groups) else None
        for group in call.groups:
            if group in complete:
                self._let_go(tape, group)
            elif len(call.unit.modules) == 1 and group not in (following or call).groups:
                group.release_if_idle()
        if self.reduces:
            for group in complete:
                self._postponed[group] = None
            self._reduce([group for group in complete if group not in self._used_earlier])

    def _let_go(self, tape: Tape, group: HSDPParamGroup) -> None:
        if not self._retains:
            group.keepers.pop(tape.serial, None)
        group.unsharded_by_user = False
        group.held = not group.unit.settings.reshard_after_backward and group.epoch is not None
        group.release_if_idle()

    def _reduce(self, groups: Sequence[HSDPParamGroup]) -> None:
        for group in groups:
            self._postponed.pop(group, None)
            self.dirty.pop(group, None)
        if groups:
            self._scheduler.pipeline.push(groups)

    def replay(self, unit: "HSDPStateV2") -> Call | None:
        """Ready `unit` for a checkpoint's second forward. Returns the call that it repeats.

        Where that is ambiguous it is the latest, which can only make the cursor lag.
        """
        tape = self.tape
        if tape is None:
            return None
        running = (call for call in reversed(self._open) if call.unit is unit)
        call = next(running, None) or tape.exit_before(self._cursor, unit)
        if call is not None:
            while not call.is_open and tape.events[self._cursor - 1].exited == self._cursor - 1:
                self._walk_to(self._cursor - 1)
            self._show(call.groups)
        return call

    def finish(self, last_tape: Tape | None) -> None:
        if self.dirty and not self.walked and self.reduces and last_tape is not None:
            self._begin(last_tape)  # the other ranks' gradients may have gone further than ours
        self._walk_to(0)
        for tape in () if self._retains else self.walked:
            self._scheduler.close_tape(tape)
            if tape.second_order:
                for group in tape.first_call:
                    self._let_go(tape, group)
        if self.reduces:  # also those that only an earlier micro-batch used
            self.dirty.update((g, None) for g in self._scheduler.groups() if g.is_due_for_sync())
        late = sorted(self.dirty, key=lambda group: (group.unit.serial, group.params[0].name))
        for group in dict.fromkeys([*self._postponed, *late]):
            self._reduce([group])
        if self._scheduler.pipeline.drain():
            for group in self._touched:
                if group.epoch is None or group.is_gathered:
                    group.last_upload = None
        for tape in self.recomputed:
            for group in tape.first_call:
                group.keepers.pop(tape.serial, None)
                self._touched[group] = None
        for group in self._touched:
            group.release_if_idle()
            group.show_shards_if_idle()

    def unwind(self) -> None:
        """Leave every call, without communicating."""
        while self._open:
            self._leave(self._open.pop())
