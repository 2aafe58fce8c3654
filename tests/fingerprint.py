"""`scripts/fingerprint FOLDER`: records what training does, over a spread of options.

A change that should alter no behaviour gives the same files, to the bit: losses, weights, every
gather, reduction and wait in order and, on the simulated device, launches, copies and peak bytes.
"""

import gc
import hashlib
import itertools
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.device import capabilities
from hyper_parallel.layout import buckets
from tests import simdevice
from tests.ranks import given_on_ranks, on_ranks
from tests.sharding import test_generated as generated
from tests.support.oracle import Twins, mesh_of, sgd, squares
from tests.support.record import logged

BF16 = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
OPTIONS = {
    "default": {},
    "kept": {"reshard_after_forward": False},
    "partly kept": {"reshard_after_forward": 2},
    "unfused": {"comm_fusion": False, "comm_fusion_zero_copy": False},
    "bf16": {"mp_policy": BF16},
    "main_grad": {"mp_policy": hp.MixedPrecisionPolicy(torch.bfloat16, None, None, True, True)},
    "offload": {"offload_policy": hp.CPUOffloadPolicy()},
    "bf16 offload": {"mp_policy": BF16, "offload_policy": hp.CPUOffloadPolicy()},
}
SWITCHES = [None, "set_requires_gradient_sync", "set_requires_all_reduce"]


def digest(tensors):
    local = (getattr(t, "_local_tensor", t).detach().cpu().reshape(-1) for t in tensors)
    return hashlib.sha256(repr([t.tolist() for t in local]).encode()).hexdigest()


def observe(device, run):
    """`run` returns the tensors to record."""
    while gc.collect():  # the last run may take several passes to go
        pass
    gc.disable()
    record = {}
    with logged() as lines:
        if device == "sim":
            start, copied = torch.sim.memory_allocated(), torch.sim.h2d() + torch.sim.d2h()
            torch.sim.reset_peak_memory_stats()
            with simdevice.watch() as report:
                tensors = run()
            record["peak"] = torch.sim.max_memory_allocated() - start
            record["copied"] = torch.sim.h2d() + torch.sim.d2h() - copied
            record |= {"launches": " ".join(report.collectives), "races": report.races}
        else:
            tensors = run()
    gc.enable()
    return record | {"numbers": digest(tensors), "actions": " / ".join(lines)}


def train(mesh, options, switch):
    model = Twins().sharded(mesh, **options).model
    optimizer, losses = sgd(model), []
    for step, micro in itertools.product(range(3), range(2)):
        if switch:
            getattr(model, switch)(micro == 1)
        loss = squares(model, 2 * step + micro, dist.get_rank())
        loss.backward()
        losses.append(loss.detach())
        if micro:
            hp.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return [*losses, *model.parameters()]


def write(name, records):
    file = Path(os.environ["HP_FINGERPRINT"], f"{name}-rank{dist.get_rank()}.json")
    file.write_text(json.dumps(records, indent=1))


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4, devices=("cpu", "sim"), timeout=900)
def test_options(device, shape, monkeypatch):
    monkeypatch.setattr(buckets, "OWN_BUCKET_BYTES", 64)
    if shape == (4,):
        monkeypatch.setitem(capabilities._TABLE, "simccl", capabilities._TABLE["nccl"])
    mesh, records = mesh_of(device, shape), {}
    for (name, options), switch in itertools.product(OPTIONS.items(), SWITCHES):
        records[f"{name}, {switch}"] = observe(device, lambda: train(mesh, options, switch))  # noqa: B023
    write(f"options-{device}-{len(shape)}d", records)


@on_ranks(2, devices=("cpu", "sim"), timeout=900)
def test_call_sequences(device):
    mesh, records = mesh_of(device), []

    @given_on_ranks(generated.TREES, generated.OPTIONS, generated.SCRIPTS, max_examples=40)
    def record(tree, options, script):
        def run():
            twins = generated.build(tree, mesh, options, [(0, 2)], [3])
            for action, number in [*script, ("backward", 0), ("step", 0)]:
                generated.perform(twins, action, number)
            return list(twins.model.parameters())

        records.append({"script": repr(script), **observe(device, run)})

    record()
    write(f"sequences-{device}", records)
