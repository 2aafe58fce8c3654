"""Casts large gradients to the reduction's dtype, beside both the computation and the link."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from hyper_parallel.device.streams import OnStream, current_stream, streams_of


class Widening:
    """The wide copies of one reduction: those being sent, and those of the launch after them."""

    def __init__(self, device: torch.device, dtype: torch.dtype, most: int) -> None:
        """It keeps the copies of `most` launches. The current stream has made the gradients."""
        self._device, self._dtype, self._stream = device, dtype, streams_of(device).widen.stream
        self._stream.wait_stream(current_stream(device))
        self._copies: deque[list[torch.Tensor]] = deque()
        self._most, self._sent = most, deque[Any]()
        """For each launch whose copies it keeps, but the latest: the event of its end."""

    def next_launch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Flat wide copies of `inputs`, ready for the current stream, which is to send them."""
        with OnStream(self._stream) as sending:
            if self._copies:
                self._sent.append(sending.record_event())
            if len(self._copies) == self._most:
                self._stream.wait_event(self._sent.popleft())
                self._copies.popleft()
            self._copies.append([each.to(self._dtype).reshape(-1) for each in inputs])
            sending.wait_stream(self._stream)
        return self._copies[-1]

    def finish(self) -> None:
        """Free the copies, which the current stream has sent."""
        self._stream.wait_stream(current_stream(self._device))
        self._copies.clear()
