"""In-place changes to a gathered parameter, which freeing it would otherwise lose."""

from collections.abc import Sequence

import torch

from hyper_parallel.comm.groups import gather_objects
from hyper_parallel.sharding.param import HSDPParamV2
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import version_of


class Edits:
    """Watches a group's gathered parameters, from the moment that they arrive."""

    def __init__(self, params: Sequence[HSDPParamV2], leaves: Sequence[torch.Tensor]) -> None:
        self._params, self._leaves = params, leaves
        self._versions = list(map(version_of, leaves))
        self._aliases: list[tuple[HSDPParamV2, torch.Tensor]] = []

    def watch_alias(self, param: HSDPParamV2, alias: torch.Tensor) -> None:
        """`.data` has a version counter of its own, which starts at 0."""
        if not alias.is_inference():
            self._aliases.append((param, alias))

    def write_back(self, *, together: bool) -> bool:
        """Carry changes over to the shards, and say whether there were any.

        With `together` it is collective, and checks that all ranks made the same changes.
        """
        now = list(map(version_of, self._leaves))
        if now == self._versions and not self._aliases:
            return False
        through_data = {param for param, alias in self._aliases if version_of(alias)}
        versions = zip(self._params, self._versions, now, strict=True)
        edited = [param for param, was, is_ in versions if was != is_ or param in through_data]
        if together:
            self._versions, self._aliases = now, []
        for param in edited:
            assert param.leaf is not None
            whole = local_or_self(param.leaf).detach()
            if together:
                _check_all_agree(param, whole)
            part, local = param.own_part(whole).to(param.local.device), param.local
            # Elements that were left alone keep the precision that the gathered form lacks.
            local.copy_(torch.where(part == local.to(part.dtype), local, part.to(local.dtype)))
        return bool(edited)


def _check_all_agree(param: HSDPParamV2, whole: torch.Tensor) -> None:
    fingerprint = (whole.reshape(-1).view(torch.uint8).sum().item(), repr(whole.sum().item()))
    param.parallel.order.announce(f"changes {param.name} in place")
    if len(set(gather_objects(fingerprint, param.parallel.groups))) > 1:
        raise RuntimeError(
            f"{param.name} was changed in place while it was gathered, and differently on "
            "different ranks, as nn.Embedding's max_norm does. Make the change on the sharded "
            "parameter between steps, or keep the tensor as a buffer."
        )
