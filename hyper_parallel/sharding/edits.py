"""In-place changes to a gathered parameter, which freeing it would otherwise lose."""

import torch

from hyper_parallel.comm.groups import gather_objects
from hyper_parallel.sharding.param import HSDPParamV2
from hyper_parallel.torch_internals.dtensor import local_or_self


@torch.no_grad()
def write_back(param: HSDPParamV2) -> None:
    """Carry the change over to the shard. Collective: every rank must have made the same one."""
    assert param.leaf is not None
    whole = local_or_self(param.leaf).detach()
    as_bytes = whole.reshape(-1).view(torch.uint8)
    fingerprint = (as_bytes.sum().item(), repr(whole.sum().item()))
    param.parallel.order.announce(f"changes {param.name} in place")
    if len(set(gather_objects(fingerprint, param.parallel.groups))) > 1:
        raise RuntimeError(
            f"{param.name} was changed in place while it was gathered, and differently on "
            "different ranks, as nn.Embedding's max_norm does. Make the change on the sharded "
            "parameter between steps, or keep the tensor as a buffer."
        )
    part, local = param.own_part(whole).to(param.local.device), param.local
    # Elements that were left alone keep the precision that the gathered form lacks.
    local.copy_(torch.where(part == local.to(part.dtype), local, part.to(local.dtype)))
