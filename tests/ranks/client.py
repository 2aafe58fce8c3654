"""pytest's side: hands a test to the server and collects every rank's outcome."""

import atexit
import datetime
import functools
import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

from .job import Job, pack_argument

ROOT = Path(__file__).resolve().parents[2]

_LAUNCHER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_", "MASTER_", "TORCHELASTIC_"),
)
_RANK_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking whether CUDA is there must not spoil the fork
}
_test_numbers = itertools.count()


@functools.cache
def torchrun_variables():
    """What torchrun set, if it started us. They leave the environment, which tests inherit."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return {}
    names = [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]
    return {name: os.environ.pop(name) for name in names}


def run_on_ranks(test, arguments, *, world_size, device, backend, shared_devices, timeout, bare):
    """Return the outcomes of all the ranks, in the order in which they ended."""
    launched = torchrun_variables()
    own = int(launched.get("RANK", 0))
    host_store = _torchrun_store() if launched else _new_store()
    prefix = f"test{next(_test_numbers)}"
    store = dist.PrefixStore(prefix, host_store)

    environment = os.environ | _RANK_ENVIRONMENT
    if launched:
        environment |= {name: launched[name] for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")}
        paths = _exchange(store, "tmp_path", arguments.get("tmp_path"))
        if "tmp_path" in arguments:
            arguments = arguments | {"tmp_path": paths[0]}
    job = Job(
        module=test.__module__,
        function=test.__name__,
        arguments={name: pack_argument(test, name, value) for name, value in arguments.items()},
        world_size=world_size,
        ranks=(own,) if launched else tuple(range(world_size)),
        device=device,
        backend=backend,
        shared_devices=shared_devices,
        timeout=timeout,
        bare=bare,
        store=(host_store.host, host_store.port, prefix),
        environment=environment,
        import_path=sys.path,
        folder=os.getcwd(),
    )
    outcomes = _submit(job) if own < world_size else []
    if launched:
        outcomes = itertools.chain(*_exchange(store, "outcomes", outcomes))
    return sorted(outcomes, key=lambda outcome: outcome.ended_at)


def _new_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@functools.cache
def _torchrun_store():
    launched = torchrun_variables()
    return dist.TCPStore(
        launched["MASTER_ADDR"],
        int(launched["MASTER_PORT"]),
        is_master=launched["RANK"] == "0" and launched["TORCHELASTIC_USE_AGENT_STORE"] != "True",
        wait_for_workers=False,
        timeout=datetime.timedelta(hours=1),  # rank 0 runs the tests without ranks meanwhile
    )


def _exchange(store, topic, value):
    launched = torchrun_variables()
    store.set(f"{topic}/{launched['RANK']}", pickle.dumps(value))
    return [pickle.loads(store.get(f"{topic}/{n}")) for n in range(int(launched["WORLD_SIZE"]))]


def _submit(job):
    try:
        _server().send(job)
        return _server().recv()
    except BaseException:
        _stop_server()
        raise


@functools.cache
def _server():
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        ours.process = subprocess.Popen(
            [sys.executable, "-m", "tests.ranks.server", str(theirs.fileno())],
            cwd=ROOT,
            env=os.environ | _RANK_ENVIRONMENT | {"PYTEST_ADDOPTS": ""},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # it must outlive a killed pytest, to end the ranks
        )
    return ours


@atexit.register
def _stop_server():
    if _server.cache_info().currsize:
        _server().close()
        _server().process.wait()
        _server.cache_clear()
