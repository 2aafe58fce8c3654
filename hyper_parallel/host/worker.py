"""The one thread that does arithmetic on the host."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from hyper_parallel.device.discovery import adopt_device
from hyper_parallel.host.cores import take_share_of_cores

_T = TypeVar("_T")


class Worker:
    """Runs functions one at a time, in the order given, on a thread that uses this rank's cores.

    A `ThreadPoolExecutor` refuses work once the main thread has ended, though other threads and
    exit handlers may still train. This thread lasts from the first `submit` until `stop`. After
    that, or if Python is too near its exit to start one, whoever submits a function runs it.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the thread and the queue, as a forked child must."""
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._serving = threading.Lock()
        """Held by whoever takes from the queue: the thread, for all its life, or a caller."""
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._queue.put((future, function))
        while not self._queue.empty() and self._serving.acquire(blocking=False):
            if self._thread is None and self._start_thread():
                break
            try:
                if not self._queue.empty():  # another caller may have been quicker
                    self._run_next()
            finally:
                self._serving.release()
        return future

    def finish(self) -> None:
        """Wait for all that was submitted, and for whatever that submits in turn."""
        while self._thread is not None and not self.submit(self._queue.empty).result():
            pass

    def stop(self) -> None:
        """Finish, and end the thread, which must not be in a kernel when Python exits."""
        if self._thread is not None and self._thread.is_alive():
            self.finish()
            self._queue.put(None)
            self._thread.join()
            self._serving.release()

    def _start_thread(self) -> bool:
        main = threading.main_thread()
        if threading.current_thread() is main and not main.is_alive():
            return False  # this is an exit handler, so ours may have run already
        torch.get_num_threads()  # the caller's count is set at its first use, so settle it now
        thread = threading.Thread(target=self._serve, name="hyper_parallel-host", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 refuse sooner
            thread.start()
            self._thread = thread
        return self._thread is not None

    def _serve(self) -> None:
        with contextlib.suppress(RuntimeError):  # it starts a thread too
            take_share_of_cores()
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        if (entry := self._queue.get()) is None:
            return False
        future, function = entry
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        return True


WORKER = Worker()
atexit.register(WORKER.stop)
if hasattr(os, "register_at_fork"):  # a child has no thread, and would wait for its jobs for ever
    os.register_at_fork(before=lambda: WORKER.finish(), after_in_child=WORKER.reset)


def on_host_after(device: torch.device, event: Any, function: Callable[[], _T]) -> Future[_T]:
    """Run `function` on the worker once `device` has reached `event`, which may be `None`."""

    def run() -> _T:
        adopt_device(device)
        if event is not None:
            event.synchronize()
        return function()

    return WORKER.submit(run)
