"""The host's side of training: its worker thread, and its dealings with a device."""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from hyper_parallel.device.cores import take_share_of_cores
from hyper_parallel.device.discovery import adopt_device

_T = TypeVar("_T")


def _in_exit_handler() -> bool:
    """Whether Python has already joined its threads, so that nothing would wait for a new one."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


class Worker:
    """Runs jobs one at a time, in the order given, on a thread that uses this rank's cores.

    A `ThreadPoolExecutor` refuses jobs once the main thread has ended, though other threads and
    exit handlers may still train. This thread lasts until `stop`. After that, or if Python is too
    near its exit to start one, whoever submits a job runs it.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._serving = threading.Lock()
        """Held by whoever takes jobs from the queue."""
        self._thread = threading.Thread(target=self._serve, name="hyper_parallel-host", daemon=True)
        torch.get_num_threads()  # the caller's count is set at its first use, so settle it now
        if not _in_exit_handler():
            with contextlib.suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 refuse sooner
                self._thread.start()
                self._serving.acquire()
                self.submit(take_share_of_cores)

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._queue.put((future, job))
        self._serve_here()
        return future

    def stop(self) -> None:
        """Finish all jobs and end the thread, which must not be in a kernel when Python exits."""
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join()
            self._serving.release()
            self._serve_here()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _serve_here(self) -> None:
        while not self._queue.empty() and self._serving.acquire(blocking=False):
            try:
                if not self._queue.empty():  # another thread may have been quicker
                    self._run_next()
            finally:
                self._serving.release()

    def _run_next(self) -> bool:
        if (entry := self._queue.get()) is None:
            return False
        future, job = entry
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        return True


@functools.cache
def worker() -> Worker:
    """The process's one worker, started at its first job."""
    return Worker()


@atexit.register
def _stop_worker() -> None:
    if worker.cache_info().currsize:
        worker().stop()


if hasattr(os, "register_at_fork"):  # a forked child has none of the threads
    os.register_at_fork(after_in_child=worker.cache_clear)


def on_host_after(device: torch.device, event: Any, job: Callable[[], _T]) -> Future[_T]:
    """Run `job` on the worker thread once `device` has reached `event`, which may be `None`."""

    def run() -> _T:
        adopt_device(device)
        if event is not None:
            event.synchronize()
        return job()

    return worker().submit(run)


def record_event(device: torch.device) -> Any:
    """An event at the end of what the current stream has been given."""
    return torch.get_device_module(device.type).current_stream(device).record_event()


@contextlib.contextmanager
def awaiting_copies(devices: Iterable[torch.device]) -> Iterator[None]:
    """The host may use its side of the block's copies afterwards, even if the block raises."""
    try:
        yield
    finally:
        for device in devices:
            record_event(device).synchronize()


def return_cached_memory(devices: Iterable[torch.device]) -> None:
    """Hand freed blocks back to the driver, so that other libraries and processes can have them."""
    for device in devices:
        getattr(torch.get_device_module(device.type), "empty_cache", lambda: None)()
