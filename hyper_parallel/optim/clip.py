"""Gradient clipping by the norm of the whole, unsharded gradient."""

import warnings
from collections.abc import Iterable
from types import GeneratorType

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh

from hyper_parallel.device.discovery import HOST
from hyper_parallel.diagnostics import OUTSIDE_UNITS, traced
from hyper_parallel.optim.gradients import FlatGradients
from hyper_parallel.optim.norm import total_norm


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    pp_mesh: DeviceMesh | None = None,
) -> Tensor:
    """Scale the gradients in place so that their total norm is at most `max_norm`.

    All ranks of the parameters' meshes must call this.

    Args:
        parameters: A tensor or several, sharded or not.
        max_norm: The most that the norm of all the unsharded gradients together may be.
        norm_type: The order of the norm, which may be `inf`.
        error_if_nonfinite: Whether to raise if the norm is NaN or infinite.
        foreach: Has no effect. It is here because torch's function has it.
        pp_mesh: The mesh of the pipeline's stages, for the norm of the whole model. Each rank
            gives the parameters of its own stages, and all ranks of this mesh must call too.

    Returns:
        The norm before clipping: a plain tensor, equal on all ranks, in fp32 or wider. It is on the
        host if all the gradients are.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if pp_mesh is not None and not isinstance(pp_mesh, DeviceMesh):
        raise TypeError(f"pp_mesh must be a DeviceMesh, such as mesh['pp'], not {pp_mesh!r}.")
    if not params and pp_mesh is None:
        if isinstance(parameters, GeneratorType):
            warnings.warn("`parameters` is an empty generator: nothing is clipped.", stacklevel=3)
        return torch.tensor(0.0, device=HOST)
    with traced("clip", OUTSIDE_UNITS):
        limit, order = float(max_norm), float(norm_type)
        grads = FlatGradients(params, spares_offloaded=order != 0)
        total = total_norm(grads, order, pp_mesh)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                f"The gradients' total norm of order {order} is non-finite ({total.item()}), so "
                "they were not clipped. Pass error_if_nonfinite=False to scale them by it anyway."
            )
        grads.scale_((limit / (total + 1e-6)).clamp_(max=1.0))
        return total
