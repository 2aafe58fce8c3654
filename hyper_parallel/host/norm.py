"""An accurate norm of long tensors on the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hyper_parallel.torch_internals.optim import foreach_norm

# The CPU's norm kernels add into a few fp32 accumulators, on one thread: over 1e8 elements they are
# off by 1%. So long runs are taken in rows. The 2-norm has more accumulators than the others.
_ROW = 1 << 12
_LONGEST_FOR_2_NORM = 1 << 17
_ROWS_AT_ONCE = 1 << 11  # bounds the fp32 copy that the CPU makes of 16-bit input


def host_norm(tensors: Sequence[Tensor], order: float, dtype: torch.dtype) -> Tensor:
    """The fp64 norm of all the elements of `tensors`, whose parts are taken in `dtype`."""
    longest = _LONGEST_FOR_2_NORM if order == 2 else _ROW
    short, norms = [], []
    for tensor in tensors:
        if tensor.numel() <= longest:
            short.append(tensor)
            continue
        elements, body = tensor.reshape(-1), tensor.numel() // _ROW * _ROW
        for rows in elements[:body].view(-1, _ROW).split(_ROWS_AT_ONCE):
            norms.append(vector_norm(rows, order, dim=1, dtype=dtype))
        if body < len(elements):
            short.append(elements[body:])
    if short:
        norms.append(torch.stack(foreach_norm(short, order, dtype=dtype)))
    return vector_norm(torch.cat(norms), order, dtype=torch.float64)
