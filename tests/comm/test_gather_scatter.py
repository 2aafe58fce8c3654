"""Gathering and scattering are exact for any layout, within the staging bound."""

import copy
import errno

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel as hp
from hyper_parallel.comm.ranks import Difference, Problem, RankSet
from hyper_parallel.comm.regions import is_first_replica, region_of, sharded_like
from hyper_parallel.comm.whole import mover
from hyper_parallel.comm.whole.gather import gather
from hyper_parallel.comm.whole.scatter import scatter
from hyper_parallel.torch_internals.dtensor import local_tensor
from tests import simdevice
from tests.checkpoint.state_twins import assert_same, mesh_of
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.safetensors_files import load_file

DTYPES = (torch.float32, torch.bool, torch.complex128, torch.bfloat16, torch.int16)
# On NCCL and HCCL each of these connects pairs of ranks, and each connection keeps device memory.
PAIRWISE = {"send", "recv", "gather", "scatter", "all_to_all", "all_to_all_single"}


@on_ranks(4, devices=ALL_DEVICES)
def test_any_layout_round_trips(device, monkeypatch):
    mesh, rank = mesh_of(device, 2, 2), dist.get_rank()
    torch.manual_seed(0)
    choices = (Replicate(), Shard(0), Shard(1), Shard(2))
    wholes, shards = {}, {}
    for shape in ((5, 3, 7), (1, 0, 2), (3, 301, 101), (4, 128, 128)):
        for placements in ((a, b) for a in choices for b in choices):
            key = str((shape, placements))
            wholes[key] = torch.randn(shape).mul(3).round().to(DTYPES[len(wholes) % len(DTYPES)])
            shards[key] = distribute_tensor(wholes[key], mesh, placements, src_data_rank=None)
            local = shards[key].to_local().cpu()
            assert torch.equal(region_of(shards[key]).of(wholes[key]), local)
            owned = local.numel() * is_first_replica(shards[key])
            assert sum(RankSet.world().gather_numbers([owned])) == wholes[key].numel()
    for limit in (mover.STAGING_BYTES, 40_000):
        monkeypatch.setattr(mover, "STAGING_BYTES", limit)
        for recipient in (3, None):
            found = gather(shards, recipient, RankSet.world())
            assert_same(found, wholes if recipient in (None, rank) else None, tolerance=0)
        targets = {key: torch.empty_like(shard) for key, shard in shards.items()}
        scatter(wholes if rank == 1 else {}, list(targets.items()), 1, RankSet.world())
        assert all(torch.equal(targets[key].to_local(), shards[key].to_local()) for key in shards)
    with pytest.raises(ValueError, match=r"sum cannot be put together.*Partial"):
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
        gather({"sum": partial}, 0, RankSet.world())


@on_ranks(3, devices=("sim",))
def test_host_state_crosses_a_device_only_backend_in_bounded_buckets(monkeypatch):
    limit = 64 << 10
    monkeypatch.setattr(mover, "STAGING_BYTES", limit)
    mesh, rank = mesh_of("sim"), dist.get_rank()
    torch.manual_seed(0)
    wholes = {"rows": torch.randn(700, 301), "wide": torch.randn(2, 70_001)}
    wholes |= {f"small {n}": torch.randn(7, 3).to(DTYPES[n % len(DTYPES)]) for n in range(200)}
    shards = {}
    for key, whole in wholes.items():
        placements = [Shard(1 if key == "wide" else 0)]
        zeros = distribute_tensor(torch.zeros(whole.shape), mesh, placements, src_data_rank=None)
        shards[key] = sharded_like(zeros, torch.zeros(zeros.to_local().shape, dtype=whole.dtype))
    del zeros
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    with simdevice.hccl_limits(), simdevice.watch() as report:
        scatter(wholes if rank == 2 else {}, list(shards.items()), 2, RankSet.world())
        on_one, on_all = gather(shards, 1, RankSet.world()), gather(shards, None, RankSet.world())
    assert 0 < torch.accelerator.max_memory_allocated() - before <= limit
    assert report.races == [] and report.device_syncs == 0
    assert len(report.collectives) < len(wholes)
    assert_same(on_one, wholes if rank == 1 else None, tolerance=0)
    assert_same(on_all, wholes, tolerance=0)
    assert all(local_tensor(shard).device.type == "cpu" for shard in shards.values())


def sharded_in(layout, plain):
    """A sharded copy of `plain`, and the ranks that hold it."""
    model = copy.deepcopy(plain)
    if layout == "tp":
        grid = hp.init_device_mesh("sim", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return hp.fully_shard(model, mesh=grid["dp"]), [0, 1, 2, 3]
    mesh = mesh_of("sim") if layout == "fsdp" else mesh_of("sim", 2, 2)
    if layout == "sub-mesh":
        mesh = mesh["replicate"]
    return hp.fully_shard(model, mesh=mesh), sorted(mesh.mesh.flatten().tolist())


@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "tp", "sub-mesh"])
@on_ranks(4, devices=("sim",))
def test_no_pair_of_ranks_gets_a_connection_of_its_own(layout, tmp_path):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 7), nn.Linear(7, 1))
    reference = torch.optim.Adam(plain.parameters())
    model, ranks = sharded_in(layout, plain)
    optimizer = torch.optim.Adam(model.parameters())
    plain(torch.ones(2, 5)).sum().backward()
    reference.step()
    rank, last, folder = dist.get_rank(), ranks[-1], tmp_path / str(ranks[0])
    weights, moments = plain.state_dict(), reference.state_dict()
    from_first = hp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with simdevice.hccl_limits(), simdevice.watch() as report:
        hp.set_model_state_dict(model, weights if rank == 0 else {}, options=from_first)
        given = moments if rank == last else None
        hp.load_consolidated_optimizer_state(model, optimizer, given, source_rank=last)
        on_last = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=last)
        on_all = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None)
        hp.export_safetensors(model, folder)
    assert PAIRWISE.isdisjoint(report.collectives) and report.races == []
    assert_same(on_last, given, tolerance=0)
    assert_same(on_all, moments, tolerance=0)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), weights, rtol=0, atol=0)


@on_ranks(4, devices=("sim",))
def test_staging_is_shared_by_all_ranks_of_a_transposed_mesh(monkeypatch):
    limit = 64 << 10
    monkeypatch.setattr(mover, "STAGING_BYTES", limit)
    mesh, rank = DeviceMesh("sim", [[0, 2], [1, 3]]), dist.get_rank()
    whole = torch.arange(301 * 299.0).view(301, 299)
    shard = distribute_tensor(
        torch.zeros_like(whole), mesh, [Shard(1), Shard(0)], src_data_rank=None
    )
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    with simdevice.hccl_limits(), simdevice.watch() as report:
        scatter({"w": whole} if rank == 2 else {}, [("w", shard)], 2, RankSet.world())
        on_one, on_all = (
            gather({"w": shard}, 1, RankSet.world()),
            gather({"w": shard}, None, RankSet.world()),
        )
    assert 0 < torch.accelerator.max_memory_allocated() - before <= limit
    assert PAIRWISE.isdisjoint(report.collectives) and report.races == []
    assert_same(on_one, {"w": whole} if rank == 1 else None, tolerance=0)
    assert_same(on_all, {"w": whole}, tolerance=0)


@on_ranks(2, devices=ALL_DEVICES)
def test_an_error_on_one_rank_is_the_same_error_on_all():
    class Unpicklable(LookupError):
        pass

    def raised(error):
        with (
            pytest.raises(Exception, match="On rank 1: ") as caught,
            RankSet.world().raising_together(),
            RankSet.world().raising_together(),
        ):
            if dist.get_rank() == 1:
                raise error
        assert str(caught.value).count("On rank") == 1
        return caught.value

    full = raised(OSError(errno.ENOSPC, "disk full"))
    assert type(full) is OSError and full.errno == errno.ENOSPC and "disk full" in str(full)
    assert type(raised(KeyError("key"))) is KeyError
    assert str(raised(Unpicklable("odd"))) == "On rank 1: Unpicklable: odd"
    assert isinstance(raised(UnicodeDecodeError("ascii", b"\xff", 0, 1, "bad")), ValueError)


@on_ranks(3)
def test_all_ranks_learn_of_a_problem_before_a_difference():
    rank = dist.get_rank()
    facts = ["a", "b"][: 1 if rank == 1 else 2]
    assert RankSet.world().compare(["a"]) is None
    assert RankSet.world().compare(facts) == Difference(0, "b", 1, None)
    assert RankSet.world().compare(facts, "on meta" if rank == 2 else None) == Problem(2, "on meta")
