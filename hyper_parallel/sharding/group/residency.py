"""Whether a group's parameters are gathered, why they stay so, and which form its modules hold."""

from collections.abc import Callable, Collection, Sequence
from enum import IntEnum, auto
from operator import attrgetter, or_
from typing import Any

import torch

from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.compute_streams import ComputeStreams
from hyper_parallel.device.streams import Work, streams_of
from hyper_parallel.diagnostics import transition
from hyper_parallel.sharding.all_gather.gather import Gather, write_back
from hyper_parallel.sharding.params.flat import Flat
from hyper_parallel.sharding.params.param import EditWatch, HSDPParamV2
from hyper_parallel.sharding.policies import Settings
from hyper_parallel.torch_internals.modules import own_parameters
from hyper_parallel.torch_internals.tensors import no_torch_function, version_of

_requires_grad = attrgetter("requires_grad")


class State(IntEnum):
    SHARDED = auto()
    GATHERING = auto()
    UNSHARDED = auto()
    PARTLY_SHARDED = auto()
    """Each rank keeps a share of the gathered values, for an int `reshard_after_forward`."""


class Pin(IntEnum):
    """How far the user has asked for what is gathered to be kept and reused."""

    NONE = auto()
    NEXT_FORWARD = auto()
    """By `prefetch()` or `set_reshard_after_backward(False)`."""
    UNTIL_RESHARD = auto()
    """By `unshard()`. The modules hold the unsharded parameters meanwhile."""


# Looking a member up on its enum is slow, and these are asked many times for each unit.
SHARDED, GATHERING, UNSHARDED, PARTLY_SHARDED = State
UNPINNED, NEXT_FORWARD, UNTIL_RESHARD = Pin
_TRANSITIONS = {
    SHARDED: (GATHERING,),
    GATHERING: (UNSHARDED, SHARDED),
    UNSHARDED: (SHARDED, PARTLY_SHARDED, GATHERING),
    PARTLY_SHARDED: (GATHERING, SHARDED),
}


class Registration:
    """Which form of each parameter is registered on its modules. Both keep one `requires_grad`."""

    def __init__(self, params: Sequence[HSDPParamV2]) -> None:
        self._params = params
        self.is_unsharded = False
        self._trained_earlier: list[bool] = []
        """Each `requires_grad` from before it changed since the last forward began."""
        self.refresh()

    def refresh(self) -> None:
        """Call when a slot or a form of a parameter has been replaced."""
        params = self._params
        tables = [(own_parameters(m), name, p) for p in params for m, name in p.slots]
        self._slots = [(table, name, p.sharded_param, p.unsharded) for table, name, p in tables]
        self._sharded = [param.sharded_param for param in params]
        self.unsharded = [param.unsharded for param in params if param.unsharded is not None]
        self._trainable: list[bool] = []
        if self.is_unsharded:
            self.is_unsharded = False
            self.use_unsharded()

    def is_untouched(self) -> bool:
        for table, name, sharded, unsharded in self._slots:
            if table.get(name) is not (unsharded if self.is_unsharded else sharded):
                return False
        return True

    def use_unsharded(self) -> None:
        """Like `use_sharded`, it leaves alone whatever else the user has put into a slot."""
        if not self.is_unsharded:
            self.is_unsharded = True
            for table, name, sharded, unsharded in self._slots:
                if table.get(name) is sharded:
                    table[name] = unsharded

    def use_sharded(self) -> None:
        if self.is_unsharded:
            for table, name, sharded, unsharded in self._slots:
                if table.get(name) is unsharded:
                    table[name] = sharded
            self.is_unsharded = False

    def trainable(self) -> list[bool]:
        """Each `requires_grad`, in the same list for as long as none changes.

        The user may have frozen either form, whichever the module held at the time.
        """
        with no_torch_function():
            known, on_unsharded = self._trainable, list(map(_requires_grad, self.unsharded))
            on_shards = list(map(_requires_grad, self._sharded))
            if known == on_shards and (known == on_unsharded or not on_unsharded):
                return known
            for index, unsharded in enumerate(self.unsharded):
                if known and on_unsharded[index] != known[index]:
                    on_shards[index] = on_unsharded[index]
                    self._sharded[index].requires_grad_(on_unsharded[index])
                unsharded.requires_grad_(on_shards[index])
        if known:
            self._trained_earlier = list(map(or_, known, self._trained_earlier or known))
        self._trainable = on_shards
        return on_shards

    def begin_forward(self) -> None:
        self.trainable()
        self._trained_earlier = []

    def with_gradients(self) -> list[bool]:
        """As `trainable`, but with those that may have got a gradient before they were frozen."""
        now = self.trainable()
        if not self._trained_earlier:
            return now
        earlier, self._trained_earlier = self._trained_earlier, []
        return list(map(or_, now, earlier))


class Residency:
    """Owns the gathered values, and the three reasons to keep them: calls, backwards, the pin."""

    def __init__(
        self,
        params: Sequence[HSDPParamV2],
        settings: Settings,
        streams: ComputeStreams,
        make_gather: Callable[[], Gather],
        on_edit: Callable[[], None],
    ) -> None:
        self._params, self._settings, self._streams = params, settings, streams
        self._make_gather, self._on_edit = make_gather, on_edit
        self._stream = streams_of(params[0].mesh_info.device).gather
        self.registration = Registration(params)
        self._edits = EditWatch()
        for param in params:
            param.edits = self._edits
        self._gather: Gather | None = None
        self._work: Work | None = None
        self.state = SHARDED
        self.forward_id = -1
        """The outermost forward for which the values were last gathered."""
        self._locals: Sequence[torch.Tensor] = ()
        self._versions: list[int] | None = None
        """Those of the shards at that time, unless one is known to have been written since."""
        self._calls: set[object] = set()
        """The calls of units that are running with these parameters, forwards or backwards."""
        self._backwards: dict[int, bool] = {}
        """By tape: the backwards that expect the values, and whether each can still come."""
        self._pin = UNPINNED

    @property
    def has_values(self) -> bool:
        """Whether they are gathered, or on their way."""
        return self.state is UNSHARDED or self.state is GATHERING

    @property
    def is_unsharded(self) -> bool:
        return self.state is UNSHARDED

    @property
    def is_pinned(self) -> bool:
        return self._pin is not UNPINNED

    @property
    def storage(self) -> int | None:
        """Identifies the memory that resharding frees."""
        return self._gather.storage if self._gather else None

    def views_of(self, shards: Flat | None) -> Sequence[torch.Tensor]:
        return self._gather.views_of(shards) if self._gather else ()

    def is_fresh_for(self, forward_id: int) -> bool:
        """Not every change to a shard shows, so an earlier forward's values do not count."""
        return (
            (self.state is UNSHARDED or self.state is GATHERING)
            and (self.forward_id == forward_id or self._pin is not UNPINNED or bool(self._calls))
            and list(map(version_of, self._locals)) == self._versions
        )

    def is_current(self) -> bool:
        """Whether it has values, and no shard has been written since they were gathered."""
        return self.is_fresh_for(self.forward_id)

    def outdate(self) -> bool:
        """A shard has been written. Returns whether someone is looking at the values."""
        self._versions = None
        self.drop_share()
        self.settle()
        return self.has_values and (self.registration.is_unsharded or bool(self._calls))

    def summary(self) -> int:
        """Equal on ranks whose next forward would gather alike."""
        return (1 + self._pin) * self.is_current()

    def may_reshard(self, *, despite_pin: bool = False, despite_backwards: bool = False) -> bool:
        """A later gather can make good either of those two, but never a running call's loss."""
        return not (
            self._calls
            or (self._backwards and not despite_backwards)
            or (self._pin is not UNPINNED and not despite_pin)
        )

    def reshard_unless_running(self) -> None:
        if self.may_reshard(despite_pin=True, despite_backwards=True):
            self.reshard()

    def start_gather(
        self,
        source: Flat,
        shards: Sequence[torch.Tensor],
        transport: Transport | None,
        forward_id: int,
    ) -> Any:
        """Returns the event at its end, on a device."""
        versions = list(map(version_of, shards))
        if self.state is PARTLY_SHARDED and versions != self._versions:
            self.drop_share()
        self._versions = None
        if self.state is SHARDED:
            self._streams.move_home()
        with self._streams.at_home(after_current=True):  # which may have written the shards
            if self._gather is not None and self._gather.is_planned_for(source):
                self._work = self._gather.start(source, transport, self._stream)
            else:
                with torch.inference_mode(False), torch.no_grad():  # this outlives the call
                    self._gather = self._gather or self._make_gather()
                    self.registration.unsharded = []
                    self._work = self._gather.start(source, transport, self._stream)
        self.state = transition(self.state, GATHERING, _TRANSITIONS)
        self.forward_id, self._locals, self._versions = forward_id, shards, versions
        return None if self._work is None else self._work.event

    def finish_gather(self, on_new_parameters: Callable[[], None]) -> None:
        assert self._gather is not None
        self.wait()
        with self._streams.at_home():
            self._gather.finish()
        self._streams.wait_for_home()
        if not self.registration.unsharded:
            on_new_parameters()
            self.registration.refresh()
            self.registration.trainable()
        self._edits.start(self.registration.unsharded)
        self.state = transition(self.state, UNSHARDED, _TRANSITIONS)

    def wait(self) -> None:
        """For the gather in flight, which reads the shards."""
        if self._work is not None:
            self._work.wait()
            self._work = None

    def settle(self) -> None:
        """Make it safe to overwrite or free the gathered values."""
        self.wait()
        try:
            self.keep_edits()
        finally:
            self._edits.stop()

    def keep_edits(self, *, on_all_ranks: bool = True) -> None:
        """Carry in-place changes over to the shards. `on_all_ranks` also checks that all agree."""
        if edited := self._edits.edited():
            if on_all_ranks:
                self._edits.start(self.registration.unsharded)
            was_current = self.is_current()
            with self._streams.at_home(after_current=True):
                write_back([self._params[index] for index in edited], check=on_all_ranks)
            self._streams.join()
            self._versions = list(map(version_of, self._locals)) if was_current else None
            self._on_edit()

    def reshard(self, keep_on: Transport | None = None) -> None:
        """Free the gathered values, but for a share if the ranks of `keep_on` are to hold them."""
        self.registration.use_sharded()
        self._backwards.clear()
        self._pin = UNPINNED
        if self._gather is None:
            return
        state = PARTLY_SHARDED if self.state is PARTLY_SHARDED else SHARDED
        self.wait()  # if this fails, the memory may still be written to
        with self._streams.at_home():
            try:
                self.settle()
                if keep_on is not None and self.state is UNSHARDED:
                    self._gather.keep_share(keep_on)
                    state = PARTLY_SHARDED
            finally:
                self.state = transition(self.state, state, _TRANSITIONS)
                self._gather.release(keep_storage=self._settings.keep_unsharded_storage)

    def reshard_if_free(self) -> None:
        if self.has_values and self.may_reshard():
            self.reshard()

    def drop_share(self) -> None:
        if self.state is PARTLY_SHARDED:
            assert self._gather is not None
            self._gather.drop_share()
            self.state = transition(self.state, SHARDED, _TRANSITIONS)

    def forget_shards(self) -> None:
        """Hold no memory, and no view of the shards."""
        self.reshard()
        self.drop_share()
        self._locals, self._versions = (), None
        if self._gather is not None:
            self._gather.release(keep_storage=False)
            self._gather.forget_source()

    def register_shards_if_idle(self) -> None:
        if self.registration.is_unsharded and not self._calls and self._pin is not UNTIL_RESHARD:
            self.registration.trainable()
            self.registration.use_sharded()

    def pin(self, pin: Pin) -> None:
        self._pin = max(self._pin, pin)

    def unpin(self) -> None:
        self._pin = UNPINNED

    def enter(self, call: object) -> None:
        self._calls.add(call)

    def leave(self, call: object) -> None:
        self._calls.discard(call)

    def leave_forward(self, call: object) -> None:
        self._calls.discard(call)
        if self._pin is NEXT_FORWARD:
            self._pin = UNPINNED

    def keep_only_calls(self, running: Collection[object]) -> None:
        self._calls.intersection_update(running)

    def rebuild(self) -> None:
        """After a failure at any point: trust only the values of a gather that had finished."""
        if self.state is not UNSHARDED or self._versions is None:
            if self._work is not None:
                self._work.abandon()
                self._work = None
            self._versions = None
            if self._pin is not UNTIL_RESHARD:
                self.reshard_unless_running()
            self.drop_share()
        self.reshard_if_free()

    def expects_backward(self, tape: int) -> bool:
        return tape in self._backwards

    def keep_for_backward(self, tape: int) -> None:
        self._backwards[tape] = True

    def keep_for_second_order(self, tape: int) -> None:
        """For a graph that a backward builds, of which we cannot tell whether it lives."""
        self._backwards.setdefault(tape, False)

    def forget_backward(self, tape: int) -> None:
        self._backwards.pop(tape, None)

    def end_backward(self, tape: int, *, retains_graph: bool) -> None:
        if not retains_graph:
            self._backwards.pop(tape, None)
        stays = self.has_values and not self._settings.reshard_after_backward
        self._pin = NEXT_FORWARD if stays else UNPINNED
        self.reshard_if_free()

    def graph_dropped(self, tape: int) -> None:
        """When this happens differs between ranks, so it must not change what is gathered."""
        if tape in self._backwards:
            self._backwards[tape] = False
            if not any(self._backwards.values()):
                self.register_shards_if_idle()
