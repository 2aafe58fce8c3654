"""The command line of `scripts/bench`."""

import argparse
import importlib
import importlib.util
import json
import signal
import sys
from pathlib import Path

from benchmarks.launch import RankFailed
from benchmarks.models import MODELS
from benchmarks.namespaces import Unavailable
from benchmarks.options import add_shared_options, fit_to_device, some_of
from benchmarks.report import as_record, as_table, describe_machine
from benchmarks.suites import SUITES

COMMANDS = {
    "checkpoints": "consolidating, saving and loading",
    "offload": "swapping and giving the device back",
    "modelled": "Llama-3-8B on a model of an H100 job",
    "allocator": "Llama-3-8B's memory and launches, under scripts/emulate-cuda",
    "switching": "unedited jobs with and without `run`, and whole_parameters",
    "chart": "draw the JSON of a run as an SVG",
}


def parse_arguments() -> argparse.Namespace:
    suites = {name: suite.summary for name, suite in SUITES.items()} | {"all": "all of these"}
    sections = {"suites": suites, "commands, each with its own --help": COMMANDS}
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Times the arms of each case in turn, in one run, and prints their medians.",
        epilog="\n\n".join(
            f"{title}:\n" + "\n".join(f"  {name:<23}{text}" for name, text in entries.items())
            for title, entries in sections.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", type=some_of(suites), metavar="SUITE", help="default: step")
    add_shared_options(parser, device="cpu")
    add("--models", type=some_of(MODELS), help=f"some of {','.join(MODELS)}")
    arms = dict.fromkeys(arm for suite in SUITES.values() for arm in suite.arms + suite.extra_arms)
    add("--arms", type=some_of(arms), help=f"some of {', '.join(arms)}")
    add("--no-memory", action="store_true", help="skip the steps that measure peak memory")
    add("--link-load", type=float, default=1.0, help="slow-link: wire time over compute time")
    add("--json", type=Path, metavar="FILE", help="write the results, with every round's time")
    args = parser.parse_intermixed_args()

    names = [name for group in args.suites for name in group] or ["step"]
    args.suites = {name: SUITES[name] for name in (SUITES if "all" in names else names)}
    fit_to_device(parser, args)
    offered = {arm for suite in args.suites.values() for arm in suite.arms + suite.extra_arms}
    if unused := set(args.arms or ()) - offered:
        parser.error(f"these suites have no arm {min(unused)}, only {', '.join(sorted(offered))}")
    if "deepspeed" in (args.arms or ()) and importlib.util.find_spec("deepspeed") is None:
        parser.error(
            "DeepSpeed is not installed. In an environment with torch and numpy, run "
            "`pip install --no-build-isolation deepspeed`, and set BENCH_PYTHON to its python."
        )
    if not 0 < args.link_load < 100:
        parser.error("--link-load must be between 0 and 100")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json} must name a file in a folder that exists")
    return args


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that ranks and hosts are removed
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        sys.exit(importlib.import_module(f"benchmarks.{sys.argv[1]}").main(sys.argv[2:]))

    args = parse_arguments()
    settings = {"device": args.device, "threads": args.threads, "memory": not args.no_memory}
    settings |= {"link_load": args.link_load} | ({"rounds": args.rounds} if args.rounds else {})
    machine = f"{describe_machine(args.device)}, {args.threads} thread(s) a rank"
    print(machine)
    records, failed = [], False
    for name, suite in args.suites.items():
        print(f"\n{name}: {suite.summary}", flush=True)
        for case in suite.cases(args.ranks, args.models, args.workloads, args.arms, **settings):
            try:
                result = suite.run(case)
            except (RankFailed, Unavailable) as error:
                print(f"{case.label} failed. {error}", file=sys.stderr)
                failed = True
                continue
            print(as_table(result), flush=True)
            records.append(as_record(name, case, result))
            if args.json:
                args.json.write_text(json.dumps({"machine": machine, "results": records}, indent=1))
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
