"""accelerate's and `Trainer`'s own FSDP2 configurations, and their checkpoints, against FSDP2."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from tests import emulated_cuda
from tests.integrations.hub_models import (
    CLOSE,
    build,
    check_same_files,
    inputs,
    transformers,
)
from tests.integrations.switching import (
    forget_accelerate,
    let_accelerate_shard_on_the_cpu,
    sharder_of,
    switch,
    trained_weights,
)
from tests.integrations.test_trainer import DEVICES, accelerate, history, make, trainer_for
from tests.ranks import on_ranks
from tests.support.oracle import mesh_of, mlp
from tests.support.sampling import IS_QUICK

EXACT = {"atol": 0, "rtol": 0}
FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
# What `accelerate launch` makes of a configuration file.
LAUNCHES = {
    "by class, full, loaded on rank 0": {
        "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
        "FSDP_STATE_DICT_TYPE": FULL,
        "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
        "FSDP_ACTIVATION_CHECKPOINTING": "true",
    },
    "by size, sharded, offloaded": {
        "FSDP_AUTO_WRAP_POLICY": "SIZE_BASED_WRAP",
        "FSDP_MIN_NUM_PARAMS": "100",
        "FSDP_STATE_DICT_TYPE": SHARDED,
        "FSDP_OFFLOAD_PARAMS": "true",
    },
    "one unit, bf16": {
        "FSDP_AUTO_WRAP_POLICY": "NO_WRAP",
        "FSDP_RESHARD_AFTER_FORWARD": "false",
        "ACCELERATE_MIXED_PRECISION": "bf16",
    },
    "replicated": {
        "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
        "FSDP_IGNORED_MODULES": r".*\.norm",
    },
}


class Sized(nn.Sequential):
    """The policy by size would hand FSDP2 a transformer's `ModuleList`, which it refuses."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(37, 7), mlp(), mlp(3), mlp(), nn.Linear(7, 2))

    def forward(self, input_ids, labels):
        return SimpleNamespace(loss=super().forward(input_ids).square().mean())


def loop(pretrained, folder, launch, resume=None, shard=None):
    """Returns the losses and norms, the weights and who sharded. It saves after one step of two."""
    forget_accelerate()
    if shard is None:
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
        os.environ.update({"FSDP_RESHARD_AFTER_FORWARD": "true"} | launch)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    if "FSDP_MIN_NUM_PARAMS" in launch:
        model = Sized()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(pretrained, use_cache=False)
    model.train()
    if "FSDP_IGNORED_MODULES" in launch:
        model.model.norm.requires_grad_(False)
    if "FSDP_OFFLOAD_PARAMS" in launch and shard is None:  # FSDP2 cannot pin without a device
        accelerator.state.fsdp_plugin.cpu_offload.pin_memory = False
    model = shard(model) if shard else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    model, optimizer = accelerator.prepare(model, optimizer)
    if resume:
        accelerator.load_state(resume)
    log = []
    for micro in range(2 if resume else 0, 4):
        with accelerator.accumulate(model):
            loss = model(**inputs("llama", micro, dist.get_rank())).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                log += [loss.item(), accelerator.clip_grad_norm_(model.parameters(), 0.1).item()]
            optimizer.step()
            optimizer.zero_grad()
        if micro == 1:
            accelerator.save_state(folder)
    return log, dict(accelerator.get_state_dict(model)), sharder_of(model)


@on_ranks(2)
def test_accelerates_configurations_train_save_and_resume_as_on_fsdp2(tmp_path):
    let_accelerate_shard_on_the_cpu()
    models = {}
    for index, name in enumerate(LAUNCHES):
        models[name] = tmp_path / f"model{index}"
        build("llama" if index else "gpt2").save_pretrained(models[name])
    dist.barrier()
    theirs = {n: loop(models[n], tmp_path / f"{n} 1", LAUNCHES[n]) for n in LAUNCHES}
    switch()
    for name, launch in LAUNCHES.items():
        close = {"atol": 2e-2, "rtol": 2e-2} if "bf16" in name else CLOSE
        want, got = theirs[name], loop(models[name], tmp_path / f"{name} 2", launch)
        assert (want[2], got[2]) == ("FSDP2", "ours")
        torch.testing.assert_close(got[:2], want[:2], **close)
        if IS_QUICK and "FSDP_STATE_DICT_TYPE" not in launch:
            continue
        resumed = loop(models[name], None, launch, tmp_path / f"{name} 2")
        torch.testing.assert_close(resumed[1], got[1], **EXACT)
        for shard in [None] if "bf16" in name else [None, hp.auto_shard]:
            moved = loop(models[name], None, launch, tmp_path / f"{name} 1", shard)
            torch.testing.assert_close(moved[1], want[1], **close)


def configured(kind, folder, state_dict_type, seed=0, **settings):
    forget_accelerate()
    config = {"state_dict_type": state_dict_type, "activation_checkpointing": kind == "gpt2"}
    settings |= {"fsdp": True, "fsdp_config": config, "eval_strategy": "no"}
    return trainer_for(make(kind, seed), folder, **settings)


def presharded(kind, folder, **options):
    forget_accelerate()
    return trainer_for(hp.auto_shard(make(kind, seed=1), **options), folder, eval_strategy="no")


def weights(trainer):
    return trained_weights(trainer.model)


CASES = [("gpt2", FULL), ("lora", SHARDED), ("gpt2", SHARDED), ("lora", FULL)]


@pytest.mark.parametrize(("kind", "state_dict_type"), CASES[:2] if IS_QUICK else CASES)
@on_ranks(2, devices=DEVICES)
def test_trainers_fsdp_argument_and_its_checkpoints(device, kind, state_dict_type, tmp_path):
    let_accelerate_shard_on_the_cpu()
    theirs = configured(kind, tmp_path / "theirs", state_dict_type)
    theirs.train()
    want_loss = theirs.evaluate()["eval_loss"]
    want, saved = weights(theirs), tmp_path / "theirs/checkpoint-2"
    if emulated_cuda.is_active():  # with LoRA, it reports a race in FSDP2's own all-gather
        emulated_cuda.finish_ready_work()
        emulated_cuda.take_faults()
    switch()
    ours = configured(kind, tmp_path / "ours", state_dict_type)
    ours.train()
    assert ours.evaluate()["eval_loss"] == pytest.approx(want_loss, rel=1e-4)
    assert (sharder_of(theirs.model), sharder_of(ours.model)) == ("FSDP2", "ours")
    torch.testing.assert_close(history(ours), history(theirs), **CLOSE)
    torch.testing.assert_close(weights(ours), want, **CLOSE)
    assert sorted(os.listdir(tmp_path / "ours/checkpoint-2")) == sorted(os.listdir(saved))
    if state_dict_type == FULL:
        check_same_files(tmp_path / "ours/checkpoint-2", saved)

    replicated = {"mesh": mesh_of(device, (2, 1))}
    other_type = FULL if state_dict_type == SHARDED else SHARDED
    for resume in (
        lambda: configured(kind, tmp_path / "same", state_dict_type, seed=1),
        lambda: configured(kind, tmp_path / "other", other_type, seed=1),
        lambda: presharded(kind, tmp_path / "auto", **replicated if kind == "lora" else {}),
    ):
        (trainer := resume()).train(str(saved))
        torch.testing.assert_close(weights(trainer), want, **CLOSE)


@on_ranks(2)
def test_a_resume_says_what_it_cannot_find_and_the_remedies_work(tmp_path):
    hp.replace_fsdp2()
    for run, only_model in {"bare": True, "whole": False}.items():
        configured("gpt2", tmp_path / run, FULL, save_only_model=only_model, max_steps=2).train()
    for start in (lambda: configured("gpt2", tmp_path, FULL), lambda: presharded("gpt2", tmp_path)):
        with pytest.warns(UserWarning, match="holds no optimizer state.*save_only_model=False"):
            start().train(str(tmp_path / "bare/checkpoint-2"))
    (trainer := presharded("gpt2", tmp_path)).train(str(tmp_path / "whole/checkpoint-2"))
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4}

    configured("gpt2", tmp_path / "sharded", SHARDED, max_steps=2).train()
    saved, copied = tmp_path / "sharded/checkpoint-2", tmp_path / "copied"
    if dist.get_rank() == 0:
        shutil.copytree(saved, copied, ignore=shutil.ignore_patterns(".*"))
    dist.barrier()
    with pytest.raises(ValueError, match=r"no \.metadata.*Copy it too"):
        presharded("gpt2", tmp_path).train(str(copied))
    with pytest.raises(ValueError, match="holds another model: it lacks"):
        presharded("llama", tmp_path).train(str(saved))
    if dist.get_rank() == 0:
        shutil.copytree(saved, copied, dirs_exist_ok=True)
    dist.barrier()
    assert presharded("gpt2", tmp_path).train(str(copied)).global_step == 4


@on_ranks(2)
def test_a_guard_around_accelerates_clipping_keeps_nan_out_of_the_weights():
    """As ms-swift's does. It later puts back what it found, and our patch goes with that."""
    clip = accelerate.Accelerator.clip_grad_norm_

    def clip_or_drop(self, params, limit):
        if not clip(self, params, limit).isfinite():
            optimizer.zero_grad()

    hp.replace_fsdp2()
    accelerate.Accelerator.clip_grad_norm_ = clip_or_drop
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    for options, shard in ({}, hp.auto_shard), ({"fsdp_plugin": plugin}, lambda model: model):
        forget_accelerate()
        accelerator, model = accelerate.Accelerator(cpu=True, **options), shard(mlp())
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        accelerator.backward(model(torch.full((2, 7), torch.nan)).sum())
        accelerator.clip_grad_norm_(list(model.parameters()), 1.0)
        optimizer.step()
        assert sharder_of(model) == "ours"
        assert all(weight.isfinite().all() for weight in trained_weights(model).values())
    accelerate.Accelerator.clip_grad_norm_ = clip
    assert accelerator.get_state_dict(model).keys() <= model.state_dict().keys()


@on_ranks(2)
def test_a_model_that_transformers_has_sharded_itself_is_saved(tmp_path):
    distributed = pytest.importorskip("transformers.distributed")
    hp.replace_fsdp2()
    build("llama").save_pretrained(tmp_path / "base")
    dist.barrier()
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "base", distributed_config=distributed.DistributedConfig(fsdp_size=2)
    )
    model(**inputs("llama", 0, dist.get_rank())).loss.backward()
    model.save_pretrained(tmp_path / "saved")
    assert sharder_of(model) == "ours"
    check_same_files(tmp_path / "saved", tmp_path / "base")


@on_ranks(2)
def test_fsdp1_is_not_taken_for_switched():
    hp.replace_fsdp2()
    plugin = accelerate.FullyShardedDataParallelPlugin
    with pytest.warns(UserWarning, match="FSDP1.*Set fsdp_version to 2"):
        accelerate.Accelerator(cpu=True, fsdp_plugin=plugin(fsdp_version=1))
    forget_accelerate()
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin(fsdp_version=2))
    assert sharder_of(accelerator.prepare(build("llama"))) == "ours"
    # It also takes a model that is sharded already.
    forget_accelerate()
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin(fsdp_version=2))
    model = hp.auto_shard(build("llama"))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
