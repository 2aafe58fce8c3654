"""The paced mode, on cases that can be worked by hand. Run by test_simdevice.py.

Streams start behind a gate of an hour that nothing waits out, so the host's speed is no matter.
"""

import contextlib
import json
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.torch_internals.distributed import all_gather_coalesced
from hyper_parallel.torch_internals.fake_group import start_fake_group
from tests import simdevice

simdevice.install()
sim = torch.sim
MB = 10**6
# A megabyte takes 1 s in memory, 4 s to the host and 2 s on the link.
SPEEDS = simdevice.Speeds(memory=MB, host=MB / 4, link=MB / 2, latency=0.5, flops=1e9)


@pytest.fixture(scope="module", autouse=True)
def four_ranks():
    start_fake_group(4, "sim")
    yield
    dist.destroy_process_group()


def megabytes(count, dtype=torch.float32, **where):
    return torch.empty(count * MB // dtype.itemsize, dtype=dtype, **(where or {"device": "sim"}))


@contextlib.contextmanager
def gated():
    """Yields a list, filled at the end with each span's start and end since the gate opened."""
    times = []
    with simdevice.paced(SPEEDS) as timeline:
        sim.occupy(3600)
        yield times
    gate, *spans = timeline.spans
    times += [(round(s.start - gate.end, 4), round(s.end - gate.end, 4)) for s in spans]


def side_stream():
    stream = sim.Stream()
    stream.wait_stream(sim.current_stream())
    return stream


@pytest.mark.parametrize(
    ("kernel", "seconds"),
    [
        (lambda x: x.zero_(), 4),
        (lambda x: x.mul_(2), 8),
        (lambda x: x + x, 12),
        (lambda x: x.bfloat16(), 6),
        (lambda x: x.norm(), 4),
        (lambda x: torch.add(x, x, out=megabytes(0)), 12),
        (lambda x: x.view(torch.bfloat16).view(4, -1).sum(0, dtype=torch.float32), 4 + 2),
        (lambda x: x.view(1000, 1000) @ x.view(1000, 1000), 12),  # bound by bytes
        (lambda x: x.expand(3, -1).neg(), 4 + 12),
        (lambda x: megabytes(400).view(10**4, -1) @ megabytes(400).view(10**4, -1), 2000),
    ],
)
def test_a_kernel_takes_its_bytes_or_its_products(kernel, seconds):
    with gated() as times:
        kernel(megabytes(4))
    assert times == [(0, seconds)]


def test_streams_overlap_until_one_waits_for_an_event():
    with gated() as times:
        side = side_stream()
        with sim.stream(side):
            sim.occupy(5)
            event = side.record_event()
            sim.occupy(10)
        megabytes(2).zero_()
        event.wait()
        sim.occupy(1)
        sim.current_stream().wait_stream(side)
        sim.occupy(1)
    assert times == [(0, 5), (5, 15), (0, 2), (5, 6), (15, 16)]


@pytest.mark.parametrize(
    ("collective", "sent"),
    [
        (lambda: dist.all_gather_into_tensor(megabytes(4), megabytes(1)), 3),
        (lambda: dist.reduce_scatter_tensor(megabytes(1), megabytes(4)), 3),
        (lambda: dist.all_reduce(megabytes(4)), 6),
        (lambda: dist.broadcast(megabytes(4), 1), 4),
        (lambda: dist.all_to_all_single(*(megabytes(4, torch.bfloat16) for _ in range(2))), 3),
        (
            lambda: dist.all_to_all_single(
                megabytes(8, torch.uint8),
                megabytes(3, torch.uint8),
                [2 * MB] * 4,
                [2 * MB, MB, 0, 0],
            ),
            6,
        ),
        (
            lambda: all_gather_coalesced(
                [(megabytes(4), megabytes(1))] * 2, dist.group.WORLD, False
            ),
            6,
        ),
    ],
)
def test_a_collective_takes_a_rings_bytes_and_one_latency(collective, sent):
    with gated() as times:
        collective()
    assert times == [(0, 2 * sent + 0.5)]


def test_collectives_share_the_link_and_hold_up_only_who_waits():
    with gated() as times:
        with sim.stream(side_stream()):
            dist.broadcast(megabytes(1), 0)
        work = dist.broadcast(megabytes(1), 0, async_op=True)
        sim.occupy(1)
        work.wait()
        sim.occupy(1)
    assert times == [(0, 2.5), (2.5, 5), (0, 1), (5, 6)]


def test_each_direction_has_one_copy_engine_which_takes_what_is_ready():
    with gated() as times:
        host, device = megabytes(1, pin_memory=True), megabytes(1)
        with sim.stream(side_stream()):
            sim.occupy(9)
            device.copy_(host, non_blocking=True)
        for target, source in [(device, host), (host, device), (device, host), (device, host)]:
            with sim.stream(side_stream()):
                target.copy_(source, non_blocking=True)
    assert times == [(0, 9), (9, 13), (0, 4), (0, 4), (4, 8), (13, 17)]


def test_another_thread_waits_for_its_event_alone_and_then_copies():
    def follow(event):
        sim.set_device(0)
        event.synchronize()
        with sim.stream(sim.Stream()):
            megabytes(1).copy_(megabytes(1, pin_memory=True), non_blocking=True)

    with simdevice.paced(SPEEDS) as timeline:
        sim.occupy(0.05)
        thread = threading.Thread(target=follow, args=[sim.current_stream().record_event()])
        sim.occupy(3600)
        thread.start()
        thread.join()
        assert not any(sim.current_stream().query() for _ in range(2))  # polling finishes nothing
    short, long, *_, upload = timeline.spans
    assert short.end <= upload.start < long.end


@pytest.mark.parametrize(
    "wait",
    [
        sim.synchronize,
        lambda: sim.current_stream().synchronize(),
        lambda: torch.ones((), device="sim").item(),
        lambda: torch.ones(2, device="sim").cpu(),
        lambda: megabytes(1).copy_(torch.empty(MB // 4), non_blocking=True),  # pageable
    ],
)
def test_a_host_that_waits_really_waits(wait):
    with simdevice.paced() as timeline:
        sim.occupy(0.05)
        wait()
        returned = time.monotonic()
        assert sim.current_stream().query()
    assert returned >= timeline.spans[0].end


def test_events_time_the_device():
    start, end = sim.Event(enable_timing=True), sim.Event(enable_timing=True)
    with simdevice.paced() as timeline:
        start.record()
        sim.occupy(0.05)
        end.record()
        end.synchronize()
        milliseconds = start.elapsed_time(end)
    assert milliseconds >= 49.99 and timeline.spans[0].seconds == pytest.approx(0.05)


def test_large_tensors_take_no_memory_but_are_counted():
    def resident_pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    with simdevice.paced():
        before, allocated = resident_pages(), sim.memory_allocated()
        large = torch.ones(10**10, device="sim").bfloat16()
        assert sim.memory_allocated() - allocated == large.nbytes
        assert resident_pages() - before < 50_000


def test_small_work_is_computed_and_small_results_are_finite():
    with simdevice.paced():
        small, gathered = torch.arange(2.0, device="sim") + 1, torch.empty(8, device="sim")
        dist.all_gather_into_tensor(gathered, small)
        dist.all_reduce(small)
        assert (gathered.tolist(), small.tolist()) == ([1, 2] * 4, [4, 8])
        assert megabytes(1).norm().item() == 1
        for dtype in torch.float32, torch.bfloat16:
            downloaded = megabytes(1, dtype).to("cpu", non_blocking=True)
            assert 0 < downloaded.min() == downloaded.max() < 1


def test_the_checker_still_sees_races():
    with simdevice.paced(), simdevice.watch() as report:
        large = megabytes(1).zero_()
        with sim.stream(sim.Stream()):
            large.norm()
    assert len(report.races) == 1


def test_the_trace_is_in_microseconds_with_a_row_for_each_stream(tmp_path):
    with simdevice.paced(time_host=True) as timeline:
        sim.occupy(3600, 'a "b"')
        with sim.stream(side_stream()):
            sim.occupy(2, "c")
        with torch.profiler.record_function("nap"):
            time.sleep(0.002)
    timeline.write_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first, second, nap = (next(e for e in events if e["name"] == n) for n in ['a "b"', "c", "nap"])
    assert (second["ts"] - first["ts"], second["dur"]) == pytest.approx((3600e6, 2e6))
    assert first["tid"] != second["tid"] and first["pid"] != nap["pid"]
