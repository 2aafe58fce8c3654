"""peft's adapters on a sharded model, against the plain one."""

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.blocks import find_units
from tests.integrations.hub_models import CLOSE, build, check_same_files, generate, inputs, loss_of
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Twins, mesh_of

peft = pytest.importorskip("peft")


def lora(*targets, **settings):
    targets = list(targets or ["q_proj", "v_proj"])
    settings = {"task_type": "CAUSAL_LM", "init_lora_weights": False} | settings
    return peft.LoraConfig(r=3, target_modules=targets, **settings)


CONFIGS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "embeddings": lambda: lora("embed_tokens", "o_proj", modules_to_save=["lm_head"]),
    "prompt": lambda: peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=5
    ),
}


def adapted(config=lora, name="llama"):
    return peft.get_peft_model(build(name), config())


def check_saves(twins, folder):
    twins.model.save_pretrained(folder / "sharded")
    if twins.rank == 0:
        twins.plain.save_pretrained(folder / "plain")
        check_same_files(folder / "sharded", folder / "plain")


def test_the_layers_are_found_beneath_the_wrapper():
    layers = [f"base_model.model.model.layers.{index}" for index in range(2)]
    assert [unit.name for unit in find_units(adapted())] == [*layers, ""]


@pytest.mark.parametrize("method", CONFIGS)
@on_ranks(2)
def test_training_generation_and_saving_the_adapter(method, tmp_path):
    twins = Twins(lambda: adapted(CONFIGS[method]), tolerance=5e-5)
    hp.auto_shard(twins.model)
    twins.train(loss_of("llama"), steps=2)
    twins.both(lambda net: net.eval())
    assert torch.equal(*twins.both(lambda net: generate(net, "llama", twins.rank)))
    check_saves(twins, tmp_path)
    twins.train(loss_of("llama"), steps=1)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_gradient_checkpointing_over_a_frozen_base(reentrant):
    twins = Twins(adapted, tolerance=5e-5)
    twins.both(lambda net: net.gradient_checkpointing_enable({"use_reentrant": reentrant}))
    hp.auto_shard(twins.model)
    twins.train(loss_of("llama"), steps=2)


@on_ranks(2)
def test_generation_where_one_rank_has_images():
    twins = Twins(lambda: adapted(name="llava"), tolerance=5e-5)
    inner = twins.model.get_base_model().model
    hp.auto_shard(twins.model, conditional=[inner.vision_tower, inner.multi_modal_projector])
    twins.train(loss_of("llava"))
    assert torch.equal(*twins.both(lambda net: generate(net, "llava", twins.rank)))


@on_ranks(2)
def test_disabling_loading_and_merging(tmp_path):
    twins = Twins(adapted, tolerance=5e-5)
    hp.auto_shard(twins.model)
    batch = inputs("llama", 0, twins.rank)

    def logits(net):
        with torch.no_grad():
            return net(**batch).logits

    with twins.model.disable_adapter():
        torch.testing.assert_close(logits(twins.model), logits(build("llama")), **CLOSE)
    before = logits(twins.model)
    twins.model.save_pretrained(tmp_path)
    twins.train(loss_of("llama"), steps=1)
    assert not torch.equal(logits(twins.model), before)
    twins.both(lambda net: net.load_adapter(tmp_path, "default", is_trainable=True))
    assert torch.equal(logits(twins.model), before)

    merged, plain = twins.both(lambda net: net.merge_and_unload())
    torch.testing.assert_close(logits(merged), logits(plain), **CLOSE)
    twins.model, twins.plain = merged, plain
    check_saves(twins, tmp_path / "merged")


@on_ranks(2)
def test_an_adapter_added_after_sharding_is_an_error():
    model = peft.get_peft_model(hp.auto_shard(build("llama")), lora())
    with pytest.raises(RuntimeError, match=r"after fully_shard.*lora_A"):
        loss_of("llama")(model, 0, 0)


@on_ranks(2, devices=ALL_DEVICES)
def test_saving_under_offload(device, tmp_path):
    for name, make in {"adapter": adapted, "whole": lambda: build("gpt2")}.items():
        twins = Twins(make)
        hp.auto_shard(twins.model, mesh_of(device), offload_policy=hp.CPUOffloadPolicy())
        check_saves(twins, tmp_path / name)
