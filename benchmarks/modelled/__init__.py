"""One rank of Llama 3 jobs on the paced simulated device: modelled, not measured.

Every arm runs the same script, which knows only torch's names. `ours` calls `replace_fsdp2()`
first, and `auto` calls `replace_fsdp2(memory="auto")`. The tuned jobs also edit the script.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.cases import Case, Result
from benchmarks.launch import RankFailed, fork
from benchmarks.modelled.jobs import JOBS, TUNED, UNEDITED
from benchmarks.modelled.rank import ARMS, TIMES, measure
from benchmarks.options import positive, some_of
from benchmarks.report import describe_machine
from hyper_parallel.sizes import parse_size

LEGEND = """All figures are modelled, for a step, or for a forward where only forwards are timed.
Offloaded jobs run on this machine's clock and follow its load. The others repeat exactly."""
DETAILS = """In ms. compute: the model's. kernels: the rest on its stream. beside: on other streams.
The host is the limit where it hardly waits."""


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench modelled", description=__doc__)
    add = parser.add_argument
    names = f"unedited: {', '.join(UNEDITED)}. Tuned: {', '.join(TUNED)}"
    add("--jobs", type=some_of(JOBS), default=list(JOBS), help=f"default: all. {names}")
    add("--arms", type=some_of(ARMS), default=ARMS, help=f"some of {','.join(ARMS)}")
    add("--memory", default="80GB", help="the size of the device (default: %(default)s)")
    add("--steps", type=positive, default=2, help="timed, after the warm-up (default: %(default)s)")
    add("--layers", type=positive, help="fewer, to try the benchmark itself")
    add("--details", action="store_true", help="also show where each arm's time goes")
    add("--trace", type=Path, metavar="FOLDER", help="write JOB-ARM.json there, a Chrome trace")
    args = parser.parse_args(argv)
    args.arms = [arm for arm in ARMS if arm in args.arms]
    try:
        args.memory = parse_size("--memory", args.memory)
    except ValueError as error:
        parser.error(str(error))
    if args.trace:
        args.trace = args.trace.expanduser().resolve()
        try:
            args.trace.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--trace {args.trace} must name a folder: {error.strerror}")
    return args


def run_job(name: str, args: argparse.Namespace) -> dict[str, Result | None]:
    """Each arm's result, or `None` if it failed. A tuned job has no arm `auto`."""
    job = JOBS[name]
    job = job.but(shape=replace(job.shape, layers=args.layers or job.shape.layers))
    results: dict[str, Result | None] = {}
    for arm in [arm for arm in args.arms if arm != "auto" or not job.tuning]:
        trace = args.trace and args.trace / f"{name}-{arm}.json"
        case = Case((arm,), (job.ranks,), "sim", rounds=args.steps, fake_peers=True)
        try:
            results[arm] = fork(functools.partial(measure, job, args.memory, trace), case)
        except RankFailed as error:
            print(f"{name} failed in the arm {arm}. {error}", file=sys.stderr)
            results[arm] = None
    return results


def cells(arms: Sequence[str], results: dict[str, Result | None]) -> dict[str, str]:
    """A row of the table, by the titles of its columns."""
    steps = {arm: result.median_ms[arm] for arm, result in results.items() if result}

    def each(show: Callable[[str, Result], str]) -> str:
        return " / ".join(show(arm, found) if (found := results.get(arm)) else "-" for arm in arms)

    row = {"ms": each(lambda arm, _: f"{steps[arm]:,.{int(steps[arm] < 100)}f}")}
    for arm in arms[1:] if "fsdp2" in arms else ():
        both = {arm, "fsdp2"} <= set(steps)
        row[f"speed over FSDP2's: {arm}"] = f"{steps['fsdp2'] / steps[arm]:.2f}" if both else "-"
    return row | {
        "GB on a device's link": each(lambda _, result: f"{result.figures['links']:.1f}"),
        "GB on a node's network": each(lambda _, result: f"{result.figures['network']:.1f}"),
        "peak GiB": each(lambda arm, result: f"{result.peak_mib[arm] / 1024:.1f}"),
    }


def print_row(row: Iterable[str]) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def print_header(titles: Sequence[str]) -> None:
    print()
    print_row(titles)
    print("|---" * len(titles) + "|")


def main(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
    print(describe_machine("sim"), LEGEND, sep="\n")
    print(f"A cell is {' / '.join(args.arms)}, on a device of {args.memory / 1e9:.0f} GB.")
    print_header(["job", *cells(args.arms, {})])
    results: dict[tuple[str, str], Result | None] = {}
    for name in args.jobs:
        found = run_job(name, args)
        print_row([name, *cells(args.arms, found).values()])
        results |= {(name, arm): result for arm, result in found.items()}
    if args.details:
        print(f"\n{DETAILS}")
        print_header(["job", "arm", *TIMES])
        for labels, result in results.items():
            if result:
                print_row([*labels, *(f"{result.figures[kind]:.1f}" for kind in TIMES)])
    return int(None in results.values())
