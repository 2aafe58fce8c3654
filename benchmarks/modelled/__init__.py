"""One rank of three Llama-3-8B jobs on the paced simulated device: modelled, not measured."""

import argparse
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.arms import LIBRARIES
from benchmarks.cases import Case, Result
from benchmarks.launch import launch
from benchmarks.modelled.jobs import JOBS, measure
from benchmarks.modelled.llama import LAYERS
from benchmarks.options import positive, some_of
from benchmarks.report import describe_machine

LEGEND = """All figures are modelled, in ms a step; the host's own work is real.
kernels: on the compute stream. beside: on other streams. link, upload, download: time busy."""


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench modelled", description=__doc__)
    add = parser.add_argument
    add("--jobs", type=some_of(JOBS), default=list(JOBS), help=f"some of {','.join(JOBS)}")
    add("--arms", type=some_of(LIBRARIES), default=list(LIBRARIES), help="some of ours,fsdp2")
    add("--steps", type=positive, default=3, help="timed steps in each process (default: 3)")
    add("--rounds", type=positive, default=1, help="processes for each arm, in turn (default: 1)")
    add("--layers", type=positive, default=LAYERS, help="fewer, to try the benchmark itself")
    add("--trace", type=Path, metavar="FOLDER", help="write JOB-ARM.json there, a Chrome trace")
    args = parser.parse_args(argv)
    if args.trace:
        args.trace = args.trace.expanduser().resolve()
        try:
            args.trace.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--trace {args.trace} must name a folder: {error.strerror}")
    return args


def cells(arm: str, results: Sequence[Result]) -> dict[str, str]:
    steps = [time for result in results for time in result.samples_ms[arm]]
    step, last = statistics.median(steps), results[-1]
    return {
        "over compute": f"{step / last.figures['compute']:.3f}",
        "step": f"{step:.0f}",
        "range": f"{min(steps):.0f}-{max(steps):.0f}",
        **{name: f"{time:.1f}" for name, time in last.figures.items()},
        "peak GiB": f"{last.peak_mib[arm] / 1024:.2f}",
    }


def main(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
    print(describe_machine("sim"), LEGEND, sep="\n")
    for name in args.jobs:
        job = JOBS[name]
        results: dict[str, list[Result]] = {arm: [] for arm in args.arms}
        for arm in list(results) * args.rounds:
            trace = args.trace and args.trace / f"{name}-{arm}.json"
            case = Case((arm,), (job.ranks,), "sim", rounds=args.steps, fake_peers=True)
            results[arm].append(launch(functools.partial(measure, job, args.layers, trace), case))
        rows = {arm: cells(arm, found) for arm, found in results.items()}
        print(f"\n{name}: {job.summary}")
        for label, row in {"": {title: title for title in rows[args.arms[0]]}, **rows}.items():
            line = "".join(f"{cell:>{max(len(title), 9) + 1}}" for title, cell in row.items())
            print(f"  {label:<6}{line}", flush=True)
    return 0
