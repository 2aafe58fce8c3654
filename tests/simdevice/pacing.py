"""The paced mode, in which work takes modelled time. See README.md."""

import contextlib
import ctypes
import dataclasses
import json
import threading
from pathlib import Path
from typing import NamedTuple

from .native import library

_ON_HOST = ("host", "wait")


@dataclasses.dataclass(frozen=True)
class Speeds:
    """Mirrors `Speeds` in csrc/pace.h. The defaults are an H100's, in bytes and seconds."""

    memory: float = 2.5e12
    host: float = 25e9
    link: float = 150e9
    latency: float = 50e-6
    flops: float = 500e12


class Span(NamedTuple):
    kind: str
    """compute (`occupy`), kernel, upload, download or collective; on the host, wait or host."""
    lane: int
    """The stream, or on the host the thread."""
    start: float
    end: float
    """Both on the clock of `time.monotonic`."""
    nbytes: int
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
            labels = {"name": span.name, "cat": span.kind, "args": {"bytes": span.nbytes}}
            events.append({"ph": "X", **labels, **times, **row})
        for pid, name in enumerate(["device (modelled)", "host"]):
            rows[pid] = {"name": "process_name", "args": {"name": name}, "pid": pid}
        events += [{"ph": "M", **row} for row in rows.values()]
        Path(path).write_text(json.dumps({"traceEvents": events}))


@contextlib.contextmanager
def paced(speeds=None, *, time_host=False):
    """Give the block's work modelled durations, on every thread. Its end waits for none of it.

    With `time_host`, the host's operators and annotations of over 0.5 ms are spans too.
    """
    values = dataclasses.astuple(speeds or Speeds())
    if not library().sim_start_pacing((ctypes.c_double * len(values))(*values), time_host):
        raise RuntimeError("paced() cannot be nested")
    timeline = Timeline()
    try:
        yield timeline
    finally:
        for line in library().sim_stop_pacing().decode().splitlines():
            kind, lane, start, end, nbytes, name = line.split(" ", 5)
            timeline.spans.append(
                Span(kind, int(lane), float(start), float(end), int(nbytes), name)
            )
