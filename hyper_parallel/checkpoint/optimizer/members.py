"""An optimizer's parameters, each with its names in the model and its place in the optimizer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from hyper_parallel.checkpoint.model.names import check_is_optimizer


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter in an optimizer."""

    param: torch.Tensor
    names: Sequence[str]
    """Empty if the model does not have it."""
    group: int
    index: int
    """Its key in `optimizer.state_dict()`."""

    def __str__(self) -> str:
        return repr(self.names[0]) if self.names else f"the optimizer's parameter {self.index}"

    @property
    def name(self) -> str:
        if not self.names:
            raise ValueError(
                f"Parameter {self.index} of the optimizer, of shape {tuple(self.param.shape)}, is "
                "not in the model, so it has no name. Build the optimizer after `fully_shard`, "
                "and pass a module that holds all of its parameters."
            )
        return self.names[0]


def members_of(
    optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, Sequence[str]]
) -> Iterator[Member]:
    """In the optimizer's order. A parameter that is listed twice has one index, as in torch."""
    check_is_optimizer(optimizer)
    indices: dict[torch.Tensor, int] = {}
    listed = ((g, p) for g, group in enumerate(optimizer.param_groups) for p in group["params"])
    for position, (group, param) in enumerate(listed):
        yield Member(param, names.get(param, ()), group, indices.setdefault(param, position))
