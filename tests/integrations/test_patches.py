"""Each patch of Hugging Face's libraries is listed, spares plain models, and is loud when lost."""

import copy
import functools
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import hyper_parallel as hp
from hyper_parallel.integrations import patching
from hyper_parallel.torch_internals.diverting import FSDP2_MODULE
from tests.integrations.hub_models import build, generate, transformers
from tests.integrations.test_trainer import trainer_for
from tests.ranks import on_ranks

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
Trainer, TrainingArguments = transformers.Trainer, transformers.TrainingArguments

PAGE = (Path(__file__).parents[2] / "docs/patches.md").read_text()
LISTED = re.findall(r"^\| (?:accelerate|transformers|peft) \| `(.+?)`", PAGE, re.MULTILINE)


def installed():
    return [patch for patches in patching.patches.values() for patch in patches]


def lora():
    return peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"]))


def use(patch, model, folder):
    """What a user of the patched class does first."""
    if patch.path.startswith(("Accelerator", "save_", "load_")):
        return accelerate.Accelerator(cpu=True).prepare(model)
    return Trainer(model, TrainingArguments(folder, use_cpu=True, report_to=[]))


def copy_of_library(name, without=None):
    """A module like the library's, whose targets return their arguments."""
    module = ModuleType(name)
    for patch in patching.patches[name]:
        owner, _, attribute = patch.path.rpartition(".")
        holder = vars(module).setdefault(owner, type(owner, (), {})) if owner else module
        if patch.path != without:
            setattr(holder, attribute, lambda *args, **kwargs: (args, kwargs))
    return module


@on_ranks(1)
def test_the_table_lists_exactly_the_patches_and_all_are_in_force():
    hp.replace_fsdp2()
    hp.fully_shard(nn.Linear(2, 2))
    assert sorted(patch.path for patch in installed()) == sorted(LISTED)
    assert [patch.fault() for patch in installed()] == [None] * len(installed())


@on_ranks(1)
def test_the_calls_of_a_plain_or_switched_model_reach_the_original_as_they_were_made():
    hp.replace_fsdp2()
    models = [nn.Linear(2, 2), fsdp.fully_shard(nn.Linear(2, 2))]
    for name in patching._ADAPTERS:
        patching._adapt(copy_of_library(name, without="save_accelerator_state"))
    for model in [*models, copy.deepcopy(models[1])]:
        # It also plays the trainer and the accelerator.
        vars(model).update(model=model, accelerator=model)
        model.distributed_type = accelerate.DistributedType.MULTI_CPU
        params = list(model.parameters())
        given = (model, params, [torch.optim.SGD(params)], model), {"added_in_a_later_version": 1}
        for patch in installed():
            if patch.original and not patch.path.endswith("__init__"):  # which returns nothing
                assert patch.replacement(*given[0], **given[1]) == given, patch.path
        model.state_dict()


@on_ranks(2)
def test_every_patch_calls_the_wrapper_that_was_there_before(tmp_path):
    reached = set()

    def spy(path, original):
        """Like many, it hides the signature of what it wraps."""
        return lambda *a, **k: reached.add(path) or original(*a, **k)

    for name in patching._ADAPTERS:
        module = sys.modules[name]
        for path in set(LISTED) - {"AcceleratorState.__init__"}:
            owner, _, attribute = path.rpartition(".")
            holder = getattr(module, owner, None) if owner else module
            if getattr(getattr(holder, attribute, None), "__module__", "") and (
                not owner or holder.__module__ == name
            ):
                setattr(holder, attribute, spy(path, getattr(holder, attribute)))
    settings = {"max_steps": 2, "save_steps": 1, "eval_steps": 1, "load_best_model_at_end": True}
    trainer = trainer_for(hp.auto_shard(build("llama")), tmp_path, **settings)
    trainer.train()
    trainer.accelerator.save_state(tmp_path / "state")
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.load_state(tmp_path / "state")
    generate(trainer.model, "llama", 0)
    hp.auto_shard(lora()).save_pretrained(tmp_path / "adapter", True, None, "auto", True)
    before = set(reached)
    reached.clear()
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert {"Trainer._load_from_checkpoint", "Trainer._load_optimizer_and_scheduler"} <= reached
    writes_alone = {"PreTrainedModel.save_pretrained"} if dist.get_rank() else set()
    assert before | reached | writes_alone == {patch.path for patch in installed()}


@on_ranks(1)
def test_a_wrapper_around_torchs_fully_shard_runs_and_reaches_ours(monkeypatch):
    home, theirs, calls = sys.modules[FSDP2_MODULE], fsdp.fully_shard, []

    def wrapper(module):
        calls.append(module)
        return theirs(module)

    monkeypatch.setattr(home, "fully_shard", wrapper)
    with pytest.raises(RuntimeError, match="fully_shard is hidden behind"):
        hp.replace_fsdp2()
    functools.update_wrapper(wrapper, theirs)
    hp.replace_fsdp2()
    models = [shard(nn.Linear(2, 2)) for shard in (wrapper, fsdp.fully_shard)]
    assert all(map(hp.get_hsdp_state, models))
    assert calls == models[:1]


@on_ranks(1)
def test_a_removed_patch_stops_sharded_models_only(tmp_path, monkeypatch):
    models = [hp.auto_shard(model) for model in (build("llama"), lora())]
    plain = build("llama")
    for patch in installed():
        with monkeypatch.context() as context:
            context.setattr(patch.owner, patch.path.rpartition(".")[2], patch.original)
            with pytest.raises(RuntimeError, match=f"{re.escape(patch.path)} has been removed"):
                use(patch, models[patch.path.startswith("Peft")], tmp_path)
            use(patch, plain, tmp_path)


@on_ranks(1)
def test_a_missing_target_stops_sharded_models_only(tmp_path):
    models = [hp.auto_shard(model) for model in (build("llama"), lora())]
    plain = build("llama")
    for name, patches in dict(patching.patches).items():
        # Every class inherits an `__init__`.
        for patch in (p for p in patches if p.path != "Trainer.__init__"):
            patching._adapt(copy_of_library(name, without=patch.path))
            with pytest.raises(RuntimeError, match=f"has no {re.escape(patch.path)},"):
                use(patch, models[patch.path.startswith("Peft")], tmp_path)
            use(patch, plain, tmp_path)
            patching.patches[name] = patches


@on_ranks(1)
def test_a_library_without_the_class_still_imports():
    hp.fully_shard(nn.Linear(2, 2))
    for name in list(patching.patches):
        patching._adapt(ModuleType(name))
        with pytest.raises(RuntimeError, match="has no"):
            patching.check_module(name)


@on_ranks(1)
def test_a_wrapper_counts_only_if_the_patch_is_under_it(monkeypatch):
    model = hp.auto_shard(build("llama"))
    ours = transformers.PreTrainedModel.save_pretrained

    def wrap(method):
        wrapper = functools.wraps(method)(lambda *args: method(*args))
        monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", wrapper)

    wrap(ours)
    patching.check_patches(model)
    wrap(ours.__wrapped__)
    with pytest.raises(RuntimeError, match="save_pretrained has been removed"):
        model.state_dict()


@on_ranks(1)
def test_a_library_that_was_imported_past_the_hook_is_noticed(monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.trainer")
    finders = list(sys.meta_path)
    model = hp.auto_shard(build("llama"))
    monkeypatch.setattr(sys, "meta_path", finders)
    __import__("transformers.trainer")
    with pytest.raises(RuntimeError, match=r"transformers\.trainer was imported without"):
        accelerate.Accelerator(cpu=True).prepare(model)
