"""What a group keeps on the host, and whether its shards have left the device."""

from concurrent.futures import Future
from enum import Flag, auto
from typing import Any

import torch

from hyper_parallel.device.pinned import HostLoan
from hyper_parallel.device.worker import on_host_after
from hyper_parallel.diagnostics import transition
from hyper_parallel.sharding.params.flat import Flat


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


class HostState:
    """Owns the reasons for being away, the cast copy and the last upload."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.state = Away.RESIDENT
        self.times_moved = 0
        """How often the shards have gone to the host, where optimizer state may have followed."""
        self.room: HostLoan | None = None
        """Where the shards wait while they are away."""
        self.cast_copy: Flat | None = None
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
        return [call for reason, call in _UNDONE_BY.items() if reason in self.state]

    def set_room(self, room: HostLoan) -> None:
        self.room = room

    def set_cast_copy(self, flat: Flat) -> None:
        self.cast_copy = flat

    def start_cast(self, shards: Flat, version: object) -> None:
        """Unless it has been started for this `version` of the shards."""
        if (copy := self.cast_copy) is not None and version != self._cast_for:
            # The last upload may still be reading the copy.
            job = on_host_after(self._device, self._last_upload, lambda: copy.copy_from(shards))
            self._cast, self._cast_for = job, version

    def forget_cast(self) -> None:
        self._cast_for = None

    def to_upload(self, shards: Flat, version: object) -> Flat:
        """The shards or, once it is ready, their cast copy."""
        if self.cast_copy is None:
            return shards
        self.start_cast(shards, version)
        assert self._cast is not None
        self._cast.result()
        return self.cast_copy

    def note_upload(self, event: Any) -> None:
        """`None` says that the host has waited for the last one in some other way."""
        self._last_upload = event

    def wait_for_upload(self) -> None:
        """Call before the host writes to offloaded shards, which the device may be reading."""
        if self._last_upload is not None and self.cast_copy is None:
            self._last_upload.synchronize()
            self._last_upload = None
