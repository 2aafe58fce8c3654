"""Puts our sharding behind FSDP2's names.

`hyper-parallel run` imports this as Python starts, so it must not import torch: a script may set
variables that torch reads once.
"""

import functools
import gc
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hyper_parallel.integrations.import_hook import when_imported
from hyper_parallel.integrations.patching import patch
from hyper_parallel.integrations.ray_workers import (
    CLIENT_MODULE,
    RAY_MODULE,
    adapt_ray,
    adapt_ray_client,
)
from hyper_parallel.sizes import parse_budget
from hyper_parallel.torch_internals.diverting import (
    FSDP2_MODULE,
    divert,
    divert_state_lookup,
    sharded_by_fsdp2,
)

REPLACED = ("fully_shard", "register_fsdp_forward_method", "share_comm_ctx")
MEMORY = "HYPER_PARALLEL_MEMORY"
"""The variable that carries the job's memory budget, also to the processes that it starts."""
_ACCELERATE_STATE = "accelerate.state"
_is_on = False


def replace_fsdp2(memory: int | str | None = None) -> None:
    """From now on, whoever calls torch's `fully_shard` in this process gets ours.

    That holds under every import path, for code that imported it earlier too, and likewise for
    `register_fsdp_forward_method` and `share_comm_ctx`. Call it on every rank, before anything is
    sharded and before an `Accelerator` is made. A second call can only give a budget. Called
    before `ray.init`, it holds in that job's workers too.

    Args:
        memory: A budget, as for `set_memory_budget`, that all models sharded from now on share.

    Raises:
        RuntimeError: If FSDP2 has already sharded a model that is still alive, or a wrapper hides
            one of its functions.
    """
    if (size := parse_budget(memory)) is not None:
        os.environ[MEMORY] = f"{size}B" if isinstance(size, int) else size
    if _is_on:
        return
    if sharded_by_fsdp2():
        gc.collect()  # FSDP2's state and its modules refer to each other
    if theirs := sharded_by_fsdp2():
        raise RuntimeError(
            f"FSDP2 has already sharded a {theirs[-1].removeprefix('FSDP')}, and one job must not "
            "run half on each. Call replace_fsdp2() before anything is sharded."
        )
    switch_on()


def job_memory() -> int | str | None:
    """The budget that `replace_fsdp2` or `run` was given, if any."""
    return parse_budget(os.environ.get(MEMORY) or None)


def switch_on() -> None:
    global _is_on
    when_imported([FSDP2_MODULE], _divert)
    _is_on = True
    when_imported([_ACCELERATE_STATE], adapt_accelerate)
    when_imported([RAY_MODULE], functools.partial(adapt_ray, replace_fsdp2, job_memory))
    when_imported([CLIENT_MODULE], functools.partial(adapt_ray_client, replace_fsdp2, MEMORY))


def _divert(module: ModuleType) -> None:
    for name, function in {name: _under_wrappers(module, name) for name in REPLACED}.items():
        divert(function, functools.partial(_call_ours, name))
    divert_state_lookup()


def _under_wrappers(module: ModuleType, name: str) -> Any:
    """torch's own function. Diverting someone's wrapper would skip it, and leave FSDP2 in use."""

    def is_torchs(function: Any) -> bool:
        return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.")

    if not is_torchs(function := inspect.unwrap(getattr(module, name), stop=is_torchs)):
        raise RuntimeError(
            f"torch's {name} is hidden behind {function!r}. Call replace_fsdp2() before that "
            "wrapper is installed, or launch with `hyper-parallel run`."
        )
    return function


def _call_ours(name: str, /, *args: Any, **kwargs: Any) -> Any:
    # Looked up only now: our sharding cannot be imported while FSDP2 is still being imported.
    ours = sys.modules["hyper_parallel"]
    result = getattr(ours, name)(*args, **kwargs)
    if name == "fully_shard":
        modules = result if isinstance(result, list | tuple) else [result]
        for state in filter(None, map(ours.get_hsdp_state, modules)):
            state.unit.settings.replaces_fsdp2 = True
    return result


def adapt_accelerate(module: ModuleType) -> None:
    patch(module, "AcceleratorState.__init__", _honour_plugin, None)


def _honour_plugin(original: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    """accelerate drops an FSDP configuration on the CPU, and would train under DDP in silence."""
    original(state, *args, **kwargs)
    if (plugin := kwargs.get("fsdp_plugin")) is None:
        return
    if plugin.fsdp_version != 2:
        warnings.warn(
            "accelerate is set to use FSDP1, which hyper_parallel does not replace. Set "
            "fsdp_version to 2.",
            stacklevel=1,
        )
    elif state.distributed_type.name == "MULTI_CPU":
        state.distributed_type, state.fsdp_plugin = type(state.distributed_type).FSDP, plugin
        sys.modules[_ACCELERATE_STATE].PartialState().distributed_type = state.distributed_type
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)
