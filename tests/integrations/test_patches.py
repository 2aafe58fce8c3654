"""Each patch of Hugging Face's libraries is listed, spares plain models, and is loud when lost."""

import functools
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from hyper_parallel.integrations import patching
from tests.integrations.hub_models import build, transformers
from tests.ranks import on_ranks

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
Trainer, TrainingArguments = transformers.Trainer, transformers.TrainingArguments

PAGE = (Path(__file__).parents[2] / "docs/patches.md").read_text()
LISTED = re.findall(r"^\| (?:accelerate|transformers|peft) \| `(.+?)`", PAGE, re.MULTILINE)
OPTIONAL = "Trainer._has_mixed_mesh_grads"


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
    assert sorted({OPTIONAL, *(patch.path for patch in installed())}) == sorted(LISTED)
    assert [patch.fault() for patch in installed()] == [None] * len(installed())


@on_ranks(1)
def test_a_plain_models_call_reaches_the_original_as_it_was_made():
    hp.fully_shard(nn.Linear(2, 2))
    for name in list(patching.patches):
        patching._adapt(copy_of_library(name))
    plain = nn.Linear(2, 2)
    plain.model = nn.Linear(2, 2)  # as a Trainer has
    params = list(plain.parameters())
    optimizer = torch.optim.SGD(params)
    for patch in installed():
        if patch.path != "Trainer.__init__":  # which returns nothing
            given = (plain, params, [optimizer], plain), {"added_in_a_later_version": 1}
            assert patch.replacement(*given[0], **given[1]) == given, patch.path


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
        for patch in (p for p in patches if p.path not in (OPTIONAL, "Trainer.__init__")):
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
        model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=1)


@on_ranks(1)
def test_a_library_that_was_imported_past_the_hook_is_noticed(monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.trainer")
    finders = list(sys.meta_path)
    model = hp.auto_shard(build("llama"))
    monkeypatch.setattr(sys, "meta_path", finders)
    __import__("transformers.trainer")
    with pytest.raises(RuntimeError, match=r"transformers\.trainer was imported without"):
        accelerate.Accelerator(cpu=True).prepare(model)
