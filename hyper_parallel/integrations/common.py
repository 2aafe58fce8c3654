"""What the adapters share: telling a sharded model, and waiting for all of its ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from hyper_parallel.comm.ranks import NeverArrivedError, RankSet
from hyper_parallel.sharding import param_of

ROLL_CALL_SECONDS = 300.0


def any_sharded(params: Iterable[torch.Tensor]) -> bool:
    return any(param_of(param) is not None for param in params)


def is_sharded(model: object) -> bool:
    return isinstance(model, nn.Module) and any_sharded(model.parameters())


def on_sharded(self: object, /, *args: Any, **kwargs: Any) -> bool:
    """Whether a method is being called on a sharded model."""
    return is_sharded(self)


def among_arguments(test: Callable[[Any], bool]) -> Callable[..., bool]:
    """Whether a call has an argument, or an item of a list among them, that passes `test`."""

    def passes(*args: Any, **kwargs: Any) -> bool:
        values = (*args, *kwargs.values())
        return any(test(x) for v in values for x in (v if isinstance(v, list | tuple) else [v]))

    return passes


def params_of(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def rank_set_of(model: nn.Module) -> RankSet:
    params = filter(None, map(param_of, model.parameters()))
    return RankSet.holding(param.sharded_param for param in params)


def roll_call(model: nn.Module, method: str) -> RankSet:
    """Wait for the model's other ranks, outside any collective, and raise if they do not come.

    Under DDP it is usual to save on rank 0 alone. Here, that rank's gather would pair with
    whichever collective the others reach next.
    """
    rank_set = rank_set_of(model)
    try:
        rank_set.roll_call(f"calls {method}", ROLL_CALL_SECONDS)
    except NeverArrivedError as error:
        raise RuntimeError(
            f"Rank {rank_set.rank} called {method} on a sharded model, but not all the other "
            f"ranks did within {ROLL_CALL_SECONDS:g} s. Each holds a part of the weights, so call "
            "it on every rank; only the first one writes."
        ) from error
    return rank_set
