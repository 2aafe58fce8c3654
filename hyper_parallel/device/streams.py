"""Work that runs beside the computation.

Note [Side streams]
Work put on a side stream starts after all that the compute stream has been given so far, and the
compute stream joins it with `Work.wait`. Tensors that the work uses are held until that join, so
the allocator never hands them out early and no `record_stream` is needed.
The CPU has no streams: there the work is a set of asynchronous sends and receives, and whatever
follows them runs at the join.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

_streams: set[Any] = set()
"""Every side stream, and the compute stream that it first followed."""


def wait_for_streams() -> None:
    """Block the host. Unlike a whole-device sync, this never waits for the user's own transfers."""
    for stream in tuple(_streams):
        stream.synchronize()


def join_streams(device: torch.device) -> None:
    """Order the computation after all side streams, whatever has become of their `Work`."""
    if device.type != "cpu":
        current = torch.get_device_module(device.type).current_stream(device)
        for stream in tuple(_streams):
            if stream.device == current.device:
                current.wait_stream(stream)


class Waitable(Protocol):
    def wait(self) -> Any: ...


class Work:
    """Work that has been put on a stream."""

    __slots__ = ("_held", "_requests", "_then", "event")

    def __init__(
        self,
        held: object,
        requests: Iterable[Waitable] = (),
        then: Callable[[], None] | None = None,
        event: Any = None,
    ) -> None:
        self._held, self._requests, self._then, self.event = held, requests, then, event

    def wait(self) -> None:
        """Order all later computation after this work. On a device, the host goes on."""
        for request in self._requests:
            request.wait()
        self._requests, then, self._then = (), self._then, None
        if then is not None:
            then()
        if self.event is not None:
            self.event.wait()
        self._held = None

    def abandon(self) -> None:
        """Wait for it, but skip what was to follow."""
        self._then = None
        self.wait()


class SideStream:
    """A side stream of `device`, made on first use. See Note [Side streams]."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = None if device.type == "cpu" else torch.get_device_module(device.type)

    @functools.cached_property
    def stream(self) -> Any:
        if self._module is None:
            return torch.cpu.Stream()
        stream = self._module.Stream(self._device, priority=-1)
        _streams.update((stream, self._module.current_stream(self._device)))
        return stream

    def run(
        self,
        issue: Callable[[], Iterable[Waitable] | None],
        then: Callable[[], None] | None = None,
        hold: object = None,
    ) -> Work:
        """Call `issue`, and `then` once the requests that it returned are done."""
        module = self._module
        if module is None:
            return Work(hold, issue() or (), then)
        self.stream.wait_stream(module.current_stream(self._device))
        with module.stream(self.stream):
            issue()  # on a stream nothing is left to await: all of it is in stream order
            if then is not None:
                then()
            return Work(hold, event=self.stream.record_event())


class SideStreams:
    """One stream for each kind of transfer, so that they overlap each other too."""

    def __init__(self, device: torch.device) -> None:
        self.gather, self.reduce, self.all_reduce = (
            SideStream(device),
            SideStream(device),
            SideStream(device),
        )
        self.agreement, self.activations = SideStream(device), SideStream(device)


@functools.cache
def streams_of(device: torch.device) -> SideStreams:
    """All models share them: the allocator keeps a separate pool of memory for every stream."""
    return SideStreams(device)
