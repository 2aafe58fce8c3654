"""Which optimizer state is swapped, and the pinned memory that it lives in."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.pinned import allocate_host
from hyper_parallel.optim.state import LOW_PRECISION
from hyper_parallel.swapping import SwapOptimizerConfig
from hyper_parallel.swapping.config import MASTER
from hyper_parallel.torch_internals.dtensor import local_or_self

ALIGNMENT = 16
"""Of each tensor, in bytes, on the host and in staging: what vectorised device kernels ask for."""


def padded(nbytes: int) -> int:
    return math.ceil(nbytes / ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Slot:
    """One state tensor's memory: `value` is what the state holds, at `offset` bytes in `run`."""

    value: Tensor
    run: Tensor
    offset: int


def is_full_size(param: Tensor, value: object) -> bool:
    """Whether `value` is ordinary memory with one element for each of the parameter's."""
    if not isinstance(value, Tensor) or value.shape != param.shape or not param.dim():
        return False
    if isinstance(value, DTensor) != isinstance(param, DTensor):
        return False
    local = local_or_self(value)
    return (
        getattr(value, "placements", None) == getattr(param, "placements", None)
        and type(local) is Tensor
        and local.layout == torch.strided
    )


class HostState:
    """The slots of one optimizer. A slot lasts while its tensor keeps its size and dtype."""

    def __init__(self, config: SwapOptimizerConfig) -> None:
        self._config = config
        self.slots: defaultdict[Tensor, dict[str, Slot]] = defaultdict(dict)

    def has_master(self, param: Tensor) -> bool:
        return self._config.include_master_params and param.dtype in LOW_PRECISION

    def selects(self, param: Tensor, key: str) -> bool:
        keys = self._config.state_keys
        return param.numel() >= self._config.min_numel and (
            keys is None or key in keys or key == MASTER
        )

    def swaps(self, param: Tensor, key: str, value: object) -> bool:
        return is_full_size(param, value) and self.selects(param, key)

    def settle(
        self, state: Mapping[Tensor, dict[str, Any]], expected: Mapping[Tensor, dict[str, Any]]
    ) -> None:
        """Bring the swapped state into slots, and make slots for what is about to be created.

        `expected` gives each parameter's keys and dtypes, as far as they are known. A parameter on
        the host needs no slots: its state is stepped where it is.
        """
        wanted: list[tuple[Tensor, str, torch.dtype]] = []
        kept: defaultdict[Tensor, dict[str, Slot]] = defaultdict(dict)
        for param, coming in expected.items():
            weight, entry = local_or_self(param), state.get(param, {})
            if weight.device == HOST:
                continue
            present = {key: v.dtype for key, v in entry.items() if self.swaps(param, key, v)}
            for key, dtype in (present | coming).items():
                if key in entry and key not in present:
                    continue
                slot = self.slots[param].get(key)
                local = None if slot is None else local_or_self(slot.value)
                if local is not None and (local.dtype, local.shape) == (dtype, weight.shape):
                    kept[param][key] = self.slots[param][key]
                else:
                    wanted.append((param, key, dtype))
        self.slots = kept
        self._allocate(wanted)
        for param, slots in kept.items():
            entry = state.get(param, {})
            for key, slot in slots.items():
                if key in entry and entry[key] is not slot.value:
                    local_or_self(slot.value).copy_(local_or_self(entry[key]).detach())
                    entry[key] = slot.value

    def _allocate(self, wanted: list[tuple[Tensor, str, torch.dtype]]) -> None:
        """In the order of the parameters, so that any batch of them is one stretch of memory."""
        if not wanted:
            return
        models = [
            torch.empty_like(local_or_self(param), dtype=dtype, device="meta")
            for param, _, dtype in wanted
        ]
        sizes = [padded(model.nbytes) for model in models]
        for host_run in allocate_host([sizes], pin=any(sizes))[0]:
            run, offset = host_run.tensor(torch.uint8), 0
            for index in range(host_run.first, host_run.stop):
                (param, key, dtype), model = wanted[index], models[index]
                # A storage of its own, so that `torch.save` writes this tensor alone.
                storage = host_run.storage[offset : offset + model.nbytes]
                local = torch.empty(0, dtype=dtype, device=HOST)
                local.set_(storage, 0, model.shape, model.stride())
                self.slots[param][key] = Slot(sharded_like(param, local), run, offset)
                offset += sizes[index]
