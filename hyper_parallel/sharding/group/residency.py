"""A group's gathered values, and which form of its parameters the modules hold."""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum, auto
from itertools import compress
from operator import attrgetter, gt, or_
from typing import Any

import torch

from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.compute_streams import ComputeStreams
from hyper_parallel.device.streams import Work, streams_of
from hyper_parallel.diagnostics import transition
from hyper_parallel.sharding.all_gather.gather import Gather, write_back
from hyper_parallel.sharding.params.flat import Flat
from hyper_parallel.sharding.params.param import EditWatch, HSDPParamV2, newly_frozen
from hyper_parallel.torch_internals.modules import own_parameters
from hyper_parallel.torch_internals.tensors import no_torch_function, version_of

_requires_grad = attrgetter("requires_grad")


class State(IntEnum):
    SHARDED = auto()
    GATHERING = auto()
    UNSHARDED = auto()
    PARTLY_SHARDED = auto()
    """Each rank keeps a share of the gathered values, for an int `reshard_after_forward`."""


# Looking a member up on its enum is slow, and these are asked many times for each unit.
SHARDED, GATHERING, UNSHARDED, PARTLY_SHARDED = State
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
        """Look the slots up again, after one of them or a form of a parameter was replaced."""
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
        """Whether every slot still holds what we last put there."""
        try:
            for table, name, sharded, unsharded in self._slots:
                if table[name] is not (unsharded if self.is_unsharded else sharded):
                    return False
        except KeyError:
            return False
        return True

    def use_unsharded(self) -> None:
        """Register the unsharded parameters. Whatever else the user has put in a slot stays."""
        if not self.is_unsharded:
            self.is_unsharded = True
            for table, name, sharded, unsharded in self._slots:
                if table.get(name) is sharded:
                    table[name] = unsharded

    def use_sharded(self) -> None:
        """Register the shards. Whatever else the user has put in a slot stays."""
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
            newly_frozen.update(compress(self._params, map(gt, known, on_shards)))
            self._trained_earlier = list(map(or_, known, self._trained_earlier or known))
        self._trainable = on_shards
        return on_shards

    def begin_forward(self) -> None:
        """Take up any freezing, and forget what was trainable for the last forward."""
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
    """Owns the gathered values. It gathers and frees them when its group says so."""

    def __init__(
        self,
        params: Sequence[HSDPParamV2],
        registration: Registration,
        streams: ComputeStreams,
        make_gather: Callable[[], Gather],
        on_edit: Callable[[], None],
    ) -> None:
        self._params, self._registration, self._streams = params, registration, streams
        self._make_gather, self._on_edit = make_gather, on_edit
        self._stream = streams_of(params[0].mesh_info.device).gather
        self._edits = EditWatch()
        for param in params:
            param.edits = self._edits
        self.gather: Gather | None = None
        """The way of gathering, from the first gather on."""
        self._work: Work | None = None
        self.state = SHARDED
        self.forward_id = -1
        """The outermost forward for which the values were last gathered."""
        self._locals: Sequence[torch.Tensor] = ()
        self._versions: list[int] | None = None
        """Those of the shards at that time, unless one is known to have been written since."""

    def is_current(self) -> bool:
        """Whether it has values, and no shard has been written since they were gathered."""
        has_values = self.state is UNSHARDED or self.state is GATHERING
        return has_values and list(map(version_of, self._locals)) == self._versions

    def is_unchanged(self) -> bool:
        """Whether no version shows a write to the shards or the gathered values, or their share."""
        return list(map(version_of, self._locals)) == self._versions and not self._edits.edited()

    def written_since_gather(self) -> Iterable[HSDPParamV2]:
        """Those whose local tensors show a write that did not go through their shards."""
        now = map(version_of, self._locals)
        return compress(self._params, map(gt, now, self._versions or ()))

    def outdate(self) -> None:
        """Note that a shard has been written."""
        self._versions = None
        self.drop_share()
        self.settle()

    def start_gather(
        self,
        source: Flat,
        shards: Sequence[torch.Tensor],
        transport: Transport | None,
        forward_id: int,
    ) -> Any:
        """Start gathering `source`, which holds the values of `shards`.

        Returns the event at its end, on a device.
        """
        versions = list(map(version_of, shards))
        if self.state is PARTLY_SHARDED and versions != self._versions:
            self.drop_share()
        self._versions = None
        if self.state is SHARDED:
            self._streams.move_home()
        with self._streams.at_home(after_current=True):  # which may have written the shards
            if self.gather is not None and self.gather.is_planned_for(source):
                self._work = self.gather.start(source, transport, self._stream)
            else:
                with torch.inference_mode(False), torch.no_grad():  # this outlives the call
                    self.gather = self.gather or self._make_gather()
                    self._registration.unsharded = []
                    self._work = self.gather.start(source, transport, self._stream)
        self.state = transition(self.state, GATHERING, _TRANSITIONS)
        self.forward_id, self._locals, self._versions = forward_id, shards, versions
        return None if self._work is None else self._work.event

    def finish_gather(self, on_new_parameters: Callable[[], None]) -> None:
        """Wait for the gather in flight, and make the unsharded parameters ready for use."""
        assert self.gather is not None
        self.wait()
        with self._streams.at_home():
            self.gather.finish()
        self._streams.wait_for_home()
        if not self._registration.unsharded:
            on_new_parameters()
            self._registration.refresh()
            self._registration.trainable()
        self._edits.start(self._registration.unsharded)
        self.state = transition(self.state, UNSHARDED, _TRANSITIONS)

    def wait(self) -> None:
        """Wait for the gather in flight, which reads the shards."""
        if self._work is not None:
            self._work.wait()
            self._work = None

    def abandon_unless_complete(self) -> bool:
        """After a failure, distrust all values but those of a gather that had finished.

        Returns whether they are distrusted.
        """
        if self.state is UNSHARDED and self._versions is not None:
            return False
        if self._work is not None:
            self._work.abandon()
            self._work = None
        self._versions = None
        return True

    def settle(self) -> None:
        """Make it safe to overwrite or free the gathered values."""
        self.wait()
        try:
            self.keep_edits()
        finally:
            self._edits.stop()

    def keep_edits(self, only: HSDPParamV2 | None = None, *, on_all_ranks: bool = True) -> None:
        """Carry in-place changes over to the shards. `on_all_ranks` also checks that all agree."""
        if edited := self._edits.edited(only):
            if on_all_ranks:
                self._edits.start(self._registration.unsharded)
            was_current, self._versions = self.is_current(), None  # the edit may be refused
            with self._streams.at_home(after_current=True):
                write_back([self._params[index] for index in edited], check=on_all_ranks)
            self._streams.join()
            self._versions = list(map(version_of, self._locals)) if was_current else None
            self._on_edit()

    def free(self, keep_on: Transport | None, *, keep_storage: bool) -> None:
        """Free the gathered values, but for a share if the ranks of `keep_on` are to hold them."""
        if self.gather is None:
            return
        state = PARTLY_SHARDED if self.state is PARTLY_SHARDED else SHARDED
        self.wait()  # if this fails, the memory may still be written to
        with self._streams.at_home():
            try:
                self.settle()
                if keep_on is not None and self.state is UNSHARDED:
                    self.gather.keep_share(keep_on)
                    state = PARTLY_SHARDED
            finally:
                self.state = transition(self.state, state, _TRANSITIONS)
                self.gather.release(keep_storage=keep_storage)

    def drop_share(self) -> None:
        if self.state is PARTLY_SHARDED:
            assert self.gather is not None
            self.gather.drop_share()
            self.state = transition(self.state, SHARDED, _TRANSITIONS)

    def forget_shards(self) -> None:
        """Hold no memory, and no view of the shards."""
        self.free(None, keep_storage=False)
        self.drop_share()
        self._locals, self._versions = (), None
        if self.gather is not None:
            self.gather.forget_source()
