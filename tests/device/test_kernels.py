"""AdamW and clipping on the simulated device, with Ascend's kernels."""

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from hyper_parallel.device import kernels
from tests import simdevice
from tests.ranks import on_ranks


def scaled_steps(make, device, lr):
    """With a large eps, the update depends on the scale."""
    weight = nn.Parameter(torch.arange(5.0, device=device))
    optimizer = make([weight], lr, eps=1, fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=64)
    for _ in range(2):
        scaler.scale(weight.square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weight.detach().cpu()


@on_ranks(1, devices=("sim",))
def test_adamw_and_clipping_allow_for_ascend(device, monkeypatch):
    monkeypatch.setattr(kernels, "_LIKE_ASCEND", {device})
    monkeypatch.setattr(kernels, "_NORM_CHUNK", 1 << 10)
    with simdevice.hccl_limits():
        expected, lr = scaled_steps(torch.optim.AdamW, "cpu", 0.1), torch.tensor(0.1, device=device)
        torch.testing.assert_close(scaled_steps(hp.optim.AdamW, device, lr), expected)
        assert not torch.allclose(scaled_steps(torch.optim.AdamW, device, 0.1), expected)
        with pytest.raises(NotImplementedError, match="tensor lr"):
            scaled_steps(torch.optim.AdamW, device, lr)

        for order in 2, 1, torch.inf:
            grads = [torch.randn(shape).bfloat16() for shape in [(301, 211), (3,), (40000,)]]
            params = [nn.Parameter(grad.to(device)) for grad in grads]
            for param in params:
                param.grad = param.detach().clone()
            torch.sim.reset_peak_memory_stats()
            norm = hp.clip_grad_norm_(params, 1.0, order)
            assert torch.sim.max_memory_allocated() - torch.sim.memory_allocated() < 1 << 14
            torch._foreach_norm([param.grad for param in params])
            assert torch.sim.max_memory_allocated() - torch.sim.memory_allocated() > 1 << 18
            whole = torch.cat([grad.double().flatten() for grad in grads])
            assert norm.item() == pytest.approx(whole.norm(order).item(), rel=1e-5)
