"""What `profile` yields."""

from dataclasses import dataclass, field

from hyper_parallel.text import size_text, table_text

CAUSES = GATHERS, REDUCTIONS, COPIES, HOST_STEP = "gathers", "reductions", "copies", "host step"
OPTIMIZER_STATE = "optimizer state"
_REMEDIES = {
    GATHERS: "Keep units gathered with auto_shard(memory=, batch=), or shard over fewer ranks.",
    REDUCTIONS: "Try a larger batch, or accumulate under set_requires_gradient_sync(False).",
    COPIES: "Offload fewer units with auto_shard(memory=, batch=), or try a larger batch.",
    HOST_STEP: "Under CPUOffloadPolicy, try hyper_parallel.optim.AdamW(overlap=True).",
}
_WORTH_ADVICE = 0.1  # of the time


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.1f}"


@dataclass
class Report:
    """One rank's figures for the whole block. They are filled in when it ends.

    Attributes:
        seconds: How long the block took.
        waits: By unit and then by cause, the seconds for which the computation was held up.
        peak: By holder, the bytes in use when the device was fullest.
    """

    seconds: float = 0.0
    waits: dict[str, dict[str, float]] = field(default_factory=dict)
    peak: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        if not self.waits:
            return "The profile is still running. Print it after the block."
        totals = {cause: sum(row[cause] for row in self.waits.values()) for cause in CAUSES}
        rows = [
            [name, *(_milliseconds(row[cause]) for cause in CAUSES)]
            for name, row in [*self.waits.items(), ("total", totals)]
        ]
        waited, worst = sum(totals.values()), max(CAUSES, key=totals.__getitem__)
        lines = [
            f"Of {_milliseconds(self.seconds)} ms, the computation waited {_milliseconds(waited)} "
            f"({waited and waited / self.seconds:.0%}):",
            table_text([["unit", *CAUSES], *rows], left=1),
        ]
        if totals[worst] > _WORTH_ADVICE * self.seconds:
            lines.append(
                f"Most of that is for {'the ' * (worst == HOST_STEP)}{worst}. {_REMEDIES[worst]}"
            )
        lines += [
            "",
            f"At the peak, {size_text(sum(self.peak.values()))} were held by:",
            table_text([[name, size_text(size)] for name, size in self.peak.items()], left=1),
        ]
        if not self.peak.get(OPTIMIZER_STATE):
            lines.append("Optimizer state is told from the rest only if the block has a step.")
        return "\n".join(lines)
