"""The life of one rank, from the fork to its outcome."""

import datetime
import faulthandler
import os
import signal
import sys
import time
import traceback

import pytest
import torch
import torch.distributed as dist

from tests import emulated_cuda, simdevice

from .job import Outcome, unpack_argument
from .sharing import shared_environment

DUMP_STACKS = signal.SIGUSR1


def run_rank(job, rank, log_path, server):
    os.setpgid(0, 0)  # so that whatever the test starts ends with it
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)

    already_imported = set(sys.modules)
    status, detail = _run_test(job, rank)
    imported = [name for name in list(sys.modules) if name not in already_imported]
    server.send((Outcome(rank, status, detail, time.time()), imported))
    while status == "passed":
        signal.pause()  # the others may still be reading what this rank sent
    os._exit(0)  # closing its sockets frees the ranks that wait for it


def _run_test(job, rank):
    try:
        _set_environment(job, rank)
        _start_device(job)
    except Exception:
        return "no device", traceback.format_exc()
    try:
        if not job.bare:
            _join_world(job, rank)
        test = job.find_test()
        test.body(**{name: unpack_argument(test, *sent) for name, sent in job.arguments.items()})
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg
    except pytest.xfail.Exception as expected:
        return "xfailed", expected.msg
    except BaseException:
        return "failed", traceback.format_exc()
    if emulated_cuda.is_active() and (faults := _emulator_faults()):
        return "failed", "\n".join(f"EmulatorError: {fault}" for fault in faults)
    return "passed", ""


def _emulator_faults():
    emulated_cuda.finish_ready_work()
    others = set(range(torch.cuda.device_count())) - {int(os.environ["LOCAL_RANK"])}
    strays = [f"a stray context on GPU {n}" for n in others if torch._C._cuda_hasPrimaryContext(n)]
    return emulated_cuda.take_faults() + strays


def _set_environment(job, rank):
    os.environ.clear()
    os.environ.update(job.environment)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(job.world_size))
    if job.shared_devices:
        os.environ.update(shared_environment(rank, job.shared_devices))
    os.environ.setdefault("LOCAL_RANK", str(rank))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(job.world_size))
    if job.bare:
        host, port, _ = job.store
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    os.chdir(job.folder)
    torch.default_generator.seed()  # as in separate launches, the ranks start with unequal seeds


def _start_device(job):
    if job.device == "sim":
        simdevice.install()
    elif job.device != "cpu" and job.bare:
        torch.get_device_module(job.device).init()  # fails in a forked child that cannot have it
    elif job.device != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        torch.zeros(1, device=job.device)


def _join_world(job, rank):
    default = "simccl" if job.device == "sim" else dist.get_default_backend_for_device(job.device)

    host, port, prefix = job.store
    # Later than the server's deadline, whose report of a hang says more.
    timeout = datetime.timedelta(seconds=job.timeout + 30)
    store = dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=timeout))
    dist.init_process_group(
        job.backend or default, store=store, rank=rank, world_size=job.world_size, timeout=timeout
    )
    # A rank that ended while another was still connecting would show up there as a failure.
    store.set(f"joined/{rank}", "")
    store.wait([f"joined/{other}" for other in range(job.world_size)])
