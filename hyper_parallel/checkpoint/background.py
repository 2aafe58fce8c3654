"""The thread of the one non-blocking save in flight, and process groups beside training's."""

import atexit
import contextlib
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.agreement import Exchange, this_rank, world_size
from hyper_parallel.device.discovery import HOST, adopt_device, device_in_use
from hyper_parallel.torch_internals.checkpoint import unregistered_gloo_group

_log = logging.getLogger(__name__)
_latest: Future[Any] | None = None
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_group_numbers = itertools.count()
atexit.register(_groups.clear)  # gloo's threads must end before the interpreter does


def own_group(purpose: object) -> Any:
    """A gloo group that never meets training's collectives, and outlives the default group."""
    groups = _groups.setdefault(dist.group.WORLD, {})
    if purpose not in groups:
        groups[purpose] = unregistered_gloo_group(f"hyper_parallel/own/{next(_group_numbers)}")
    return groups[purpose]


def start_max(group: Any, numbers: torch.Tensor) -> Any:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
    return group.allreduce([numbers], options)


def own_exchange() -> Exchange:
    if world_size() == 1:
        return Exchange(0, [0], list)
    group = own_group("saves")

    def highest(numbers: Sequence[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device=HOST)
        start_max(group, tensor).wait()
        return tensor.tolist()

    return Exchange(this_rank(), range(world_size()), highest)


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
