"""Gathering and scattering are exact for any layout, within the staging bound."""

import errno

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from hyper_parallel.checkpoint.regions import is_first_replica, laid_out_like, region_of
from hyper_parallel.checkpoint.together import together
from hyper_parallel.checkpoint.transfer import gather, scatter
from hyper_parallel.comm import groups
from hyper_parallel.torch_internals.dtensor import local_tensor
from tests import simdevice
from tests.ranks import ALL_DEVICES, on_ranks

from .state_twins import assert_same, mesh_of

DTYPES = (torch.float32, torch.bool, torch.complex128, torch.bfloat16, torch.int16)


@on_ranks(4)
def test_any_layout_round_trips(monkeypatch):
    mesh, rank = mesh_of("cpu", 2, 2), dist.get_rank()
    torch.manual_seed(0)
    choices = (Replicate(), Shard(0), Shard(1), Shard(2))
    wholes, shards = {}, {}
    for shape in ((5, 3, 7), (1, 0, 2), (3, 301, 101)):
        for placements in ((a, b) for a in choices for b in choices):
            key = str((shape, placements))
            wholes[key] = torch.randn(shape).mul(3).round().to(DTYPES[len(wholes) % len(DTYPES)])
            shards[key] = distribute_tensor(wholes[key], mesh, placements, src_data_rank=None)
            assert torch.equal(region_of(shards[key]).of(wholes[key]), shards[key].to_local())
            owned = [
                region_of(shards[key], r).numel
                for r in range(4)
                if is_first_replica(shards[key], r)
            ]
            assert sum(owned) == wholes[key].numel()
    for limit in (groups.STAGING_BYTES, 40_000):
        monkeypatch.setattr(groups, "STAGING_BYTES", limit)
        for recipient in (3, None):
            found = gather(shards, recipient)
            assert_same(found, wholes if recipient in (None, rank) else None, tolerance=0)
        targets = {key: torch.empty_like(shard) for key, shard in shards.items()}
        scatter(wholes if rank == 1 else {}, targets, 1)
        assert all(torch.equal(targets[key].to_local(), shards[key].to_local()) for key in shards)
    with pytest.raises(ValueError, match=r"sum cannot be put together.*Partial"):
        gather({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])})


@on_ranks(3, devices=("sim",))
def test_host_state_crosses_a_device_only_backend_in_bounded_buckets(monkeypatch):
    limit = 64 << 10
    monkeypatch.setattr(groups, "STAGING_BYTES", limit)
    mesh, rank = mesh_of("sim"), dist.get_rank()
    torch.manual_seed(0)
    wholes = {"rows": torch.randn(700, 301), "wide": torch.randn(2, 70_001)}
    wholes |= {f"small {n}": torch.randn(7, 3).to(DTYPES[n % len(DTYPES)]) for n in range(200)}
    shards = {}
    for key, whole in wholes.items():
        placements = [Shard(1 if key == "wide" else 0)]
        zeros = distribute_tensor(torch.zeros(whole.shape), mesh, placements, src_data_rank=None)
        shards[key] = laid_out_like(zeros, torch.zeros(zeros.to_local().shape, dtype=whole.dtype))
    del zeros
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    with simdevice.hccl_limits(), simdevice.watch() as report:
        scatter(wholes if rank == 2 else {}, shards, 2)
        on_one, on_all = gather(shards, 1), gather(shards, None)
    assert 0 < torch.accelerator.max_memory_allocated() - before <= limit
    assert report.races == [] and report.device_syncs == 0
    assert len(report.collectives) < len(wholes)
    assert_same(on_one, wholes if rank == 1 else None, tolerance=0)
    assert_same(on_all, wholes, tolerance=0)
    assert all(local_tensor(shard).device.type == "cpu" for shard in shards.values())


@on_ranks(2, devices=ALL_DEVICES)
def test_an_error_on_one_rank_is_the_same_error_on_all():
    class Unpicklable(LookupError):
        pass

    def raised(error):
        with pytest.raises(Exception, match="On rank 1: ") as caught, together(), together():
            if dist.get_rank() == 1:
                raise error
        assert str(caught.value).count("On rank") == 1
        return caught.value

    full = raised(OSError(errno.ENOSPC, "disk full"))
    assert type(full) is OSError and full.errno == errno.ENOSPC and "disk full" in str(full)
    assert type(raised(KeyError("key"))) is KeyError
    assert str(raised(Unpicklable("odd"))) == "On rank 1: Unpicklable: odd"
    assert isinstance(raised(UnicodeDecodeError("ascii", b"\xff", 0, 1, "bad")), ValueError)
