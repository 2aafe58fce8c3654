"""Linear layers for a processor without bf16 arithmetic, on which torch takes far longer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Linear(torch.autograd.Function):
    """Takes, keeps and returns what `F.linear` does. Only the products are in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        wide_bias = None if bias is None else bias.float()
        return F.linear(x.float(), weight.float(), wide_bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2).float()
        return (
            (rows @ weight.float()).to(x.dtype).view_as(x),
            (rows.T @ x.flatten(0, -2).float()).to(weight.dtype),
            rows.sum(0).to(weight.dtype) if ctx.needs_input_grad[2] else None,
        )


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return _Linear.apply(x, layer.weight, layer.bias)


def multiply_in_fp32(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]
