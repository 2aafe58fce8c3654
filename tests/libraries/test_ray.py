"""Ray Train on a cluster that was up before `run`, against the same job on FSDP2."""

import json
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


CLIENT = """
import json, sys, types, ray, ray.client_builder

class Worker:  # in place of the connection, so that nothing is reached or started
    def __init__(self, *args, **kwargs): ...
    def close(self): ...
    def _server_init(self, job_config, ray_init_kwargs):
        sent = job_config._get_serialized_runtime_env()
        assert ray_init_kwargs["runtime_env"] == job_config.runtime_env
        print(json.dumps(json.loads(sent)["env_vars"]))
        sys.exit()

sys.modules["ray.util.client.worker"] = types.SimpleNamespace(Worker=Worker)
ray.client_builder.get_ray_client_dependency_error = lambda: None
ray.init("ray://127.0.0.1:1", runtime_env={"env_vars": {"USERS": "kept"}})
"""
WORKER = """
import os
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR as HOOK
from ray._private.runtime_env.setup_hook import load_and_execute_setup_hook
from hyper_parallel.integrations import fsdp2

print(load_and_execute_setup_hook(os.environ[HOOK]), fsdp2._is_on, fsdp2.job_memory())
print(os.environ["USERS"])
"""


def test_ray_client_sends_what_switches_a_worker(tmp_path):
    def python(*args, **variables):
        env = os.environ | {"PYTHONPATH": str(ROOT), "RAY_USAGE_STATS_ENABLED": "0"} | variables
        done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
        assert done.returncode == 0 and NOTHING not in done.stderr, done.stderr
        return done.stdout

    (tmp_path / "client.py").write_text(CLIENT)
    sent = python("-m", "hyper_parallel", "run", "--memory", "64GB", tmp_path / "client.py")
    seen = python("-c", WORKER, **json.loads(sent))
    assert seen.split() == ["None", "True", str(64 * 10**9), "kept"]
