"""A scheduler signals every process of a job: torchrun, the ranks and their loaders' workers."""

import os
import signal
import subprocess
import sys
import time

from torch import nn

import hyper_parallel as hp

JOB = """
import datetime, multiprocessing, os, pathlib, sys, time
import torch, torch.distributed as dist, hyper_parallel as hp
from hyper_parallel.comm.ranks import SideWorld

if __name__ == "__main__":
    folder, timeout = pathlib.Path(sys.argv[1]), datetime.timedelta(seconds=123)
    dist.init_process_group("gloo", timeout=timeout)
    model, preemption = hp.fully_shard(torch.nn.Linear(2, 2)), hp.Preemption()
    assert SideWorld("signals")._gloo.options._timeout == timeout
    method = ["fork", "spawn"][dist.get_rank()]
    data = torch.ones(9000, 2)
    batches = iter(torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context=method))
    for step, batch in enumerate(batches):
        model(batch).sum().backward()
        if step == 3:
            for process in multiprocessing.current_process(), *multiprocessing.active_children():
                (folder / f"pid-{process.pid}").touch()
            while not (folder / "signalled").exists():
                time.sleep(0.05)
        if preemption.requested():
            break
    assert len([next(batches) for _ in range(9)]) == 9  # more than were prefetched
    hp.save_checkpoint(folder / "run", model, extra=step)
"""


def test_it_saves_and_exits_though_every_process_has_the_signal(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node=2"]
    agent = subprocess.Popen([*torchrun, script, tmp_path], stderr=subprocess.PIPE, text=True)
    while len(pids := [int(file.name[4:]) for file in tmp_path.glob("pid-*")]) < 4:
        assert agent.poll() is None, agent.stderr.read()
        time.sleep(0.1)
    for pid in pids:
        os.kill(pid, signal.SIGTERM), os.kill(pid, signal.SIGUSR1)
    agent.send_signal(signal.SIGUSR1)
    assert agent.wait(60) == -signal.SIGUSR1
    (tmp_path / "signalled").touch()
    errors = agent.communicate(timeout=120)[1]  # the pipe closes with the last rank or worker
    assert "Traceback" not in errors, errors
    assert hp.load_checkpoint(tmp_path / "run", nn.Linear(2, 2)) == 4
