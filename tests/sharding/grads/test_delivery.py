"""What the user finds in `grad` and `main_grad`, and what hooks and `GradScaler` see."""

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS
from tests.support.oracle import DIM, Twins, batch, mesh_of, sgd, squares, whole


@on_ranks(2, devices=ALL_DEVICES)
def test_a_kept_gradient_never_changes(device):
    for offload in OFFLOADS:
        twins = Twins().sharded(mesh_of(device), offload_policy=offload)
        twins.backward()
        kept = twins.both(lambda net: net.blocks[1][0].weight.grad)
        twins.step()
        twins.train(steps=2)
        twins.close("kept", *kept)
    with pytest.raises(RuntimeError, match=r"head\.weight.*register_post_accumulate_grad_hook"):
        torch.autograd.graph.register_multi_grad_hook([twins.model.head.weight], print)


@on_ranks(2, devices=ALL_DEVICES)
def test_grad_scaler_skips_on_all_ranks_together(device):
    for offload in OFFLOADS:
        twins = Twins()
        model = twins.model
        twins.sharded(mesh_of(device), offload_policy=offload, replicate_params={model.stem.weight})
        optimizer, scaler = sgd(model), torch.amp.GradScaler(device, init_scale=8)
        scaler.scale(squares(model, 0, twins.rank)).backward()
        if twins.rank == 1:
            model.head.weight.grad.to_local().fill_(float("inf"))
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
        twins.check_weights()

        optimizer.zero_grad()
        scaler.scale(squares(model, 0, twins.rank)).backward()
        scaler.step(optimizer)
        (sum(squares(twins.plain, 0, rank) for rank in range(2)) / 2).backward()
        sgd(twins.plain).step()
        twins.check_weights()


@on_ranks(2, devices=ALL_DEVICES)
def test_main_grad(device):
    policy = hp.MixedPrecisionPolicy(torch.bfloat16, apply_grad_on_fp32_main_grad=True)
    for dtype in torch.float32, torch.bfloat16:
        for offload in OFFLOADS:
            layer = nn.Linear(DIM, 3, bias=False, dtype=dtype)
            hp.fully_shard(layer, mesh_of(device), mp_policy=policy, offload_policy=offload)
            optimizer = sgd(layer)
            for value in 256.0, 0.5, 0.25:  # bfloat16 would round the sum to 256
                layer(torch.full((1, DIM), value, device=device)).sum().backward()
            assert layer.weight.main_grad is layer.weight.grad
            assert torch.equal(whole(layer.weight.main_grad), torch.full((3, DIM), 256.75))
            if dtype == torch.bfloat16:
                with pytest.raises(RuntimeError, match="main_grad, which SGD does not know"):
                    optimizer.step()
            optimizer.zero_grad()
            assert layer.weight.main_grad is None


@on_ranks(2, devices=ALL_DEVICES)
def test_hooks_on_parameters_see_reduced_gradients(device):
    twins, seen = Twins(), []
    twins.both(lambda net: net.stem.bias.register_hook(lambda grad: 3 * grad))
    twins.sharded(mesh_of(device))
    twins.model.head.bias.register_post_accumulate_grad_hook(lambda p: seen.append(whole(p.grad)))
    twins.backward()
    twins.check_gradients()
    twins.close("head.bias", *seen, twins.plain.head.bias.grad)


@on_ranks(2)
def test_float16_headroom_leaves_flowing_gradients_alone():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(4 * DIM))

        def forward(self, x):
            return x * 1 + self.table.view(4, DIM)

    twins = Twins(lambda: nn.Sequential(*(Positions() for _ in range(3))).half(), tolerance=0.02)
    for module in *twins.model, twins.model:
        hp.fully_shard(module, mesh_of("cpu"), comm_fusion=False)
    twins.backward(lambda n, s, r: n(batch(s, r, n).half()).float().square().sum())
    twins.check_gradients()
