"""What is measured, and what comes back."""

import math
import statistics
from dataclasses import dataclass, field

from benchmarks.models import WORKLOADS, Workload


@dataclass(frozen=True)
class Case:
    arms: tuple[str, ...]
    mesh: tuple[int, ...]
    device: str = "cpu"
    model: str = "gpt"
    workload: str = "wide"
    rounds: int = 9
    threads: int = 1
    bf16_offload: bool = False
    fp32_products: bool = False
    reshard: bool = True
    fake_peers: bool = False
    memory: bool = True
    link_load: float = 1.0

    @property
    def size(self) -> Workload:
        return WORKLOADS[self.workload]

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh)

    @property
    def label(self) -> str:
        return f"{self.model} {self.workload}, mesh {'x'.join(map(str, self.mesh))}"


@dataclass
class Result:
    label: str
    samples_ms: dict[str, list[float]]
    """Each arm's time in each round."""
    peak_mib: dict[str, float] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    compared: bool = True
    """Whether all arms do the same job, so that each has a ratio to ours."""

    @property
    def median_ms(self) -> dict[str, float]:
        return {arm: statistics.median(times) for arm, times in self.samples_ms.items()}

    def over(self, peer: str) -> dict[str, float]:
        """Each other arm's speed as a multiple of this one's, if it ran, under a label."""
        medians = self.median_ms
        others = [arm for arm in medians if arm != peer and peer in medians]
        return {f"{arm}, speed over {peer}": medians[peer] / medians[arm] for arm in others}

    @property
    def speedups(self) -> dict[str, float]:
        """Our speed as a multiple of each other arm's."""
        medians = self.median_ms
        ours = next((arm for arm in medians if arm.startswith("ours")), None)
        if ours is None or not self.compared:
            return {}
        return {arm: time / medians[ours] for arm, time in medians.items() if arm != ours}
