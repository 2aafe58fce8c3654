"""simccl, on two ranks. Run by test_simdevice.py, which sets RANK and STORE_FILE."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from tests import simdevice

simdevice.install()
sim = torch.sim
RANK = int(os.environ["RANK"])

with_and_without_fault = pytest.mark.parametrize("fault", [False, True], ids=["clean", "fault"])


def start_world(backend):
    dist.init_process_group(
        backend,
        init_method=f"file://{os.environ['STORE_FILE']}-{backend}",
        rank=RANK,
        world_size=2,
        timeout=datetime.timedelta(seconds=30),
    )


@pytest.fixture(scope="class")
def simccl_world():
    start_world("simccl")
    yield
    dist.barrier()
    dist.destroy_process_group()


def values(*items, dtype=torch.float32):
    return torch.tensor(items, dtype=dtype, device="sim")


def train(model, device):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        model(torch.ones(2, 4, device=device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def plain_and_fsdp2(mesh_shape=(2,), **options):
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    sharded = copy.deepcopy(plain)
    names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh("sim", mesh_shape, mesh_dim_names=names)
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh, **options)
    return plain, sharded


@pytest.mark.usefixtures("simccl_world")
class TestSimccl:
    def test_cpu_tensors_need_a_gloo_group(self):
        tensor = torch.ones(1)
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(tensor)
        dist.all_reduce(tensor, group=dist.new_group(backend="gloo"))
        assert tensor.item() == 2

    def test_flat_collectives_in_place(self):
        flat = values(1, 2, 3, 4) * (RANK + 1)
        mine = flat.chunk(2)[RANK]
        with simdevice.watch() as report:
            dist.reduce_scatter_tensor(mine, flat)
            dist.all_gather_into_tensor(flat, mine)
        assert flat.tolist() == [3, 6, 9, 12]
        assert report.collectives == ["reduce_scatter_tensor", "all_gather_into_tensor"]
        assert (report.races, report.host_waits) == ([], 0)

    def test_coalesced_methods_are_one_launch(self):
        parts, wholes = [values(RANK), values(RANK + 2)], [values(0, 0), values(0, 0)]
        with simdevice.watch() as report:
            dist.group.WORLD.allgather_into_tensor_coalesced(wholes, parts).wait()
            dist.group.WORLD.reduce_scatter_tensor_coalesced(parts, wholes).wait()
        assert [whole.tolist() for whole in wholes] == [[0, 1], [2, 3]]
        assert [part.item() for part in parts] == [2 * RANK, 2 * RANK + 4]
        assert (len(report.collectives), report.races) == (2, [])

    @with_and_without_fault
    @pytest.mark.parametrize("device", [None, torch.device("sim")])
    def test_the_coalescing_manager_is_one_launch(self, device, fault):
        parts, wholes = [values(RANK), values(RANK + 2)], [values(0, 0), values(0, 0)]
        with simdevice.watch() as report:
            with _coalescing_manager(device=device, async_ops=True) as manager:
                for whole, part in zip(wholes, parts, strict=True):
                    dist.all_gather_into_tensor(whole, part)
            if not fault:
                manager.wait()
            assert torch.cat(wholes).tolist() == [0, 1, 2, 3]
        assert report.collectives == ["all_gather_into_tensor_coalesced"]
        assert bool(report.races) == fault

    def test_rooted_and_all_to_all_collectives(self):
        tensor, slots = values(RANK + 1), [values(0), values(0)] if RANK == 0 else None
        dist.gather(tensor, slots, dst=0)
        dist.scatter(tensor, slots and slots[::-1], src=0)
        assert tensor.item() == 2 - RANK
        dist.broadcast(tensor, src=1)
        assert tensor.item() == 1
        exchanged = values(0, 0)
        dist.all_to_all_single(exchanged, values(0, 1) + 10 * RANK)
        assert exchanged.tolist() == [RANK, RANK + 10]

    @pytest.mark.parametrize("fault", [None, "sums early", "overwrites the input"])
    def test_an_uneven_all_to_all_in_bf16_is_checked_on_both_sides(self, fault):
        sent, side = values(1, 2, 3, dtype=torch.bfloat16) + 10 * RANK, sim.Stream()
        received = sent.new_empty(2 + 2 * RANK)
        with simdevice.watch() as report:
            with sim.stream(side):
                dist.all_to_all_single(received, sent, [1 + RANK] * 2, [1, 2])
            if fault == "overwrites the input":
                sent.zero_()
            if fault != "sums early":
                sim.current_stream().wait_stream(side)
            total = received.view(2, -1).sum(0, dtype=torch.float32)
        assert total.tolist() == [[12], [14, 16]][RANK]
        assert ["all_to_all_single" in race for race in report.races] == [True] * bool(fault)

    def test_object_collectives(self):
        gathered, sent = [None, None], [{"from": RANK}]
        dist.all_gather_object(gathered, "x" * RANK)
        dist.broadcast_object_list(sent, src=1)
        assert (gathered, sent) == (["", "x"], [{"from": 1}])

    @with_and_without_fault
    def test_a_receive_needs_its_wait(self, fault):
        outgoing, incoming = values(RANK), values(-1)
        with simdevice.watch() as report:
            works = [dist.irecv(incoming, 1 - RANK), dist.isend(outgoing, 1 - RANK)]
            if fault:
                incoming.sum()
            for work in works:
                work.wait()
            assert incoming.item() == 1 - RANK
        assert bool(report.races) == fault

    @pytest.mark.parametrize("batched", [False, True])
    def test_unbatched_sends_make_a_communicator_for_the_pair(self, batched):
        outgoing, incoming, peer = values(RANK), values(-1), 1 - RANK
        halves = [dist.P2POp(dist.irecv, incoming, peer), dist.P2POp(dist.isend, outgoing, peer)]
        with simdevice.watch() as report:
            if batched:
                works = dist.batch_isend_irecv(halves)
            else:
                works = [half.op(half.tensor, peer) for half in halves]
            for work in works:
                work.wait()
            dist.all_reduce(outgoing)
        assert incoming.item() == peer
        pair = (dist.group.WORLD.group_name, peer)
        assert report.pair_communicators == (set() if batched else {pair})

    @pytest.mark.parametrize(("start", "size", "odd"), [(4, 4, False), (4, 3, True), (1, 4, True)])
    def test_pieces_off_16_bytes_are_reported(self, start, size, odd):
        whole = torch.ones(16, device="sim").narrow(0, start, 2 * size)
        piece = torch.ones(size, device="sim")
        with simdevice.watch() as report:
            dist.reduce_scatter_tensor(piece, whole)
            dist.all_gather_into_tensor(whole, piece)
        assert len(report.unaligned) == 2 * odd

    @pytest.mark.parametrize("waiter", ["reader", "other stream", "nobody"])
    def test_wait_orders_only_the_current_stream(self, waiter):
        with simdevice.watch() as report:
            tensor = torch.ones(2, device="sim")
            work = dist.all_reduce(tensor, async_op=True)
            if waiter != "nobody":
                with sim.stream(None if waiter == "reader" else sim.Stream()):
                    work.wait()
            tensor.sum()
        assert any("write by all_reduce" in race for race in report.races) == (waiter != "reader")
        assert (report.host_waits, len(report.races)) == (0, waiter != "reader")

    @with_and_without_fault
    def test_a_synchronous_collective_runs_on_the_current_stream(self, fault):
        tensor, side = values(1), sim.Stream()
        with simdevice.watch() as report:
            with sim.stream(side):
                dist.all_reduce(tensor)
            if not fault:
                sim.current_stream().wait_stream(side)
            tensor.sum()
        assert bool(report.races) == fault

    @with_and_without_fault
    def test_a_handle_protects_its_input_from_del_but_not_from_resize(self, fault):
        whole, part = values(0, 0), values(1)
        with simdevice.watch() as report:
            work = dist.all_gather_into_tensor(whole, part, async_op=True)
            if fault:
                part.untyped_storage().resize_(0)
            del part
            torch.zeros(1, device="sim")
            work.wait()
        assert any("early free" in race for race in report.races) == fault

    @pytest.mark.parametrize(
        "whole, message",
        [
            (lambda: values(0, 0, 0), "world size"),
            (lambda: values(0, 0, dtype=torch.half), "same dtype"),
            (lambda: values(0, 0, 0, 0)[::2], "contiguous"),
            (lambda: torch.zeros(2), "got one on cpu"),
        ],
    )
    def test_flat_collectives_refuse_mismatches(self, whole, message):
        with pytest.raises(RuntimeError, match=message):
            dist.all_gather_into_tensor(whole(), values(1))

    @pytest.mark.parametrize("dtype", [torch.float64, torch.uint8, torch.bool])
    def test_hccl_gathers_dtypes_that_it_cannot_reduce(self, dtype):
        whole, part = values(0, 0, dtype=dtype), values(1, dtype=dtype)
        with simdevice.hccl_limits():
            dist.all_gather_into_tensor(whole, part)
            with pytest.raises(RuntimeError, match="HCCL does not take"):
                dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.MAX)
        dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.MAX)
        assert part.item() == 1

    @pytest.mark.parametrize(
        "call",
        [
            lambda: dist.all_reduce(values(1, dtype=torch.int32), dist.ReduceOp.BOR),
            lambda: dist.all_gather([values(0), values(0, 0)], values(*[1] * (RANK + 1))),
            lambda: dist.gather(values(1), None if RANK else [values(0), values(0)], dst=0),
            lambda: dist.group.WORLD.allreduce([values(1, dtype=torch.complex64)]),
        ],
        ids=["bitwise", "uneven", "gather", "complex"],
    )
    def test_hccl_refuses(self, call):
        with simdevice.hccl_limits(), pytest.raises(RuntimeError, match="HCCL"):
            call()

    def test_only_hccl_overflows_an_average(self):
        nccl, hccl = (values(2, 40_000, dtype=torch.half) for _ in range(2))
        dist.all_reduce(nccl, dist.ReduceOp.AVG)
        with simdevice.hccl_limits():
            dist.all_reduce(hccl, dist.ReduceOp.AVG)
        assert (nccl.tolist(), hccl.tolist()) == ([2, 40_000], [2, float("inf")])

    def test_only_hccl_scales_the_input_of_a_premultiplied_sum(self):
        whole, part, op = values(4, 4), values(0), dist._make_nccl_premul_sum(0.25)
        dist.reduce_scatter_tensor(part, whole, op)
        assert (part.item(), whole.tolist()) == (2, [4, 4])
        with simdevice.hccl_limits():
            dist.reduce_scatter_tensor(part, whole, op)
        assert (part.item(), whole.tolist()) == (2, [1, 1])

    @pytest.mark.parametrize("mesh_shape", [(2,), (2, 1)])
    @pytest.mark.parametrize("policy", [OffloadPolicy(), CPUOffloadPolicy()])
    def test_fsdp2_trains_without_races(self, policy, mesh_shape):
        plain, sharded = plain_and_fsdp2(mesh_shape, offload_policy=policy)
        train(plain, "cpu")
        with simdevice.watch() as report:
            train(sharded, "sim")
        assert report.races == []
        for expected, actual in zip(plain.parameters(), sharded.parameters(), strict=True):
            torch.testing.assert_close(actual.to("sim").full_tensor().cpu(), expected)

    @pytest.mark.parametrize("wait", ["wait_event", "wait_stream", "synchronize"])
    def test_fsdp2_races_without_its_waits(self, wait, monkeypatch):
        class CarelessStream(sim.Stream):
            def record_event(self):
                event = CarelessEvent("sim")
                event.record(self)
                return event

        class CarelessEvent(torch.Event):
            pass

        monkeypatch.setattr(sim, "Stream", CarelessStream)
        careless = CarelessEvent if wait == "synchronize" else CarelessStream
        setattr(careless, wait, lambda *args: None)
        _, sharded = plain_and_fsdp2(offload_policy=CPUOffloadPolicy())
        with simdevice.watch() as report:
            train(sharded, "sim")
        assert report.races


def test_simccl_groups_in_a_gloo_world():
    start_world("gloo")
    try:
        line = init_device_mesh("sim", (2,), backend_override={0: "simccl"})
        grid = init_device_mesh("sim", (1, 2), backend_override={0: "simccl", 1: "simccl"})
        tensor = values(1)
        for group in (dist.new_group(backend="simccl"), line.get_group(), grid.get_group(1)):
            dist.all_reduce(tensor, group=group)
        assert tensor.item() == 8
        dist.barrier()
    finally:
        dist.destroy_process_group()


def test_the_fake_backend_takes_device_tensors():
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    try:
        group = init_device_mesh("sim", (2, 4)).get_group(1)
        whole, part = torch.empty(4, device="sim"), values(1)
        with simdevice.watch() as report:
            dist.all_gather_into_tensor(whole, part, group, async_op=True).wait()
            dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.AVG, group)
            group.allgather_into_tensor_coalesced([whole], [part]).wait()
        assert (len(report.collectives), report.races) == (3, [])
    finally:
        dist.destroy_process_group()
