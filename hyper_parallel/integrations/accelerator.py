"""accelerate: no DDP around a sharded model, and checkpoints that hold every rank's part."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from hyper_parallel.checkpoint.consolidate import (
    consolidate_optimizer_state,
    load_consolidated_optimizer_state,
)
from hyper_parallel.checkpoint.model.ties import fill_ties, ties_of
from hyper_parallel.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.integrations import fsdp2_files
from hyper_parallel.integrations.common import (
    any_needs_adapting,
    needs_adapting,
    params_of,
    roll_call,
)
from hyper_parallel.integrations.fsdp2_files import MODEL, OPTIMIZER
from hyper_parallel.integrations.patching import (
    call_changed,
    check_module,
    check_patches,
    patch,
    shadowed,
)
from hyper_parallel.optim.clip import clip_grad_norm_
from hyper_parallel.sharding import OWNED, param_of, root_of, states_in, states_owning
from hyper_parallel.text import listing

Method = Callable[..., Any]
_MODULE = "accelerate.accelerator"
_PLUGINS = ("DEEPSPEED", "FSDP", "MEGATRON_LM")


def uses_fsdp2(accelerator: Any) -> bool:
    """Whether accelerate itself shards, so that it knows the meshes and how to save."""
    return accelerator.distributed_type.name == "FSDP" and accelerator.is_fsdp2


def is_ours_to_handle(accelerator: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Whether an argument needs adapting, and accelerate does not take it for FSDP2's anyway."""
    return any_needs_adapting(*args, **kwargs) and not uses_fsdp2(accelerator)


def check_setup(accelerator: Any, model: nn.Module) -> None:
    """Refuse what would train or save wrongly. Every rank comes to the same verdict."""
    check_module(_MODULE)
    check_patches(model)
    if accelerator.distributed_type.name in _PLUGINS:
        raise ValueError(
            f"The model is already sharded, but accelerate is set to shard it with "
            f"{accelerator.distributed_type.name}. Turn that off: launch with torchrun, and pass "
            "no fsdp or deepspeed argument. Or, for FSDP, set fsdp_version to 2."
        )
    for unit in (state.unit for state in states_in(model)):
        if unit.parent is None and unit.mesh_info.size != accelerator.num_processes:
            raise ValueError(
                f"The model is sharded over {unit.mesh_info.size} data-parallel ranks, but "
                f"accelerate splits the data {accelerator.num_processes} ways. Shard over all "
                "ranks, with no tensor parallelism; on the CPU, pass cpu=True to Accelerator or "
                "use_cpu=True to TrainingArguments."
            )
    outside = [
        name
        for path, module in model.named_modules()
        if not vars(module).get(OWNED)
        for name, param in module.named_parameters(path, recurse=False)
        if param.requires_grad and param_of(param) is None
    ]
    if outside:
        raise ValueError(
            f"No sharded module holds {listing(outside)}, so nothing would average their "
            "gradients. Add adapters and heads before sharding, and shard the root as well."
        )


def _prepare_model(
    original: Method,
    self: Any,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    check_setup(self, model)
    # That leaves only autocast and compiling.
    return original(self, model, device_placement=False, evaluation_mode=True)


def _prepare(original: Method, self: Any, *objects: Any, **kwargs: Any) -> Any:
    for model in objects:  # the plugins never reach prepare_model
        if isinstance(model, nn.Module) and needs_adapting(model):
            check_setup(self, model)
    return original(self, *objects, **kwargs)


def _prepare_optimizer(
    original: Method, self: Any, optimizer: Any, device_placement: bool | None = None
) -> Any:
    # Offloaded or swapped state must stay on the host.
    return original(self, optimizer, device_placement=False)


def _clip(original: Method, self: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    # Looking at a generator uses it up, so the original gets a list.
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not is_ours_to_handle(self, params):
        return original(self, params, *args, **kwargs)
    check_module(_MODULE)
    # Its own arithmetic would send an offloaded norm to a backend that takes no host tensors.
    with shadowed(self, _clip_grad_norm_dtensor_aware=clip_grad_norm_):
        return original(self, params, *args, **kwargs)


def _get_state_dict(original: Method, self: Any, model: nn.Module, unwrap: bool = True) -> Any:
    if self.project_configuration.save_on_each_node:
        raise ValueError(
            "save_on_each_node is not supported for a sharded model, which only the first rank "
            "gathers. Save to a folder that all hosts share."
        )
    roll_call(model, "accelerate's get_state_dict, save_model or save_state")
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    # accelerate drops the aliases of tied weights, which safetensors refuses, only from this type.
    state = OrderedDict(get_model_state_dict(model, options=options))
    with shadowed(model, state_dict=lambda: state):
        return original(self, model, unwrap)


def _stepped_modules(optimizer: Any) -> nn.Module:
    """A module that holds all the sharded models that `optimizer` steps."""
    roots: dict[nn.Module, None] = {}
    for param in filter(None, map(param_of, params_of(optimizer))):
        roots.update(dict.fromkeys(root_of(states_owning(param)[0].unit).modules))
    return nn.ModuleList(roots)


def bare(optimizer: Any) -> Any:
    """Without accelerate's wrapper."""
    return optimizer.optimizer if hasattr(optimizer, "accelerator_state") else optimizer


@dataclass
class _StandIn:
    """Takes a sharded model's or optimizer's place in accelerate's own saving and loading."""

    state: Any
    load: Method | None = None

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any, **_: Any) -> tuple[list[str], list[str]]:
        assert self.load is not None
        self.load(state)
        return [], []


def _consolidated(optimizer: Any) -> _StandIn:
    model = _stepped_modules(optimizer)
    roll_call(model, "accelerate's save_state")
    return _StandIn(consolidate_optimizer_state(model, bare(optimizer)))


def _load_model(model: nn.Module, state: dict[str, Any], *, strict: bool) -> None:
    fill_ties(state, ties_of(model))  # the file holds a tied weight once
    options = StateDictOptions(full_state_dict=True, strict=strict)
    set_model_state_dict(model, state, options=options)


def _load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    load_consolidated_optimizer_state(_stepped_modules(optimizer), bare(optimizer), state)


def _save_state(
    original: Method, output_dir: str, model_states: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    optimizers = [_consolidated(o) if needs_adapting(o) else o for o in optimizers]
    with RankSet.world().raising_together():
        return original(output_dir, model_states, optimizers, *args, **kwargs)


def _load_from_fsdp2(folder: str, models: list[nn.Module], optimizers: list[Any]) -> None:
    def located(stem: str, index: int) -> Path:
        if (path := fsdp2_files.find(models[0], folder, stem, index)) is None:
            raise FileNotFoundError(f"{folder} holds no state for {stem} number {index}.")
        return path

    weights = [located(MODEL, index) for index in range(len(models))]
    states = [located(OPTIMIZER, index) for index in range(len(optimizers))]
    for model, path in zip(models, weights, strict=True):
        fsdp2_files.load_model(model, path)
    for index, (optimizer, path) in enumerate(zip(optimizers, states, strict=True)):
        fsdp2_files.load_optimizer(models[index], bare(optimizer), path)  # as accelerate pairs them


def _load_state(
    original: Method, input_dir: str, models: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    all_ours = models and all(map(needs_adapting, models))
    if all_ours and fsdp2_files.find(models[0], input_dir, MODEL):
        _load_from_fsdp2(input_dir, models, optimizers)
        models, optimizers = [], []
    load_model = functools.partial(_load_model, strict=kwargs.get("strict", True))
    models = [
        _StandIn({}, functools.partial(load_model, m)) if needs_adapting(m) else m for m in models
    ]
    optimizers = [
        _StandIn({}, functools.partial(_load_optimizer, o)) if needs_adapting(o) else o
        for o in optimizers
    ]
    load = functools.partial(original, input_dir, models, optimizers)
    names = ("schedulers", "dataloaders", "process_index", "scaler", "map_location", "load_kwargs")
    given = (dict(zip(names, args, strict=False)) | kwargs).get("load_kwargs") or {}
    # Every rank opens the whole files, which must not land on its device or fill the host.
    options = {"mmap": True, **given}
    return call_changed(load, names, args, kwargs, map_location="cpu", load_kwargs=options)


def adapt(module: ModuleType) -> None:
    patch(module, "Accelerator.prepare", _prepare, is_ours_to_handle)
    patch(module, "Accelerator.prepare_model", _prepare_model, is_ours_to_handle)
    patch(module, "Accelerator.prepare_optimizer", _prepare_optimizer, is_ours_to_handle)
    patch(module, "Accelerator.clip_grad_norm_", _clip, None)
    patch(module, "Accelerator.get_state_dict", _get_state_dict, is_ours_to_handle)
    patch(module, "save_accelerator_state", _save_state, any_needs_adapting)
    patch(module, "load_accelerator_state", _load_state, any_needs_adapting)
