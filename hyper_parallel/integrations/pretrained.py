"""`save_pretrained`, of transformers and of peft, writes what it would for the plain model."""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.names import parameter_names
from hyper_parallel.checkpoint.state_dict import get_model_state_dict
from hyper_parallel.checkpoint.together import Team, this_rank, together
from hyper_parallel.checkpoint.transfer import gather_nested
from hyper_parallel.integrations.common import is_sharded, replace_method, roll_call, whole_state

State = dict[str, Any]


def _frozen_base_weights(model: Any) -> set[str]:
    """What no adapter file holds. peft may save biases and embeddings, trained or not."""
    embeddings: set[torch.Tensor] = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        try:
            embeddings.update(getattr(model, getter)().parameters())
        except (AttributeError, NotImplementedError):
            continue
    return {
        name
        for param, names in parameter_names(model).items()
        if param.ndim > 1 and not param.requires_grad and param not in embeddings
        for name in names
        if model.peft_config.keys().isdisjoint(name.split("."))
    }


def state_to_save(model: Any, team: Team) -> State | None:
    """Whole tensors on the ranks that need them, without the base model beneath peft's adapters."""
    peft = sys.modules.get("peft.peft_model")
    if peft is None or not isinstance(model, peft.PeftModel):
        return whole_state(model)
    state, left_out = get_model_state_dict(model), _frozen_base_weights(model)
    wanted = {name: value for name, value in state.items() if name not in left_out}
    # Saving a prompt runs its encoder, which takes every rank.
    on_all = any(config.is_prompt_learning for config in model.peft_config.values())
    return gather_nested(wanted, None if on_all else team.ranks[0], team=team)


def _with_ties(model: Any, state: State) -> State:
    """The aliases of one shard as one object, so that they come out as one tensor."""
    state = dict(state)
    for names in parameter_names(model).values():
        if present := [name for name in names if name in state]:
            state.update(dict.fromkeys(present, state[present[0]]))
    return state


def _save(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    # peft takes the state dict among its **kwargs.
    named = "state_dict" in call.signature.parameters
    call.apply_defaults()
    holder = call.arguments if named else call.arguments["kwargs"]
    given = holder.get("state_dict")
    if given is not None and not any(isinstance(value, DTensor) for value in given.values()):
        if given:  # gathering leaves all ranks but one an empty dict
            original(*call.args, **call.kwargs)
        return
    team = roll_call(model, "save_pretrained")
    first = team.ranks[0]
    if given is None:
        state = state_to_save(model, team)
    else:
        state = gather_nested(_with_ties(model, given), first, team=team)
    holder["state_dict"] = state
    call.arguments["is_main_process"] = call.arguments["is_main_process"] and this_rank() == first
    with together(team.groups):
        if state:
            original(*call.args, **call.kwargs)


def adapt_transformers(module: ModuleType) -> None:
    replace_method(module.PreTrainedModel, "save_pretrained", _save, is_sharded)


def adapt_peft(module: ModuleType) -> None:
    replace_method(module.PeftModel, "save_pretrained", _save, is_sharded)
