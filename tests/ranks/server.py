"""The process that imports everything once, then forks and supervises each test's ranks."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path

import pytest

from .job import Outcome
from .rank import DUMP_STACKS, run_rank

SLOW_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
)
# How long the others get to end by themselves once a rank has not passed.
GRACE_SECONDS = 3


class Rank:
    """The server's handle on a running rank."""

    def __init__(self, job, rank, folder, context):
        self.rank = rank
        self.outcome = None
        self.imported = []
        self.log = Path(folder, f"rank{rank}.log")
        self.log.touch()
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=run_rank, args=(job, rank, self.log, theirs))
        self.process.start()
        theirs.close()

    def poll(self):
        alive = self.process.is_alive()
        with contextlib.suppress(EOFError):
            if self.pipe.poll():
                self.outcome, self.imported = self.pipe.recv()
        if self.outcome is None and not alive:
            code = self.process.exitcode
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            self.outcome = Outcome(self.rank, "crashed", how, time.time())

    def end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def supervise(ranks, timeout, client):
    deadline, why = time.monotonic() + timeout, f"still running after {timeout:g} s"
    running = ranks
    while running and time.monotonic() < deadline:
        if client in wait([client, *(rank.pipe for rank in running)], timeout=0.2):
            raise EOFError("pytest has gone")
        for rank in running:
            rank.poll()
            if rank.outcome and rank.outcome.status != "passed":
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                why = f"still running after rank {rank.rank} {rank.outcome.status}"
        running = [rank for rank in running if rank.outcome is None]
    for rank in running:
        rank.outcome = Outcome(rank.rank, "stopped", why, time.time())
        os.kill(rank.process.pid, DUMP_STACKS)
    if running:
        time.sleep(0.5)  # for the stacks to reach the logs


def run_job(job, client):
    """Return the ranks' outcomes, and the modules that they had to import for themselves."""
    outcomes, imported = _run_ranks(job, client, "fork")
    if any(outcome.status == "no device" for outcome in outcomes):
        # An import that started the device's driver here has made it useless to a forked child.
        return _run_ranks(job, client, "spawn")[0], []
    if job.device not in ("cpu", "sim"):  # what else a rank imported might start the driver
        imported = [name for name in imported if name.startswith("hyper_parallel")]
    return outcomes, imported


def _run_ranks(job, client, start_method):
    sys.path[:] = job.import_path
    try:
        job.find_test()
    except Exception:
        return [Outcome(rank, "failed", traceback.format_exc(), 0) for rank in job.ranks], []
    gc.freeze()  # or a rank's first collection would copy every page that it inherited
    ranks = []
    with tempfile.TemporaryDirectory(prefix="ranks-") as folder:
        try:
            for rank in job.ranks:
                ranks.append(Rank(job, rank, folder, multiprocessing.get_context(start_method)))
            supervise(ranks, job.timeout, client)
        finally:
            for rank in ranks:
                rank.end()
        for rank in ranks:
            rank.outcome.output = rank.log.read_text(errors="replace")
    return [rank.outcome for rank in ranks], ranks[0].imported


def preload(modules):
    for name in modules:
        # Some, such as generated modules, cannot be imported by name. Ranks then do it themselves.
        with contextlib.suppress(Exception):
            importlib.import_module(name)


class Server:
    """A pytest plugin, so that the tests' assertions are rewritten as they are in pytest itself."""

    def __init__(self, client):
        self.client = client

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self):
        preload(SLOW_IMPORTS)
        imported = []
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                job = self.client.recv()
                preload(imported)
                outcomes, imported = run_job(job, self.client)
                self.client.send(outcomes)
        os._exit(0)


if __name__ == "__main__":
    options = ["--capture=no", "-p", "no:cacheprovider"]
    pytest.main(options, plugins=[Server(Connection(int(sys.argv[1])))])
