"""`scripts/check-device`: the tests and the comparison with FSDP2 on one machine, in brief."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
from typing import Any, TextIO

from benchmarks.launch import ROOT, RankFailed
from benchmarks.options import add_shared_options, fit_to_device
from benchmarks.report import as_table, describe_machine
from benchmarks.suites import SUITES
from hyper_parallel.device.discovery import default_device_type

LOG = ROOT / "build" / "check-device.log"
CASTING_ARMS = ("ours-host-cast", "ours-device-cast", "fsdp2")
# Each is a suite, its arms, and what is changed.
BENCHMARKS: list[tuple[str, tuple[str, ...], dict[str, Any]]] = [
    ("step", ("ours", "fsdp2", "limit"), {}),
    ("bf16-offload", CASTING_ARMS, {}),
    ("one-of-eight", ("ours", "fsdp2"), {}),
    ("one-of-eight", CASTING_ARMS, {"bf16_offload": True}),
    ("host", ("ours", "fsdp2"), {}),
]


def run_tests(device: str, log: TextIO) -> bool:
    if missing := [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        print(f"tests: NOT RUN. They need: {sys.executable} -m pip install {' '.join(missing)}")
        return False
    print("tests (those that need more devices than there are skip)", flush=True)
    options = ["-q", "-rfE", "--continue-on-collection-errors", "-m", f"ranks(device='{device}')"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/distributed", *options],
        cwd=ROOT,
        env=os.environ | {"HP_TEST_DEVICES": device},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    log.write(result.stdout)
    lines = result.stdout.splitlines()
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    for line in failures[:10] + lines[-1:]:
        print(f"  {line}")
    return result.returncode == 0


def run_benchmarks(args: argparse.Namespace, log: TextIO) -> bool:
    workloads = args.workloads or ["deep" if args.device in ("cpu", "sim") else "large"]
    shared = {"device": args.device, "threads": args.threads}
    shared |= {"rounds": args.rounds} if args.rounds else {}
    sound = True
    for name, arms, settings in BENCHMARKS:
        suite = SUITES[name]
        print(f"\n{suite.summary}{', in bf16 with offload' if settings else ''}", flush=True)
        for case in suite.cases(args.ranks, ["llama"], workloads, arms, **shared, **settings):
            try:
                print(as_table(suite.run(case)), flush=True)
            except RankFailed as error:
                print(error, file=log, flush=True)
                print(f"  FAILED: {str(error).strip().splitlines()[-1]}")
                sound = False
    return sound


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the ranks are ended
    parser = argparse.ArgumentParser(prog="scripts/check-device", description=__doc__)
    add_shared_options(parser, default_device_type())
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmarks")
    args = parser.parse_args()
    fit_to_device(parser, args)

    print(f"{describe_machine(args.device)}; {args.ranks} rank(s), {args.threads} thread(s) each")
    if args.device == "sim":
        print("The simulated device's times say nothing of a real one's.")
    LOG.parent.mkdir(exist_ok=True)
    with LOG.open("w") as log:
        tested = args.no_tests or run_tests(args.device, log)
        measured = run_benchmarks(args, log)
    if not (tested and measured):
        sys.exit(f"\nNot everything passed. The details are in {LOG}.")
    print("\nEverything that ran passed.")


if __name__ == "__main__":
    main()
