"""A CPU job on macOS and Windows, through a Python that lacks what theirs do."""

import importlib
import mmap
import os
import select
import signal
import socket
import sys

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.checkpoint import preemption
from hyper_parallel.comm.groups import state_of
from tests.ranks import on_ranks
from tests.support.oracle import Twins, mesh_of

ONLY_LINUX = {
    os: "memfd_create posix_fallocate sched_getaffinity sched_getscheduler sched_setscheduler",
    mmap: "MADV_HUGEPAGE MADV_REMOVE MAP_POPULATE",
    socket: "SO_PEERCRED MSG_NOSIGNAL",
}
ONLY_UNIX = {
    os: "register_at_fork fchmod geteuid sched_yield",
    signal: "SIGUSR1 SIGKILL SIGSTOP",
    select: "poll",
    socket: "AF_UNIX send_fds",
}


@pytest.mark.parametrize("system", ["darwin", "win32"])
@on_ranks(2)
def test_ranks_train_on_gloo_and_resume(system, tmp_path, monkeypatch):
    import fcntl

    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *arguments: flushed.append(arguments))
    monkeypatch.setattr(sys, "platform", system)
    for lacking in (ONLY_LINUX, ONLY_UNIX)[: 1 + (system == "win32")]:
        for module, names in lacking.items():
            for name in names.split():
                monkeypatch.delattr(module, name, raising=False)

    signals = importlib.reload(preemption).Preemption()
    twins = Twins().sharded(mesh := mesh_of("cpu")).train(steps=2)
    assert state_of(mesh.get_group()).shares_no_memory and not signals.requested()
    hp.save_checkpoint(tmp_path, twins.model, blocking=False).result()
    assert bool(flushed) == (system == "darwin")
    with torch.no_grad():
        twins.model.head.weight.zero_()
    hp.load_checkpoint(tmp_path, twins.model)
    twins.train(steps=1)
