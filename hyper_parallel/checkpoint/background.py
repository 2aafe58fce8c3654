"""The thread and the process group of non-blocking saves. One is in flight at a time."""

import atexit
import itertools
import logging
import pickle
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.checkpoint.format.tensor_files import memory_of
from hyper_parallel.comm.agreement import Gather, world_size
from hyper_parallel.device.discovery import HOST, adopt_device, device_in_use
from hyper_parallel.torch_internals.checkpoint import unregistered_gloo_group

_log = logging.getLogger(__name__)
_latest: Future[Path] | None = None
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_group_numbers = itertools.count()
atexit.register(_groups.clear)  # gloo's threads must end before the interpreter does


def own_gather() -> Gather:
    """An exchange that never meets training's collectives, and outlives `destroy_process_group`."""
    if world_size() == 1:
        return lambda mine: [mine]
    if dist.group.WORLD not in _groups:
        name = f"hyper_parallel/saves/{next(_group_numbers)}"
        _groups[dist.group.WORLD] = unregistered_gloo_group(name)
    group = _groups[dist.group.WORLD]

    def all_gather(tensor: torch.Tensor) -> list[torch.Tensor]:
        received = [torch.empty_like(tensor) for _ in range(group.size())]
        group.allgather([received], [tensor]).wait()
        return received

    def gather(mine: Any) -> list[Any]:
        payload = pickle.dumps(mine)
        longest = max(map(int, all_gather(torch.tensor([len(payload)], device=HOST))))
        sent = torch.frombuffer(bytearray(payload.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(memory_of(piece)) for piece in all_gather(sent)]

    return gather


def start(write: Callable[[], Path]) -> Future[Path]:
    global _latest
    future: Future[Path] = Future()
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

    # Not a daemon: Python waits for it at exit.
    threading.Thread(target=run, name="hyper_parallel save", daemon=False).start()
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
