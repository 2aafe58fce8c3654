"""Reads stored tensors into a model in place, each rank its own boxes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hyper_parallel.checkpoint.format.tensor_files import StoredTensor
from hyper_parallel.checkpoint.model.buffers import place_buffers, recompute_buffers
from hyper_parallel.checkpoint.model.names import canonical_name, check_is_model
from hyper_parallel.checkpoint.model.ties import repeats, ties_of
from hyper_parallel.comm.agreement import RankSet
from hyper_parallel.comm.regions import check_layout, region_of
from hyper_parallel.device.discovery import HOST
from hyper_parallel.sharding.tree import materialize
from hyper_parallel.text import listing
from hyper_parallel.torch_internals.dtensor import local_or_self


class ModelFill:
    """Call `check`, which changes nothing, then `give_storage`, then `read` while shards show."""

    def __init__(self, model: nn.Module) -> None:
        check_is_model(model)
        self._model = model
        state = {canonical_name(model, key): value for key, value in model.state_dict().items()}
        self.names = list(state)
        self.tensors = {
            name: value
            for name, value in state.items()
            if isinstance(value, torch.Tensor)
            and not nn.parameter.is_lazy(value)
            and name.rpartition(".")[2] != "_extra_state"
        }
        """The entries whose shape is fixed. The others are whatever was saved."""
        self.rank_set = RankSet.holding(self.tensors.values())
        self.is_meta = any(tensor.is_meta for tensor in self.tensors.values())
        self.ties = ties_of(model)
        self._sources: dict[str, StoredTensor] = {}
        self._buffers: dict[Any, torch.Tensor] = {}

    def check(self, sources: Mapping[str, StoredTensor], origin: object) -> None:
        wrong = [
            f"{name} is {source.shape} there and {tuple(self.tensors[name].shape)} in the model"
            for name, source in sources.items()
            if source.shape != self.tensors[name].shape
        ]
        if wrong:
            raise ValueError(f"The shapes in {origin} do not fit the model: {listing(wrong, 4)}.")
        for name, source in sources.items():
            check_layout(name, self.tensors[name])
            if not _converts(source.dtype, self.tensors[name].dtype):
                raise ValueError(
                    f"{name} is {source.dtype} in {origin} and {self.tensors[name].dtype} in the "
                    "model. A cast would not give its values: is one of them quantized?"
                )
        self._sources = dict(sources)
        for name, first in repeats(sources, self.ties).items():
            if not self._agree(name, self._sources.pop(name), sources[first]):
                raise ValueError(
                    f"{first} and {name} are tied in the model, but have different values in "
                    f"{origin}. Build the model without that tie."
                )
        self._buffers = recompute_buffers(self._model)

    def _agree(self, name: str, one: StoredTensor, other: StoredTensor) -> bool:
        if one == other:
            return True
        region = region_of(self.tensors[name])
        parts = [torch.empty(region.sizes, dtype=one.dtype, device=HOST) for _ in range(2)]
        one.read_into(parts[0], region.offsets)
        other.read_into(parts[1], region.offsets)
        return torch.equal(*(part.reshape(-1).view(torch.uint8) for part in parts))

    def give_storage(self) -> None:
        if self.is_meta:
            self.tensors.clear()
            materialize(self._model)

    @torch.no_grad()
    def read(self, others: Mapping[str, Any]) -> None:
        """`others` are the values of entries that are not in `tensors`."""
        place_buffers(self._model, self._buffers)
        state = self._model.state_dict()
        for key, target in list(state.items()):
            name = canonical_name(self._model, key)
            if name in self._sources:
                self._sources[name].read_into(local_or_self(target), region_of(target).offsets)
            elif name in others:
                state[key] = others[name]
        # For the modules' hooks and extra state. A tensor's copy onto itself costs nothing.
        self._model.load_state_dict(state, strict=False)


def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    """Floats of 8 bits and integers are weights only together with their scales."""

    def kind(dtype: torch.dtype) -> object:
        if dtype.is_floating_point:
            return dtype if dtype.itemsize == 1 else "float"
        return "complex" if dtype.is_complex else "integer"

    return kind(source) == kind(target)
