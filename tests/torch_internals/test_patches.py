"""Our patches of torch are listed, loud when they are missing, and leave others' objects alone."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed.pipelining
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import hyper_parallel as hp
from hyper_parallel.torch_internals import patches
from tests.ranks import on_ranks
from tests.support.oracle import Net, mesh_of, shard, squares

PAGE = (Path(__file__).parents[2] / "docs/patches.md").read_text()
LISTED = re.findall(r"^\| `(.+?)`", PAGE.partition("## Hugging Face")[0], re.MULTILINE)


@on_ranks(1)
def test_each_is_listed_and_missed_when_it_is_removed():
    model = shard(Net(), mesh_of("cpu"))
    squares(model, 0, 0).backward()
    by_preemption = {"DataLoader's iterator"}  # which an earlier test may have made
    assert sorted(patches._applied.keys() - by_preemption) == sorted(LISTED)
    for name, patch in patches._applied.items():
        ours = patch.find()
        patch.put(patch.original)
        with pytest.raises(RuntimeError, match=f"patch of {re.escape(name)} has been removed"):
            squares(model, 0, 0)
        patch.put(ours)
    squares(model, 0, 0).backward()


@on_ranks(1)
def test_a_missing_target_is_named_before_the_model_changes(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    model = Net()
    with pytest.raises(RuntimeError, match=r"has no autograd\._engine_run_backward"):
        hp.fully_shard(model)
    assert type(model) is Net and type(model.head.weight) is nn.Parameter


@on_ranks(2)
def test_other_peoples_tensors_are_left_alone():
    theirs = distribute_tensor(torch.ones(8), hp.init_device_mesh("cpu", (2,)), [Shard(0)])
    part = DTensor.from_local(torch.ones(6)[2:], theirs.device_mesh, theirs.placements)
    before = part.data_ptr()
    shard(Net(), mesh_of("cpu"))
    assert "data" not in vars(nn.Parameter) and "data" not in vars(torch.Tensor)
    assert part.data_ptr() == before != 0
    theirs.data = 2 * theirs
    assert theirs.to_local().tolist() == [1] * 4  # torch ignores it
