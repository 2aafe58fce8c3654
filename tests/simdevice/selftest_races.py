"""Each detector, with a planted fault and its clean twin. Run by test_simdevice.py."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import simdevice

simdevice.install()
sim = torch.sim

with_and_without_fault = pytest.mark.parametrize("fault", [False, True], ids=["clean", "fault"])


def assert_found(report, fault, text):
    if fault:
        assert any(text in race for race in report.races), report.races
    else:
        assert report.races == []


def fused_adamw(tensor):
    parameter = torch.nn.Parameter(torch.ones(4))
    parameter.grad = tensor
    torch.optim.AdamW([parameter], fused=True).step()


@with_and_without_fault
@pytest.mark.parametrize(
    "first, second",
    [(torch.zero_, torch.sum), (torch.sum, torch.zero_), (torch.zero_, torch.zero_)],
)
def test_two_streams_need_a_wait(first, second, fault):
    tensor, side = torch.ones(4, device="sim"), sim.Stream()
    with simdevice.watch() as report:
        first(tensor)
        if not fault:
            side.wait_stream(sim.current_stream())
        with sim.stream(side):
            second(tensor)
    assert_found(report, fault, "does not wait for")


@with_and_without_fault
def test_an_event_covers_only_earlier_work_and_order_is_transitive(fault):
    tensor, middle, last = torch.ones(4, device="sim"), sim.Stream(), sim.Stream()
    with simdevice.watch() as report:
        early = sim.current_stream().record_event()
        tensor.zero_()
        late = sim.current_stream().record_event()
        middle.wait_event(early if fault else late)
        last.wait_stream(middle)
        with sim.stream(last):
            tensor.sum()
    assert_found(report, fault, "aten::zero_")


@with_and_without_fault
@pytest.mark.parametrize("dim", [0, 1])
def test_only_overlapping_bytes_race(dim, fault):
    tensor = torch.ones(4, 4, device="sim")
    with simdevice.watch() as report:
        tensor.narrow(dim, 0, 3 if fault else 2).zero_()
        with sim.stream(sim.Stream()):
            tensor.narrow(dim, 2, 2).zero_()
    assert_found(report, fault, "device block of 64 bytes")


def test_reads_and_work_from_before_the_watch_do_not_race():
    with sim.stream(sim.Stream()):
        tensor = torch.ones(4, device="sim")
    with simdevice.watch() as report:
        tensor.sum()
        with sim.stream(sim.Stream()):
            tensor.sum()
    assert report.races == []


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait_stream", "synchronize"])
@pytest.mark.parametrize("by_resize", [False, True])
def test_early_free(by_resize, remedy):
    tensor, side = torch.ones(4, device="sim"), sim.Stream()
    with simdevice.watch() as report:
        with sim.stream(side):
            tensor.sum()
        if remedy == "record_stream":
            tensor.record_stream(side)
        elif remedy == "wait_stream":
            sim.current_stream().wait_stream(side)
        elif remedy == "synchronize":
            side.synchronize()
        if by_resize:
            tensor.untyped_storage().resize_(0)
        else:
            del tensor
        torch.zeros(4, device="sim")
    assert_found(report, remedy is None, "early free")


@with_and_without_fault
def test_a_side_stream_must_wait_for_the_stream_that_allocated_its_target(fault):
    side = sim.Stream()
    with simdevice.watch() as report:
        torch.ones(4, device="sim")
        recycled = torch.empty(4, device="sim")
        if not fault:
            side.wait_stream(sim.current_stream())
        with sim.stream(side):
            recycled.zero_()
    assert_found(report, fault, "early free")


HOST_READS = {
    "sum": torch.sum,
    "add": lambda t: torch.ones(4).add_(t),
    "cast": lambda t: t.bfloat16(),
    "clone": torch.clone,
    "item": lambda t: t[0].item(),
    "float": lambda t: float(t[0]),
    "tolist": lambda t: t.tolist(),
    "foreach": lambda t: torch._foreach_norm([t]),
    "fused": fused_adamw,
}


@with_and_without_fault
@pytest.mark.parametrize("read", HOST_READS.values(), ids=HOST_READS)
def test_the_host_must_wait_for_a_download(read, fault):
    host, tensor = torch.empty(4, pin_memory=True), torch.ones(4, device="sim")
    with simdevice.watch() as report:
        host.copy_(tensor, non_blocking=True)
        if not fault:
            sim.current_stream().synchronize()
        read(host)
    assert_found(report, fault, "on the host does not wait for the write by copy to the host")


@with_and_without_fault
def test_a_non_blocking_move_to_the_cpu_needs_a_wait(fault):
    with simdevice.watch() as report:
        torch.ones(4, device="sim").to("cpu", non_blocking=fault).sum()
    assert_found(report, fault, "pinned block")


def test_looking_at_metadata_is_no_access():
    host = torch.empty(4, pin_memory=True)
    with simdevice.watch() as report:
        host.copy_(torch.ones(4, device="sim"), non_blocking=True)
        torch.empty_like(host[1:].view(3, 1).detach().to(torch.float32))
        host.is_pinned()
        host.to("sim", non_blocking=True)
    assert report.races == []


@with_and_without_fault
def test_a_worker_thread_must_wait_before_it_reuses_staging(fault):
    staging = torch.empty(4, dtype=torch.bfloat16, pin_memory=True)
    side, uploaded = sim.Stream(), sim.Event()

    def cast():
        if not fault:
            uploaded.synchronize()
        torch._foreach_copy_([staging], [torch.ones(4)])

    with ThreadPoolExecutor(1, initializer=sim.set_device, initargs=[0]) as worker:
        worker.submit(cast).result()  # so the thread is older than the watch
        with simdevice.watch() as report, sim.stream(side):
            for _ in range(2):
                worker.submit(cast).result()
                staging.to("sim", non_blocking=True)
                uploaded.record()
    assert_found(report, fault, "on the host does not wait for the read by copy to the device")


@with_and_without_fault
@pytest.mark.parametrize("polled", ["event", "stream"])
def test_query_orders_the_host_only_once_it_says_yes(polled, fault):
    with simdevice.watch() as report:
        host = torch.ones(4, device="sim").to("cpu", non_blocking=True)
        target = sim.current_stream().record_event() if polled == "event" else sim.current_stream()
        assert not target.query()
        assert fault or target.query()
        host.sum()
    assert_found(report, fault, "on the host")


@pytest.mark.parametrize("upload", [False, True])
@pytest.mark.parametrize("part", ["view", "first slice", "awaited slice", "slice"])
def test_the_pinned_allocator_does_not_see_a_copy_on_a_later_slice(part, upload):
    block, there = torch.ones(8, pin_memory=True), torch.ones(4, device="sim")
    start = 0 if part == "first slice" else 16
    host = torch.empty(0).set_(block.untyped_storage()[start : start + 16])
    if part == "view":
        host = block[4:]
    with simdevice.watch() as report:
        torch.Tensor.copy_(*((there, host) if upload else (host, there)), non_blocking=True)
        if part == "awaited slice":
            sim.current_stream().synchronize()
        del block, host
    assert_found(report, part == "slice", "may still use a slice")


def test_query_says_yes_at_once_to_finished_work():
    torch.ones(4, device="sim")
    event = sim.current_stream().record_event()
    sim.current_stream().synchronize()
    assert event.query()
    assert sim.Event().query()


def test_waits_are_counted():
    tensor, pinned = torch.ones(1, device="sim"), torch.ones(1, pin_memory=True)
    with simdevice.watch() as report:
        tensor.copy_(pinned, non_blocking=True)
        sim.Stream().wait_stream(sim.current_stream())
    assert (report.host_waits, report.device_syncs) == (0, 0)

    with simdevice.watch() as report:
        tensor.item()
        tensor.cpu()
        tensor.copy_(torch.ones(1), non_blocking=True)
        sim.current_stream().record_event().synchronize()
        sim.current_stream().synchronize()
        sim.synchronize()
    assert (report.host_waits, report.device_syncs) == (5, 1), report.host_wait_reasons


def test_hccl_stages_a_copy_that_casts():
    pinned = torch.ones(1, pin_memory=True)
    with simdevice.watch() as report, simdevice.hccl_limits():
        pinned.to("sim", non_blocking=True)
        pinned.to("sim", torch.bfloat16, non_blocking=True)
    assert report.host_wait_reasons == ["staged copy to the device"]


def test_watches_do_not_nest():
    with simdevice.watch(), pytest.raises(RuntimeError, match="nested"), simdevice.watch():
        pass


def test_many_accesses_to_one_block_stay_fast():
    pieces, start = torch.empty(20_000, device="sim").split(1), time.process_time()
    with simdevice.watch() as report:
        torch._foreach_zero_(pieces)
        with sim.stream(sim.Stream()):
            pieces[-1].sum()
    assert len(report.races) == 1
    assert time.process_time() - start < 10
