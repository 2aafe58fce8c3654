"""Consolidating, saving and loading, beside torch's own helpers on FSDP2."""

import argparse
import dataclasses
import functools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as torch_helpers

import hyper_parallel as hp
from benchmarks.arms import ADAMW, LIBRARIES, mesh_of, shard
from benchmarks.cases import Case, Result
from benchmarks.launch import RankFailed, launch
from benchmarks.many_ranks import measure_many_ranks
from benchmarks.memory import peak_bytes
from benchmarks.models import Workload, build_model, make_batch, next_token_loss
from benchmarks.options import add_shared_options, fit_to_device, positive, some_of
from benchmarks.report import as_record, as_table, describe_machine
from benchmarks.timing import Timed, interleave
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.layout.nesting import leaves

Trained = tuple[nn.Module, torch.optim.Optimizer]
MIB = 1 << 20
SUITES = {
    "consolidate": "the whole optimizer state on rank 0's host",
    "growth": "consolidation's time and memory as the model grows",
    "save": "how long a save holds training up, and how long a load takes",
    "ranks": "sealing and loading as the ranks grow tenfold, to 1,024",
}


def trained(case: Case, arm: str, size: Workload) -> Trained:
    """A model after one step, built on the meta device so that no rank ever holds all of it."""
    with torch.device("meta"):
        model = build_model(case.model, size)
    shard(LIBRARIES[arm], model, mesh_of(case))
    model.to_empty(device=case.device)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for param in model.parameters():
        local = param.detach().to_local()  # type: ignore[attr-defined]
        local.copy_(torch.empty(local.shape).uniform_(-0.02, 0.02, generator=generator))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    next_token_loss(model, make_batch(size, generator).to(case.device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def torch_full_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    options = torch_helpers.StateDictOptions(full_state_dict=True, cpu_offload=True)
    return torch_helpers.get_optimizer_state_dict(model, optimizer, options=options)


def time_reads(case: Case, reads: dict[str, Callable[[], object]]) -> Result:
    """Each result is freed off the clock. Memory is the host's, beyond what the model held."""
    held: list[object] = []

    def timed(read: Callable[[], object]) -> Timed:
        return Timed(lambda: held.append(read()), held.clear)

    arms = {name: timed(read) for name, read in reads.items()}
    result = Result(case.label, interleave(arms, case.rounds, case.device, warmup=1))
    held.clear()
    for name, read in reads.items():
        peak = host_peak(read)
        result.peak_mib[name] = peak / MIB
        (elsewhere,) = RankSet.world().max([peak if dist.get_rank() else 0])
        result.figures[f"{name}: peak MiB on the other ranks"] = elsewhere / MIB
    return result


def host_peak(read: Callable[[], object]) -> int:
    return peak_bytes(lambda: None, lambda _: read(), "cpu")


def measure_consolidation(case: Case) -> Result:
    ours, theirs = (trained(case, arm, case.size) for arm in ("ours", "fsdp2"))
    found, expected = hp.consolidate_optimizer_state(*ours), torch_full_state(*ours)
    if found is not None:
        torch.testing.assert_close(
            *(list(leaves(state["state"]).values()) for state in (found, expected)), rtol=0, atol=0
        )
    del found, expected
    reads: dict[str, Callable[[], object]] = {
        "ours": lambda: hp.consolidate_optimizer_state(*ours),
        "torch": lambda: torch_full_state(*theirs),
    }
    return time_reads(case, reads)


def count_parameters(case: Case, layers: int) -> int:
    with torch.device("meta"):
        model = build_model(case.model, dataclasses.replace(case.size, layers=layers))
    return sum(param.numel() for param in model.parameters())


def measure_growth(case: Case, scale: int) -> Result:
    base = count_parameters(case, case.size.layers)
    per_layer = count_parameters(case, case.size.layers + 1) - base
    reads: dict[str, Callable[[], object]] = {}
    counts = {}
    for times in sorted({1, round(scale**0.5), scale}):
        layers = case.size.layers - (-(times - 1) * base // per_layer)
        count = count_parameters(case, layers)
        name = f"{times}x, {count / 1e6:.1f}M parameters"
        state = trained(case, "ours", dataclasses.replace(case.size, layers=layers))
        reads[name], counts[name] = functools.partial(hp.consolidate_optimizer_state, *state), count
    result = time_reads(case, reads)
    result.compared = False
    for name, count in counts.items():
        result.figures[f"{name}: ns a parameter"] = result.median_ms[name] * 1e6 / count
        result.figures[f"{name}: bytes a parameter"] = result.peak_mib[name] * MIB / count
    return result


def measure_saves(case: Case, folder: Path) -> Result:
    """Both sides flush to the disk. A save in the background ends before the next arm starts."""
    ours, theirs = (trained(case, arm, case.size) for arm in ("ours", "fsdp2"))
    background = dist.new_group(backend="gloo")
    scratch = folder / "scratch"
    pending: list[Any] = []

    def torch_state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), torch_helpers.get_state_dict(*theirs), strict=True))

    def torch_load() -> None:
        state = torch_state()
        dcp.load(state, checkpoint_id=folder / "torch")
        torch_helpers.set_state_dict(
            *theirs, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def settle() -> None:
        while pending:
            pending.pop().result()
        dist.all_reduce(torch.zeros(1))
        if dist.get_rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)

    hp.save_checkpoint(folder / "ours", *ours)
    dcp.save(torch_state(), checkpoint_id=folder / "torch")
    runs: dict[str, Callable[[], object]] = {
        "ours, blocking": lambda: hp.save_checkpoint(scratch, *ours),
        "dcp.save": lambda: dcp.save(torch_state(), checkpoint_id=scratch),
        "ours, non-blocking": lambda: pending.append(
            hp.save_checkpoint(scratch, *ours, blocking=False)
        ),
        "dcp.async_save": lambda: pending.append(
            dcp.async_save(torch_state(), checkpoint_id=scratch, process_group=background)
        ),
        "ours, load": lambda: hp.load_checkpoint(folder / "ours", *ours),
        "dcp.load": torch_load,
    }
    arms = {name: Timed(run, settle) for name, run in runs.items()}
    result = Result(case.label, interleave(arms, case.rounds, case.device, 1), compared=False)
    settle()
    names, medians = list(runs), result.median_ms
    for mine, peer in zip(names[::2], names[1::2], strict=True):
        result.figures[f"our speed over {peer}"] = medians[peer] / medians[mine]
    return result


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench checkpoints", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", type=some_of(SUITES), help=f"default: {', '.join(SUITES)}")
    add_shared_options(parser, device="cpu")
    add("--scale", type=positive, default=10, help="growth: the largest model, in multiples")
    add("--folder", type=Path, help="a folder on the disk to test (default: a temporary one)")
    add("--json", type=Path, metavar="FILE", help="write the results, with every round's time")
    args = parser.parse_args(argv)
    args.suites = [name for names in args.suites for name in names] or list(SUITES)
    fit_to_device(parser, args)
    for folder in filter(None, (args.folder, args.json and args.json.parent)):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return args


def main(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
    machine = f"{describe_machine(args.device)}, {args.threads} thread(s) a rank"
    print(machine)
    settings = {"threads": args.threads, "rounds": args.rounds or 7}
    records, failed = [], False
    for suite in args.suites:
        print(f"\n{suite}: {SUITES[suite]}", flush=True)
        ranks = 1 if suite == "ranks" else args.ranks
        for workload in args.workloads or ["wide"]:
            case = Case(("ours", "fsdp2"), (ranks,), args.device, workload=workload, **settings)
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                measures: dict[str, Callable[[Case], Result]] = {
                    "consolidate": measure_consolidation,
                    "growth": functools.partial(measure_growth, scale=args.scale),
                    "save": functools.partial(measure_saves, folder=Path(folder).resolve()),
                    "ranks": functools.partial(measure_many_ranks, folder=Path(folder).resolve()),
                }
                try:
                    result = launch(measures[suite], case)
                except RankFailed as error:
                    print(f"{case.label} failed. {error}", file=sys.stderr)
                    failed = True
                    continue
            print(as_table(result), flush=True)
            records.append(as_record(suite, case, result))
            if args.json:
                args.json.write_text(json.dumps({"machine": machine, "results": records}, indent=1))
    return int(failed)
