"""The sockets between the ranks of a group on one host, over which they meet.

Note [Meeting]
An exchange through shared memory is: meet, read the peers' memory, meet again. At a meeting each
rank sends every other a token and waits for theirs. So memory is read only while its owner is
inside the same call, where nothing can step, edit, load or free it. If the owner leaves early, by
an exception or by dying, the second meeting fails and what was read is never used.

Tokens travel on sockets, not as flags in the memory. The kernel's locks then order a rank's writes
before its token and a peer's reads after it, on any processor; a waiting rank can sleep; and a
dead peer's socket closes.
"""

import contextlib
import os
import select
import socket
import struct
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hyper_parallel.comm.shared.memory import ARENA, map_to_read

_TOKEN = struct.Struct("qqq")  # the exchange's serial, its signature, and a value
_LEFT = -1  # in place of a signature, which is a hash and so never this
_LONGEST_POLL_MS = 2**31 - 1
_SPIN_SECONDS = 1e-3
"""A peer is mostly this close behind, and a core that has gone to sleep is slow to wake."""


@dataclass
class Peer:
    """Another rank of the group, and this rank's sockets to it."""

    rank: int
    """In the group."""
    global_rank: int
    outgoing: socket.socket
    incoming: socket.socket
    arena: int
    """The descriptor of its memory file."""
    early: bytes | None = None
    """A token of an exchange that this rank has not begun yet."""
    poller: "select.poll" = field(default_factory=lambda: select.poll())

    def close(self) -> None:
        self.outgoing.close()
        self.incoming.close()
        os.close(self.arena)


def _close(peers: list[Peer]) -> None:
    while peers:
        peers.pop().close()


class Link:
    """One rank's sockets to all the others of its group. See Note [Meeting]."""

    def __init__(self, rank: int, peers: list[Peer], timeout: float) -> None:
        self._rank, self._peers, self._timeout = rank, peers, timeout
        self._size = len(peers) + 1
        self._serial = self._signature = 0
        self._failure: str | None = None
        self.outboxes: Any = None
        """The memory through which transport.py exchanges on this link."""
        for peer in peers:
            peer.poller.register(peer.incoming, select.POLLIN)
        self._close = weakref.finalize(self, _close, peers)
        self._close.atexit = False  # the user's own exit handlers may still gather

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        """Tell the peers if this rank leaves an exchange by an exception, so that none waits."""
        for peer in self._peers if failure else ():
            with contextlib.suppress(OSError):
                peer.outgoing.send(_TOKEN.pack(self._serial, _LEFT, 0), socket.MSG_NOSIGNAL)

    def meet(self, value: int = 0, *, begins: int | None = None) -> list[int]:
        """Wait for every rank, and return their values. An exchange `begins` with its signature."""
        if self._failure is not None:
            raise RuntimeError(self._failure)
        if begins is not None:
            self._serial, self._signature = self._serial + 1, begins
        serial, values = self._serial, [value] * self._size
        mine = _TOKEN.pack(serial, self._signature, value)
        try:
            for peer in self._peers:
                peer.outgoing.send(mine, socket.MSG_NOSIGNAL)
            for peer in self._peers:
                theirs = -1
                while theirs < serial:  # older ones are from an exchange that this rank abandoned
                    token, peer.early = peer.early, None
                    if token is None:
                        ready, patience = peer.poller.poll, time.monotonic() + _SPIN_SECONDS
                        while not ready(0):
                            if time.monotonic() < patience:
                                os.sched_yield()
                            elif not ready(min(1000 * self._timeout, _LONGEST_POLL_MS)):
                                raise TimeoutError
                        if not (token := peer.incoming.recv(_TOKEN.size)):
                            raise ConnectionResetError
                    theirs, signature, values[peer.rank] = _TOKEN.unpack(token)
                if theirs > serial or signature != self._signature:
                    peer.early = token if theirs > serial else None
                    raise RuntimeError(
                        f"Rank {peer.global_rank} is in another collective than this rank, or has "
                        "left this one by an exception. All ranks must run the same units in the "
                        "same order."
                    )
        except (ConnectionError, TimeoutError) as error:
            why = (
                f"did not come within the group's timeout of {self._timeout:g} s"
                if isinstance(error, TimeoutError)
                else "has ended, or has closed its connection after an error"
            )
            self.sever(f"Rank {peer.global_rank} {why}, so this rank cannot go on.")
            raise RuntimeError(self._failure) from None
        return values

    def sever(self, reason: str) -> None:
        """End every wait on it for good, here and on the peers. Any thread may call this."""
        self._failure = self._failure or reason
        for peer in self._peers:
            for connection in peer.outgoing, peer.incoming:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def leave_to_parent(self) -> None:
        """Close a forked child's copies of the sockets, which would hide the parent's death."""
        self._failure = "A process that was forked from a rank cannot take part in its collectives."
        self._close()

    def map(self, offsets: Sequence[int], like: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's block at its offset, to read."""
        files = {peer.rank: peer.arena for peer in self._peers} | {self._rank: ARENA.file}
        blocks = (map_to_read(files[rank], at, like.nbytes) for rank, at in enumerate(offsets))
        return [block.view(like.dtype) for block in blocks]
