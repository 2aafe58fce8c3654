"""Loads a state dict into a model: checks and lays out everything first, and changes it last."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from hyper_parallel.checkpoint.model.names import canonical_name
from hyper_parallel.checkpoint.tensors.nesting import map_leaves
from hyper_parallel.checkpoint.tensors.placement import storage_device
from hyper_parallel.checkpoint.tensors.source import Remote, Saved, StateSource
from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.text import listing
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.state_dicts import IncompatibleKeys


class ModelLoad:
    """A load that has been checked. Making one changes nothing and talks to no other rank.

    `optional` are the names whose absence `strict` forgives.
    """

    def __init__(
        self,
        model: nn.Module,
        saved: Mapping[str, Any],
        source: StateSource,
        *,
        strict: bool,
        optional: Collection[str],
        modifiers: str,
    ) -> None:
        self._model, self._source, self._modifiers = model, source, modifiers
        self._optional = optional
        # Reused for its metadata, from which modules learn the version of their keys.
        self._values = model.state_dict()
        self._own = dict(self._values)
        self._values.clear()
        keys = {self._name(key): key for key in self._own}
        # A key may also come with its wrappers' prefixes, straight from `model.state_dict()`.
        saved = {keys.get(name, name): value for name, value in saved.items()}
        missing = [name for name, key in keys.items() if key not in saved and name not in optional]
        unexpected = [key for key in saved if key not in self._own]
        if strict and (missing or unexpected):
            raise RuntimeError(_mismatch(missing, unexpected, empty=not saved))
        for key, value in saved.items():
            self._values[key] = self._place(key, value)

    def _name(self, key: str) -> str:
        return canonical_name(self._model, key, self._modifiers)

    def _place(self, key: str, value: Any) -> Any:
        name, own = repr(self._name(key)), self._own.get(key)
        is_extra = key.rpartition(".")[2] == "_extra_state"
        if is_extra or not isinstance(own, torch.Tensor) or nn.parameter.is_lazy(own):
            return map_leaves(
                lambda _, x: self._source.part(name, x, None, None) if isinstance(x, Remote) else x,
                value,
            )
        if not isinstance(value, Saved):
            raise RuntimeError(f"The saved {name} is a {type(value).__name__}, not a tensor.")
        if value.shape != own.shape:
            raise RuntimeError(
                f"There is a size mismatch for {name}: it was saved with shape "
                f"{tuple(value.shape)}, but the model's is {tuple(own.shape)}."
            )
        return self._source.part(name, value, own, None)

    def commit(self) -> IncompatibleKeys:
        """Change the model. The source must be complete."""
        self._give_storage_to_meta_tensors()
        result = self._model.load_state_dict(self._values, strict=False)
        missing = [
            name for name in map(self._name, result.missing_keys) if name not in self._optional
        ]
        return IncompatibleKeys(missing, list(result.unexpected_keys))

    def _give_storage_to_meta_tensors(self) -> None:
        """In place, so that ties and optimizers stay valid. A copy into meta would do nothing."""
        loading = {self._name(key) for key in self._values}
        named = [
            *self._model.named_parameters(remove_duplicate=False),
            *self._model.named_buffers(remove_duplicate=False),
        ]
        self._own.clear()
        real = [local_or_self(t).device for _, t in named if t.ndim and not t.is_meta]
        for name, tensor in named:
            if tensor.is_meta and self._name(name) in loading:
                device = storage_device(tensor, next(iter(real), None))
                local = torch.empty_like(local_or_self(tensor), device=device)
                fresh = sharded_like(tensor, local)
                if isinstance(tensor, nn.Parameter):
                    fresh = nn.Parameter(fresh, tensor.requires_grad)
                vars(fresh).update(vars(tensor))
                torch.utils.swap_tensors(tensor, fresh)


def _mismatch(missing: list[str], unexpected: list[str], *, empty: bool) -> str:
    if empty:
        return (
            "The model's state dict is empty. If only rank 0 has it, pass "
            "StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)."
        )
    return (
        "The state dict does not fit the model. "
        + (f"Missing keys: {listing(missing)}. " if missing else "")
        + (f"Unexpected keys: {listing(unexpected)}. " if unexpected else "")
        + "To load what fits, pass StateDictOptions(strict=False)."
    )
