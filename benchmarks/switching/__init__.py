"""Jobs that know nothing of this library, with and without `run`; and handing weights over."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.cases import Case, Result
from benchmarks.launch import ROOT, RankFailed, launch
from benchmarks.models import WORKLOADS
from benchmarks.options import positive, some_of
from benchmarks.report import as_table, describe_machine
from benchmarks.switching.weights import measure

JOBS = ROOT / "benchmarks/unedited"
SUITES = {
    "script": "a step of an FSDP2 script, under torchrun",
    "lora": "a step of an FSDP2 script that trains adapters of rank 16",
    "generate": "8 new tokens from an FSDP2 script",
    "accelerate": "a step of an accelerate loop, under `accelerate launch` with an FSDP2 file",
    "weights": "whole_parameters, beside other ways to gather the same bytes",
}
SCRIPTS = {"script": "fsdp2_job.py", "lora": "lora_job.py", "generate": "generate_job.py"}
BUDGETED = ("lora", "generate")
RUN = ["-m", "hyper_parallel", "run"]


def commands(suite: str) -> dict[str, list[str]]:
    if suite in SCRIPTS:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        job = [str(JOBS / SCRIPTS[suite])]
        arms = {"ours, with run": [*launcher, *RUN, *job]}
        if suite in BUDGETED:
            arms["ours, run --memory auto"] = [*launcher, *RUN, "--memory", "auto", *job]
        return arms | {"without run": [*launcher, *job]}
    launcher = ["-m", "accelerate.commands.launch", "--config_file", str(JOBS / "fsdp2.yaml")]
    job = [str(JOBS / "accelerate_job.py")]
    return {
        "ours, with run": [*launcher, *RUN, *job],
        "without run: DDP on a CPU": [*launcher, *job],
        "FSDP2, made to run on a CPU": [*launcher, str(JOBS / "with_fsdp2.py"), *job],
    }


def time_launches(suite: str, workload: str, rounds: int) -> Result:
    """The arms take turns, each in a launch of its own, and must end at the same loss."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    result = Result(f"gpt {workload}, 2 ranks", {arm: [] for arm in commands(suite)})
    for _ in range(rounds):
        for arm, arguments in commands(suite).items():
            command = [sys.executable, *arguments, workload]
            ended = subprocess.run(command, env=environment, capture_output=True, text=True)
            if ended.returncode:
                raise RankFailed(ended.stderr)
            report = json.loads(ended.stdout.splitlines()[-1])
            result.samples_ms[arm] += report["ms"]
            result.figures[f"{arm}: last loss"] = report["loss"]
    if max(result.figures.values()) - min(result.figures.values()) > 1e-3:
        raise RankFailed(f"The arms trained differently: {result.figures}")
    if suite in BUDGETED:
        result.compared = False
        result.figures |= result.over("without run")
    return result


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench switching", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", type=some_of(SUITES), help=f"default: {', '.join(SUITES)}")
    add("--workloads", type=some_of(WORKLOADS), default=["wide"], help="default: wide")
    add("--rounds", type=positive, default=2, help="launches of each arm (default: 2)")
    args = parser.parse_args(argv)
    print(f"{describe_machine('cpu')}, 1 thread a rank")
    for suite in [name for names in args.suites for name in names] or SUITES:
        print(f"\n{suite}: {SUITES[suite]}", flush=True)
        for workload in args.workloads:
            try:
                if suite == "weights":
                    result = launch(measure, Case((), (2,), workload=workload, rounds=15))
                else:
                    result = time_launches(suite, workload, args.rounds)
            except RankFailed as error:
                print(f"{workload} failed. {error}", file=sys.stderr)
                return 1
            print(as_table(result), flush=True)
    return 0
