"""What `plan` returns. docs/planning.md lists the fields."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from hyper_parallel.planner.cost import HOP_SECONDS
from hyper_parallel.planner.memory import PARTS, Offload
from hyper_parallel.text import printable, size_text, table_text

_OFFLOAD_NAMES = {"none": "none", "optimizer": "swap_optimizer", "all": "CPUOffloadPolicy"}


@dataclass(frozen=True)
class Choice:
    """One mesh and offload choice. Bytes are one rank's; the five parts add up to the device's."""

    replicate: int
    shard: int
    offload: Offload
    fits: bool
    device_bytes: int
    shards: int
    gradients: int
    optimizer: int
    gathered: int
    activations: int
    host_bytes: int
    sent_bytes: int
    host_copy_bytes: int
    transfer_seconds: float


@dataclass(frozen=True)
class ShardingPlan:
    """What `plan` found. Its `str` is the table, the verdict and the lines to paste."""

    model: str
    parameters: int
    devices: int
    usable_bytes: int
    counts_activations: bool
    assumptions: dict[str, Any]
    choices: tuple[Choice, ...]
    best: Choice | None
    code: str | None
    advice: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """All the fields, as values that JSON can hold."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        assumed = self.assumptions
        speed = {key: f"{assumed[key] / 1e9:g} GB/s" for key in assumed if key.endswith("_link")}
        lines = [
            f"{printable(self.model)}: {self.parameters:,} parameters on {self.devices:,} "
            f"device{'s' * (self.devices > 1)}, with {size_text(self.usable_bytes)} usable on each "
            f"({assumed['reserve']:.0%} in reserve)",
            "",
            table_text([_HEADINGS, *map(self._row, self.choices)], left=2),
            "",
            "Bytes are one rank's. The parts are as they stand when the device is fullest.",
            f"Assumed, not measured: nodes of {assumed['devices_per_node']} devices and "
            f"{assumed['host_memory'] / 1e9:g} GB of host memory, {assumed['backend']}, AdamW;",
            f"{speed['node_link']} inside a node, {speed['network_link']} between nodes, "
            f"{speed['host_link']} to the host, {HOP_SECONDS * 1e6:g} us a hop.",
        ]
        if not self.counts_activations:
            lines.append(
                "Activations are NOT counted. Give a batch (--sequence-length) to add them."
            )
        if self.best is None:
            return "\n".join([*lines, "", "Nothing fits.", *self.advice])
        mesh, offload = _mesh(self.best), _OFFLOAD_NAMES[self.best.offload]
        verdict = f"The fastest that fits is mesh {mesh} (replicate x shard), offload {offload}."
        if self.counts_activations:
            lines.append("auto_shard(memory=, batch=) can also spend what is left over on speed.")
        if self.devices > 1:
            verdict += " Under torchrun:"
        return "\n".join([*lines, "", verdict, "", self.code or ""])

    def _row(self, choice: Choice) -> list[str]:
        parts = [size_text(getattr(choice, part)) for part in PARTS]
        totals = (choice.device_bytes, choice.host_bytes, choice.sent_bytes, choice.host_copy_bytes)
        return [
            _mesh(choice),
            _OFFLOAD_NAMES[choice.offload],
            *parts[:-1],
            parts[-1] if self.counts_activations else "-",
            *map(size_text, totals),
            f"{choice.transfer_seconds:.4g} s",
            self._verdict(choice),
        ]

    def _verdict(self, choice: Choice) -> str:
        if choice.fits:
            return "best" if choice == self.best else "yes"
        return "no" if choice.device_bytes > self.usable_bytes else "no (host)"


_HEADINGS = [
    "mesh",
    "offload",
    *PARTS,
    "device",
    "host",
    "sent",
    "host copies",
    "transfers",
    "fits",
]


def _mesh(choice: Choice) -> str:
    return f"{choice.replicate} x {choice.shard}"
