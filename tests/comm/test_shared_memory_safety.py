"""Peers that write, leave, stall, die or fork, and other users. See Note [Meeting]."""

import contextlib
import multiprocessing
import os
import signal
import socket
import stat
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.comm.groups import state_of
from hyper_parallel.comm.shared import connect, link, transport
from hyper_parallel.comm.shared.memory import ARENA
from tests.ranks import on_ranks
from tests.support.oracle import Twins, mesh_of, squares

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
NOBODY = 65534


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.delenv(connect.SWITCH, raising=False)


def before_each_read(action):
    """`action` runs between a gather's two meetings."""

    def copy_each(*pairs, copy=transport.copy_each):
        action()
        copy(*pairs)

    return mock.patch.object(transport, "copy_each", copy_each)


def in_child(action):
    """The exit code of a forked process that calls `action`."""
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join()
    return child.exitcode


@on_ranks(2)
def test_a_slow_reader_never_sees_what_the_owner_does_next():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    model = twins.model
    shards = [param.to_local().data for param in model.parameters()]  # no version counter sees it

    def scribble(*_):
        kept = [each.clone() for each in shards]
        for each in shards:
            each.fill_(torch.nan)
        time.sleep(0.02)
        for each, values in zip(shards, kept, strict=True):
            each.copy_(values)

    if dist.get_rank() == 0:
        for block in model.blocks:
            block[0].register_forward_pre_hook(scribble)
            block[0].register_full_backward_hook(scribble)
    with before_each_read(lambda: time.sleep(0.01 * dist.get_rank())):
        twins.train(steps=2)  # the optimizer's step follows a gather too
        saved = {name: value.clone() for name, value in model.state_dict().items()}
        zeros = {name: torch.zeros_like(value) for name, value in saved.items()}
        with torch.no_grad():
            for change, undo in (
                (lambda: model.load_state_dict(zeros), lambda: None),
                (model.double, model.float),  # which frees the shards
            ):
                loss = squares(model, 0, 0)
                change()
                torch.testing.assert_close(loss, squares(twins.plain, 0, 0))
                undo()
                model.load_state_dict(saved)


@on_ranks(2, isolated=True, timeout=30)
def test_what_was_read_from_a_rank_that_left_early_is_not_used():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    block = twins.model.blocks[0]
    if dist.get_rank() == 0:
        interrupt = mock.Mock(side_effect=KeyboardInterrupt)
        with before_each_read(interrupt), pytest.raises(KeyboardInterrupt):
            block.unshard()
    for param in twins.plain.blocks[0].parameters():
        param.data.add_(1)
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match=r"Rank 0 .* has left this one by an exception"):
            block.unshard()
    for param in block.parameters():
        param.to_local().data.add_(1)
    block.unshard()
    assert all(map(torch.equal, block.parameters(), twins.plain.blocks[0].parameters()))


@on_ranks(2)
def test_unlike_collectives_are_an_error_and_never_paired():
    shared = transport.SharedTransport(dist.group.WORLD, torch.device("cpu"))
    shared.connect()
    shared.all_reduce(torch.ones(100))
    with pytest.raises(RuntimeError, match="is in another collective"):
        shared.all_reduce(torch.ones(10 + 10 * dist.get_rank()))
    shared.all_reduce(values := torch.ones(10))
    assert values.tolist() == [2] * 10


@on_ranks(2, isolated=True, timeout=30)
def test_a_rank_sleeps_while_it_waits_and_gives_up_at_the_groups_timeout():
    group = dist.new_group(timeout=timedelta(seconds=60))
    twins = Twins().sharded(DeviceMesh.from_group(group, "cpu")).train()
    assert state_of(group).link._timeout == 60
    if dist.get_rank() == 0:
        state_of(group).link._timeout = 1
        started = time.thread_time()
        with pytest.raises(RuntimeError, match="Rank 1 did not come within the group's timeout"):
            squares(twins.model, 0, 0)
        assert time.thread_time() - started < 0.5
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="Rank 0 has ended, or has closed"):
            squares(twins.model, 0, 0)


def train_until_killed(rank, folder, meeting):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    twins = Twins().sharded(mesh_of("cpu")).train()
    if rank == 1:
        if not (worker := os.fork()):  # such as a data loader's, which outlives its rank
            signal.pause()
        (folder / "worker").write_text(str(worker))
        meetings, meet = iter(range(1000)), link.Link.meet

        def meet_or_die(*args, **kwargs):
            if next(meetings) == meeting:
                os.kill(os.getpid(), signal.SIGKILL)
            return meet(*args, **kwargs)

        link.Link.meet = meet_or_die
    with pytest.raises(RuntimeError, match=r"Rank \d has ended"):
        twins.train()
    os._exit(0)


@pytest.mark.parametrize("meeting", [1, 18], ids=["while it is read", "before a reduction"])
@on_ranks(1, isolated=True)
def test_a_killed_rank_is_an_error_on_the_others_and_leaves_nothing(tmp_path, meeting):
    dist.destroy_process_group()
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=train_until_killed, args=(r, tmp_path, meeting)) for r in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks[0], ranks[2]:
        rank.join()  # the group's timeout is half an hour, and this test's is far shorter
    assert [rank.exitcode for rank in ranks] == [0, -signal.SIGKILL, 0]
    worker = int((tmp_path / "worker").read_text())
    held = [os.readlink(each) for each in Path(f"/proc/{worker}/fd").iterdir()]
    os.kill(worker, signal.SIGKILL)
    assert not [each for each in held if "hyper_parallel" in each and "memfd" in each]


@on_ranks(2)
def test_the_memory_has_no_name_and_peers_cannot_write_it():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    (peer,) = state_of(dist.group.WORLD).link._peers
    for file in ARENA.file, peer.arena:
        status = os.fstat(file)
        assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)
        assert not os.get_inheritable(file)
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    theirs = str(os.fstat(peer.arena).st_ino)
    modes = {line[1] for line in maps if line[4] == theirs and "memfd" in line[5]}
    assert modes == {"r--s"}
    twins.train(steps=1)


@pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="only root can change user"
)
@on_ranks(2)
def test_another_user_who_calls_during_the_handshake_gets_nothing():
    listen, (called, has_called) = connect._Handshake.listen, os.pipe()
    strangers, results = [], []

    def call_as_nobody(name):
        os.setuid(NOBODY)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
            stranger.connect(name)
            socket.send_fds(stranger, [connect._RANK.pack(1 - rank)], [called])
            os.write(has_called, b"!")
            with contextlib.suppress(ConnectionResetError):
                assert socket.recv_fds(stranger, 64, 1)[:2] == (b"", [])

    def listen_with_a_stranger(handshake):
        listen(handshake)
        name = handshake.name
        strangers.append(
            threading.Thread(target=lambda: results.append(in_child(lambda: call_as_nobody(name))))
        )
        strangers[0].start()
        os.read(called, 1)

    rank = dist.get_rank()
    with mock.patch.object(connect._Handshake, "listen", listen_with_a_stranger):
        Twins().sharded(mesh_of("cpu")).train()
    strangers[0].join()
    assert results == [0] and state_of(dist.group.WORLD).link is not None


@on_ranks(2)
def test_a_forked_child_cannot_change_or_free_its_parents_shards():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)

    def spoil():
        for param in twins.model.parameters():
            param.to_local().data.zero_()
        with pytest.raises(RuntimeError, match="forked from a rank"):
            state_of(dist.group.WORLD).link.meet(begins=0)
        twins.model.double()
        assert ARENA.zeros(100, torch.float32).fill_(7).sum() == 700

    assert in_child(spoil) == 0
    twins.train(steps=2)


@on_ranks(2)
def test_a_forked_child_keeps_the_shards_as_they_were_at_the_fork():
    def shards():
        return [param.to_local() for param in twins.model.parameters()]

    def compare(want):
        stepped.wait()
        assert all(map(torch.equal, shards(), want))

    twins, children = Twins().sharded(mesh_of("cpu")).train(steps=1), []
    stepped = (fork := multiprocessing.get_context("fork")).Event()
    for change in None, None, torch.Tensor.neg_:
        for shard in shards() if change else ():
            change(shard.detach())
        children.append(fork.Process(target=compare, args=([s.clone() for s in shards()],)))
        children[-1].start()
    for shard in shards():
        shard.detach().neg_()
    twins.train(steps=1)
    stepped.set()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 3 and not ARENA.copies
