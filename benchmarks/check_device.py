"""`scripts/check-device`: the tests and the comparison with FSDP2 on one machine, in brief."""

import argparse
import importlib.util
import math
import os
import re
import signal
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.device_tests import Verdict, run_tests
from benchmarks.features import measure_features
from benchmarks.launch import ROOT, RankFailed
from benchmarks.options import add_shared_options, fit_to_device, positive
from benchmarks.report import as_table, describe_machine
from benchmarks.suites import SUITES
from benchmarks.torch_names import measure_torch_names
from hyper_parallel.device.discovery import default_device_type
from tests import emulated_cuda

CASTING_ARMS = ("ours-host-cast", "ours-device-cast", "fsdp2")
# Each is a suite, its arms, and what is changed. All but the last three say much on one device.
BENCHMARKS: list[tuple[str, tuple[str, ...], dict[str, Any]]] = [
    ("one-of-eight", ("ours", "fsdp2"), {}),
    ("features", (), {}),
    ("torch-names", (), {}),
    ("offload-features", (), {}),
    ("one-of-eight", CASTING_ARMS, {"bf16_offload": True}),
    ("step", ("ours", "fsdp2", "limit"), {}),
    ("host", ("ours", "fsdp2"), {}),
    ("bf16-offload", CASTING_ARMS, {}),
]
BENCHMARKS_SHARE = 0.25
"""Of the time. They get more if the tests end early."""
TESTS_NEED = ("pytest", "hypothesis", "numpy", "xxhash")
MOST_RANKS = 4
PROBE = "tests/device/test_hardware.py::test_four_ranks_can_talk"
PROBE_SECONDS = 90
SHARING = {
    "nccl": "NCCL, with ranks that share a GPU and talk through sockets",
    "gloo": "gloo with CUDA tensors wherever ranks share a GPU, so NOT NCCL",
}


class Report:
    """Every line is in the files at once, so that a run that is killed still tells something."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.summary, self.details = folder / "check-device.txt", folder / "check-device.log"
        for path in self.summary, self.details:
            path.write_text("")
        self.counts: Counter[str] = Counter()

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self.summary.open("a") as file:
            print(line, file=file)

    def keep(self, title: str, detail: str) -> None:
        with self.details.open("a") as file:
            print(f"===== {title}\n{detail}\n", file=file)

    def add(self, verdict: Verdict) -> None:
        self.counts[verdict.status] += 1
        name = verdict.test.removeprefix("tests/")
        took = f" ({verdict.seconds:.0f} s)" if verdict.seconds >= 1 else ""
        why = f": {gist(verdict.detail)}" if verdict.detail else ""
        status = "FAILED" if verdict.status == "failed" else verdict.status
        self.say(f"  {status:<11}{name}{took}{why}")
        if verdict.status == "failed":
            self.keep(name, verdict.detail)


def gist(detail: str) -> str:
    """The first error in a report, which the other ranks' mostly follow from."""
    found = re.search(r"^(?:E +)?([\w.]*(?:Error|Exception):.*)", detail, re.MULTILINE)
    return (found[1] if found else " ".join(detail.split("\n")[:2]))[:200]


def choose_sharing(report: Report, deadline: float) -> dict[str, str]:
    """The environment in which ranks can share a GPU, on the best backend that allows it."""
    for backend, description in SHARING.items():
        environment = {"HP_TEST_SHARING": backend, "GLOO_SOCKET_IFNAME": "lo"}
        limit = min(deadline, time.monotonic() + PROBE_SECONDS)
        verdicts = list(run_tests([PROBE], "cuda", 1, limit, environment | {"NCCL_DEBUG": "WARN"}))
        if [verdict.status for verdict in verdicts] == ["passed"]:
            report.say(f"backend: {description}")
            return environment
        detail = "\n".join(verdict.detail or verdict.status for verdict in verdicts)
        report.say(f"{backend} did not run {MOST_RANKS} ranks on these GPUs: {gist(detail)}")
        report.keep(f"the probe of {backend}", detail)
    report.say("backend: NCCL, without the tests that have more ranks than there are GPUs")
    return {"HP_TEST_SHARING": ""}


def check_tests(args: argparse.Namespace, report: Report, deadline: float) -> None:
    if missing := [name for name in TESTS_NEED if not importlib.util.find_spec(name)]:
        advice = f"not run. They need: {sys.executable} -m pip install {' '.join(missing)}"
        report.add(Verdict("the tests", "failed", advice))
        return
    environment = {"HF_HUB_OFFLINE": "1"}
    if args.device == "cuda" and torch.accelerator.device_count() < MOST_RANKS:
        environment |= choose_sharing(report, deadline)
    else:
        report.say("backend: the device's own")
    report.say(f"\ntests, {args.jobs} at a time")
    for verdict in run_tests(args.tests, args.device, args.jobs, deadline, environment):
        report.add(verdict)
    if not report.counts["passed"]:
        report.add(Verdict("the tests", "failed", "none passed"))


def check_speed(args: argparse.Namespace, report: Report, deadline: float) -> None:
    usual = "deep" if args.device in ("cpu", "sim") else "large"
    workloads = args.workloads or ["tiny" if emulated_cuda.is_active() else usual]
    shared = {"device": args.device, "threads": args.threads}
    shared |= {"rounds": args.rounds} if args.rounds else {}
    for name, arms, settings in BENCHMARKS:
        suite = SUITES[name]
        report.say(f"\n{suite.summary}{', in bf16 with offload' if settings else ''}")
        if suite.measure in (measure_features, measure_torch_names) and args.ranks == 1:
            # One rank alone sends nothing, and would hold all of the host's work.
            suite = replace(suite, meshes=((8,),), settings=suite.settings | {"fake_peers": True})
        for case in suite.cases(args.ranks, ["llama"], workloads, arms, **shared, **settings):
            title = f"{name}, {case.label}"
            if time.monotonic() >= deadline:
                report.add(Verdict(title, "left out"))
                continue
            try:
                report.say(as_table(suite.run(case, deadline)))
                report.counts["measured"] += 1
            except RankFailed as error:
                report.add(Verdict(title, "failed", str(error)))
            except TimeoutError:
                report.add(Verdict(title, "unfinished"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-device", description=__doc__)
    add_shared_options(parser, default_device_type())
    add, jobs = parser.add_argument, min(max((os.cpu_count() or 1) // MOST_RANKS, 1), 6)
    add("tests", nargs="*", default=["tests"], help="files or tests (default: all)")
    add("--minutes", type=float, default=9, help="the rest is left out (default: %(default)s)")
    add("--jobs", type=positive, default=jobs, help="tests at a time (default: %(default)s)")
    add("--output", type=Path, default=ROOT / "build", help="the report's folder (default: build)")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--no-tests", action="store_true", help="run only the benchmarks")
    only("--no-benchmarks", action="store_true", help="run only the tests")
    args = parser.parse_args()
    if not 0 < args.minutes < math.inf:
        parser.error("--minutes must be more than 0")
    if args.output.is_file():
        parser.error(f"--output {args.output} must name a folder")
    fit_to_device(parser, args)
    return args


def main() -> None:
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the ranks are ended
    args = parse_arguments()
    report, seconds = Report(args.output), 60 * args.minutes
    report.say(describe_machine(args.device))
    if args.device == "sim" or emulated_cuda.is_active():
        report.say("This device is not real, and its times say nothing of a real one's.")
    if not args.no_tests:
        share = 1 if args.no_benchmarks else 1 - BENCHMARKS_SHARE
        check_tests(args, report, started + share * seconds)
    if not args.no_benchmarks:
        report.say(f"\nbenchmarks, on {args.ranks} rank(s) of {args.threads} thread(s)")
        check_speed(args, report, started + seconds)

    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items())
    report.say(f"\n{counts}, in {time.monotonic() - started:.0f} s")
    if report.counts["left out"] or report.counts["unfinished"]:
        report.say("Time ran out. Name the tests that are left, or give it more --minutes.")
    if report.counts["failed"]:
        report.say(f"Not everything passed. The details are in {report.details}.")
        sys.exit(1)
    report.say("Everything that ran to its end passed.")


if __name__ == "__main__":
    main()
