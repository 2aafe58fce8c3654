"""The shared-memory transport: its numbers, what it moves, and when it leaves the work to gloo."""

import gc
import logging
import os
import resource
import socket
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import hyper_parallel as hp
from hyper_parallel.comm import direct
from hyper_parallel.comm.groups import state_of
from hyper_parallel.comm.mesh import transport_for
from hyper_parallel.comm.shared import link, transport
from hyper_parallel.comm.shared.connect import SWITCH
from hyper_parallel.comm.shared.memory import ARENA
from tests.ranks import given_on_ranks, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, mlp, shard, squares

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)


def new_mesh():
    return DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("shard",))


def is_shared(mesh, dim=0):
    return state_of(mesh.get_group(dim)).link is not None


class Lines(logging.Handler):
    def __init__(self):
        super().__init__(logging.INFO)
        self.records = []
        self.emit = self.records.append
        logging.getLogger("hyper_parallel").addHandler(self)
        logging.getLogger("hyper_parallel").setLevel(logging.INFO)

    def of_all_ranks(self):
        found = [None] * dist.get_world_size()
        dist.all_gather_object(found, [f"{r.levelname} {r.getMessage()}" for r in self.records])
        return [line for lines in found for line in lines]


@on_ranks(3)
def test_collectives_of_any_length_in_any_number_of_rounds(monkeypatch):
    rank, size = dist.get_rank(), dist.get_world_size()
    shared = transport_for(dist.group.WORLD, torch.device("cpu"))
    shared.connect()

    @given_on_ranks(
        lengths=st.lists(st.integers(1, 150), min_size=1, max_size=3),
        dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.complex64]),
        outbox=st.sampled_from([1, 200, 1 << 20]),
        max_examples=40,
    )
    def check(lengths, dtype, outbox):
        monkeypatch.setattr(transport, "OUTBOX_BYTES", outbox)
        state_of(shared.group).link.outboxes = None

        def values(rank, length):  # small integers, whose sums are exact
            return ((torch.arange(length) * (rank + 2) + rank) % 31).to(dtype)

        wholes = [torch.full((size, length), -1.0).to(dtype) for length in lengths]
        for whole in wholes:
            whole[rank] = values(rank, whole.shape[1])
        assert shared.plan_gather([whole.view(-1) for whole in wholes])() == []
        for whole, length in zip(wholes, lengths, strict=True):
            assert torch.equal(whole, torch.stack([values(r, length) for r in range(size)]))

        pieces = [torch.zeros(-(-length // size), dtype=dtype) for length in lengths]
        inputs = [values(rank, length) for length in lengths]
        assert shared.reduce_scatter(pieces, inputs, dist.ReduceOp.SUM, None) == []
        for piece, whole, length in zip(pieces, inputs, lengths, strict=True):
            total = sum(values(r, length) for r in range(size))
            mine = total[rank * len(piece) :][: len(piece)]
            assert torch.equal(piece[: len(mine)], mine) and not piece[len(mine) :].any()
            assert torch.equal(whole, values(rank, length))
            assert shared.all_reduce(whole) == [] and torch.equal(whole, total)
        assert ARENA.nbytes <= outbox + 64 * size

    check()


@on_ranks(3)
def test_both_transports_train_to_the_same_bits(monkeypatch):
    monkeypatch.setattr(transport, "OUTBOX_BYTES", 256)
    meshes = {switch: new_mesh() for switch in "01"}
    for options in (
        {},
        {"mp_policy": hp.MixedPrecisionPolicy(torch.bfloat16)},
        {"shard_placement_fn": lambda param: Shard(param.ndim - 1)},
        {"comm_fusion_zero_copy": False},
    ):
        gradients = []
        for switch, mesh in meshes.items():
            monkeypatch.setenv(SWITCH, switch)
            model = Twins().sharded(mesh, **options).model
            squares(model, 0, dist.get_rank()).backward()
            gradients.append([param.grad.to_local() for param in model.parameters()])
        assert all(map(torch.equal, *gradients)), options
    assert [is_shared(mesh) for mesh in meshes.values()] == [False, True]


@on_ranks(2)
def test_a_gather_is_one_copy_from_where_the_shards_lie_and_gloo_carries_nothing():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=2)
    with (
        mock.patch.object(direct, "connections_of", side_effect=AssertionError),
        mock.patch.object(transport.SharedTransport, "_gather", side_effect=AssertionError),
        mock.patch.object(transport, "copy_each", side_effect=transport.copy_each) as copies,
    ):
        twins.backward()
    twins.step()
    blocks = sum(-(-len(p) // 2) * 2 * p[0].nbytes for p in twins.plain.blocks[:2].parameters())
    whole = sum(-(-len(p) // 2) * 2 * p[0].nbytes for p in twins.plain.parameters())
    assert copies.call_count == 6
    assert sum(each.nbytes for call in copies.call_args_list for each in call.args[1]) == (
        whole + blocks
    )


@on_ranks(4)
def test_a_mesh_across_hosts_uses_both():
    lines, connect = Lines(), socket.socket.connect
    host = dist.get_rank() // 2

    def within_host(method):  # as abstract names are, in a network namespace
        return lambda self, name: method(self, f"{name}-{host}")

    with (
        mock.patch.object(socket.socket, "bind", within_host(socket.socket.bind)),
        mock.patch.object(socket.socket, "connect", within_host(connect)),
    ):
        Twins().sharded(hybrid := mesh_of("cpu", (2, 2))).train()
        Twins().sharded(flat := mesh_of("cpu")).train()
    assert is_shared(hybrid, "shard") and not is_shared(hybrid, "replicate") and not is_shared(flat)
    (line,) = lines.of_all_ranks()
    assert line.startswith("INFO") and "another host" in line


@on_ranks(2)
def test_the_switch_on_any_rank_turns_it_off_for_all(monkeypatch):
    lines = Lines()
    monkeypatch.setenv(SWITCH, "maybe")
    with pytest.raises(ValueError, match=f"{SWITCH} is 'maybe'. Set it to 0"):
        hp.fully_shard(mlp(), mesh_of("cpu"))
    monkeypatch.setenv(SWITCH, ["1", " Off "][dist.get_rank()])
    Twins().sharded(mesh := mesh_of("cpu")).train()
    assert not is_shared(mesh) and bool(ARENA.nbytes) == (dist.get_rank() == 0)
    assert lines.of_all_ranks() == [
        f"INFO Ranks use gloo instead of shared memory: rank 1 has {SWITCH} turned off."
    ]


def limit_to_what_it_has():
    """The limit on a file's size applies to a memory file too."""
    size = os.fstat(ARENA.file).st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def limit_address_space():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 46, resource.RLIM_INFINITY))


def forbid(owner, name):
    mock.patch.object(owner, name, side_effect=PermissionError(1, "Not permitted")).start()


@pytest.mark.parametrize(
    ("when", "spoil", "cause"),
    [
        ("at once", limit_to_what_it_has, "could not get"),
        ("after sharding", limit_to_what_it_has, "could not get"),
        ("after training", limit_to_what_it_has, "could not get"),
        ("at once", lambda: forbid(os, "memfd_create"), "cannot share any (Not permitted)"),
        ("after sharding", lambda: forbid(link, "map_to_read"), "could not map"),
        ("at once", lambda: delattr(os, "memfd_create"), "runs on a Python without"),
        ("at once", limit_address_space, "has a limit on its address space"),
        ("after training", limit_address_space, "has a limit on its address space"),
    ],
)
@on_ranks(3)
def test_all_go_on_with_gloo_if_one_rank_has_too_little(when, spoil, cause):
    def spoil_if(now):
        if now == when and dist.get_rank() == 1:
            spoil()

    lines, mesh = Lines(), mesh_of("cpu")
    spoil_if("at once")
    twins = Twins().sharded(mesh)
    spoil_if("after sharding")
    twins.train(steps=2)
    spoil_if("after training")
    Twins().sharded(mesh).train(steps=2)
    twins.train(steps=1)
    assert not is_shared(mesh)
    (line,) = lines.of_all_ranks()
    assert line.startswith(f"WARNING Ranks use gloo instead of shared memory: rank 1 {cause}")


@on_ranks(2)
def test_memory_goes_with_its_model_and_descriptors_with_their_group():
    def pages():
        gc.collect()
        return os.fstat(ARENA.file).st_blocks

    def descriptors():
        return len(list(Path("/proc/self/fd").iterdir()))

    mesh = new_mesh()
    Twins().sharded(mesh).train(steps=1)
    at_rest, opened = pages(), descriptors()
    model = shard(Net(depth=20), mesh)
    squares(model, 0, 0).backward()
    assert pages() > at_rest and descriptors() == opened
    del model
    assert pages() == at_rest

    peer = state_of(mesh.get_group()).link._peers[0]
    dist.barrier()
    dist.destroy_process_group(mesh.get_group())
    for thread in threading.enumerate():
        if thread.name == "hyper_parallel-watchdog":
            thread.join(30)
    assert peer.outgoing.fileno() == peer.incoming.fileno() == -1
