"""`auto_shard(memory=)`: offloads as few units as a device's memory allows."""

import bisect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed import fsdp

from hyper_parallel.blocks import UnitChoice
from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.device.memory import available
from hyper_parallel.planner import timeline
from hyper_parallel.planner.footprint import footprint
from hyper_parallel.planner.inventory import Inventory, take_inventory
from hyper_parallel.planner.memory import Setup, StepMemory
from hyper_parallel.sharding import CPUOffloadPolicy, OffloadPolicy
from hyper_parallel.sizes import RESERVE, at_least, parse_budget
from hyper_parallel.text import size_text

_MICRO_BATCHES = 2
"""Gradient shards are then there throughout, so the choice also holds under accumulation."""


def _offload_order(inventory: Inventory, in_order_of_use: Sequence[str]) -> list[set[str]]:
    """The last first, since their updates have the longest to finish. Tied units go together."""
    lots: list[set[str]] = []
    for name in reversed(in_order_of_use):
        groups = set(inventory.units[name])
        tied = [lot for lot in lots if any(groups.intersection(inventory.units[n]) for n in lot)]
        lots = [lot for lot in lots if lot not in tied] + [{name}.union(*tied)]
    return lots


class _Peaks:
    def __init__(
        self, batch: Any, units: Sequence[UnitChoice], mesh_info: MeshInfo, given: Mapping[str, Any]
    ) -> None:
        model, policy = units[-1].module, given["mp_policy"]
        self._inventory = take_inventory(model, policy, [u for u in units if not u.conditional])
        self._events = timeline.of_model(model, self._inventory, policy, batch)
        if given["offload_activations"] and mesh_info.device.type != "cpu":
            self._events = timeline.with_offloaded_activations(self._events)
        self._shape = mesh_info.size // mesh_info.shard_count, mesh_info.shard_count
        splits_units = mesh_info.shards is not None and mesh_info.shards.capabilities.splits_units
        self._sizes = [footprint(g, self._shape[1], splits_units) for g in self._inventory.groups]
        whole = {*(given["ignored_params"] or ()), *(given["replicate_params"] or ())}
        self._unsharded = sum(p.nbytes * (4 if p.requires_grad else 1) for p in whole)
        # Ranks' batches may take different paths, so what they agree on follows the model's order.
        in_model = [name for name, _ in model.named_modules() if name in self._inventory.units]
        self.lots = _offload_order(self._inventory, in_model) * (mesh_info.device.type != "cpu")

    def offloaded(self, count: int) -> set[str]:
        return set().union(*self.lots[:count])

    def of(self, offloaded: int) -> int:
        on_host = frozenset(
            g for name in self.offloaded(offloaded) for g in self._inventory.units[name]
        )
        setup = Setup(*self._shape, "none", _MICRO_BATCHES, on_host)
        step = StepMemory(self._inventory, self._sizes, self._events, setup)
        return sum(step.peak.values()) + self._unsharded


def _refusal(memory: object, least: int, batch: Any, offloads_activations: bool) -> ValueError:
    others = "a smaller batch, activation checkpointing" + ", offload_activations=True" * (
        not offloads_activations
    )
    return ValueError(
        f"memory={memory!r} is too little: this model needs {size_text(least)} on each device, "
        f"and {RESERVE:.0%} is left for the runtime. memory='{at_least(least / (1 - RESERVE))}' "
        f"would do" + ("." if batch is None else f". So may {others}.")
    )


def offload_within(
    memory: int | str,
    batch: Any,
    units: Sequence[UnitChoice],
    mesh_info: MeshInfo,
    given: Mapping[str, Any],
) -> dict[str, dict[str, Any]]:
    """Collective. Each unit's offload policy, to suit the rank that has the least room.

    `units` ends in the root, and `given` has all of `fully_shard`'s arguments.
    """
    with mesh_info.ranks.raising_together():
        size = parse_budget(memory)
        usable = (size if isinstance(size, int) else available(mesh_info.device)) * (1 - RESERVE)
        if batch is None:
            message = "Without a batch, offload is chosen as if there were no activations."
            warnings.warn(message, stacklevel=3)
        peaks = _Peaks(batch, units, mesh_info, given)
        most = len(peaks.lots)
        if (least := peaks.of(most)) > usable:
            raise _refusal(memory, least, batch, given["offload_activations"])
        needed = bisect.bisect_left(range(most), True, key=lambda n: peaks.of(n) <= usable)
    (needed,) = mesh_info.ranks.max([needed])

    policy, offloaded = given["offload_policy"], peaks.offloaded(needed)
    policy = policy if isinstance(policy, fsdp.CPUOffloadPolicy) else CPUOffloadPolicy()
    planned = sorted((unit.name for unit in units if not unit.conditional), key=len, reverse=True)
    chosen = {}
    for unit in units:
        # A conditional unit is gathered with the one around it.
        name = next(n for n in planned if not n or f"{unit.name}.".startswith(f"{n}."))
        chosen[unit.name] = {"offload_policy": policy if name in offloaded else OffloadPolicy()}
    return chosen
