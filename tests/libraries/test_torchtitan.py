"""torchtitan's debug models under its own trainer, against the same runs on FSDP2."""

import pytest
import spmd_types as spmd
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

import hyper_parallel as hp
from tests.integrations.switching import sharder_of, switch
from tests.libraries import titan_job
from tests.ranks import on_ranks
from tests.support.oracle import whole


def compare(recipe, folder, monkeypatch, **degrees):
    if dist.get_rank() == 0:
        titan_job.write_assets(folder)
    dist.barrier()
    monkeypatch.chdir(folder)
    trainer = titan_job.build(recipe, folder, **degrees)
    theirs = nn.ModuleList(trainer.engine.model_parts)
    for module in theirs.modules():
        if isinstance(module, FSDPModule):  # or FSDP2 asks gloo for a reduction that it lacks
            module.set_force_sum_reduction_for_comms(True)
    initial = [param.detach().clone() for param in theirs.parameters()]
    want = titan_job.train(trainer)

    switch()
    trainer = titan_job.build(recipe, folder, **degrees)
    ours = nn.ModuleList(trainer.engine.model_parts)
    assert (sharder_of(theirs), sharder_of(ours)) == ("FSDP2", "ours")
    for (name, param), other in zip(ours.named_parameters(), initial, strict=True):
        assert (param.shape, param.placements) == (other.shape, other.placements), name
        # On a CPU the two draw different numbers, from the same distribution.
        local = param.detach().to_local()
        assert local.std().item() == pytest.approx(other.to_local().std().item(), rel=0.2), name
        local.copy_(other.to_local())
    got = titan_job.train(trainer)
    assert len(want) >= 3 and all(any(grad.any() for grad in step) for step in want)
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-3)


@on_ranks(2)
def test_data_parallel(tmp_path, monkeypatch):
    compare("llama3", tmp_path, monkeypatch)


@on_ranks(4)
def test_tensor_parallel(tmp_path, monkeypatch):
    compare("llama3", tmp_path, monkeypatch, tensor_parallel_degree=2)


@pytest.mark.parametrize("schedule", ["1F1B", "Interleaved1F1B"])
@on_ranks(4)
def test_pipeline_parallel(schedule, tmp_path, monkeypatch):
    degrees = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}
    compare("llama3", tmp_path, monkeypatch, pipeline_parallel_schedule=schedule, **degrees)


@on_ranks(4, timeout=240)
def test_expert_parallel(tmp_path, monkeypatch):
    compare("deepseek_v3", tmp_path, monkeypatch, expert_parallel_degree=2)


@on_ranks(4)
def test_annotations_say_what_a_plain_parameter_is_and_wrong_ones_are_refused():
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dp, tp = (spmd.MeshAxis.of(mesh.get_group(name)) for name in ("dp", "tp"))

    def sharded(types):
        layer = nn.Linear(3, 1, bias=False)
        nn.init.ones_(layer.weight)
        spmd.assert_type(layer.weight, types)
        return hp.fully_shard(layer, mesh, dp_mesh_dims=hp.DataParallelMeshDims(shard="dp"))

    for types in ({dp: spmd.R}, {tp: spmd.P}):
        with pytest.raises(ValueError, match=r"weight on the mesh's 'tp'.*as R, I or S\(dim\)"):
            sharded(types)
    with pytest.raises(ValueError, match=r"data-parallel dimension.*Annotate it as R"):
        sharded({dp: spmd.S(0), tp: spmd.I})
    for kind, rows, gradient in ((spmd.R, 1, 2.0), (spmd.I, 1, 1.0), (spmd.S(0), 2, 1.0)):
        layer = sharded({dp: spmd.R, tp: kind})
        layer(torch.ones(3)).sum().backward()
        assert whole(layer.weight.grad).tolist() == [[gradient] * 3] * rows
