"""`save_pretrained`, of transformers and of peft, writes what it would for the plain model."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.huggingface.transformers_models import vocabulary_parameters
from hyper_parallel.checkpoint.model.adapters import is_peft_model
from hyper_parallel.checkpoint.model.names import parameter_names
from hyper_parallel.checkpoint.model.ties import retied, ties_of
from hyper_parallel.checkpoint.state_dict import get_model_state_dict
from hyper_parallel.checkpoint.tensors.nesting import gather_nested
from hyper_parallel.comm.ranks import RankSet, this_rank
from hyper_parallel.device.discovery import HOST
from hyper_parallel.integrations.common import any_needs_adapting, roll_call
from hyper_parallel.integrations.patching import call_changed, check_patches, patch

State = dict[str, Any]


def _frozen_base_weights(model: Any) -> set[str]:
    """What no adapter file holds. peft may save biases and embeddings, trained or not."""
    embeddings = vocabulary_parameters(model)
    return {
        name
        for param, names in parameter_names(model).items()
        if param.ndim > 1 and not param.requires_grad and param not in embeddings
        for name in names
        if model.peft_config.keys().isdisjoint(name.split("."))
    }


def _placeholder(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    return torch.zeros((), dtype=value.dtype, device=HOST).expand(value.shape)


def prepare_to_save(
    model: Any, rank_set: RankSet, folder: str | os.PathLike[str], shards: State | None = None
) -> State:
    """Make the folder, and return the state dict for this rank to save with, or an empty one.

    The first rank gets whole tensors. Under peft the others get placeholders and must go through
    the save as well, because it may run a prompt encoder, which takes every rank.
    """
    with rank_set.raising_together():
        if this_rank() == rank_set.ranks[0]:
            os.makedirs(folder, exist_ok=True)
    shards = retied(get_model_state_dict(model) if shards is None else shards, ties_of(model))
    if not is_peft_model(model):
        return gather_nested(shards, rank_set.ranks[0], rank_set=rank_set) or {}
    left_out = _frozen_base_weights(model)
    wanted = {name: value for name, value in shards.items() if name not in left_out}
    wholes = gather_nested(wanted, rank_set.ranks[0], rank_set=rank_set)
    return wholes or {name: _placeholder(value) for name, value in wanted.items()}


def _save(
    options: tuple[str, ...], original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> None:
    """`options` name the parameters that follow the folder, as far as we need them."""
    check_patches(model)
    names = ("save_directory", *options)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    save = functools.partial(call_changed, functools.partial(original, model), names, args, kwargs)
    given = arguments.get("state_dict")
    if given is not None and not any(isinstance(value, DTensor) for value in given.values()):
        if given:  # gathering leaves all ranks but one an empty dict
            save()
        return
    rank_set = roll_call(model, "save_pretrained")
    state = prepare_to_save(model, rank_set, arguments["save_directory"], given)
    writes = arguments.get("is_main_process", True) and this_rank() == rank_set.ranks[0]
    with rank_set.raising_together():
        if state:
            save(state_dict=state, is_main_process=writes)


def adapt_transformers(module: ModuleType) -> None:
    save = functools.partial(_save, ("is_main_process", "state_dict"))
    patch(module, "PreTrainedModel.save_pretrained", save, any_needs_adapting)


def adapt_peft(module: ModuleType) -> None:
    names = ("safe_serialization", "selected_adapters", "save_embedding_layers", "is_main_process")
    patch(module, "PeftModel.save_pretrained", functools.partial(_save, names), any_needs_adapting)
