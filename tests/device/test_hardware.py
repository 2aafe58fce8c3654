"""What only a real device can show. `scripts/check-device` runs these first.

Most run on the simulated device or the CPU too, which keeps the tests themselves in order.
"""

import contextlib
import threading

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

import hyper_parallel as hp
from hyper_parallel.comm.abort import break_connections
from hyper_parallel.comm.groups import backend_name
from hyper_parallel.comm.transport import Transport
from hyper_parallel.device import capabilities
from hyper_parallel.device.discovery import rank_device
from hyper_parallel.device.pinned import allocate_host
from hyper_parallel.device.streams import SideStream, streams_of
from hyper_parallel.layout import buckets
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Twins, mesh_of, sgd, squares
from tests.support.record import no_races

REAL = ALL_DEVICES[2:]
OFFLOAD = hp.CPUOffloadPolicy()


def stall(device, cycles):
    """Keep the current stream busy, so that whatever fails to wait for it gets ahead."""
    if device == "cuda":
        torch.cuda._sleep(cycles)


@on_ranks(4, devices=ACCELERATORS, timeout=60)
def test_four_ranks_can_talk(device):
    """The probe for a backend. It uses torch alone, so no fault of ours can cause a fallback."""
    total = torch.ones(4, device=device)
    dist.all_reduce(total)
    dist.all_reduce(total, group=dist.new_subgroups(2)[0])
    assert total.tolist() == [8] * 4


def gather_and_reduce(device, monkeypatch):
    monkeypatch.setitem(capabilities._TABLE, "simccl", capabilities._TABLE["nccl"])
    rank, size, groups = dist.get_rank(), dist.get_world_size(), [dist.group.WORLD]
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    if device != "sim":  # which steps in before the wrapper
        groups.append(dist.new_group())
    for group in groups:
        transport = Transport(group, rank_device(device))
        wholes = [torch.full((size, n), rank + 1.0, device=device).view(-1) for n in (4, 1 << 16)]
        pieces = [whole.new_empty(len(whole) // size) for whole in wholes]
        averages = transport.averages(torch.float32)
        op = dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM
        transport.plan_gather(wholes)()
        transport.reduce_scatter(pieces, wholes, op, None)
        assert torch.cat(pieces).unique().tolist() == [(rank + 1) * (1 if averages else size)]


@on_ranks(1, devices=ACCELERATORS)
def test_coalesced_calls_on_one_rank(device, monkeypatch):
    """This reaches NCCL even where it refuses to share a GPU."""
    gather_and_reduce(device, monkeypatch)


@on_ranks(2, devices=ACCELERATORS)
def test_coalesced_calls_with_and_without_the_debug_wrapper(device, monkeypatch):
    gather_and_reduce(device, monkeypatch)


@pytest.mark.parametrize("slow", ["streams", "computation"])
@on_ranks(2, devices=ACCELERATORS)
def test_training_does_not_depend_on_which_stream_is_ahead(device, slow, monkeypatch):
    def run_late(stream, issue, *args, run=SideStream.run, **kwargs):
        def late():
            stall(device, 10**7)
            return issue()

        if slow == "computation":
            stall(device, 10**7)
        return run(stream, late if slow == "streams" else issue, *args, **kwargs)

    monkeypatch.setattr(SideStream, "run", run_late)
    monkeypatch.setattr(buckets, "OWN_BUCKET_BYTES", 64)
    mirrored = {"offload_policy": OFFLOAD, "mp_policy": hp.MixedPrecisionPolicy(torch.float64)}
    for shape, options in ((2,), {}), ((2,), mirrored), ((2, 1), {"offload_policy": OFFLOAD}):
        with no_races(device):
            Twins().sharded(mesh_of(device, shape), **options).train(steps=2, micro_batches=2)


@on_ranks(1, devices=ACCELERATORS)
def test_a_freed_pinned_block_is_not_reused_under_a_copy(device):
    source = torch.ones(1024, dtype=torch.uint8, device=device)
    slices = [run.tensor(torch.uint8) for (run,) in allocate_host([[1024], [1024]], pin=True)]

    def download():
        stall(device, 10**9)
        slices[1].copy_(source, non_blocking=True)

    with no_races(device):
        streams_of(source.device).reduce.run(download)
        slices.clear()
        next_owner = torch.empty(2048, dtype=torch.uint8, pin_memory=True).zero_()
        torch.accelerator.synchronize()
    assert not next_owner.any()


@on_ranks(2, devices=("cpu", *REAL), timeout=60, isolated=True)
def test_a_rank_that_is_stuck_in_two_groups_is_freed(device):
    groups, store = [dist.new_group(), dist.new_group()], dist.group.WORLD.get_group_store()
    tensors = [torch.ones(1, device=device) for _ in groups]
    for tensor, group in zip(tensors, groups, strict=True):
        dist.all_reduce(tensor, group=group)
        assert tensor.item() == 2
    if dist.get_rank() == 0:
        stuck = [
            dist.all_reduce(t, group=g, async_op=True) for t, g in zip(tensors, groups, strict=True)
        ]
        watchdog = threading.Thread(target=break_connections, args=(groups, rank_device(device)))
        watchdog.start()
        for request in stuck:
            with contextlib.suppress(RuntimeError):
                request.wait()
        torch.get_device_module(device).synchronize()
        watchdog.join()
        store.set("freed", "")
    store.wait(["freed"])


@on_ranks(2, devices=("cuda",))
def test_a_steady_step_never_blocks_the_host(device):
    if backend_name(None, device) == "gloo":
        pytest.skip("gloo waits for the device")
    model, x = Twins().sharded(mesh_of(device)).model, torch.ones(4, DIM, device=device)
    optimizer = sgd(model)
    for mode in "default", "default", "error":
        torch.cuda.set_sync_debug_mode(mode)
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(2, devices=("cuda",))
def test_no_thread_makes_a_context_on_another_gpu(device, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    policy = hp.MixedPrecisionPolicy(torch.bfloat16)
    model = Twins().sharded(mesh_of(device), mp_policy=policy, offload_policy=OFFLOAD).model
    for step in range(2):
        squares(model, step, 0).backward()
    hp.save_checkpoint(tmp_path, Twins().sharded(mesh_of(device)).model, blocking=False).result()
    assert not torch._C._cuda_hasPrimaryContext(1 - dist.get_rank())


def address_sent(tensor):
    """Where another process would find the tensor, within the allocation that it opens."""
    _, (_, _, _, offset, _, _, _, _, size, start, *_) = reduce_tensor(tensor.detach())
    assert offset * tensor.itemsize + tensor.nbytes <= size
    return start + offset * tensor.itemsize


@on_ranks(2, devices=("cuda",))
def test_all_that_is_handed_out_can_be_shared_with_another_process(device):
    """As trainers hand weights to an inference engine on the same GPU."""
    alone = hp.init_device_mesh(device, (2, 1), mesh_dim_names=("other", "shard"))["shard"]
    for mesh in mesh_of(device), alone:
        model = Twins().sharded(mesh).model
        optimizer = hp.optim.AdamW(params := list(model.parameters()))
        squares(model, 0, dist.get_rank()).backward()
        optimizer.step()
        values = list(model.state_dict().values())
        for value, param in zip(values, params, strict=True):
            assert address_sent(value.to_local()) == address_sent(param.to_local())
        moments = [state["exp_avg"] for state in optimizer.state_dict()["state"].values()]
        for tensor in *values, *params, *moments, *(param.grad for param in params):
            address_sent(tensor.to_local())
            address_sent(tensor.full_tensor())
        full = hp.get_model_state_dict(model, options=hp.StateDictOptions(full_state_dict=True))
        for tensor in *full.values(), *dict(hp.whole_parameters(model)).values():
            address_sent(tensor)
