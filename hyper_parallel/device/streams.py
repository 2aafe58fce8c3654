"""Work that runs beside the computation.

Note [Side streams]
Work put on a side stream starts after all that the compute stream has been given so far, and the
compute stream joins it with `Work.wait`, whichever stream is current by then. Tensors that the work
uses are held until that join, so the allocator never hands them out early and no `record_stream` is
needed.
The CPU has no streams: there the work is a set of asynchronous sends and receives, and whatever
follows them runs at the join.

Streams and events are made only in this package, from the device's own module: the generic
`torch.Stream.wait_event` silently ignores a CUDA or NPU event.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from hyper_parallel.torch_internals.tensors import current_stream_id

_streams: set[Any] = set()
"""Every side stream, and the compute stream that it first followed."""


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device.type).current_stream(device)


class OnStream:
    """A context in which `stream` is the current one.

    Unlike torch's, it never touches the device that a new thread starts on, and it is not taken
    for the user's. See Note [Compute streams].
    """

    __slots__ = ("_module", "_previous", "_stream")

    def __init__(self, stream: Any) -> None:
        self._stream, self._module = stream, torch.get_device_module(stream.device.type)

    def __enter__(self) -> Any:
        """Returns the stream that was current."""
        self._previous = self._module.current_stream(self._stream.device)
        self._module.set_stream(self._stream)
        return self._previous

    def __exit__(self, *error: object) -> None:
        self._module.set_stream(self._previous)


def run_on_stream(stream: Any, device: torch.device, function: Callable[[], None]) -> None:
    """Call `function` on a user's stream, as if it ran on the current one."""
    current = current_stream(device)
    stream.wait_stream(current)
    with OnStream(stream):
        function()
    current.wait_stream(stream)


def wait_for_streams() -> None:
    """Block the host until our side streams, and the streams that they follow, are idle.

    Unlike a whole-device sync, this never waits for the user's own transfers.
    """
    for stream in tuple(_streams):
        stream.synchronize()


def join_streams(device: torch.device) -> None:
    """Order the computation after all side streams, whatever has become of their `Work`."""
    if device.type != "cpu":
        current = current_stream(device)
        for stream in tuple(_streams):
            if stream.device == current.device:
                current.wait_stream(stream)


class Waitable(Protocol):
    def wait(self) -> Any: ...


class Work:
    """Work that has been put on a stream."""

    __slots__ = ("_followed", "_held", "_requests", "_then", "event")

    def __init__(
        self,
        held: object,
        requests: Iterable[Waitable] = (),
        then: Callable[[], None] | None = None,
        event: Any = None,
        followed: Any = None,
    ) -> None:
        """`followed` is the compute stream that it started after, and `event` is at its end."""
        self._held, self._requests, self._then = held, requests, then
        self.event, self._followed = event, followed

    def wait(self) -> None:
        """Order all later computation after this work. On a device, the host goes on."""
        for request in self._requests:
            request.wait()
        self._requests, then, self._then = (), self._then, None
        if then is not None:
            then()
        if (stream := self._followed) is not None:
            stream.wait_event(self.event)
            if current_stream_id(device := stream.device) != stream.stream_id:
                current_stream(device).wait_event(self.event)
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
        if self._module is None:
            return Work(hold, issue() or (), then)
        with OnStream(self.stream) as compute:
            self.stream.wait_stream(compute)
            issue()  # on a stream nothing is left to await: all of it is in stream order
            if then is not None:
                then()
            return Work(hold, event=self.stream.record_event(), followed=compute)


class SideStreams:
    """One stream for each kind of transfer, so that they overlap each other too."""

    def __init__(self, device: torch.device) -> None:
        self.fill, self.gather = SideStream(device), SideStream(device)
        self.widen, self.reduce, self.all_reduce = (SideStream(device) for _ in range(3))
        self.agreement, self.activations = SideStream(device), SideStream(device)


@functools.cache
def streams_of(device: torch.device) -> SideStreams:
    """The side streams of `device`.

    All models share them: the allocator keeps a separate pool of memory for every stream.
    """
    return SideStreams(device)
