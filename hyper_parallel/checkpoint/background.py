"""The thread of the one non-blocking save in flight."""

import atexit
import contextlib
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hyper_parallel.device.discovery import adopt_device, device_in_use

_log = logging.getLogger(__name__)
_THREAD = "hyper_parallel save"


class _SaveFuture(Future[Any]):
    was_raised = False
    """Whether the program has had the failure raised at it, and so decides the exit status."""

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        self.was_raised |= threading.current_thread().name != _THREAD  # a callback's is swallowed
        return super().result()


_latest: _SaveFuture | None = None


def start(write: Callable[[], Any]) -> Future[Any]:
    global _latest
    future = _SaveFuture()
    future.set_running_or_notify_cancel()  # one rank's cancel() would strand the others
    device = device_in_use()

    def run() -> None:
        try:
            adopt_device(device)  # it frees the pinned copy, which records events
            save = write()
        except BaseException as error:
            _log.error("A non-blocking save failed: %s", error)  # there may be no next save
            future.set_exception(error)
        else:
            future.set_result(save)

    if threading.main_thread().is_alive():  # not a daemon: Python waits for it at exit
        threading.Thread(target=run, name=_THREAD, daemon=False).start()
    else:  # Python is exiting, and may no longer start a thread or wait for one
        run()
        future.result()  # nobody is left to look at it
    _latest = future
    return future


def wait() -> BaseException | None:
    """Wait for the save in flight. Returns its failure, unless a later save has made up for it."""
    return None if _latest is None else _latest.exception()


def forget() -> None:
    """For when a later save is stored, and in a forked child, which lacks the thread."""
    global _latest
    _latest = None


def _wait_at_exit() -> None:
    """If the last save has failed unnoticed, the scheduler must not take the job for finished."""
    if wait() is None or _latest is None or _latest.was_raised:
        return
    if multiprocessing.parent_process() is not None:  # which may never run exit handlers
        _exit_with_failure()
    atexit.register(_run_handlers_and_fail)


def _run_handlers_and_fail() -> None:
    """An exit handler can set the status only by ending the process, so the others run first."""
    atexit.unregister(_run_handlers_and_fail)
    atexit._run_exitfuncs()
    _exit_with_failure()


def _exit_with_failure() -> None:
    with contextlib.suppress(Exception):
        print(f"Exiting with status 1, since the last save failed: {wait()}", file=sys.stderr)
        sys.stderr.flush()
        sys.stdout.flush()
    os._exit(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)

# Thread pools, which an object store's driver needs, shut down before Python joins other threads.
# These callbacks run last to first, so ours comes before theirs.
with contextlib.suppress(RuntimeError):  # the main thread has ended, so no save gets a thread
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
