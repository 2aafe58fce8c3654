"""Checks that a test turns on for a block of code. Both apply to every thread."""

import collections
import contextlib
import dataclasses
from unittest import mock

from .native import library


@dataclasses.dataclass
class Report:
    """What `watch` saw. It is filled in when the block ends."""

    races: list[str] = dataclasses.field(default_factory=list)
    collectives: list[str] = dataclasses.field(default_factory=list)
    host_wait_reasons: list[str] = dataclasses.field(default_factory=list)
    unaligned: list[str] = dataclasses.field(default_factory=list)
    pair_communicators: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    device_syncs: int = 0

    @property
    def host_waits(self):
        """How often the host waited for a stream or an event. Device syncs are counted apart."""
        return len(self.host_wait_reasons)


@contextlib.contextmanager
def watch():
    """Check the block for races and count its waits. Work launched before it counts as finished."""
    if not library().sim_start_watch():
        raise RuntimeError("watch() cannot be nested")
    report = Report()
    try:
        yield report
    finally:
        found = collections.defaultdict(list)
        for line in library().sim_stop_watch().decode().splitlines():
            kind, _, text = line.partition(" ")
            found[kind].append(text)
        report.races = found["race"]
        report.collectives = found["collective"]
        report.host_wait_reasons = found["host_wait"]
        report.unaligned = found["unaligned"]
        pairs = (text.partition(" ") for text in found["pair"])
        report.pair_communicators = {(group, int(peer)) for peer, _, group in pairs}
        report.device_syncs = len(found["device_sync"])


@contextlib.contextmanager
def hccl_limits():
    """Make simccl refuse what Ascend's HCCL refuses, and average and scale as it does.

    The kernels that differ on Ascend then do so here too.
    """
    from .ascend_kernels import ascend_kernels  # it imports torch

    previous = library().sim_set_hccl_limits(True)
    refusal = RuntimeError("Ascend's store does not implement check")
    try:
        with ascend_kernels(), mock.patch("torch.distributed.Store.check", side_effect=refusal):
            yield
    finally:
        library().sim_set_hccl_limits(previous)
