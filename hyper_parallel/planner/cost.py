"""The cost model: the time that a step's transfers would take one after another.

Computation is the same for every choice, so it is left out, and so is overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from hyper_parallel.planner.footprint import Footprint
from hyper_parallel.planner.memory import Setup, StepMemory

HOP_SECONDS = 5e-6


@dataclass(frozen=True)
class Links:
    """Assumed bytes a second, for each device."""

    devices_per_node: int
    node_link: int
    network_link: int
    host_link: int

    def shards_share_a_node(self, setup: Setup) -> bool:
        one_node = setup.shard * setup.replicate <= self.devices_per_node
        return one_node or self.devices_per_node % setup.shard == 0


@dataclass(frozen=True)
class Traffic:
    sent: int
    host_copies: int
    seconds: float


def traffic(
    step: StepMemory, sizes: Sequence[Footprint], setup: Setup, links: Links, parked: int
) -> Traffic:
    shard, replicate, repeats = setup.shard, setup.replicate, setup.micro_batches
    pieces = repeats * sum(size.piece for size in step.gathers)
    reduced = repeats * sum(size.reduced for size in step.reductions)
    among_shards = (pieces + repeats * step.scattered) * (shard - 1)
    among_replicas = 2 * reduced * (replicate - 1) // replicate
    hops = (len(step.gathers) + len(step.reductions)) * (shard - 1)
    hops += 2 * len(step.reductions) * (replicate - 1)

    host_copies, host_work = 2 * sum(step.swapped), 0
    if setup.offload == "all":
        host_copies = pieces + repeats * sum(size.gradient for size in step.reductions)
        # AdamW reads the gradient, and reads and writes the weight and both moments.
        host_work = 7 * sum(size.gradient for size in sizes)
    host_copies += 2 * repeats * parked

    one_node = shard * replicate <= links.devices_per_node
    seconds = (
        among_shards / (links.node_link if links.shards_share_a_node(setup) else links.network_link)
        + among_replicas / (links.node_link if one_node else links.network_link)
        + (host_copies + host_work) / links.host_link
        + repeats * hops * HOP_SECONDS
    )
    return Traffic(among_shards + among_replicas, host_copies, seconds)
