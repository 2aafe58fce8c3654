"""The thread of the one non-blocking save in flight."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hyper_parallel.device.discovery import adopt_device, device_in_use

_log = logging.getLogger(__name__)
_latest: Future[Any] | None = None


def start(write: Callable[[], Any]) -> Future[Any]:
    global _latest
    future: Future[Any] = Future()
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
        threading.Thread(target=run, name="hyper_parallel save", daemon=False).start()
    else:  # Python is exiting, and may no longer start a thread or wait for one
        run()
    _latest = future
    return future


def wait() -> BaseException | None:
    """Wait for the save in flight. Returns its failure, if the next save has yet to raise it."""
    return None if _latest is None else _latest.exception()


def raise_failure() -> None:
    global _latest
    error, _latest = wait(), None
    if error is not None:
        message = (
            f"The previous, non-blocking save failed: {error} "
            "This call saved nothing; the next one will try again."
        )
        raise (OSError if isinstance(error, OSError) else RuntimeError)(message) from error


# Thread pools, which an object store's driver needs, shut down before Python joins other threads.
# These callbacks run last to first, so ours comes before theirs.
with contextlib.suppress(RuntimeError):  # the main thread has ended, so no save gets a thread
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(wait)  # type: ignore[attr-defined]
