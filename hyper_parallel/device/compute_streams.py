"""The streams on which the user's model computes.

Note [Compute streams]
A model may use several streams, as one does that runs a shared expert beside its experts. Its own
waits suit weights that are always there. Ours come and go, so each group remembers the streams that
have used it: those that its calls began on, entered, or made gradients on.

One of them, where its last call began, is its home. All that we do to the group happens there,
once the home has waited for the others: its memory is allocated and freed, and its gradients are
packed. The others wait for the home after each gather. So units on different streams still overlap,
and a group with one stream waits for nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hyper_parallel.device.streams import OnStream
from hyper_parallel.torch_internals.autograd import NO_CONTEXT
from hyper_parallel.torch_internals.tensors import current_stream_id


class ComputeStreams:
    """The streams that use one group's tensors. See Note [Compute streams]."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device.type)
        self._streams: dict[int, Any] = {}
        """By id. There are none on the CPU."""
        self._home = self._last_began_on = -1
        self.has_streams = device.type != "cpu"

    def add_current(self) -> int:
        """Note that the current stream uses the group, and return the stream's id."""
        if not self.has_streams:
            return -1
        current = current_stream_id(self._device)
        if current not in self._streams:
            stream = self._module.current_stream(self._device)
            if self._streams:
                stream.wait_stream(self._streams[self._home])
            else:
                self._home = self._last_began_on = current
            self._streams[current] = stream
        return current

    def begin_call(self) -> None:
        """Note that a call begins on the current stream, which is to become the home."""
        self._last_began_on = self.add_current()

    def move_home(self) -> None:
        """Make the last call's stream the home. Call it only while the group holds no memory."""
        self._home = self._last_began_on

    def restart(self) -> None:
        """Forget all streams, now that the whole model has moved to another."""
        # A capture begins with the device idle, and may not wait for work outside it.
        if not getattr(self._module, "is_current_stream_capturing", bool)():
            self.join()
        self._streams = {}

    def at_home(self, *, after_current: bool = False) -> Any:
        """A context on the home stream, which has waited for the others.

        With `after_current` it has waited for the current stream too.
        """
        if not self._streams:
            self.add_current()
            return NO_CONTEXT
        if len(self._streams) == 1 and current_stream_id(self._device) == self._home:
            return NO_CONTEXT
        return self._switch_to_home(after_current)

    @contextlib.contextmanager
    def _switch_to_home(self, after_current: bool) -> Iterator[None]:
        with OnStream(home := self._streams[self._home]) as current:
            others = self._streams | ({current.stream_id: current} if after_current else {})
            for key, stream in others.items():
                if key != self._home:
                    home.wait_stream(stream)
            yield

    def wait_for_home(self, event: Any = None) -> None:
        """Order the other streams after the home's work so far, or only after `event`."""
        if len(self._streams) > 1:
            event = event or self._streams[self._home].record_event()
            for key, stream in self._streams.items():
                if key != self._home:
                    stream.wait_event(event)

    def join(self) -> None:
        """Order the current stream after all of them."""
        for key, stream in self._streams.items():
            if key != current_stream_id(self._device):
                self._module.current_stream(self._device).wait_stream(stream)
