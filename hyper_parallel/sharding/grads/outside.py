"""A whole gradient that arises outside a unit. See Note [Reading outside a unit]."""

import torch
import torch.distributed as dist

from hyper_parallel.sharding.grads.hooks import OwnGradients, needs_own_gradient
from hyper_parallel.sharding.params.origin import share_memory
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals.autograd import backward_id


def averaged(grad: torch.Tensor, param: HSDPParamV2, factor: float) -> torch.Tensor:
    """The sum of the ranks' `grad` times `factor`, in at least fp32. Collective."""
    mesh_info = param.mesh_info
    mesh_info.order.announce(
        f"averages a gradient of {param.name} from outside its unit\0{grad.shape}"
    )
    wide = torch.promote_types(torch.promote_types(grad.dtype, param.dtype), torch.float32)
    total = (grad.detach().to_dense().to(mesh_info.device, wide) * factor).contiguous()
    for process_group in mesh_info.ranks.groups:
        if process_group.size() > 1:
            dist.all_reduce(total, group=process_group)
    return total


class OwnReads:
    """This rank's whole gradients from outside a unit. See Note [Hooks on some ranks].

    Autograd adds up all that reaches a shard. So the whole is known only if that sum is just what
    the reads of the whole have sent, with nothing from a penalty that was computed on the shards.
    """

    def __init__(self) -> None:
        self._sent: dict[HSDPParamV2, tuple[int, torch.Tensor, torch.Tensor]] = {}
        self.wholes: OwnGradients = {}
        """Since the last delivery."""

    def note_sent(self, param: HSDPParamV2, whole: torch.Tensor, part: torch.Tensor) -> None:
        """Note this rank's gradient from one read, and the `part` of its mean that goes on."""
        if not needs_own_gradient(param):
            return
        whole = whole.detach().to_dense().to(param.mesh_info.device, param.dtypes.grad, copy=True)
        if (earlier := self._sent.get(param)) and earlier[0] == backward_id():
            whole, part = earlier[1] + whole, earlier[2] + part
        self._sent[param] = backward_id(), whole, part

    def note_arrived(self, param: HSDPParamV2, part: torch.Tensor) -> None:
        """Note all that the running backward has for the shard."""
        sent = self._sent.pop(param, None)
        if not needs_own_gradient(param):
            return
        earlier = self.wholes.get(param, 0)
        is_known = sent and sent[0] == backward_id() and _is_same(sent[2], part)
        self.wholes[param] = (
            sent[1] + earlier if sent and is_known and earlier is not None else None
        )

    def take(self) -> OwnGradients:
        taken, self.wholes = self.wholes, {}
        return taken


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not first.numel():  # which has no values to tell by
        return share_memory(first, second)
    return torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)
