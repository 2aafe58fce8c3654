"""torch's multi-tensor kernels, with the same results and memory on every type of device."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hyper_parallel.torch_internals import optim

_LIKE_ASCEND = frozenset({"npu"})
"""Devices whose fused AdamW ignores `grad_scale` and refuses a tensor `lr`, and whose multi-tensor
norm first makes an fp32 copy of every input."""

_NORM_CHUNK = 1 << 23
"""The most elements that such a device is given in one norm, which bounds its copy at 32 MiB."""


def foreach_norm(tensors: list[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    """Each tensor's norm of a nonzero `order`, computed in `dtype`. They are on one device."""
    if tensors[0].device.type in _LIKE_ASCEND:
        return [_norm_in_chunks(tensor, order, dtype) for tensor in tensors]
    return list(optim.foreach_norm(tensors, order, dtype=dtype))


def _norm_in_chunks(tensor: Tensor, order: float, dtype: torch.dtype) -> Tensor:
    if tensor.numel() <= _NORM_CHUNK:
        return vector_norm(tensor, order, dtype=dtype)
    halves = tensor.chunk(2, tensor.shape.index(max(tensor.shape)))
    return vector_norm(torch.stack([_norm_in_chunks(half, order, dtype) for half in halves]), order)


def fused_adamw_(
    weights: list[Tensor],
    grads: list[Tensor],
    *state: list[Tensor],
    lr: float | Tensor,
    grad_scale: Tensor | None,
    **settings: Any,
) -> None:
    """Run torch's fused AdamW, which first divides `grads` in place by any `grad_scale`.

    `lr` and `grad_scale` may be on any device. The other arguments are the kernel's.
    """
    device = weights[0].device
    if isinstance(lr, Tensor) and (lr.device != device or device.type in ("cpu", *_LIKE_ASCEND)):
        lr = float(lr)
    if grad_scale is not None:
        grad_scale = grad_scale.to(device)
        if device.type in _LIKE_ASCEND:
            for grad in grads:
                grad.div_(grad_scale)
            grad_scale = None
    optim.fused_adamw_(weights, grads, *state, lr=lr, grad_scale=grad_scale, **settings)
