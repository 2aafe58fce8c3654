"""Frees a rank that is stuck in a collective which its peers will never join."""

import contextlib
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.direct import connections_of
from hyper_parallel.comm.groups import backend_name, state_of
from hyper_parallel.device.discovery import adopt_device
from hyper_parallel.torch_internals.distributed import aborting_together, backend_of

_UNANSWERED_TAG = 0x4850_00FF


def break_connections(groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
    """Make all that waits on `groups` end, for good. Call it from a thread that is not stuck.

    A group that is broken already does not keep the others from their turn.
    """
    with contextlib.suppress(RuntimeError):
        adopt_device(device)
    backends = []
    # In torch's order, which is the same on every rank.
    for group in sorted(set(groups), key=lambda group: group.group_name, reverse=True):
        if backend_name(group, device.type) == "gloo":
            if (link := state_of(group).link) is not None:
                link.sever("The ranks have diverged.")
            _time_out(group)
        else:
            with contextlib.suppress(RuntimeError):
                backends.append(backend_of(group, device))
    if backends:
        # One abort may wait for a kernel of another communicator, which only its own abort ends.
        with aborting_together(backends[0]):
            for backend in backends:
                with contextlib.suppress(RuntimeError):
                    _abort(backend)


def _abort(backend: Any) -> None:
    if hasattr(backend, "abort_hccl_comm"):  # its `abort` does not reach the communicators
        backend.abort_hccl_comm("hyper_parallel: the ranks have diverged")
    else:
        backend.abort()


def _time_out(group: dist.ProcessGroup) -> None:
    """Close a gloo group's sockets, and those of our own connections for it."""
    # gloo ignores abort, but a timeout closes all its sockets. A peer that has closed its own
    # already gives an error instead of a timeout, so each is tried.
    peers = set(range(group.size())) - {group.rank()}
    for link, peer in itertools.product({group, connections_of(group)}, peers):
        with contextlib.suppress(RuntimeError):
            request = link.recv([torch.empty(1, device="cpu")], peer, _UNANSWERED_TAG)
            request.wait(timedelta(milliseconds=1))
