"""State dicts keyed by name, with the signatures of `torch.distributed.checkpoint.state_dict`.

All ranks of the model's mesh call these. Reading changes nothing, and a state dict that does not
fit is refused on all ranks before anything changes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.optim import Optimizer

from hyper_parallel.checkpoint.model.access import accessing_shards
from hyper_parallel.checkpoint.model.changes import being_loaded
from hyper_parallel.checkpoint.model.loading import ModelLoad
from hyper_parallel.checkpoint.model.names import canonical_name, parameter_names
from hyper_parallel.checkpoint.model.ties import retied, ties_of
from hyper_parallel.checkpoint.optimizer import forms
from hyper_parallel.checkpoint.optimizer.loading import OptimizerLoad
from hyper_parallel.checkpoint.optimizer.members import members_of
from hyper_parallel.checkpoint.optimizer.reading import read_optimizer
from hyper_parallel.checkpoint.tensors.nesting import gather_nested
from hyper_parallel.checkpoint.tensors.source import StateSource
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST, on_rank_device
from hyper_parallel.layout.nesting import Path, map_leaves
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.state_dicts import IncompatibleKeys

StateDict = dict[str, Any]
Optimizers = Optimizer | Iterable[Optimizer]


@on_rank_device()
def get_model_state_dict(
    model: nn.Module,
    *,
    submodules: set[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> StateDict:
    """The model's state under canonical names: its live shards, or whole copies if asked for.

    All ranks of the model's mesh must call this.

    Args:
        model: The model, sharded or not.
        submodules: If given, only the entries of these modules are returned.
        options: torch's `StateDictOptions`, the same on all ranks.

    Returns:
        The state dict. With `full_state_dict` and `cpu_offload`, it is empty but on rank 0.
    """
    options = _checked(options)
    modifiers = options.dsd_fqn_modifiers
    with accessing_shards(model) as rank_set:
        with rank_set.raising_together():
            left_out = _frozen_names(model, options)
            named = (
                (canonical_name(model, k, modifiers), v) for k, v in model.state_dict().items()
            )
            state = {name: value for name, value in named if name not in left_out}
            if options.full_state_dict:
                state = retied(state, ties_of(model, modifiers))
            if submodules:
                state = {
                    name if options.keep_submodule_prefixes else name.removeprefix(prefix): value
                    for prefix in _prefixes(model, submodules, modifiers).values()
                    for name, value in state.items()
                    if name.startswith(prefix)
                }
        return _presented(state, options, rank_set)


@on_rank_device()
def get_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    submodules: set[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> StateDict:
    """The optimizers' state, keyed by parameter name.

    All ranks of the model's mesh must call this. A trainable parameter that has no state yet gets
    the initial state here, and only here, so the result serves as a template for
    `torch.distributed.checkpoint.load`.

    Args:
        model: The module that names the parameters.
        optimizers: One optimizer, or several. They take no step.
        submodules: Has no effect, as in torch.
        options: torch's `StateDictOptions`, the same on all ranks.

    Returns:
        The state dict. With `full_state_dict` and `cpu_offload`, it is empty but on rank 0.
    """
    options = _checked(options)
    with accessing_shards(model) as rank_set:
        state: StateDict = {"state": {}, "param_groups": []}
        names = parameter_names(model)
        for optimizer in _listed(optimizers, required=True):
            with rank_set.raising_together():
                members = list(members_of(optimizer, names))
            indexed = read_optimizer(
                optimizer, members, rank_set, with_initial=True, initial_on_host=options.cpu_offload
            )
            with rank_set.raising_together():
                named = forms.to_named(indexed, members)
                if shared := [name for name in named["state"] if name in state["state"]]:
                    raise ValueError(
                        f"Two optimizers have state for {shared[0]!r}. Read each in its own call."
                    )
            state["state"].update(named["state"])
            state["param_groups"] += named["param_groups"]
        state = _presented(state, options, rank_set)
        return forms.flatten(state) if state and options.flatten_optimizer_state_dict else state


def get_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    submodules: set[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> tuple[StateDict, StateDict]:
    """`get_model_state_dict` and `get_optimizer_state_dict` in one call.

    All ranks of the model's mesh must call this.

    Args:
        model: The model, sharded or not.
        optimizers: One optimizer, or any number.
        submodules: If given, only these modules' entries are in the model's state dict.
        options: torch's `StateDictOptions`, the same on all ranks.

    Returns:
        The model's state dict and the optimizers'.
    """
    listed = _listed(optimizers, required=False)
    return (
        get_model_state_dict(model, submodules=submodules, options=options),
        get_optimizer_state_dict(model, listed, options=options) if listed else {},
    )


@on_rank_device()
def set_model_state_dict(
    model: nn.Module, model_state_dict: StateDict, *, options: StateDictOptions | None = None
) -> IncompatibleKeys:
    """Load shards or whole tensors into the model.

    All ranks of the model's mesh must call this; with `broadcast_from_rank0`, all of the world.

    Args:
        model: The model, which may be on the meta device.
        model_state_dict: Values by name, or `{submodule: its state dict}`.
        options: torch's `StateDictOptions`, the same on all ranks.

    Returns:
        The missing and the unexpected keys.
    """
    return _load(model, model_state_dict, [], {}, _checked(options))


@on_rank_device()
def set_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    optim_state_dict: StateDict,
    *,
    options: StateDictOptions | None = None,
) -> None:
    """Load shards or whole tensors into the optimizers. They take no step.

    All ranks of the model's mesh must call this; with `broadcast_from_rank0`, all of the world.

    Args:
        model: The module that names the parameters.
        optimizers: One optimizer, or several.
        optim_state_dict: The state, nested or flat. An optimizer adopts shards that are already on
            the right device, and copies whole tensors.
        options: torch's `StateDictOptions`, the same on all ranks.
    """
    _load(model, {}, _listed(optimizers, required=True), optim_state_dict, _checked(options))


@on_rank_device()
def set_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    model_state_dict: StateDict,
    optim_state_dict: StateDict,
    options: StateDictOptions | None = None,
) -> IncompatibleKeys:
    """Load both. If either does not fit, neither the model nor an optimizer changes.

    All ranks of the model's mesh must call this; with `broadcast_from_rank0`, all of the world.

    Args:
        model: The model, which may be on the meta device.
        optimizers: One optimizer, or any number.
        model_state_dict: As for `set_model_state_dict`.
        optim_state_dict: As for `set_optimizer_state_dict`.
        options: torch's `StateDictOptions`, the same on all ranks.

    Returns:
        The model's missing and unexpected keys.
    """
    listed = _listed(optimizers, required=False)
    return _load(model, model_state_dict, listed, optim_state_dict, _checked(options))


def _load(
    model: nn.Module,
    model_state: Mapping[Any, Any] | None,
    optimizers: Sequence[Optimizer],
    optimizer_state: Any,
    options: StateDictOptions,
) -> IncompatibleKeys:
    source_rank = 0 if options.broadcast_from_rank0 else None
    with accessing_shards(model, writing=bool(model_state) or source_rank == 0) as holders:
        rank_set = holders if source_rank is None else RankSet.world()
        with rank_set.raising_together():
            model_state = _with_prefixes(model, model_state or {}, options.dsd_fqn_modifiers)
        source = StateSource((model_state, optimizer_state), source_rank, rank_set)
        model_state, optimizer_state = source.state
        model_load, hint = None, "If only rank 0 has it, set `broadcast_from_rank0`."
        with rank_set.raising_together(hint) as facts:
            if model_state or not optimizers:
                model_load = ModelLoad(model, options.dsd_fqn_modifiers)
                frozen = _frozen_names(model, options)
                model_load.plan_state(model_state, source, strict=options.strict, optional=frozen)
            loads = _optimizer_loads(model, optimizers, optimizer_state, source, options)
            facts.append("no state for the model" if model_load is None else "state for the model")
        source.complete()
        result = IncompatibleKeys([], [])
        with being_loaded([] if model_load is None else [model], optimizers):
            with rank_set.raising_together():
                if model_load is not None:
                    model_load.materialize()
                    result = model_load.commit()
            for load in loads:
                load.drop_initial_state()
                with rank_set.raising_together():
                    load.commit()
        return result


def _optimizer_loads(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    saved: Any,
    source: StateSource,
    options: StateDictOptions,
) -> list[OptimizerLoad]:
    if not optimizers:
        return []
    if not saved:
        raise ValueError(
            "The optimizer's state dict is empty. If only rank 0 has it, pass "
            "StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)."
        )
    names = parameter_names(model)
    saved = forms.unflatten(saved) if forms.is_flat(saved) else saved
    forms.check_form(saved)
    loads = []
    for optimizer in optimizers:
        members = list(members_of(optimizer, names))
        share = forms.share_of(saved, optimizer, members, strict=options.strict)
        adopt = not options.full_state_dict
        loads.append(OptimizerLoad(optimizer, members, share, source, adopt=adopt))
    return loads


def _checked(options: StateDictOptions | None) -> StateDictOptions:
    options = options or StateDictOptions()
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("`broadcast_from_rank0` needs `full_state_dict=True`.")
    return options


def _listed(optimizers: Optimizers, *, required: bool) -> list[Optimizer]:
    listed = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
    if required and not listed:
        raise ValueError("No optimizer was given.")
    return listed


def _frozen_names(model: nn.Module, options: StateDictOptions) -> set[str]:
    """The names that `ignore_frozen_params` leaves out."""
    return {
        canonical_name(model, name, options.dsd_fqn_modifiers)
        for name, param in model.named_parameters(remove_duplicate=False)
        if options.ignore_frozen_params and not param.requires_grad
    }


def _prefixes(model: nn.Module, modules: Iterable[Any], modifiers: str) -> dict[nn.Module, str]:
    wanted = set(modules)
    names = {
        m: canonical_name(model, n, modifiers) for n, m in model.named_modules() if m in wanted
    }
    for module in wanted - names.keys():
        raise ValueError(f"The {type(module).__name__} that was given is not part of the model.")
    return {module: f"{name}." if name else "" for module, name in names.items()}


def _with_prefixes(model: nn.Module, state: Mapping[Any, Any], modifiers: str) -> StateDict:
    """torch also takes `{submodule: its state dict}`."""
    if not any(isinstance(key, nn.Module) for key in state):
        return dict(state)
    prefixes = _prefixes(model, state, modifiers)
    return {prefixes[m] + key: value for m, part in state.items() for key, value in part.items()}


def _presented(state: StateDict, options: StateDictOptions, rank_set: RankSet) -> StateDict:
    if options.full_state_dict:
        recipient = 0 if options.cpu_offload else None
        return gather_nested(state, recipient, to_host=options.cpu_offload, rank_set=rank_set) or {}
    return map_leaves(_on_host, state) if options.cpu_offload else state


def _on_host(_: Path, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return sharded_like(value, local_or_self(value).detach().to(HOST))
