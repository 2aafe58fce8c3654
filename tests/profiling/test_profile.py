"""`profile`. Times come from a clock that the test moves, so none depends on the machine."""

import gc
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel import diagnostics
from hyper_parallel.device.clock import Clock
from hyper_parallel.profiling.recorder import Recorder
from hyper_parallel.sharding.all_gather.gather import FlatGather
from hyper_parallel.sharding.runtime.reduction import Reduction
from tests import simdevice
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, shard, squares

UNITS = ["(root)", "blocks.0", "blocks.1", "blocks.2"]


def stopped_clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(Clock, "now", lambda self: clock.now)
    monkeypatch.setattr(Recorder, "_seconds", lambda self, moment: moment)

    def slow_down(owner, name, seconds):
        def slow(*args, original=getattr(owner, name), **kwargs):  # noqa: B008
            clock.now += seconds
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, slow)

    return slow_down


@on_ranks(2, devices=ALL_DEVICES)
def test_each_wait_is_billed_to_its_unit_and_cause(device, monkeypatch):
    model = shard(Net(), mesh_of(device), offload_policy=hp.CPUOffloadPolicy())
    optimizer = hp.optim.AdamW(model.parameters())
    squares(model, 0, 0).backward()
    slow_down = stopped_clock(monkeypatch)
    slow_down(FlatGather, "finish", 1)
    slow_down(Reduction, "_pack", 10)
    slow_down(optimizer, "_step", 100)
    slow_down(nn.Tanh, "forward", 3)
    with hp.profile(model) as report:
        squares(model, 0, 0).backward()
        assert "still running" in str(report)
        optimizer.step()
    assert [report.waits[unit]["gathers"] for unit in UNITS] == [1, 2, 2, 1]
    assert [report.waits[unit]["reductions"] for unit in UNITS] == [10] * 4
    assert report.waits["(outside the units)"]["host step"] == 100
    assert report.seconds == 155
    assert "waited 146000.0 (94%)" in str(report) and "AdamW(overlap=True)" in str(report)


@on_ranks(2, devices=("sim",))
def test_the_peak_is_the_devices_and_its_holders_add_up():
    model = shard(Net(lambda: nn.Sequential(nn.Linear(7, 512), nn.Linear(512, 7))), mesh_of("sim"))
    optimizer = hp.optim.AdamW(model.parameters())
    shards = sum(param.to_local().nbytes for param in model.parameters())

    def step(rows):
        model(torch.ones(rows, 7, device="sim")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(1)
    gc.collect()
    for rows in 1, 1000:
        with hp.profile(model) as report:
            step(rows)
        peak = report.peak
        assert sum(peak.values()) == torch.sim.max_memory_allocated()
        assert peak["parameter shards"] == shards and peak["optimizer state"] == 2 * shards
        assert 0 < peak["gathered parameters"] < 2 * shards
        assert (peak["activations and the rest"] > 3 * 1000 * 512 * 4) == (rows == 1000)


@on_ranks(2, devices=("sim",))
def test_one_rank_may_profile_alone_and_it_leaves_nothing_behind():
    twins = Twins().sharded(mesh_of("sim"), offload_activations=True).train(steps=2)
    with simdevice.watch() as before:
        twins.train(steps=1)
    if dist.get_rank():
        twins.train(steps=1)
    else:
        with pytest.raises(ZeroDivisionError), hp.profile(twins.model) as report:
            twins.train(steps=1)
            raise ZeroDivisionError
        assert list(report.waits)[:4] == UNITS
    with simdevice.watch() as after:
        twins.train(steps=1)
    assert not diagnostics.observers and after.device_syncs == before.device_syncs
    assert after.collectives == before.collectives and after.races == []


def test_it_needs_a_sharded_model():
    with (
        pytest.raises(ValueError, match="Linear has no sharded module"),
        hp.profile(nn.Linear(1, 1)),
    ):
        pass
    with pytest.raises(TypeError, match="takes a module"), hp.profile([]):
        pass
