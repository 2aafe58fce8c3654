"""gloo connections of our own, whose socket thread does not interrupt the computation.

Note [A patient socket thread]
gloo's socket thread spins while another thread holds a connection's lock. Where every core is
busy it is woken by the answer to a message, takes the core from the thread that is still posting
that message under the lock, and spins for a whole time slice. A thread under Linux's SCHED_BATCH
gets the same share of time but never takes a core by waking up; with a core to spare, it starts at
once. The user's groups keep their own threads and policy.
"""

import contextlib
import os
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from hyper_parallel.comm.groups import max_over
from hyper_parallel.device.discovery import HOST
from hyper_parallel.torch_internals.distributed import default_store, timeout_of

_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """A new thread inherits the policy of the one that starts it."""
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or a sandbox says no
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def private_store(groups: list[dist.ProcessGroup]) -> dist.Store:
    """Collective. The store outlives a restarted job, so this one needs a prefix to itself."""
    (nonce,) = max_over([secrets.randbits(62)], groups)
    return dist.PrefixStore(f"hyper_parallel/{nonce}", default_store())


def connect(group: dist.ProcessGroup) -> None:
    """Collective, the first time. The connections last as long as `group`."""
    if group not in _twins:
        store, timeout = private_store([group]), timeout_of(group, HOST)
        with _starting_batch_threads():
            _twins[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


def connections_of(group: dist.ProcessGroup) -> Any:
    """What to send on: ours if `connect` has made them, or else the group's."""
    return _twins.get(group, group)
