"""transformers' `DistributedConfig` against FSDP2, and parallel layers in `generate`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.distributed import checkpoint as distributed

import hyper_parallel as hp
from tests.integrations.hub_models import CLOSE, build, check_same_files, generate, inputs
from tests.integrations.switching import forget_accelerate, sharder_of, switch, trained_weights
from tests.integrations.test_architectures import Segmented
from tests.integrations.test_trainer import history, trainer_for
from tests.ranks import on_ranks


def publish(name, folder):
    build(name).save_pretrained(folder / "base")
    dist.barrier()
    return folder / "base"


def load(folder, **degrees):
    config = DistributedConfig(fsdp_size=2, **degrees)
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()


def loop(start, folder, is_distributed, **degrees):
    """It saves after one step of two, and resumes if `start` is such a save."""
    model = load(start, **degrees)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    if resumes := (start / "optimizer").exists():
        distributed.load_optimizer_distributed(model, optimizer, start / "optimizer")
    for step in range(resumes, 2):
        model(**inputs("llama", step, dist.get_rank())).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            model.save_pretrained(folder, distributed_checkpoint=is_distributed)
            distributed.save_optimizer_distributed(model, optimizer, folder / "optimizer")
    return trained_weights(model), sharder_of(model)


def compare(folder, is_distributed, **degrees):
    base = publish("llama", folder)
    want, theirs = loop(base, folder / "theirs", is_distributed, **degrees)
    switch()
    for start in (base, folder / "theirs", folder / "ours"):
        got, ours = loop(start, folder / "ours", is_distributed, **degrees)
        assert (theirs, ours) == ("FSDP2", "ours")
        torch.testing.assert_close(got, want, **CLOSE)
    check_same_files(folder / "ours", folder / "theirs")


@pytest.mark.parametrize("is_distributed", [True, False], ids=["sharded", "gathered"])
@on_ranks(2)
def test_a_loop_trains_and_resumes_from_either_sides_save(is_distributed, tmp_path):
    compare(tmp_path, is_distributed)


@on_ranks(4)
def test_with_replicas(tmp_path):
    compare(tmp_path, False, dp_replicate_size=2)


def fit(base, folder):
    """For such a model `Trainer` saves only weights, and refuses to resume."""
    forget_accelerate()
    trainer = trainer_for(load(base), folder, save_only_model=True)
    trainer.train()
    tokens = generate(trainer.model.eval(), "llama", 0, do_sample=False)
    return (history(trainer), trained_weights(trainer.model), tokens), sharder_of(trainer.model)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@on_ranks(2)
def test_trainer_trains_evaluates_saves_and_generates(name, tmp_path):
    base = publish(name, tmp_path)
    want, theirs = fit(base, tmp_path / "theirs")
    switch()
    got, ours = fit(base, tmp_path / "ours")
    assert (theirs, ours) == ("FSDP2", "ours")
    torch.testing.assert_close(got, want, **CLOSE)
    dist.barrier()
    check_same_files(tmp_path / "ours/checkpoint-2", tmp_path / "theirs/checkpoint-2")


@on_ranks(4, isolated=True)
def test_an_own_generate_under_tensor_and_expert_parallelism():
    def check(model, prompt, **options):
        got = generate(model, "llama", prompt, **options)
        assert torch.equal(got, generate(plain, "llama", prompt, **options))

    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plain, row = Segmented(build("llama").config), mesh["dp"].get_local_rank()
    model = copy.deepcopy(plain)
    gathering = ColwiseParallel(output_layouts=Replicate())
    for layer in model.model.layers[0].self_attn.o_proj, model.model.layers[1].mlp.down_proj:
        parallelize_module(layer, mesh["tp"], gathering)
    hp.auto_shard(model, mesh["dp"], reshard_after_forward=False)
    check(model, row)
    check(model, 1 - row)  # with the slices still gathered

    model = copy.deepcopy(plain)
    hp.fully_shard(model.model.layers[0].mlp, mesh["tp"])  # on fewer ranks, as experts are
    check(hp.auto_shard(model), 0, min_new_tokens=1 + row, max_new_tokens=1 + row)
    with pytest.raises(RuntimeError, match=r"ends generate.*expert parallelism"):
        generate(model, "llama", row)
