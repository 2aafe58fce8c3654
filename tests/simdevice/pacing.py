"""The paced mode, in which work takes modelled time. See README.md."""

import contextlib
import ctypes
import dataclasses
import json
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from .native import FindRanks, library

_ON_HOST = ("host", "wait")


@dataclasses.dataclass(frozen=True)
class Speeds:
    """Mirrors `Speeds` in csrc/pace.h. The defaults are an H100's, in bytes and seconds."""

    memory: float = 2.5e12
    host: float = 25e9
    link: float = 300e9
    """A device's, to the others of its node."""
    network: float = 150e9
    """A whole node's."""
    latency: float = 50e-6
    flops: float = 500e12
    devices_per_node: int = 8


@dataclasses.dataclass(frozen=True)
class HostCosts:
    """What moves a virtual clock, in seconds. Mirrors `HostCosts` in csrc/host_clock.h."""

    call: float = 0.3e-6
    """Of a Python function or a built-in one."""
    op: float = 0.7e-6
    """An operator of torch's, a nested one too."""
    launch: float = 4e-6
    """Of a kernel or a copy."""
    collective: float = 20e-6


class Span(NamedTuple):
    kind: str
    """compute (`occupy`), kernel, upload, download or collective; on the host, wait or host."""
    lane: int
    """The stream, or on the host the thread."""
    start: float
    end: float
    """Both on the host's clock: `time.monotonic`, or the virtual one, which starts at 0."""
    nbytes: int
    """For a collective, those on the device's link within its node."""
    network_bytes: int
    name: str

    @property
    def seconds(self):
        return self.end - self.start


@dataclasses.dataclass
class Timeline:
    """What `paced` saw, in the order of launch. It is filled in when the block ends."""

    spans: list[Span] = dataclasses.field(default_factory=list)

    def write_chrome_trace(self, path):
        """For chrome://tracing or Perfetto: a row for each stream and each host thread."""
        origin = min((span.start for span in self.spans), default=0)
        threads = {thread.native_id: thread.name for thread in threading.enumerate()}
        rows, events = {}, []
        for span in self.spans:
            on_host = span.kind in _ON_HOST
            row = {"pid": int(on_host), "tid": span.lane}
            name = threads.get(span.lane, "thread") if on_host else f"stream {span.lane}"
            rows[on_host, span.lane] = {"name": "thread_name", "args": {"name": name}, **row}
            times = {"ts": (span.start - origin) * 1e6, "dur": span.seconds * 1e6}
            sizes = {"bytes": span.nbytes, "network bytes": span.network_bytes}
            labels = {"name": span.name, "cat": span.kind, "args": sizes}
            events.append({"ph": "X", **labels, **times, **row})
        for pid, name in enumerate(["device (modelled)", "host"]):
            rows[pid] = {"name": "process_name", "args": {"name": name}, "pid": pid}
        events += [{"ph": "M", **row} for row in rows.values()]
        Path(path).write_text(json.dumps({"traceEvents": events}))


@FindRanks
def _find_ranks(group_name, ranks):
    from torch.distributed import distributed_c10d as c10d

    group = c10d._resolve_process_group(group_name.decode())
    for index, rank in enumerate(c10d.get_process_group_ranks(group)):
        ranks[index] = rank


def _as_doubles(record):
    values = dataclasses.astuple(record)
    return (ctypes.c_double * len(values))(*values)


@contextlib.contextmanager
def _counting_calls():
    """Calls are counted on this thread, so backward runs on it too."""
    import torch

    with torch.autograd.set_multithreading_enabled(False):
        ctypes.pythonapi.PyEval_SetProfile(library().sim_count_call, None)
        try:
            yield
        finally:
            sys.setprofile(None)


@contextlib.contextmanager
def paced(speeds=None, *, host=None, time_host=False):
    """Give the block's work modelled durations, on every thread. Its end waits for none of it.

    With `host`, a `HostCosts`, the host's clock is virtual. With `time_host`, the host's operators
    and annotations of over 0.5 ms are spans too.
    """
    speeds, costs = _as_doubles(speeds or Speeds()), host and _as_doubles(host)
    if not library().sim_start_pacing(speeds, costs, _find_ranks, time_host):
        raise RuntimeError("paced() cannot be nested")
    timeline = Timeline()
    try:
        with _counting_calls() if host else contextlib.nullcontext():
            yield timeline
    finally:
        for line in library().sim_stop_pacing().decode().splitlines():
            kind, lane, start, end, *sizes, name = line.split(" ", 6)
            timeline.spans.append(
                Span(kind, int(lane), float(start), float(end), *map(int, sizes), name)
            )
