"""How the collective backends differ."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do. The defaults are an unknown one's: flat collectives, with SUM."""

    direct_exchange: bool = False
    """Sends and receives straight into place beat the backend's own collectives."""
    coalesces: bool = False
    """Several collectives can share one launch."""
    averages: bool = False
    """AVG divides before it sums, so it cannot overflow where the mean fits."""
    unreducible: frozenset[torch.dtype] = frozenset()
    """Real dtypes that the backend cannot sum."""

    @property
    def splits_units(self) -> bool:
        """Whether a large parameter can have its own bucket without costing a launch."""
        return self.direct_exchange or self.coalesces


_NCCL = Capabilities(coalesces=True, averages=True)
_TABLE = {
    "gloo": Capabilities(direct_exchange=True),
    **dict.fromkeys(("nccl", "nccl2", "nccl-lazy", "nccl-legacy"), _NCCL),
    "hccl": Capabilities(unreducible=frozenset({torch.float64})),
}


def capabilities_of(backend: str, device_type: str) -> Capabilities:
    if backend == "gloo" and device_type != "cpu":  # gloo cannot send or receive device tensors
        return Capabilities()
    return _TABLE.get(backend, Capabilities())
