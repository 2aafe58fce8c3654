"""The ways in which a job on CUDA starts: its device, its process group and its allocator."""

import os
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from tests.ranks import on_ranks
from tests.ranks.client import ROOT
from tests.support.oracle import shard, whole
from tests.support.transformer import (
    BF16,
    OFFLOAD,
    Transformer,
    TransformerTwins,
    on_gpus,
    our_adamw,
)

CUDA = ("cuda",)


def own_gpu():
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


@on_ranks(2, devices=CUDA, bare=True)
def test_the_default_mesh_starts_the_group_and_chooses_the_gpu():
    twins = TransformerTwins(wrap=partial(shard, mesh=None)).train(2)
    assert {param.device for param in twins.model.parameters()} == {own_gpu()}


@on_ranks(2, devices=CUDA, bare=True)
def test_the_readmes_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    assert next(names["model"].parameters()).device == own_gpu()
    assert (names["state"] is None) == (os.environ["RANK"] != "0")
    assert os.listdir("run")


@on_ranks(4, devices=CUDA, bare=True)
def test_groups_that_are_split_from_the_worlds_communicator():
    torch.cuda.set_device(own_gpu())
    dist.init_process_group("nccl", device_id=own_gpu())
    TransformerTwins(shape=(2, 2), depth=1).train(2, clip=nn.utils.clip_grad_norm_)
    TransformerTwins(shape=(2, 2), depth=1, **BF16, **OFFLOAD).train(2, micro_batches=2)
    TransformerTwins(reshard_after_forward=2, depth=1).train(2)


@on_ranks(2, devices=CUDA, bare=True)
def test_the_next_nccl_backend():
    if torch.__version__ < "2.14":
        pytest.skip("this torch has no nccl2")
    torch.cuda.set_device(own_gpu())
    dist.init_process_group("nccl2")
    TransformerTwins().train(2, clip=nn.utils.clip_grad_norm_)
    TransformerTwins(**BF16).train(2)


@on_ranks(2, devices=CUDA, bare=True)
def test_expandable_segments():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    TransformerTwins(wrap=partial(shard, mesh=None), **BF16).train(2)
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    torch.cuda.empty_cache()


@on_ranks(2, devices=CUDA)
def test_a_meta_model_with_cuda_as_the_default_device(tmp_path):
    torch.set_default_device("cuda")
    with torch.device("meta"):
        model = Transformer(1)
    on_gpus(model).to_empty(device="cuda")
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    first, second = whole(model.blocks[0].up.weight).chunk(2)
    assert first.isfinite().all() and not torch.equal(first, second)
    optimizer = our_adamw(model)
    for _ in range(2):
        model(torch.zeros(2, 8, dtype=torch.long)).backward()
        assert hp.clip_grad_norm_(model.parameters(), 1.0).isfinite()
        optimizer.step()
    hp.save_checkpoint(tmp_path, model, optimizer, blocking=False).result()
    hp.load_checkpoint(tmp_path, model, optimizer)
    assert (hp.consolidate_optimizer_state(model, optimizer) is None) == (dist.get_rank() != 0)


WRITTEN_FOR_FSDP2 = """
import os, sys, torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from tests.support.transformer import TransformerTwins

def wrap(model, **options):
    for unit in *model.blocks, model:
        fully_shard(unit, **options)
    return model

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
twins = TransformerTwins(wrap=wrap, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
twins.train(clip=torch.nn.utils.clip_grad_norm_)
assert isinstance(twins.model, sys.modules["hyper_parallel"].HSDPModule)
torch.distributed.destroy_process_group()
"""


@on_ranks(2, devices=CUDA, bare=True)
def test_the_run_command(tmp_path):
    script = tmp_path / f"train{os.environ['RANK']}.py"
    script.write_text(WRITTEN_FOR_FSDP2)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "hyper_parallel", "run", script]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
