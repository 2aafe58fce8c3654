"""Runs one case in new processes, so that no case inherits another's heap or pools."""

import contextlib
import importlib
import logging
import math
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.cases import Case, Result
from benchmarks.namespaces import INTERFACE, Host
from hyper_parallel.torch_internals.fake_group import start_fake_group
from tests import emulated_cuda

ROOT = Path(__file__).resolve().parents[1]
Measure = Callable[[Case], Result]


class RankFailed(RuntimeError):
    """Its message is what that rank printed."""


def launch(
    measure: Measure, case: Case, hosts: Sequence[Host] = (), deadline: float = math.inf
) -> Result:
    """Call `measure` on each rank, one a host if hosts are given, and return rank 0's result.

    At `deadline`, by `time.monotonic`, it ends the ranks and raises `TimeoutError`.
    """
    environment = os.environ | {
        "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "WORLD_SIZE": str(case.world_size),
        "OMP_NUM_THREADS": str(case.threads),
        "MKL_NUM_THREADS": str(case.threads),
    }
    if hosts:
        environment["GLOO_SOCKET_IFNAME"] = INTERFACE
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as cleanup:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((measure, case)))
        command = [sys.executable, "-m", "benchmarks.launch", name]
        running = {}
        for rank in range(1 if case.fake_peers else case.world_size):
            log = folder / f"rank{rank}.log"
            running[log] = subprocess.Popen(
                hosts[rank].command(*command) if hosts else command,
                cwd=ROOT,
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=cleanup.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            cleanup.callback(running[log].wait)
            cleanup.callback(running[log].kill)
        _wait(running, deadline)
        return pickle.loads((folder / "result").read_bytes())


def fork(measure: Measure, case: Case) -> Result:
    """`launch` for a rank whose peers are fake, in a copy of this process, which starts at once.

    This process must have no threads, no process group and no device.
    """
    importlib.import_module("torch._dynamo")  # or each copy's optimizer would, for seconds
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_be_the_only_rank, measure, case).result()
        except Exception as error:
            raise RankFailed(
                "".join(traceback.format_exception(error.__cause__ or error))
            ) from None


def _be_the_only_rank(measure: Measure, case: Case) -> Result:
    logging.disable(logging.WARNING)  # it shares the terminal with the results
    torch.set_num_threads(case.threads)
    _join_world(case)
    return measure(case)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _wait(running: dict[Path, subprocess.Popen], deadline: float) -> None:
    while True:
        codes = {log: process.poll() for log, process in running.items()}
        reports = [
            f"{log.stem} ended with code {code}:\n{log.read_text(errors='replace')}"
            for log, code in codes.items()
            if code
        ]
        if reports:
            raise RankFailed("\n".join(reports))
        if None not in codes.values():
            return
        if time.monotonic() >= deadline:
            raise TimeoutError
        time.sleep(0.2)


def _join_world(case: Case) -> None:
    if case.device == "sim":
        from tests import simdevice

        simdevice.install()
    elif case.device != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))

    if case.fake_peers:
        start_fake_group(case.world_size, case.device)
    elif case.device == "cpu":
        dist.init_process_group("gloo")
    else:
        # FSDP2 cannot clip offloaded gradients without a backend for the CPU.
        own = "simccl" if case.device == "sim" else dist.get_default_backend_for_device(case.device)
        dist.init_process_group(f"cpu:gloo,{case.device}:{own}")


def _be_a_rank(folder: Path) -> None:
    measure, case = pickle.loads((folder / "job").read_bytes())
    _join_world(case)
    result = measure(case)
    if emulated_cuda.is_active() and (faults := emulated_cuda.take_faults()):
        raise RuntimeError(f"The emulator found: {faults}")
    if dist.get_rank() == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    dist.all_reduce(torch.zeros(1))
    os._exit(0)  # gloo's threads can abort an interpreter that shuts down just after a collective


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
