"""Models that transformers shards itself, by `DistributedConfig`, against the same on FSDP2."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.distributed import checkpoint as distributed

from tests.integrations.hub_models import CLOSE, build, check_same_files, generate, inputs
from tests.integrations.switching import forget_accelerate, sharder_of, switch, trained_weights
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
