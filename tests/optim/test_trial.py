"""No optimizer is taken on trust because it cannot step tiny tensors."""

import pytest
import torch
from torch import nn

import hyper_parallel as hp


class Blockwise(torch.optim.Optimizer):
    def __init__(self, params, width, normalises):
        super().__init__(params, {"lr": 0.1, "width": width, "normalises": normalises})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            assert all(param.shape[-1] % group["width"] == 0 for param in params)
            norm = sum(p.grad.square().sum() for p in params).sqrt() if group["normalises"] else 1
            for param in params:
                param.sub_(param.grad / norm, alpha=group["lr"])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda params, **options: hp.optim.WholeTensorOptimizer(params, Blockwise, **options),
        lambda params, **options: hp.swap_optimizer(Blockwise(params, **options)),
    ],
)
def test_it_is_tried_on_larger_ones(wrap):
    params = [nn.Parameter(torch.ones(2, 384)) for _ in range(2)]
    for width in 128, 384:
        with pytest.raises(ValueError, match=r"came to differ|depends on the others"):
            wrap(params, width=width, normalises=True)
    with pytest.raises(ValueError, match="cannot be tried"):
        wrap(params, width=5, normalises=False)
    params[0].grad = torch.full((2, 384), 10.0)
    wrap(params, width=384, normalises=False).step()
    assert params[0].abs().max() < 1e-6 and params[1].eq(1).all()
