"""How gradients leave on a device: the narrow wire, casts beside the computation, and launches."""

import contextlib
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.utils._python_dispatch import TorchDispatchMode

import hyper_parallel as hp
from hyper_parallel.comm.groups import group_states
from hyper_parallel.device import capabilities
from hyper_parallel.layout.buckets import plan_layout
from hyper_parallel.layout.sending import plan_sending
from hyper_parallel.layout.splits import Split
from hyper_parallel.sharding.grads import narrow_wire
from tests import simdevice
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.group.test_device_memory import peak
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, shard, squares, whole
from tests.support.record import logged, no_races, units

SIM = ("sim",)
BF16 = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def like_a_large_model_on_nccl(monkeypatch):
    monkeypatch.setitem(capabilities._TABLE, "simccl", capabilities._TABLE["nccl"])
    monkeypatch.setattr("hyper_parallel.layout.buckets.OWN_BUCKET_BYTES", 64)
    monkeypatch.setattr("hyper_parallel.layout.sending.LEAST_LAUNCH_BYTES", 64)


def block():
    """Four large weights, one of them uneven."""
    sizes = DIM, 32, 32, 35, 32, DIM
    return nn.Sequential(*(nn.Linear(a, b) for a, b in pairwise(sizes)))


def fresh(mesh, **options):
    torch.manual_seed(0)
    return shard(Net(block), mesh, mp_policy=BF16, **options)


def forget_the_wires():
    for state in group_states.values():
        state.narrow_wire = None


def launches(report, kind):
    return sum(kind in name.replace("_", "") for name in report.collectives)


def mean_in_fp32(ranks, loss=squares):
    """Each rank's bf16 gradients, averaged exactly."""
    torch.manual_seed(0)
    plain, total = Net(block).bfloat16(), {}
    plain.register_forward_pre_hook(lambda _, args: (args[0].bfloat16(),))
    for rank in range(ranks):
        plain.zero_grad()
        loss(plain, 0, rank).backward()
        for name, param in plain.named_parameters():
            if param.grad is not None:
                total[name] = total.get(name, 0) + param.grad.double() / ranks
    return total


def without_the_head_on_some(net, step, rank):
    hidden = []
    with net.blocks[-1].register_forward_hook(lambda *args: hidden.append(args[-1])):
        output = net(batch(step, rank, net))
    return (hidden[0] if rank % 2 else output).float().square().mean()


@pytest.mark.parametrize("like_nccl", [False, True])
@on_ranks(4, devices=SIM)
def test_both_wires_give_the_numbers_of_an_fp32_reduction(like_nccl, monkeypatch):
    if like_nccl:
        like_a_large_model_on_nccl(monkeypatch)
    for shape, loss, offload in (
        ((4,), squares, hp.OffloadPolicy()),
        ((2, 2), without_the_head_on_some, hp.CPUOffloadPolicy()),
    ):
        mesh, wanted = mesh_of("sim", shape), mean_in_fp32(4, loss)
        for switch in "", "0":
            monkeypatch.setenv(narrow_wire.SWITCH, switch)
            forget_the_wires()
            model = fresh(mesh, offload_policy=offload)
            hp.get_hsdp_state(model).lazy_init()
            with simdevice.watch() as report:
                loss(model, 0, dist.get_rank()).backward()
            assert report.races == [] and report.unaligned == []
            assert bool(launches(report, "alltoall")) == (switch == "")
            assert bool(launches(report, "reducescatter")) == (switch == "0")
            for name, param in model.named_parameters():
                torch.testing.assert_close(
                    whole(param.grad), wanted[name].float(), atol=1e-8, rtol=1e-6
                )


@on_ranks(4, devices=SIM)
def test_the_wire_is_chosen_by_topology_and_alike_on_all_ranks(monkeypatch):
    group, rank = mesh_of("sim").get_group(), dist.get_rank()
    for host, local, switch, is_narrow in (
        ("a", "4", "", True),
        (f"host{rank}", "1", "", True),
        (f"host{rank // 2}", "2", "", False),
        ("a", "2", "", False),
        ("a", "2", "1", True),
        ("a", "4", "0" if rank == 3 else "", False),
    ):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", local)
        monkeypatch.setenv(narrow_wire.SWITCH, switch)
        forget_the_wires()
        narrow_wire.choose(group, torch.device("sim"))
        assert narrow_wire.is_chosen(group) == is_narrow
    monkeypatch.setenv(narrow_wire.SWITCH, "off" if rank else "")
    forget_the_wires()
    with pytest.raises(ValueError, match=r"is 'off'\. Set it to 0 or 1"):
        narrow_wire.choose(group, torch.device("sim"))


@on_ranks(2, devices=SIM)
def test_what_was_accumulated_in_fp32_travels_in_fp32():
    mesh = mesh_of("sim")
    for count, stays in (2, False), (1 + 2 * dist.get_rank(), True):
        model = fresh(mesh, reshard_after_forward=not stays)
        with simdevice.watch() as report:
            for micro in range(count):
                model.set_requires_gradient_sync(micro == count - 1)
                if stays:
                    model.set_reshard_after_backward(micro == count - 1)
                squares(model, micro, dist.get_rank()).backward()
        assert (launches(report, "alltoall"), launches(report, "reducescatter")) == (0, 4)
    model = fresh(mesh, reshard_after_forward=False)
    with simdevice.watch() as report:
        squares(model, 0, dist.get_rank()).backward()
    assert (launches(report, "alltoall"), launches(report, "reducescatter")) == (4, 0)


@on_ranks(2, devices=SIM)
def test_the_narrow_wire_sends_many_buckets_in_a_launch(monkeypatch):
    like_a_large_model_on_nccl(monkeypatch)
    model = fresh(mesh_of("sim"))
    assert len(hp.get_hsdp_state(model.blocks[0]).param_groups[0].layout.buckets) > 4
    loss = squares(model, 0, 0)
    with simdevice.watch() as report:
        loss.backward()
    assert launches(report, "alltoall") == 3 * 2 + 1


class Widenings(TorchDispatchMode):
    """The elements cast from bf16 to fp32 on their own, by whether the computation does it."""

    def __init__(self):
        super().__init__()
        self.compute, self.counts = torch.sim.current_stream(), {True: 0, False: 0}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and result.itemsize > args[0].itemsize:
            self.counts[torch.sim.current_stream() == self.compute] += result.numel()
        return result


@on_ranks(2, devices=SIM)
def test_large_gradients_are_cast_beside_the_computation(monkeypatch):
    like_a_large_model_on_nccl(monkeypatch)
    monkeypatch.setenv(narrow_wire.SWITCH, "0")
    loss = squares(fresh(mesh_of("sim")), 0, 0)
    with Widenings() as widenings:
        loss.backward()
    assert widenings.counts[True] == 0 and widenings.counts[False] > 3 * 3 * 32 * 32


@pytest.mark.parametrize("switch", ["0", "1"])
@on_ranks(2, devices=SIM)
def test_launches_keep_the_peak_below_fsdp2s(switch, monkeypatch):
    like_a_large_model_on_nccl(monkeypatch)
    monkeypatch.setattr("hyper_parallel.layout.buckets.OWN_BUCKET_BYTES", 1024)
    monkeypatch.setenv(narrow_wire.SWITCH, switch)
    mesh = mesh_of("sim")
    for offload, bf16 in (False, False), (False, True), (True, True):
        with no_races("sim"):
            ours = peak(hp, mesh, 96, 4, offload=offload, bf16=bf16)
        assert ours <= peak(fsdp, mesh, 96, 4, offload=offload, bf16=bf16)
    with no_races("sim"):
        Twins(lambda: Net(block)).sharded(mesh).train(steps=2, micro_batches=2)


def test_a_llama_block_leaves_in_a_few_launches_and_is_awaited_late():
    shapes = [
        (4096, 4096),
        (1024, 4096),
        (1024, 4096),
        (4096, 4096),
        (14336, 4096),
        (14336, 4096),
        (4096, 14336),
        (4096,),
    ]
    layout = plan_layout([Split(shape, 0, 8) for shape in shapes], 8, 1 << 17, flags=True)
    for made, reduced, narrow in (2, 2, False), (2, 4, False), (2, 4, True):
        sending = plan_sending(layout, made, reduced, narrow=narrow, is_last=False)
        assert [part.start for part in sending.launches] == ([0, 5] if narrow else [0, 4, 5, 6])
        # On a full link a reduction shares the time with a gather. No wait may come earlier.
        room, gradients, carried = sending.room, layout.numel * 8 * made, 0
        wire = made if narrow else reduced
        for held in sending.held:
            carried += held / sum(sending.held) * wire / (wire + made)
            assert room / gradients > carried
            room += held


class Vocabulary(Net):
    def __init__(self):
        super().__init__()
        self.head, self.gives_loss = nn.Linear(DIM, 100), False

    def forward(self, x):
        logits = super().forward(x)
        return logits.square().mean() if self.gives_loss else logits


@on_ranks(2, devices=ALL_DEVICES)
def test_the_unit_that_backward_needs_next_stays_gathered(device):
    mesh = mesh_of(device)
    for make, gives_loss, policy, stays in (
        (Net, False, None, True),
        (Net, False, True, False),
        (Vocabulary, True, None, True),
        (Vocabulary, False, None, False),
    ):
        twins = Twins(make).sharded(mesh, reshard_after_forward=policy)
        twins.both(lambda net, value=gives_loss: setattr(net, "gives_loss", value))
        for _ in range(2):
            with logged() as lines, no_races(device):
                twins.train(steps=1)
            gathers = units(lines, "gather")
            assert [gathers.count(f"blocks.{i}") for i in range(3)] == [2, 2, 2 - stays]


@on_ranks(2)
def test_it_sees_writes_and_goes_without_a_backward():
    twins = Twins().sharded(mesh_of("cpu"))
    (group,) = hp.get_hsdp_state(twins.model.blocks[2]).param_groups
    for context in contextlib.nullcontext(), torch.no_grad():
        with context:
            squares(twins.model, 0, 0)
        assert group.is_gathered != isinstance(context, torch.no_grad)
    losses = [
        squares(twins.model, 0, twins.rank),
        (squares(twins.plain, 0, 0) + squares(twins.plain, 0, 1)) / 2,
    ]
    twins.both(lambda net: net.blocks[2][2].weight.data.mul_(2))
    for loss in losses:
        loss.backward()
    twins.step()
