"""Finds out whether a group's ranks can share memory, and links them if they can."""

import contextlib
import logging
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence

import torch.distributed as dist

from hyper_parallel.comm.groups import group_states, state_of
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.shared.link import Link, Peer
from hyper_parallel.comm.shared.memory import ARENA, NOT_LINUX, obstacle
from hyper_parallel.torch_internals.distributed import default_store

_log = logging.getLogger(__name__)

SWITCH = "HYPER_PARALLEL_SHARED_MEMORY"
_ANSWERS = dict.fromkeys(("", "1", "true", "on", "yes"), True)
_ANSWERS |= dict.fromkeys(("0", "false", "off", "no"), False)
_CREDENTIALS, _RANK = struct.Struct("iII"), struct.Struct("q")
_SWITCHED_OFF, _ELSEWHERE = f"has {SWITCH} turned off", "is on another host than a peer"


def _leave_links_to_parent() -> None:
    for link in filter(None, (state.link for state in group_states.values())):
        link.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_links_to_parent)


def is_switched_on() -> bool:
    setting = os.environ.get(SWITCH, "")
    if (answer := _ANSWERS.get(setting.strip().lower())) is None:
        raise ValueError(f"{SWITCH} is {setting!r}. Set it to 0 for gloo alone, or to 1.")
    return answer


def agree_on_gloo(group: dist.ProcessGroup, problem: str | None) -> bool:
    """Collective. Whether any rank has a `problem`, in which case the group shares no memory."""
    reports = RankSet([group]).gather_objects((dist.get_rank(), problem))
    found = [(rank, text) for rank, text in reports if text]
    if not found:
        return False
    state = state_of(group)
    state.link, state.shares_no_memory = None, True
    rank, problem = found[0]
    level = logging.INFO if problem in (_SWITCHED_OFF, _ELSEWHERE, NOT_LINUX) else logging.WARNING
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
    first_in_job = f"hyper_parallel/uses gloo/{restart}/{level}"
    if group.rank() == 0 and default_store().add(first_in_job, 1) == 1:
        _log.log(level, "Ranks use gloo instead of shared memory: rank %d %s.", rank, problem)
    return True


def _is_this_user(connection: socket.socket) -> bool:
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(found)[1] == os.geteuid()


class _Handshake:
    """Makes the sockets. Each rank listens, calls the others with its arena, and takes their calls.

    The sockets have Linux's abstract names, which leave no file and reach only the same network
    namespace. Anyone there may call one, so both ends check who is at the other. No step waits:
    the ranks agree between them.
    """

    def __init__(self, group: dist.ProcessGroup, cleanup: contextlib.ExitStack) -> None:
        self._group, self._cleanup = group, cleanup
        self.name = f"\0hyper_parallel-{secrets.token_hex(16)}"
        self._outgoing: dict[int, socket.socket] = {}
        self.peers: list[Peer] = []

    def _socket(self) -> socket.socket:
        made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        made.setblocking(False)
        return self._cleanup.enter_context(made)

    def listen(self) -> str | None:
        if not is_switched_on():
            return _SWITCHED_OFF
        if (problem := obstacle()) is not None:
            return problem
        self.listener = self._socket()
        self.listener.bind(self.name)
        self.listener.listen(socket.SOMAXCONN)
        return None

    def call(self, names: Sequence[str]) -> str | None:
        for rank, name in enumerate(names):
            if name != self.name:
                self._outgoing[rank] = connection = self._socket()
                try:
                    connection.connect(name)
                except ConnectionRefusedError:
                    return _ELSEWHERE
                if not _is_this_user(connection):
                    return "runs as another user than a peer"
                socket.send_fds(connection, [_RANK.pack(self._group.rank())], [ARENA.file])
        return None

    def answer(self) -> str | None:
        members = dist.get_process_group_ranks(self._group)
        while self._outgoing:
            incoming = self._cleanup.enter_context(self.listener.accept()[0])
            if not _is_this_user(incoming):
                incoming.close()
                continue
            incoming.setblocking(False)
            message, files, *_ = socket.recv_fds(incoming, _RANK.size, 1)
            if not files:
                return "has too many open files"
            self._cleanup.callback(os.close, files[0])
            os.set_inheritable(files[0], False)
            (rank,) = _RANK.unpack(message)
            outgoing = self._outgoing.pop(rank)
            outgoing.setblocking(True)
            self.peers.append(Peer(rank, members[rank], outgoing, incoming, files[0]))
        return None


def _problem_of(step: Callable[..., str | None], *arguments: object) -> str | None:
    try:
        return step(*arguments)
    except OSError as error:
        return f"cannot share any ({error.strerror or error})"


def connect(group: dist.ProcessGroup) -> None:
    """Link the group's ranks, or have them agree on gloo. Collective, the first time."""
    state, ranks = state_of(group), RankSet([group])
    if state.link is not None or state.shares_no_memory:
        return
    with contextlib.ExitStack() as cleanup:
        handshake = _Handshake(group, cleanup)
        if agree_on_gloo(group, _problem_of(handshake.listen)):
            return
        names = ranks.gather_objects(handshake.name)
        if agree_on_gloo(group, _problem_of(handshake.call, names)):
            return
        if agree_on_gloo(group, _problem_of(handshake.answer)):
            return
        handshake.listener.close()
        cleanup.pop_all()
    state.link = Link(group.rank(), handshake.peers, ranks.timeout.total_seconds())
