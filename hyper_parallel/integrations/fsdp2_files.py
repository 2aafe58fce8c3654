"""Reads the checkpoints that accelerate and `Trainer` write under FSDP2.

`FULL_STATE_DICT` gives a pickle of whole tensors, and `SHARDED_STATE_DICT` a folder in
`torch.distributed.checkpoint`'s format. Both are keyed by parameter name.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from hyper_parallel.checkpoint.consolidate import load_consolidated_optimizer_state
from hyper_parallel.checkpoint.model.names import parameter_names
from hyper_parallel.checkpoint.model.ties import fill_ties, ties_of
from hyper_parallel.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from hyper_parallel.comm.ranks import this_rank
from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.integrations.common import rank_set_of
from hyper_parallel.text import listing
from hyper_parallel.torch_internals.dtensor import local_or_self

MODEL, OPTIMIZER = "pytorch_model_fsdp", "optimizer"


def find(
    model: nn.Module, folder: str | os.PathLike[str], stem: str, index: int = 0
) -> Path | None:
    """The file or folder of the `index`th model or optimizer. All ranks must find the same."""
    names = (f"{stem}_{index}.bin" if index else f"{stem}.bin", f"{stem}_{index}")
    found = next((path for name in names if (path := Path(folder, name)).exists()), None)
    fact = f"no {' or '.join(names)}" if found is None else found.name
    rank_set_of(model).check_same([fact], hint=f"All hosts must share {folder}.")
    return found


def load_model(model: nn.Module, path: Path) -> None:
    live = get_model_state_dict(model)
    with rank_set_of(model).raising_together():
        if path.is_dir():
            saved = {keys[1]: entry for keys, entry in _entries(path).values()}
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        sources = _match(model, live, saved, path)
    if path.is_dir():  # into copies, so that a damaged file leaves the model as it was
        saved = {key: _room_for(saved[key], live[name]) for name, key in sources.items()}
        dcp.load({"model": saved}, checkpoint_id=path)
    options = StateDictOptions(full_state_dict=not path.is_dir(), strict=False)
    set_model_state_dict(
        model, {name: saved[key] for name, key in sources.items()}, options=options
    )


def load_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> None:
    rank_set = rank_set_of(model)
    if not path.is_dir():
        whole = None
        with rank_set.raising_together():
            if this_rank() == 0:
                whole = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        load_consolidated_optimizer_state(model, optimizer, whole)
        return
    with rank_set.raising_together():
        entries = _entries(path)
    live = get_model_state_dict(model)
    flat = {key: _room_for(entry, live.get(keys[2])) for key, (keys, entry) in entries.items()}
    dcp.load(flat, checkpoint_id=path)
    state: dict[str, Any] = {"state": {}, "param_groups": {}}
    for key, (keys, _) in entries.items():
        holder = state
        for part in keys[1:-1]:
            holder = holder.setdefault(part, {})
        holder[keys[-1]] = flat[key]
    state["param_groups"] = [group for _, group in sorted(state["param_groups"].items())]
    set_optimizer_state_dict(model, optimizer, state)


def _entries(folder: Path) -> dict[str, tuple[tuple[Any, ...], Any]]:
    """For each flat key, the keys of the nested dicts that it stands for, and what it holds."""
    if not (folder / ".metadata").is_file():
        raise ValueError(
            f"{folder} has no .metadata, so its save did not finish, or that hidden file was not "
            "copied. Copy it too, or resume from an earlier checkpoint."
        )
    metadata = dcp.FileSystemReader(folder).read_metadata()
    held = metadata.state_dict_metadata
    return {key: (tuple(metadata.planner_data[key]), entry) for key, entry in held.items()}


def _room_for(entry: Any, live: Any) -> torch.Tensor | None:
    """What to read `entry` into: a shard like `live` if it has that shape, or else a whole."""
    if not isinstance(entry, TensorStorageMetadata):
        return None
    dtype = entry.properties.dtype
    if not isinstance(live, torch.Tensor) or live.shape != entry.size:
        return torch.empty(entry.size, dtype=dtype)
    local = local_or_self(live)
    return sharded_like(live, torch.empty(local.shape, dtype=dtype, device=local.device))


def _match(
    model: nn.Module, names: Collection[str], saved: Collection[str], path: Path
) -> dict[str, str]:
    """The saved key for each name. Of a peft model, only what trains is saved."""
    is_peft = hasattr(model, "peft_config") and isinstance(model.active_adapter, str)
    sources = {}
    for name in names:
        spellings = [name]
        if is_peft:  # peft's own state dict leaves the adapter's name out
            dotted, adapter = f"{name}.", f".{model.active_adapter}."
            spellings += [dotted.replace(f".modules_to_save{adapter}", ".")[:-1]]
            spellings += [dotted.replace(adapter, ".")[:-1]]
        if key := next((each for each in spellings if each in saved), None):
            sources[name] = key
    fill_ties(sources, ties_of(model), names)
    if is_peft:
        names = [n[0] for param, n in parameter_names(model).items() if param.requires_grad]
    if missing := [name for name in names if name not in sources]:
        raise ValueError(f"{path} holds another model: it lacks {listing(missing)}.")
    return sources
