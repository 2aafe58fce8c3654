"""Takes over FSDP2's functions. Importing this does not import torch."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

FSDP2_MODULE = "torch.distributed.fsdp._fully_shard._fully_shard"
"""Where they are defined. Every other import path leads to the same objects."""


def divert(function: Any, target: Callable[..., Any]) -> None:
    """Make `function` itself call `target`.

    Rebinding names would miss the references in closures, partials and default arguments. So the
    object stays, and gets new code. That code must have as many free variables as the old, and
    sees the old globals, so `target` comes in as a default argument.
    """
    cells = [f"cell{index}" for index in range(len(function.__closure__ or ()))]
    source = (
        f"lambda {', '.join(cells)}: lambda *args, _target, **kwargs: "
        f"_target(*args, **kwargs) if _target else [{', '.join(cells)}]"
    )
    forwarder = eval(compile(source, "<diverted by hyper_parallel>", "eval"))(*cells)
    function.__signature__ = inspect.signature(function)
    function.__code__ = forwarder.__code__.replace(co_name=function.__name__)
    function.__defaults__, function.__kwdefaults__ = None, {"_target": target}


def divert_state_lookup() -> None:
    """Let FSDP2's private `_get_module_fsdp_state`, which verl calls, find our modules' too."""
    from torch.distributed._composable_state import _get_module_state
    from torch.distributed.fsdp._fully_shard import _fsdp_state

    def look_up(module: Any) -> Any:
        if isinstance(state := _get_module_state(module), _fsdp_state.FSDPState):
            return state
        is_sharded = isinstance(module, sys.modules[FSDP2_MODULE].FSDPModule)
        return module._get_fsdp_state() if is_sharded else None

    divert(_fsdp_state._get_module_fsdp_state, look_up)


def sharded_by_fsdp2() -> list[str]:
    """The class names of the living modules that torch's own `fully_shard` has sharded."""
    if FSDP2_MODULE not in sys.modules:
        return []
    from torch.distributed._composable.contract import _get_registry
    from torch.distributed._composable_state import _module_state_mapping

    theirs = (m for m in list(_module_state_mapping) if "fully_shard" in (_get_registry(m) or ()))
    return [type(module).__name__ for module in theirs]
