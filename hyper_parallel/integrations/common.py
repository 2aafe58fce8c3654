"""What the adapters share: telling which models are theirs, and waiting for all ranks of one.

Note [Standing aside]: a model that was sharded through `replace_fsdp2` belongs to a job that knows
how to handle FSDP2, so it meets no patch. `needs_adapting` is the one check. The exceptions are
where the library fails on FSDP2 too: resuming from certain checkpoints, and `generate` on ranks
that take different paths.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hyper_parallel.comm.ranks import NeverArrivedError, RankSet
from hyper_parallel.integrations.patching import check_patches
from hyper_parallel.sharding import param_of, root_of, states_owning

ROLL_CALL_SECONDS = 300.0


def is_sharded(model: object) -> bool:
    return isinstance(model, nn.Module) and any(map(param_of, model.parameters()))


def needs_adapting(value: Any) -> bool:
    """Whether a model, optimizer or parameter was sharded by a direct call of our `fully_shard`.

    The call that made the root decides. See Note [Standing aside].
    """
    params: Iterable[torch.Tensor] = [value] if isinstance(value, torch.Tensor) else []
    if isinstance(value, nn.Module):
        params = value.parameters()
    elif hasattr(value, "param_groups"):
        params = params_of(value)
    owners = (
        state for param in filter(None, map(param_of, params)) for state in states_owning(param)
    )
    state = next(owners, None)
    return state is not None and not root_of(state.unit).settings.replaces_fsdp2


def any_needs_adapting(*args: Any, **kwargs: Any) -> bool:
    """Whether one of a call's arguments does, or an item of a list among them."""
    lists = (v if isinstance(v, list | tuple) else [v] for v in (*args, *kwargs.values()))
    return any(needs_adapting(item) for items in lists for item in items)


def check_before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Without its patch, `save_pretrained` would write a sharded module's state dict as it is."""
    if needs_adapting(module):
        check_patches(module)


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
