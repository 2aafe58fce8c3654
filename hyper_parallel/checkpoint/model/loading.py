"""Loads a model from a state dict or from files: checks everything first, and changes it last."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from hyper_parallel.checkpoint.format.pieces import Reads, StoredTensor
from hyper_parallel.checkpoint.format.targets import targets_in
from hyper_parallel.checkpoint.model.buffers import Place, place_buffers, recompute_buffers
from hyper_parallel.checkpoint.model.materialize import materialize, materialize_parameters
from hyper_parallel.checkpoint.model.names import canonical_name, check_is_model
from hyper_parallel.checkpoint.model.ties import fill_ties, repeats, ties_of
from hyper_parallel.checkpoint.tensors.placement import storage_device
from hyper_parallel.checkpoint.tensors.source import Remote, Saved, StateSource
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import check_layout, region_of
from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.nesting import map_leaves
from hyper_parallel.sharding import blank_buffers, blank_parameters
from hyper_parallel.text import listing
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.state_dicts import IncompatibleKeys


class ModelLoad:
    """One load into a model, in three steps, none of which talks to another rank.

    1. `plan_state` or `plan_files` raises if the values do not fit, and changes nothing.
    2. `materialize` gives memory to what is on the meta device.
    3. `commit` changes the values, while the model's parameters are its shards.
    """

    def __init__(self, model: nn.Module, modifiers: str | None = None) -> None:
        check_is_model(model)
        self._model, self._modifiers = model, modifiers
        # Reused for its metadata, from which modules learn the version of their keys.
        self._values = model.state_dict()
        self.keys = {self._name(key): key for key in self._values}
        """The key in the model's own state dict of each canonical name."""
        self.tensors = {
            name: value
            for name, key in self.keys.items()
            if isinstance(value := self._values[key], torch.Tensor)
            and not nn.parameter.is_lazy(value)
            and name.rpartition(".")[2] != "_extra_state"
        }
        """The entries whose shape is fixed, by name. The others are whatever was saved."""
        self.rank_set = RankSet.holding(self.tensors.values())
        self.is_meta = any(tensor.is_meta for tensor in self.tensors.values())
        self._known_keys = set(self._values)
        self._values.clear()
        self._optional: Collection[str] = ()
        self._stored: dict[str, StoredTensor] | None = None
        self._staged: dict[str, list[torch.Tensor]] = {}
        self._buffers: dict[Place, torch.Tensor] = {}

    def _name(self, key: str) -> str:
        return canonical_name(self._model, key, self._modifiers)

    def plan_state(
        self,
        saved: Mapping[str, Any],
        source: StateSource,
        *,
        strict: bool,
        optional: Collection[str],
    ) -> None:
        """Ask `source` for this rank's parts of `saved`. It must be complete before `commit`.

        `optional` are the names whose absence `strict` forgives.
        """
        self._optional = optional
        # A key may also come with its wrappers' prefixes, straight from `model.state_dict()`.
        saved = {self.keys.get(name, name): value for name, value in saved.items()}
        missing = [n for n, key in self.keys.items() if key not in saved and n not in optional]
        unexpected = [key for key in saved if key not in self._known_keys]
        if strict and (missing or unexpected):
            raise RuntimeError(_mismatch(missing, unexpected, empty=not saved))
        for key, value in saved.items():
            name = self._name(key)
            own = self.tensors.get(name) if key in self._known_keys else None
            self._values[key] = _part(source, repr(name), value, own)

    def plan_files(self, stored: Mapping[str, StoredTensor], origin: object) -> None:
        """Read `stored` straight into the model's tensors. Errors call the files `origin`."""
        wrong = [
            f"{name} is {source.shape} there and {tuple(self.tensors[name].shape)} in the model"
            for name, source in stored.items()
            if source.shape != self.tensors[name].shape
        ]
        if wrong:
            raise ValueError(f"The shapes in {origin} do not fit the model: {listing(wrong, 4)}.")
        for name, source in stored.items():
            check_layout(name, self.tensors[name])
            targets_in(name, self.tensors[name], source)
            if not _converts(source.dtype, self.tensors[name].dtype):
                raise ValueError(
                    f"{name} is {source.dtype} in {origin} and {self.tensors[name].dtype} in the "
                    "model. A cast would not give its values: is one of them quantized?"
                )
        self._stored = dict(stored)
        for name, first in repeats(stored, ties_of(self._model)).items():
            if not _same_box(self.tensors[name], self._stored.pop(name), stored[first]):
                raise ValueError(
                    f"{first} and {name} are tied in the model, but have different values in "
                    f"{origin}. Build the model without that tie."
                )
        self._buffers = recompute_buffers(self._model)

    def without_values(self, loaded: Collection[str]) -> list[str]:
        """The tensors that would still be on meta, or uninitialised, after loading these names."""
        model, filled = self._model, dict.fromkeys(loaded)
        fill_ties(filled, ties_of(model))
        if not (left := [name for name in self.tensors if name not in filled]):
            return []
        blank = set(map(self._name, [*blank_buffers(model), *blank_parameters(model)]))
        return [name for name in left if name in blank or self.tensors[name].is_meta]

    def stage(self, reads: Reads) -> None:
        """After `plan_files`, read into the host's memory first: a file may yet prove damaged."""
        for name, stored in (self._stored or {}).items():
            self._staged[name] = []
            for source, target, start in targets_in(name, self.tensors[name], stored):
                copy = torch.empty(target.shape, dtype=target.dtype, device=HOST)
                reads.add(source, copy, start)
                self._staged[name].append(copy)

    def add_value(self, name: str, value: Any) -> None:
        """After `plan_files`, the value of an entry that is not in `tensors`."""
        self._values[self.keys[name]] = value

    def materialize(self) -> None:
        """A load from files leaves nothing on meta. A state dict affects only what it holds."""
        self.tensors.clear()  # torch swaps no tensor of which there is a view
        if self._stored is not None:
            if self.is_meta:
                materialize_parameters(self._model)
            return
        loading = set(map(self._name, self._values))
        named = [
            *self._model.named_parameters(remove_duplicate=False),
            *self._model.named_buffers(remove_duplicate=False),
        ]
        beside = next((local_or_self(t).device for _, t in named if t.ndim and not t.is_meta), None)
        materialize(
            (tensor for name, tensor in named if tensor.is_meta and self._name(name) in loading),
            lambda tensor: storage_device(tensor, beside),
        )

    @torch.no_grad()
    def commit(self) -> IncompatibleKeys:
        values = self._values if self._stored is None else self._read_in_place(self._stored)
        result = self._model.load_state_dict(values, strict=False)
        missing = [
            name for name in map(self._name, result.missing_keys) if name not in self._optional
        ]
        return IncompatibleKeys(missing, list(result.unexpected_keys))

    def _read_in_place(self, stored: Mapping[str, StoredTensor]) -> dict[str, Any]:
        """Returns the model's own state dict: loading it runs the hooks, and copies nothing."""
        place_buffers(self._model, self._buffers)
        state = self._model.state_dict()
        reads = Reads()
        for key, tensor in list(state.items()):
            if (name := self._name(key)) in stored:
                staged = self._staged.pop(name, None)
                for source, target, start in targets_in(name, tensor, stored[name]):
                    if staged is None:
                        reads.add(source, target, start)
                    else:
                        target.copy_(staged.pop(0))
            elif key in self._values:
                state[key] = self._values[key]
        reads.run()
        return state


def _part(source: StateSource, name: str, value: Any, own: torch.Tensor | None) -> Any:
    """This rank's part of a saved value. Without a tensor of its `own` to match, all of it."""
    if own is None:
        return map_leaves(
            lambda _, x: source.part(name, x, None, None) if isinstance(x, Remote) else x, value
        )
    if not isinstance(value, Saved):
        raise RuntimeError(f"The saved {name} is a {type(value).__name__}, not a tensor.")
    if value.shape != own.shape:
        raise RuntimeError(
            f"There is a size mismatch for {name}: it was saved with shape "
            f"{tuple(value.shape)}, but the model's is {tuple(own.shape)}."
        )
    return source.part(name, value, own, None)


def _same_box(own: torch.Tensor, one: StoredTensor, other: StoredTensor) -> bool:
    """Whether two stored tensors have the same bits in the box that this rank owns."""
    if one == other:
        return True
    region = region_of(own)
    parts = [torch.zeros(region.sizes, dtype=one.dtype, device=HOST) for _ in range(2)]
    one.read_into(parts[0], region.offsets)
    other.read_into(parts[1], region.offsets)
    return torch.equal(*(part.reshape(-1).view(torch.uint8) for part in parts))


def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    """Floats of 8 bits and integers are weights only together with their scales."""

    def kind(dtype: torch.dtype) -> object:
        if dtype.is_floating_point:
            return dtype if dtype.itemsize == 1 else "float"
        return "complex" if dtype.is_complex else "integer"

    return kind(source) == kind(target)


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
