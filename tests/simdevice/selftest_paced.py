"""The paced mode, on cases that can be worked by hand. Run by test_simdevice.py.

Streams start behind a gate of an hour that nothing waits out, so the host's speed is no matter.
"""

import contextlib
import dataclasses
import json
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.torch_internals.distributed import FlatCollective
from hyper_parallel.torch_internals.fake_group import start_fake_group
from tests import simdevice

simdevice.install()
sim = torch.sim
MB = 10**6
# A megabyte takes 1 s in memory, 4 s to the host and 2 s on the link.
SPEEDS = simdevice.Speeds(memory=MB, host=MB / 4, link=MB / 2, latency=0.5, flops=1e9)
# And 10 s on the network between ranks 0 and 1 and ranks 2 and 3.
TWO_NODES = dataclasses.replace(SPEEDS, network=MB / 10, devices_per_node=2)
FREE = simdevice.HostCosts(call=0, op=0, launch=0, collective=0)


@pytest.fixture(scope="module", autouse=True)
def four_ranks():
    start_fake_group(4, "sim")
    yield
    dist.destroy_process_group()


def megabytes(count, dtype=torch.float32, **where):
    return torch.empty(count * MB // dtype.itemsize, dtype=dtype, **(where or {"device": "sim"}))


@contextlib.contextmanager
def gated(speeds=SPEEDS):
    """Yields a list, filled at the end with each span's start and end since the gate opened."""
    times = []
    with simdevice.paced(speeds) as timeline:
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
        (
            lambda x: torch._chunk_cat(
                [x.view(torch.bfloat16)], 0, 4, out=megabytes(8).view(4, -1)
            ),
            12,
        ),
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
            lambda: FlatCollective(dist.group.WORLD, async_op=False, coalesces=True)(
                [(megabytes(4), megabytes(1))] * 2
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


@pytest.mark.parametrize(
    ("ranks", "collective", "link", "network"),
    [
        ([0, 1, 2, 3], lambda group: dist.all_reduce(megabytes(4), group=group), 6, 6),
        ([0, 1], lambda group: dist.all_reduce(megabytes(4), group=group), 4, 0),
        # Rank 1 is taken to do the same with rank 3, through the same network.
        ([0, 2], lambda group: dist.all_reduce(megabytes(4), group=group), 0, 8),
        ([0, 1, 2, 3], lambda g: dist.all_to_all_single(megabytes(4), megabytes(4), group=g), 1, 4),
        ([0, 1, 2, 3], lambda group: dist.isend(megabytes(1), 1, group), 1, 0),
        ([0, 1, 2, 3], lambda group: dist.isend(megabytes(1), 2, group), 0, 2),
    ],
)
def test_a_collective_takes_the_slower_of_link_and_network(ranks, collective, link, network):
    group = dist.new_group(ranks)
    with simdevice.paced(TWO_NODES) as timeline:
        collective(group)
    (span,) = timeline.spans
    assert (span.nbytes, span.network_bytes) == (link * MB, network * MB)
    assert span.seconds == pytest.approx(max(2 * link, 10 * network) + 0.5)


def test_a_nodes_group_has_the_link_while_another_waits_for_the_network():
    node, tiny = dist.new_group([0, 1]), dist.new_group()
    with gated(TWO_NODES) as times:
        dist.broadcast(megabytes(1), 0, async_op=True)
        dist.broadcast(megabytes(1), 0, node, async_op=True)
        dist.broadcast(torch.empty(1, device="sim"), 0, tiny, async_op=True)
    assert times == [(0, 10.5), (2, 4.5), (0, 0.5)]


def test_a_virtual_host_pays_for_its_launches_and_waits_without_sleeping():
    with simdevice.paced(SPEEDS, host=dataclasses.replace(FREE, launch=1)) as timeline:
        sim.occupy(3600)
        sim.synchronize()
        sim.spend(10)
        sim.occupy(0.5)
        sim.occupy(0.5)
        torch._foreach_zero_([megabytes(1), megabytes(1)])
    times = [(span.start, span.end) for span in timeline.spans if span.kind != "wait"]
    assert times == [(1, 3601), (3612, 3612.5), (3613, 3613.5), (3614, 3615), (3615, 3616)]


@pytest.mark.parametrize("cost", ["call", "op"])
def test_a_virtual_host_pays_for_each_call_and_operator_in_backward_too(cost):
    def seconds(count):
        def work(grad):
            for _ in range(count):
                grad.dim()  # a call
                grad.as_strided((), ())  # a call of an operator

        x = torch.zeros((), device="sim", requires_grad=True)
        x.register_hook(work)
        with simdevice.paced(host=dataclasses.replace(FREE, **{cost: 1})) as timeline:
            x.backward()
            sim.occupy(0)
        return timeline.spans[-1].end

    seconds(0)  # the first may import
    assert seconds(100) - seconds(0) == pytest.approx({"call": 200, "op": 100}[cost])


def test_the_device_has_a_size():
    free, total = torch.accelerator.get_memory_info()
    sim.set_total_memory(total - free + 3 * MB)
    try:
        with simdevice.paced():
            kept = megabytes(2)
            assert torch.accelerator.get_memory_info() == (MB, total - free + 3 * MB)
            with pytest.raises(torch.OutOfMemoryError):
                megabytes(2)
            del kept
            sim.reset_peak_memory_stats()
            assert sim.highest_memory_allocated() >= sim.max_memory_reserved() + 2 * MB
    finally:
        sim.set_total_memory(total)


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
