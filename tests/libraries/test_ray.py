"""Ray Train on a cluster that was up before `run`, against the same job on FSDP2."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.integrations.test_replacing import NOTHING, ROOT

CLOSE = {"atol": 1e-5, "rtol": 1e-4}
ALONE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def jobs():
    """The folder in which the jobs of `ray_cluster.py` have run."""
    if subprocess.run(["env", *ALONE, "true"], capture_output=True).returncode:
        pytest.skip("Ray is started only in a network namespace, which takes root on Linux")
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's name
        command = [*ALONE, sys.executable, "-m", "tests.libraries.ray_cluster", folder]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
        yield Path(folder)


def saved(folder):
    dcp_to_torch_save(folder / "save", folder / "save.pt")
    state = torch.load(folder / "save.pt", weights_only=False)
    return state["model"], state["optimizer"]["state"]


def test_workers_train_save_and_resume_after_a_failure_as_on_fsdp2(jobs):
    print(*((jobs / f"{name}.log").read_text() for name in ("theirs", "ours")))
    for rank in range(2):
        want, theirs = torch.load(jobs / f"theirs/end{rank}.pt")
        got, ours = torch.load(jobs / f"ours/end{rank}.pt")
        assert theirs == {"sharder": "FSDP2", "resumed": False, "hook": "ran"}
        assert ours == {"sharder": "ours", "resumed": True, "hook": "ran", "memory": 64 * 10**9}
        torch.testing.assert_close(got, want, **CLOSE)
    torch.testing.assert_close(saved(jobs / "ours"), saved(jobs / "theirs"), **CLOSE)


def test_the_driver_shows_what_its_workers_sharded(jobs):
    theirs, ours, idle = ((jobs / f"{name}.log").read_text() for name in ("theirs", "ours", "idle"))
    assert "hyper_parallel sharded" not in theirs
    assert "sharded Net in place of FSDP2. Units: 4." in ours and NOTHING not in ours
    assert NOTHING in idle


def test_a_submitted_job_keeps_its_own_hook_and_variables(jobs):
    assert "the worker saw (True, 'ran', 'kept')" in (jobs / "idle.log").read_text()
