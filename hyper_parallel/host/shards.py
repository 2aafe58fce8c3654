"""A group's shards on the host: while they are away from the device, and on their way up to it."""

from concurrent.futures import Future
from enum import Flag, auto
from typing import Any, Generic, Protocol, TypeVar

import torch

from hyper_parallel.device.pinned import HostLoan
from hyper_parallel.diagnostics import transition
from hyper_parallel.host.worker import on_host_after


class _CopyTarget(Protocol):
    def copy_from(self, other: Any) -> None: ...


_Flat = TypeVar("_Flat", bound=_CopyTarget)


class Away(Flag):
    """Why the shards' device memory has been given back. Each reason is undone on its own."""

    RESIDENT = 0
    OFFLOADED = auto()
    """By `offload_weights`."""
    CLEARED = auto()
    """By `clear_param_storage`."""
    BOTH = OFFLOADED | CLEARED


RESIDENT = Away.RESIDENT  # looking a member up on its enum is slow
_TRANSITIONS = {
    Away.RESIDENT: (Away.OFFLOADED, Away.CLEARED),
    Away.OFFLOADED: (Away.RESIDENT, Away.BOTH),
    Away.CLEARED: (Away.RESIDENT, Away.BOTH),
    Away.BOTH: (Away.OFFLOADED, Away.CLEARED),
}
_UNDONE_BY = {Away.OFFLOADED: "onload_weights()", Away.CLEARED: "reset_param_storage()"}


class HostShards(Generic[_Flat]):
    """Owns why a group's shards are away, their cast copy for upload, and the last upload."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.state = Away.RESIDENT
        self.times_moved = 0
        """How often the shards have gone to the host, where optimizer state may have followed."""
        self.room: HostLoan | None = None
        """Where the shards wait while they are away."""
        self.cast_copy: _Flat | None = None
        """Under `CPUOffloadPolicy`, the shards in the dtype that they are uploaded in."""
        self._cast_for: object = None
        self._cast: Future[None] | None = None
        self._last_upload: Any = None

    @property
    def is_resident(self) -> bool:
        return self.state is RESIDENT

    def leave(self, reason: Away, *, moved: bool) -> None:
        self.state = transition(self.state, self.state | reason, _TRANSITIONS)
        self.times_moved += moved

    def come_back(self, reason: Away) -> None:
        self.state = transition(self.state, self.state & ~reason, _TRANSITIONS)

    def calls_to_come_back(self) -> list[str]:
        """The methods that the user must call to make the shards resident, for an error."""
        return [call for reason, call in _UNDONE_BY.items() if reason in self.state]

    def set_room(self, room: HostLoan) -> None:
        self.room = room

    def set_cast_copy(self, flat: _Flat) -> None:
        self.cast_copy = flat

    def start_cast(self, shards: _Flat, version: object) -> None:
        """Have the worker fill the cast copy, unless it has been asked to for this `version`."""
        if (copy := self.cast_copy) is not None and version != self._cast_for:
            # The last upload may still be reading the copy.
            job = on_host_after(self._device, self._last_upload, lambda: copy.copy_from(shards))
            self._cast, self._cast_for = job, version

    def forget_cast(self) -> None:
        """Have the next upload cast again, since the shards may have changed."""
        self._cast_for = None

    def to_upload(self, shards: _Flat, version: object) -> _Flat:
        """What to upload: the shards or, after waiting for it, their cast copy."""
        if self.cast_copy is None:
            return shards
        self.start_cast(shards, version)
        assert self._cast is not None
        self._cast.result()
        return self.cast_copy

    def note_upload(self, event: Any) -> None:
        """Keep the event at an upload's end. `None` says that the host has already waited."""
        self._last_upload = event

    def wait_for_upload(self) -> None:
        """Block until the device has read the shards. Call it before the host writes to them."""
        if self._last_upload is not None and self.cast_copy is None:
            self._last_upload.synchronize()
            self._last_upload = None
