"""The methods of `nn.Module` that must act otherwise on a sharded one."""

import contextlib
import copy
from collections.abc import Callable
from itertools import islice
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import foreign_error, is_foreign, is_unpickled
from hyper_parallel.sharding.group.host_memory import place_on_host
from hyper_parallel.sharding.interop.optimizers import before_zero_grad
from hyper_parallel.sharding.params.origin import note_in_state_dict
from hyper_parallel.sharding.params.param import param_of
from hyper_parallel.sharding.runtime.unit import Unit
from hyper_parallel.sharding.unit.blank_buffers import converting_buffers, mark_blank
from hyper_parallel.sharding.unit.state import get_hsdp_state
from hyper_parallel.sharding.unit.tree import (
    shards_on_this_rank,
    state_of_module,
    states_in,
)
from hyper_parallel.torch_internals.tensors import no_torch_function

CONVERTS_IN_HOOK = "_hsdp_converts_in_hook"
"""The attribute that marks a module which has the hook `_convert_inputs`."""
_PATIENCE_SECONDS = 3.0
"""How long a rank that loads shards from a file waits to hear whether the others can."""


def _plain(module: "ModuleOverrides") -> Any:
    """The user's class, past torch's `FSDPModule`, whose methods reach into FSDP2."""
    return super(fsdp.FSDPModule, module)


@torch.compiler.disable
def _convert_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook that casts and moves the inputs, after those that were put before it."""
    calls = state_of_module(module).scheduler.passes.calls
    if calls and calls[-1].converts_in_hook and calls[-1].conversion is not None:
        return calls[-1].conversion.in_hook(args, kwargs)
    return None


class ModuleOverrides(fsdp.FSDPModule):
    """A part of `HSDPModule`."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        state = state_of_module(self)
        for group in state.param_groups:
            group.refuse_if_away()
        state.detach_from_shards()
        for param in state.hsdp_params:
            param.note_attributes(param.sharded_param)
        on_meta = [param for param in state.hsdp_params if param.local.is_meta]
        try:
            with converting_buffers(state.members.modules):
                return _plain(self)._apply(fn, *(() if recurse else (recurse,)))
        finally:
            state.resync(keep_ties=True)
            mark_blank(on_meta)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Any:
        """As for any module. Where only some units are offloaded, each shard goes to its own place.

        Args:
            device: Where everything else goes.
            recurse: Whether it applies to the submodules too.
        """
        states = states_in(cast(nn.Module, self))
        places = {id(p.sharded_param): p.storage_device for s in states for p in s.hsdp_params}
        if len(set(places.values())) < 2:
            return _plain(self).to_empty(device=device, recurse=recurse)
        return self._apply(lambda t: torch.empty_like(t, device=places.get(id(t), device)), recurse)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As for any module, with the live shards as values. One rank may call it alone.

        Args:
            *args: As for `nn.Module.state_dict`.
            **kwargs: As for `nn.Module.state_dict`.
        """
        state = state_of_module(self)
        if state.unit.settings.policy.offload and not all(
            g.shards.pinned for g in state.param_groups
        ):
            # Pin now, or the first forward would move the shards from under this dict.
            place_on_host(state.scheduler.groups(), for_training=False)
        with shards_on_this_rank([state]), contextlib.ExitStack() as stack:
            # FSDP2's shards have no attributes, so a 4-bit layer saves no `quant_state` there.
            for param in state.hsdp_params if state.unit.settings.replaces_fsdp2 else ():
                stack.enter_context(param.without_attributes())
            earlier = len(kwargs.get("destination") or ())
            entries = _plain(self).state_dict(*args, **kwargs)
        note_in_state_dict(islice(entries.values(), earlier, None))
        return entries

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # Inner units go through theirs again, since a wrapper's hook may have renamed the keys.
        state, named = state_of_module(self), cast(nn.Module, self).named_parameters
        given = [
            (prefix + name, param.sharded_param if (param := param_of(tensor)) else tensor, param)
            for name, tensor in named(remove_duplicate=False)
            if isinstance(state_dict.get(prefix + name), torch.Tensor)
        ]
        from_files = {
            key: is_foreign(state_dict[key], own)
            for key, own, _ in given
            if is_unpickled(state_dict[key], own)
        }
        _refuse_foreign_shards(state.unit, from_files)
        state.detach_from_shards()
        for key, own, param in given:
            value = state_dict[key]
            if own.is_meta and not (value.is_meta or metadata.get("assign_to_params_buffers")):
                raise RuntimeError(
                    f"{key} is on the meta device, where the loaded value would be lost. "
                    "Call load_pretrained or to_empty first, or pass assign=True."
                )
            if param is not None:
                param.note_changed()
                param.history.note_set()
                if not isinstance(value, DTensor) and value.shape == param.split.shape:
                    state_dict[key] = param.shard_of(value)
        _plain(self)._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def register_forward_pre_hook(self, hook: Any, *, prepend: bool = False, **options: Any) -> Any:
        """As for any module. One that is prepended sees the inputs before they are cast or moved.

        Args:
            hook: As for `nn.Module.register_forward_pre_hook`.
            prepend: Whether it runs before the hooks that the module has already.
            **options: As for `nn.Module.register_forward_pre_hook`.
        """
        register = _plain(self).register_forward_pre_hook
        if prepend and CONVERTS_IN_HOOK not in vars(self):
            vars(self)[CONVERTS_IN_HOOK] = True
            register(_convert_inputs, prepend=True, with_kwargs=True)
        return register(hook, prepend=prepend, **options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As for any module. It also drops the gradients that have not been reduced.

        Args:
            set_to_none: Whether to free the gradients, rather than fill them with zeros.
        """
        states = states_in(cast(nn.Module, self))
        before_zero_grad([param for state in states for param in state.hsdp_params], set_to_none)
        with shards_on_this_rank(states), no_torch_function():
            _plain(self).zero_grad(set_to_none)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        state = state_of_module(self)
        with shards_on_this_rank([state]):
            twin_state = copy.deepcopy(state, memo)
            twin.__setstate__(copy.deepcopy(_plain(self).__getstate__(), memo))  # type: ignore[attr-defined]
        if twin_state.unit.modules and all(map(get_hsdp_state, twin_state.unit.modules)):
            twin_state.resync()
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "A sharded module cannot be pickled. Use save_checkpoint, or save its state dict."
        )


def _refuse_foreign_shards(unit: Unit, from_files: dict[str, bool]) -> None:
    """Raise if a rank is given another's shards. Any that load at the same time raise with it.

    `from_files` says, for each key whose value was unpickled, whether that is another rank's.
    """
    is_refused = any(from_files.values())
    if from_files and unit.parent is None:
        is_refused |= bool(unit.mesh_info.ranks.meet("loads", _PATIENCE_SECONDS, is_refused))
    if is_refused:
        name = max(from_files, key=from_files.__getitem__)
        raise foreign_error(
            f"On {'this' if from_files[name] else 'some'} rank, the value for {name}"
        )


def after_load(module: nn.Module, incompatible_keys: Any) -> None:
    """Take up the parameters that `load_state_dict` may have replaced."""
    state_of_module(module).resync(keep_ties=True)
