"""`plan`: checks the question, tries every mesh and offload choice, and picks one."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp

from hyper_parallel.device.capabilities import capabilities_of
from hyper_parallel.layout.sending import narrow_wire_wins
from hyper_parallel.planner import source, timeline
from hyper_parallel.planner.code import lines_to_paste
from hyper_parallel.planner.cost import Links, traffic
from hyper_parallel.planner.footprint import footprint
from hyper_parallel.planner.inventory import Inventory, take_inventory
from hyper_parallel.planner.memory import OFFLOADS, Setup, StepMemory, host_bytes
from hyper_parallel.planner.result import Choice, ShardingPlan
from hyper_parallel.sharding import MixedPrecisionPolicy
from hyper_parallel.sizes import LARGEST_COUNT, RESERVE, at_least, check_count, parse_size
from hyper_parallel.text import size_text

_BACKENDS = {"nccl": "cuda", "hccl": "npu"}
_DEFAULT_POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def plan(
    model: nn.Module | str | os.PathLike[str],
    *,
    devices: int,
    memory: int | str,
    batch: Any = None,
    micro_batches: int = 1,
    gradient_checkpointing: bool = False,
    mp_policy: fsdp.MixedPrecisionPolicy = _DEFAULT_POLICY,
    host_memory: int | str = "1TB",
    reserve: float = RESERVE,
    backend: str = "nccl",
    devices_per_node: int = 8,
    node_link: int | str = "200GB/s",
    network_link: int | str = "25GB/s",
    host_link: int | str = "20GB/s",
    lora_rank: int | None = None,
    offload_activations: bool = False,
) -> ShardingPlan:
    """Predict memory and traffic for each mesh and offload choice.

    It needs no process group and no device, so any one process may call it. A size is bytes or text
    such as `"80GB"`, and a speed is bytes a second or text such as `"400Gb/s"`.

    Args:
        model: An unsharded module, which does not change. Or a hub name, a config.json, or a folder
            with one.
        devices: The ranks in the job.
        memory: One device's memory.
        batch: One rank's inputs (a tensor, a tuple or a dict), or `(sequences, tokens)` for a
            transformers text model. Without it, activations are not counted.
        micro_batches: How many are accumulated in a step, each of them reduced.
        gradient_checkpointing: Whether to turn it on, for a transformers model.
        mp_policy: As for `fully_shard`.
        host_memory: What a node can give to offloading, for all its ranks.
        reserve: The share of `memory` left for the runtime, collectives and fragmentation.
        backend: `"nccl"` or `"hccl"`.
        devices_per_node: The ranks that share a node.
        node_link: The bus bandwidth of a collective inside a node.
        network_link: The same across nodes.
        host_link: The speed between a device and its host.
        lora_rank: For a name or a config.json: freeze the model in `param_dtype`, and train peft's
            LoRA of this rank on its linear layers. A module is planned with the adapters it has.
        offload_activations: As for `fully_shard`.

    Returns:
        Every choice, and the fastest that fits. Print it to see them.
    """
    counts = {"devices": devices, "micro_batches": micro_batches}
    for name, count in (counts | {"devices_per_node": devices_per_node}).items():
        check_count(name, count)
    if not isinstance(reserve, int | float) or not 0 <= reserve < 1:
        raise ValueError(f"reserve is a share of the memory, such as 0.1, not {reserve!r}.")
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {list(_BACKENDS)}, not {backend!r}.")
    if not isinstance(mp_policy, fsdp.MixedPrecisionPolicy):
        raise TypeError(f"mp_policy must be a MixedPrecisionPolicy, not {mp_policy!r}.")
    usable = int(parse_size("memory", memory) * (1 - reserve))
    host_limit = parse_size("host_memory", host_memory)
    speeds = {"node_link": node_link, "network_link": network_link, "host_link": host_link}
    links = Links(devices_per_node, *(parse_size(*each, rate=True) for each in speeds.items()))

    origin = None
    if isinstance(model, str | os.PathLike):
        model, origin = source.build(model)
        if lora_rank is not None:
            check_count("lora_rank", lora_rank)
            dtype = mp_policy.param_dtype or torch.float32
            model, origin = source.with_lora(model, origin, lora_rank, dtype)
    elif not isinstance(model, nn.Module):
        raise TypeError(f"plan takes a module, a name or a path, not a {type(model).__name__}.")
    elif lora_rank is not None:
        raise ValueError("lora_rank is for a name or a config.json. Plan get_peft_model's result.")
    switch = source.checkpointing_switch(model)
    checkpointing = switch if gradient_checkpointing else None
    if gradient_checkpointing and switch is None:
        raise ValueError(
            f"{type(model).__name__} has no gradient checkpointing to enable. Apply "
            "torch.utils.checkpoint in the model, and the plan will follow it."
        )
    inventory = take_inventory(model, mp_policy)
    events = timeline.of_model(model, inventory, mp_policy, batch, checkpointing)

    splits_units = capabilities_of(backend, _BACKENDS[backend]).splits_units
    search = _Search(inventory, events, splits_units, links, micro_batches, usable, host_limit)
    if offload_activations:
        search = search.offloading_activations()
    choices = search.choices(devices, _divisors(devices))
    fitting = [choice for choice in choices if choice.fits]
    best = min(fitting, key=lambda each: (each.transfer_seconds, each.device_bytes), default=None)
    suggest_checkpointing = switch is not None and not gradient_checkpointing
    return ShardingPlan(
        model=type(model).__name__ if origin is None else origin.title,
        parameters=inventory.parameters,
        devices=devices,
        usable_bytes=usable,
        counts_activations=batch is not None,
        assumptions={"backend": backend, "reserve": reserve, "host_memory": host_limit}
        | asdict(links),
        choices=tuple(choices),
        best=best,
        code=lines_to_paste(best, origin, mp_policy, checkpointing, offload_activations)
        if best
        else None,
        advice=() if best else search.advice(choices, reserve, suggest_checkpointing),
    )


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


@dataclass(frozen=True)
class _Search:
    inventory: Inventory
    events: Sequence[timeline.Event]
    splits_units: bool
    links: Links
    micro_batches: int
    usable: int
    host_limit: int
    parked: int = 0
    """The activations of a micro-batch that wait on the host."""

    def offloading_activations(self) -> "_Search":
        events = timeline.with_offloaded_activations(self.events)
        pairs = zip(self.events, events, strict=True)
        parked = max(whole.now.activations - rest.now.activations for whole, rest in pairs)
        return replace(self, events=events, parked=parked)

    def choices(self, devices: int, shard_counts: Sequence[int]) -> list[Choice]:
        setups = [
            Setup(devices // shard, shard, offload, self.micro_batches)
            for shard in shard_counts
            for offload in OFFLOADS
        ]
        return [self._choice(replace(each, narrow=self._travels_narrow(each))) for each in setups]

    def _travels_narrow(self, setup: Setup) -> bool:
        nodes = math.ceil(setup.shard / self.links.devices_per_node)
        nodes += nodes == 1 and not self.links.shards_share_a_node(setup)
        return narrow_wire_wins(setup.shard, nodes)

    def _choice(self, setup: Setup) -> Choice:
        sizes = [footprint(g, setup.shard, self.splits_units) for g in self.inventory.groups]
        step = StepMemory(self.inventory, sizes, self.events, setup)
        device, host = sum(step.peak.values()), self.parked
        host += host_bytes(sizes, setup, step.swapped)
        moved = traffic(step, sizes, setup, self.links, self.parked)
        on_node = host * self._ranks_on_a_node(setup.replicate * setup.shard)
        return Choice(
            setup.replicate,
            setup.shard,
            setup.offload,
            fits=device <= self.usable and on_node <= self.host_limit,
            device_bytes=device,
            **step.peak,
            host_bytes=host,
            sent_bytes=moved.sent,
            host_copy_bytes=moved.host_copies,
            transfer_seconds=moved.seconds,
        )

    def _ranks_on_a_node(self, devices: int) -> int:
        return min(devices, self.links.devices_per_node)

    def advice(self, choices: list[Choice], reserve: float, checkpointing: bool) -> tuple[str, ...]:
        """Each of these would make something fit."""
        devices = choices[0].replicate * choices[0].shard
        ranks = self._ranks_on_a_node(devices)
        lines = []
        if sizes := [c.device_bytes for c in choices if c.host_bytes * ranks <= self.host_limit]:
            lines.append(f"Devices with {at_least(min(sizes) / (1 - reserve))} of memory would do.")
        if on_host := [c.host_bytes for c in choices if c.device_bytes <= self.usable]:
            lines.append(f"{at_least(min(on_host) * ranks)} of host memory a node would do.")
        more = devices * 2
        longest = max((s[0] for g in self.inventory.groups for s in g.shapes if s), default=1)
        while more <= LARGEST_COUNT and not any(c.fits for c in self.choices(more, [more])):
            # Past the longest first dimension, more shards only add padding.
            more = more * 2 if more < longest else LARGEST_COUNT + 1
        if more <= LARGEST_COUNT:
            lines.append(f"{more:,} devices would do.")
        else:
            lines.append("More devices would not: each holds whole units and its own activations.")
        shard_counts = _divisors(devices)
        narrow = tuple(replace(g, reduce_dtype=g.compute_dtype) for g in self.inventory.groups)
        if narrow != self.inventory.groups:
            narrower = replace(self, inventory=replace(self.inventory, groups=narrow))
            if any(choice.fits for choice in narrower.choices(devices, shard_counts)):
                lines.append("Reducing gradients in the dtype of the computation would do.")
        offloading = (
            () if self.parked else self.offloading_activations().choices(devices, shard_counts)
        )
        if any(choice.fits for choice in offloading):
            lines.append("offload_activations=True (--offload-activations) would do.")
        bare = [e._replace(peak=_bare(e.peak), now=_bare(e.now)) for e in self.events]
        if bare != self.events:
            without = replace(self, events=bare).choices(devices, shard_counts)
            if room := [self.usable - c.device_bytes for c in without if c.fits]:
                lines.append(
                    f"Activations of at most {size_text(max(room))} would do. Try a smaller batch"
                    + (" or gradient checkpointing." if checkpointing else ".")
                )
        return tuple(lines)


def _bare(load: timeline.Load) -> timeline.Load:
    return load._replace(activations=0)
