"""The worker thread, and what becomes of its jobs while Python exits."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import hyper_parallel as hp
from hyper_parallel.device.worker import Worker
from tests import simdevice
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
