"""Makes two of the device's kernels behave as torch-npu's do."""

import contextlib

import torch

aten = torch.ops.aten


def _next_kernel(op, keys, *args, **kwargs):
    return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)


def _fused_adamw(keys, weights, *args, **kwargs):
    if weights[0].device.type == "sim":
        kwargs.pop("grad_scale", None)
    return _next_kernel(aten._fused_adamw_.default, keys, weights, *args, **kwargs)


def _fused_adamw_with_tensor_lr(keys, weights, *args, **kwargs):
    if weights[0].device.type == "sim":
        raise NotImplementedError("Ascend's fused AdamW takes no tensor lr")
    return _next_kernel(aten._fused_adamw_.tensor_lr, keys, weights, *args, **kwargs)


def _foreach_norm(keys, tensors, *args, **kwargs):
    if tensors[0].device.type == "sim":
        tensors = [tensor.to(torch.float32, copy=True) for tensor in tensors]
    return _next_kernel(aten._foreach_norm.Scalar, keys, tensors, *args, **kwargs)


@contextlib.contextmanager
def ascend_kernels():
    """Fused AdamW ignores `grad_scale` and refuses a tensor `lr`; `_foreach_norm` copies all."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in [
            ("_fused_adamw_", _fused_adamw),
            ("_fused_adamw_.tensor_lr", _fused_adamw_with_tensor_lr),
            ("_foreach_norm.Scalar", _foreach_norm),
        ]:
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
        yield
