"""Results as a table and as JSON."""

import dataclasses
import os
import platform
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import Case, Result


def describe_machine(device: str) -> str:
    processor = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = (line for line in cpuinfo.read_text().splitlines() if line.startswith("model name"))
        processor = next(names, processor).split(":")[-1].strip()
    name = device
    if device not in ("cpu", "sim"):
        module = torch.get_device_module(device)
        model = module.get_device_name() if hasattr(module, "get_device_name") else device
        name = f"{module.device_count()} x {model}"
    return f"torch {torch.__version__}, device {name}, {os.cpu_count()} cores of {processor}"


def spread(samples: list[float]) -> float:
    """Half the distance between the quartiles, as a share of the median."""
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / 2 / median


def as_table(result: Result) -> str:
    columns = {
        "ms": {arm: f"{time:.1f}" for arm, time in result.median_ms.items()},
        "+-": {arm: f"{spread(ms):.0%}" for arm, ms in result.samples_ms.items() if len(ms) > 1},
        "our speed": {arm: f"{ratio:.2f}x" for arm, ratio in result.speedups.items()},
        "peak MiB": {arm: f"{peak:.1f}" for arm, peak in result.peak_mib.items()},
    }
    columns = {title: cells for title, cells in columns.items() if cells}
    lines = [f"{result.label:<30}" + "".join(f"{title:>11}" for title in columns)]
    for arm in result.samples_ms:
        lines.append(f"  {arm:<28}" + "".join(f"{c.get(arm, ''):>11}" for c in columns.values()))
    lines += [f"  {name}: {value:.2f}" for name, value in result.figures.items()]
    return "\n".join(lines)


def as_record(suite: str, case: Case, result: Result) -> dict[str, Any]:
    return {
        "suite": suite,
        "case": dataclasses.asdict(case),
        "median_ms": result.median_ms,
        "speedups": result.speedups,
        **dataclasses.asdict(result),
    }
