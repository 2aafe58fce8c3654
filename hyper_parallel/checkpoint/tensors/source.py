"""Gets each rank its own parts of a state dict that it has, or that one rank has for all."""

import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.ranks import RankSet, this_rank
from hyper_parallel.comm.regions import check_is_own, check_layout, region_of, sharded_like
from hyper_parallel.comm.whole.scatter import broadcast_object, scatter
from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.nesting import Path, dotted, map_leaves
from hyper_parallel.torch_internals.dtensor import local_or_self, local_tensor


@dataclass(frozen=True)
class Remote:
    """Stands for a whole tensor that the source has."""

    number: int
    shape: torch.Size
    dtype: torch.dtype


Saved = torch.Tensor | Remote


class StateSource:
    """Every rank of `rank_set` makes one, asks for its parts of `state`, and calls `complete`.

    With a `source_rank`, only that global rank's state counts, and `state` has a `Remote` for
    each of its tensors but the scalars. Without one, each rank reads its own.
    """

    def __init__(self, state: Any, source_rank: int | None, rank_set: RankSet) -> None:
        self.rank_set = rank_set
        self._source_rank = source_rank
        self._wholes: dict[int, torch.Tensor] = {}
        self._targets: list[tuple[int, torch.Tensor]] = []
        self.state = state
        if source_rank is not None:
            outline = b""
            with rank_set.raising_together():
                if this_rank() == source_rank:
                    outline = pickle.dumps(map_leaves(self._outline, state))
            self.state = pickle.loads(broadcast_object(outline, source_rank, rank_set))

    def _outline(self, path: Path, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if isinstance(value, DTensor) or value.is_meta:
            kind = "a DTensor" if isinstance(value, DTensor) else "on the meta device"
            raise ValueError(f"{dotted(path)} is {kind}, but the source must have whole tensors.")
        if value.ndim == 0 or value.layout != torch.strided:
            return value.detach().to(HOST, copy=True)
        number = len(self._wholes)
        self._wholes[number] = value
        return Remote(number, value.shape, value.dtype)

    def part(
        self, name: str, value: Saved, like: torch.Tensor | None, device: torch.device | None
    ) -> torch.Tensor:
        """This rank's part of `value`, sharded as `like` is, or whole if that is not a DTensor.

        The result is new and on `device`; with None for that, it may be a view of `value`. It has
        its values once `complete` returns.
        """
        like = like if isinstance(like, DTensor) else torch.empty(value.shape, device="meta")
        check_layout(name, like)
        region = region_of(like)
        if isinstance(value, Remote):
            local = torch.empty(region.sizes, dtype=value.dtype, device=device or HOST)
            self._targets.append((value.number, sharded_like(like, local)))
            return sharded_like(like, local)
        if local_or_self(value).is_meta:
            raise ValueError(f"The saved value of {name} is on the meta device.")
        if not isinstance(value, DTensor):
            local = region.of(value.detach()) if isinstance(like, DTensor) else value.detach()
        else:
            check_is_own(f"The saved value of {name}", value, like)
            check_layout(name, value)
            local = local_tensor(value).detach()
            if region_of(value) != region:
                if local.shape != value.shape:
                    raise ValueError(
                        f"The saved value of {name} is sharded in another way: "
                        f"{value.placements} on a mesh of shape {tuple(value.device_mesh.shape)}. "
                        "Load a full state dict, or let `dcp.load` reshard into this model's own."
                    )
                local = region.of(local)
        if device is not None:
            local = local.to(device, copy=True).contiguous()
        return sharded_like(like, local)

    def complete(self) -> None:
        if self._source_rank is not None:
            scatter(self._wholes, self._targets, self._source_rank, self.rank_set)
