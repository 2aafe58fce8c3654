import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import hyper_parallel as hp
from hyper_parallel.torch_internals.dtensor import local_or_self
from tests import simdevice
from tests.optim.flat_shards import Shards
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks

SHAPES = [(5, 3), (1, 4), (7,), (6, 5), (), (3, 3), (0, 2), (9, 2)]
ORDERS = [2, 1, 3.5, 0.5, math.inf, -math.inf, 0, -1.5]


def check(shards, order, max_norm=0.5, missing=(), **tolerance):
    shards.give_grads(missing)
    expected = torch.nn.utils.clip_grad_norm_(
        [p for p in shards.reference if p.numel()], max_norm, order
    )
    total = hp.clip_grad_norm_(iter(shards.params), max_norm, order)
    assert type(total) is torch.Tensor and total.shape == ()
    torch.testing.assert_close(total.cpu().to(expected.dtype), expected, **tolerance)
    grads = ([p.grad for p in params] for params in (shards.params, shards.reference))
    shards.assert_match(*grads, **tolerance)
    everyone = [torch.empty(1, device=shards.device) for _ in range(dist.get_world_size())]
    if total.device.type != "cpu" or dist.get_backend() == "gloo":
        dist.all_gather(everyone, total.float().view(1))
        assert len({each.item() for each in everyone}) == 1
    return total


def mixed_layouts(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    return [
        (mesh, [Replicate(), Shard(0)]),
        (mesh, [Shard(0), Shard(0)]),
        (mesh["dp"], [Shard(0)]),
        (mesh, [Shard(0), Shard(1)]),
        (mesh, [Replicate(), Replicate()]),
        (None, None),
        (mesh["tp"], [Shard(0)]),
        (mesh["tp"], [Shard(1)]),
    ]


@on_ranks(4, devices=ALL_DEVICES)
def test_any_placements_and_order(device):
    layouts = mixed_layouts(device)
    world = (init_device_mesh(device, (4,)), [Shard(0)])
    crossing = [layouts[index] for index in (2, 6, 2, 7, 5, 5, 6, 2)]
    for chosen in (layouts, [world, world, *layouts[2:]], crossing):
        shards = Shards(SHAPES, chosen, device)
        for order in ORDERS:
            check(shards, order, rtol=1e-5, atol=1e-6)
        check(shards, 2, max_norm=1e3, missing=(0, 3))
        for order in (2, -1, math.inf, 0):
            assert check(shards, order, missing=range(len(SHAPES))) == 0


@on_ranks(4, devices=("sim",))
def test_one_collective_a_dimension_and_no_host_wait(device):
    dtypes = [torch.float64, torch.float32] * 4
    shards = Shards(SHAPES, mixed_layouts(device), device, dtypes)
    with simdevice.hccl_limits():
        assert check(shards, 2, rtol=1e-6, atol=1e-6).dtype == torch.float64
        for order in (2, 0, math.inf):
            with simdevice.watch() as report:
                hp.clip_grad_norm_(shards.params, 0.1, order)
            assert len(report.collectives) == 2
            assert (report.races, report.host_wait_reasons, report.device_syncs) == ([], [], 0)


@on_ranks(2, devices=ACCELERATORS)
def test_host_gradients_on_a_device_only_backend(device):
    mesh = init_device_mesh(device, (2,))
    shards = Shards(SHAPES[:4], [(mesh, [Shard(0)])] * 4, "cpu")
    for order in ORDERS:
        assert check(shards, order, rtol=1e-5, atol=1e-6).device.type == "cpu"

    ignored = torch.nn.Parameter(torch.zeros(4, device=device))
    ignored.grad = torch.full_like(ignored, 2.0)
    shards.give_grads()
    expected = math.hypot(4, *(p.grad.norm() for p in shards.reference))
    total = hp.clip_grad_norm_([*shards.params, ignored], 1.0)
    assert total.item() == pytest.approx(expected)
    assert ignored.grad.tolist() == pytest.approx([2 / expected] * 4)


@on_ranks(2)
def test_one_rank_s_nonfinite_gradient_raises_on_all():
    mesh = init_device_mesh("cpu", (2,))
    shards = Shards([(4, 2), (3,)], [(mesh, [Shard(0)]), (None, None)], "cpu")
    for order in (2, math.inf):
        for param in shards.params:
            for bad in (math.nan, math.inf):
                shards.give_grads()
                if dist.get_rank() == 1:
                    local_or_self(param.grad).view(-1)[0] = bad
                with pytest.raises(RuntimeError, match="non-finite"):
                    hp.clip_grad_norm_(shards.params, 1.0, order, error_if_nonfinite=True)


@on_ranks(2)
def test_a_rank_with_nothing_to_clip_takes_part():
    mesh = init_device_mesh("cpu", (2,))
    shards = Shards([(1, 4)], [(mesh, [Shard(0)])], "cpu")
    for order in ORDERS:
        check(shards, order)


@on_ranks(2)
def test_partial_gradients_are_summed_first():
    mesh = init_device_mesh("cpu", (2,))
    param = torch.nn.Parameter(DTensor.from_local(torch.zeros(4), mesh, [Replicate()]))
    param.grad = DTensor.from_local(torch.full((4,), dist.get_rank() + 1.0), mesh, [Partial()])
    assert hp.clip_grad_norm_(param, 3.0).item() == pytest.approx(6)
    torch.testing.assert_close(param.grad.full_tensor(), torch.full((4,), 1.5))
