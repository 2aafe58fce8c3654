"""Streams."""

import torch


def current_stream_id(device: torch.device) -> int:
    """Identifies an accelerator's current stream, in a tenth of `current_stream`'s time."""
    return torch._C._accelerator_getStream(device.index).stream_id
