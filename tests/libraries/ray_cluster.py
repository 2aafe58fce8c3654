"""Starts a Ray cluster in FOLDER, runs jobs on it, and leaves each one's output there.

Ray listens on every interface and looks for clouds, so this runs only as the first process of
namespaces of its own, where there is nothing but loopback. The cluster ends with it.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SET_FLAGS, UP_AND_RUNNING = 0x8914, 0x41
ADDRESS = "127.0.0.1:6399"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
RUN = ["-m", "hyper_parallel", "run"]
JOB = ["-m", "tests.libraries.ray_job"]


def start(folder):
    if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray is started only in a network namespace with loopback alone.")
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH14x", b"lo", UP_AND_RUNNING))
    # Without this file in its home, Ray asks the clouds' metadata services where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ.update(
        HOME=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        AWS_EC2_METADATA_DISABLED="true",
        GLOO_SOCKET_IFNAME="lo",
        RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="200",
        RAY_worker_niceness="0",  # or they starve on a busy machine
    )
    subprocess.run([*RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
    options = ["--head", "--no-monitor", "--node-ip-address", "127.0.0.1", "--port", "6399"]
    options += ["--num-cpus", "2", "--include-dashboard=false", "--object-store-memory", str(10**8)]
    subprocess.run([*RAY, "start", *options, "--temp-dir", folder], check=True, timeout=200)


def launch(folder, name, *launcher, **variables):
    with (folder / f"{name}.log").open("w") as log:
        command = [sys.executable, *launcher, *JOB, ADDRESS, folder, name]
        subprocess.run(command, env=os.environ | variables, stdout=log, stderr=log, timeout=400)


if __name__ == "__main__":
    start(folder := Path(sys.argv[1]))
    launch(folder, "theirs")
    launch(folder, "ours", *RUN, "--memory", "64GB")
    # What `ray job submit` gives a driver whose job has a setup hook.
    hook = "tests.libraries.ray_job.users_hook"
    variables = {"__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": hook, "SUBMITTED": "kept"}
    config = {"runtime_env": {"worker_process_setup_hook": hook, "env_vars": variables}}
    launch(folder, "idle", *RUN, RAY_JOB_CONFIG_JSON_ENV_VAR=json.dumps(config))
