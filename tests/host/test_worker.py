"""The worker thread: its cores, and what becomes of its jobs while Python exits."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.host import cores
from hyper_parallel.host.worker import Worker
from tests import simdevice
from tests.ranks import on_ranks
from tests.support.oracle import Net


def test_stopping_finishes_every_job_and_later_ones_run_on_their_caller():
    def chain(left):
        threads.append(threading.current_thread())
        if left:
            worker.submit(lambda: chain(left - 1))

    worker, threads = Worker(), []
    worker.submit(lambda: chain(0)).result()
    worker.submit(lambda: time.sleep(0.05))
    worker.submit(lambda: chain(2000))  # deeper than Python's stack
    worker.stop()
    assert len(threads) == 2002
    assert not threads[0].is_alive()
    assert worker.submit(threading.current_thread).result(0) is threading.current_thread()
    assert isinstance(worker.submit(lambda: 1 / 0).exception(0), ZeroDivisionError)


def test_training_and_saving_go_on_after_the_main_thread_has_ended(tmp_path):
    if reason := simdevice.unavailable_reason():
        pytest.skip(reason)
    command = [sys.executable, "-m", "tests.host.exiting_job", tmp_path]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=240)
    phases = ["thread", "before-our-handlers", "after-our-handlers"]
    assert (result.returncode, result.stdout.split()) == (0, phases), result.stderr
    for phase in phases:
        for model in "warm", "fresh":
            hp.load_checkpoint(tmp_path / f"{phase}-{model}", Net())


def test_ranks_share_the_cores_that_the_process_may_use(monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    for mine, launchers, quota, share in (
        (64, 64, "max 100000", 8),
        (4, 64, "max 100000", 4),
        (8, 64, "max 100000", 8),
        (64, 64, "1600000 100000", 2),
        (2, 2, "max 100000", 1),
    ):
        monkeypatch.setattr(cores, "_cores_of", {0: mine, os.getppid(): launchers}.get)
        cores._QUOTA.write_text(quota)
        assert cores.share_of_cores() == share


@on_ranks(1)
def test_the_worker_takes_its_cores_and_leaves_the_users_setting(monkeypatch):
    monkeypatch.setattr(cores, "share_of_cores", lambda: 3)
    torch.set_num_threads(1)
    counts = [Worker().submit(torch.get_num_threads).result(), torch.get_num_threads()]
    later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert counts == [3, 1, 1]
