"""Tells running units of the streams that their code enters. See Note [Compute streams]."""

import torch

from hyper_parallel.sharding.runtime.scheduler import Scheduler
from hyper_parallel.sharding.runtime.tape import thread_token
from hyper_parallel.torch_internals import patches


def watch_streams(device: torch.device) -> None:
    """Patch the `with` blocks on this type of device's streams, once."""
    if device.type != "cpu":
        patches.on_stream_entered(device.type, _note_stream)


@torch.compiler.disable
def _note_stream() -> None:
    for passes in (scheduler.passes for scheduler in Scheduler.in_use):
        if passes.forward is not None and passes.forward.tape.thread is thread_token():
            for group in (group for call in passes.calls for group in call.groups):
                group.streams.add_current()
