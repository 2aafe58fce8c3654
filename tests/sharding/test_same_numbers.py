"""Sharded training equals one process on the global batch, whatever the mesh and options."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import hyper_parallel as hp
from hyper_parallel.device import capabilities
from hyper_parallel.layout import buckets
from tests import simdevice
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS, accumulations
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, shard, squares, whole
from tests.support.record import no_races

FUSIONS = [{}, {"comm_fusion": False}, {"comm_fusion_zero_copy": False}]


def train_every_way(device, shape):
    mesh = mesh_of(device, shape)
    ways = itertools.product(OFFLOADS, range(4))
    for (offload, way), fusion in zip(ways, itertools.cycle(FUSIONS)):
        twins = Twins(lambda: Net(depth=2)).sharded(mesh, offload_policy=offload, **fusion)
        before = accumulations(twins.model)[way]
        with no_races(device):
            twins.train(micro_batches=2 if before else 1, before_micro_batch=before)


@on_ranks(1, devices=ALL_DEVICES)
def test_one_rank(device):
    train_every_way(device, (1,))


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
@on_ranks(2, devices=ALL_DEVICES)
def test_two_ranks(device, shape):
    train_every_way(device, shape)


@on_ranks(3, devices=ALL_DEVICES)
def test_three_ranks(device):
    train_every_way(device, (3,))


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4, devices=ALL_DEVICES)
def test_four_ranks(device, shape):
    train_every_way(device, shape)


@on_ranks(3, devices=ALL_DEVICES)
def test_large_parameters_travel_alone(device, monkeypatch):
    if device != "cpu" and "gloo" in dist.get_backend():
        pytest.skip("on a device, gloo sends a unit as one bucket")
    monkeypatch.setattr(buckets, "OWN_BUCKET_BYTES", 64)
    like_nccl = capabilities.Capabilities(coalesces=True, averages=True)
    monkeypatch.setitem(capabilities._TABLE, "simccl", like_nccl)
    for offload in OFFLOADS:
        twins = Twins().sharded(mesh_of(device), offload_policy=offload)
        (group,) = hp.get_hsdp_state(twins.model.blocks[0]).param_groups
        assert [bucket.in_place for bucket in group.layout.buckets] == [True, True, False]
        with no_races(device):
            twins.train()


@on_ranks(3, devices=ALL_DEVICES)
def test_any_dimension_can_be_sharded(device):
    class Cube(nn.Module):
        def __init__(self):
            super().__init__()
            self.cube = nn.Parameter(torch.randn(DIM, 4, DIM) / 9)
            self.thin = nn.Parameter(torch.randn(DIM, 2, 1))
            self.body = mlp()

        def forward(self, x):
            return self.body(x) + x @ self.cube.sum(1) * self.thin.sum((1, 2))

    for dim, fusion in zip((1, -1, 1), FUSIONS, strict=True):
        twins = Twins(lambda: Net(Cube, 2)).sharded(
            mesh_of(device),
            shard_placement_fn=lambda param, dim=dim: Shard(dim) if param.ndim > 1 else None,
            **fusion,
        )
        assert twins.model.blocks[0].cube.placements == (Shard(dim % 3),)
        twins.train(steps=2)


@on_ranks(4, devices=ALL_DEVICES)
def test_resharding_policies(device):
    for policy in (True, False, 1, 2, 4):
        with no_races(device):
            Twins().sharded(mesh_of(device), reshard_after_forward=policy).train(steps=2)


@on_ranks(4, devices=ALL_DEVICES)
def test_replicas_start_equal_whatever_the_seed(device):
    for shape, offload, meta in itertools.product([(2, 2), (4,)], OFFLOADS, (False, True)):
        torch.manual_seed(dist.get_rank())
        with torch.device("meta" if meta else "cpu"):
            model = Net(depth=1)
        shard(
            model,
            mesh_of(device, shape),
            offload_policy=offload,
            replicate_params={model.head.bias},
        )
        if meta:
            model.to_empty(device="cpu" if offload is OFFLOADS[1] else device)
            for param in model.parameters():
                param.detach().to_local().copy_(torch.randn(param.to_local().shape))
        assert model.head.bias.placements == (Replicate(),) * len(shape)
        output = model(batch(0, 0, model)).detach()
        first = output.clone()
        dist.broadcast(first, 0)
        assert torch.equal(output, first) and output.isfinite().all()


@on_ranks(4, devices=ALL_DEVICES)
def test_replicated_and_ignored_parameters(device):
    for shape, offload in itertools.product([(2, 2), (4,)], OFFLOADS):
        twins = Twins()
        twins.both(lambda net: net.blocks[0][0].bias.requires_grad_(False))
        model = twins.model.to(device)
        ignored = model.blocks[0][0].bias
        replicated = {model.head.weight, model.blocks[1][2].bias}
        options = {"ignored_params": {ignored}, "replicate_params": replicated}
        twins.sharded(mesh_of(device, shape), offload_policy=offload, **options)
        assert model.blocks[0][0].bias is ignored
        assert model.head.weight.to_local().shape == (2, DIM)
        with no_races(device):
            twins.train(steps=2)


@on_ranks(2, devices=ALL_DEVICES)
def test_ignored_parameters_keep_their_own_gradients(device):
    twins = Twins()
    model = twins.model.to(device)
    twins.sharded(mesh_of(device), ignored_params={model.head.bias})
    twins.both(lambda net: squares(net, 0, dist.get_rank()).backward())
    twins.close("bias", model.head.bias.grad, twins.plain.head.bias.grad)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_list_of_modules_is_one_unit(device):
    twins, mesh = Twins(), mesh_of(device)
    first, middle, last = twins.model.blocks
    pair = [first, last]
    assert hp.fully_shard(pair, mesh) is pair
    assert hp.get_hsdp_state(first) is hp.get_hsdp_state(last)
    hp.fully_shard(middle[0], mesh)
    hp.fully_shard(middle, mesh)
    hp.fully_shard(twins.model, mesh)
    twins.train()


@on_ranks(2)
def test_units_need_no_sharded_root():
    twins, mesh = Twins(lambda: nn.Sequential(mlp(), mlp())), mesh_of("cpu")
    for block in twins.model:
        hp.fully_shard(block, mesh)
    twins.train()


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4, devices=ALL_DEVICES)
def test_bfloat16_equals_the_plain_model_run_in_bfloat16(device, shape):
    cast_on_device = hp.CPUOffloadPolicy(cast_on_device=True)
    unpinned = hp.CPUOffloadPolicy(pin_memory=False)
    policy = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for offload, way in zip([*OFFLOADS, cast_on_device, unpinned], (2, 1, 3, 2), strict=True):
        twins = Twins().sharded(mesh_of(device, shape), mp_policy=policy, offload_policy=offload)
        model, low = twins.model, Net().to(device, torch.bfloat16)
        before = accumulations(model)[way]
        for step in range(2):
            low.load_state_dict(twins.plain.state_dict())
            for micro in range(2):
                before(micro == 1)
                with no_races(device):
                    assert model(batch(step, 0, model)).dtype == torch.bfloat16
                    squares(model, micro, twins.rank).backward()
                for rank in range(4):
                    loss = low(batch(micro, rank, model).bfloat16()).float().square().mean()
                    grads = torch.autograd.grad(loss, list(low.parameters()))
                    for param, grad in zip(twins.plain.parameters(), grads, strict=True):
                        term = grad.cpu().float() / 4
                        param.grad = term if param.grad is None else param.grad + term
            twins.step()


@on_ranks(2, devices=ALL_DEVICES)
def test_divisor_and_scaling_factor(device):
    def gradient(shape, configure):
        model = Twins().sharded(mesh_of(device, shape)).model
        configure(model)
        squares(model, 0, dist.get_rank()).backward()
        return whole(model.head.weight.grad)

    for shape in (2,), (2, 1):
        mean = gradient(shape, lambda model: None)
        for ratio, configure in [
            (2, lambda m: m.set_reduce_op_type("sum")),
            (0.25, lambda m: m.set_gradient_scaling_factor(0.25)),
            (0.25, lambda m: (m.set_reduce_op_type("sum"), m.set_gradient_divide_factor(8))),
            (1, lambda m: (m.set_gradient_divide_factor(8), m.set_reduce_op_type("avg"))),
            (6, lambda m: (m.set_gradient_scaling_factor(3), m.set_reduce_op_type("sum"))),
        ]:
            torch.testing.assert_close(gradient(shape, configure), ratio * mean)


@on_ranks(4, devices=ALL_DEVICES)
def test_float16_mean_does_not_overflow(device):
    for shape in (4,), (2, 2), (4, 1):
        layer = nn.Linear(3, 5, bias=False)
        hp.fully_shard(layer, mesh_of(device, shape), mp_policy=hp.MixedPrecisionPolicy(torch.half))
        layer(torch.full((1, 3), 60000.0, device=device)).sum().backward()
        torch.testing.assert_close(
            whole(layer.weight.grad), torch.full((5, 3), 60000.0), rtol=2e-3, atol=0
        )


@on_ranks(3, devices=ALL_DEVICES)
def test_float16_sum_does_not_overflow_on_the_way(device):
    layer = nn.Linear(3, 5, bias=False)
    hp.fully_shard(layer, mesh_of(device), mp_policy=hp.MixedPrecisionPolicy(torch.half))
    layer.set_reduce_op_type("sum")
    value = (60000.0, 60000.0, -60000.0)[dist.get_rank()]
    layer(torch.full((1, 3), value, device=device)).sum().backward()
    torch.testing.assert_close(
        whole(layer.weight.grad), torch.full((5, 3), 60000.0), rtol=2e-3, atol=0
    )


@on_ranks(4, devices=("sim",))
def test_within_hccls_limits(monkeypatch):
    monkeypatch.setitem(capabilities._TABLE, "simccl", capabilities._TABLE["hccl"])

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()
            self.double_gain = nn.Parameter(torch.randn(DIM, dtype=torch.float64))
            self.phase = nn.Parameter(torch.randn(DIM, dtype=torch.complex64))
            self.mask = nn.Parameter(torch.arange(DIM) % 2 == 0, requires_grad=False)

        def forward(self, x):
            return self.body(x) * self.double_gain.float() * self.mask + self.phase.abs()

    for offload in OFFLOADS:
        twins = Twins(lambda: Net(Mixed, 1)).sharded(mesh_of("sim", (2, 2)), offload_policy=offload)
        with simdevice.hccl_limits():
            twins.backward()
        for name, got, want in twins.pairs():
            if want.grad is not None:
                part = want.grad.chunk(2)[dist.get_rank() % 2]
                twins.close(name, got.grad.to_local(), part)


@on_ranks(1)
def test_inputs_and_outputs_are_cast_as_the_policy_says():
    policy = hp.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float64)
    layer = hp.fully_shard(nn.Linear(DIM, 2), mp_policy=policy)
    assert layer(input=torch.ones(DIM)).dtype == torch.float64
    policy = hp.MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
    with pytest.raises(RuntimeError, match="same dtype"):
        hp.fully_shard(nn.Linear(DIM, 2), mp_policy=policy)(torch.ones(1, DIM))
