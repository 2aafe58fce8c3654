"""transformers' models, unmodified, against the plain model."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hyper_parallel as hp
from hyper_parallel.blocks import find_units
from hyper_parallel.integrations import common
from tests.integrations.hub_models import (
    MODELS,
    build,
    check_same_files,
    generate,
    loss_of,
    transformers,
)
from tests.ranks import on_ranks
from tests.support.oracle import Twins, mesh_of
from tests.support.sampling import IS_QUICK

BLOCKS = {
    "llama": ["model.layers"],
    "gpt2": ["transformer.h"],
    "t5": ["encoder.block", "decoder.block"],
    "mixtral": ["model.layers"],
    "llava": ["model.vision_tower.encoder.layers", "model.language_model.layers"],
    "vit": ["vit.layers"],
}


def twins_of(name, prepare=lambda net: None, **options):
    twins = Twins(partial(build, name), tolerance=5e-5)
    twins.both(prepare)
    inner = getattr(twins.model, "model", None)
    optional = [inner.vision_tower, inner.multi_modal_projector] if name == "llava" else []
    hp.auto_shard(twins.model, conditional=optional, **options)
    return twins


def check_generation(twins, name, **options):
    twins.both(lambda net: net.eval())
    got = generate(twins.model, name, twins.rank, **options)
    assert torch.equal(got, generate(twins.plain, name, twins.rank, **options))
    twins.both(lambda net: net.train())
    return got


@pytest.mark.parametrize("name", MODELS)
def test_the_units_are_the_layers_and_the_root(name):
    expected = [f"{path}.{index}" for path in BLOCKS[name] for index in range(2)]
    assert [unit.name for unit in find_units(build(name))] == [*expected, ""]


@pytest.mark.parametrize("name", MODELS)
@on_ranks(2)
def test_training_generation_and_saving(name, tmp_path):
    twins = twins_of(name).train(loss_of(name))
    if name != "vit":
        check_generation(twins, name)
        check_generation(twins, name, num_beams=2)
        twins.train(loss_of(name), steps=1)
    twins.model.save_pretrained(tmp_path / "sharded")
    if twins.rank == 0:
        twins.plain.save_pretrained(tmp_path / "plain")
        check_same_files(tmp_path / "sharded", tmp_path / "plain")
        configs = [(tmp_path / each / "config.json").read_text() for each in ("sharded", "plain")]
        assert configs[0] == configs[1]


@on_ranks(2)
def test_a_rank_that_meets_its_end_token_first():
    twins = twins_of("llama", mesh=mesh_of("cpu"))
    options = {"min_new_tokens": 0, "max_new_tokens": 6}
    ends = generate(twins.plain, "llama", 0, **options)[:, 7].tolist()
    new_tokens = check_generation(twins, "llama", eos_token_id=ends, **options).shape[1] - 7
    assert new_tokens == 1 if twins.rank == 0 else new_tokens > 2


class Segmented(transformers.LlamaForCausalLM):
    """As Whisper does, it generates once for each segment, after a forward of its own."""

    @torch.no_grad()
    def generate(self, input_ids, attention_mask, synced_gpus=None, **options):
        for _ in range(input_ids.shape[1] - 6):
            input_ids = self(input_ids).logits.argmax(-1)
            input_ids = super().generate(input_ids, synced_gpus=synced_gpus, **options)
        return input_ids


@on_ranks(2)
def test_ranks_that_generate_unequally_often():
    for name in "llama", "llava":
        twins = twins_of(name)
        with hp.join(twins.model):
            for _ in range(1 + twins.rank):
                check_generation(twins, name)
    twins = Twins(lambda: Segmented(build("llama").config), tolerance=5e-5)
    hp.auto_shard(twins.model)
    check_generation(twins, "llama")
    twins.train(loss_of("llama"), steps=1)
    twins.model, twins.plain = twins.both(copy.deepcopy)
    twins.train(loss_of("llama"), steps=1)
    check_generation(twins, "llama")


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_gradient_checkpointing(reentrant):
    def enable(net):
        net.gradient_checkpointing_enable({"use_reentrant": reentrant})

    for name in list(MODELS)[reentrant::2] if IS_QUICK else MODELS:
        twins_of(name, enable).train(loss_of(name), steps=2)
    after_sharding = twins_of("llama")
    after_sharding.both(enable)
    after_sharding.train(loss_of("llama"), steps=1)


@on_ranks(2)
def test_checkpoint_wrappers_on_hsdp_with_offload(tmp_path):
    twins = Twins(partial(build, "llama"))
    layers = twins.model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    twins.both(lambda net: setattr(net.config, "use_cache", False))
    hp.auto_shard(twins.model, mesh_of("cpu", (2, 1)), offload_policy=hp.CPUOffloadPolicy())
    assert all(isinstance(layer, hp.HSDPModule) for layer in layers)
    twins.train(loss_of("llama"))
    check_generation(twins, "llama")
    twins.model.save_pretrained(tmp_path / "sharded", max_shard_size=5000)
    if twins.rank == 0:
        twins.plain.save_pretrained(tmp_path / "plain", max_shard_size=5000)
        check_same_files(tmp_path / "sharded", tmp_path / "plain")


@on_ranks(2)
def test_an_image_on_one_rank_without_conditional_is_an_error():
    model = hp.auto_shard(build("llava"))
    with pytest.raises(RuntimeError, match="conditional=True"):
        loss_of("llava")(model, 0, dist.get_rank())


@on_ranks(2)
def test_saving_that_cannot_work_raises_and_loses_nothing(tmp_path, monkeypatch):
    twins = twins_of("gpt2")
    with monkeypatch.context() as patch:
        patch.setattr(common, "ROLL_CALL_SECONDS", 0.2)
        if twins.rank == 0:
            with pytest.raises(RuntimeError, match="call it on every rank"):
                twins.model.save_pretrained(tmp_path / "alone")
            (tmp_path / "file").touch()
    dist.barrier()
    assert not (tmp_path / "alone").exists()
    with pytest.raises(OSError, match="On rank 0"):
        twins.model.save_pretrained(tmp_path / "file" / "inside")

    options = hp.StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = hp.get_model_state_dict(twins.model, options=options)
    twins.model.save_pretrained(tmp_path / "of_shards", state_dict=twins.model.state_dict())
    if twins.rank == 0:
        twins.model.save_pretrained(tmp_path / "gathered", state_dict=state)
        twins.plain.save_pretrained(tmp_path / "plain")
        check_same_files(tmp_path / "gathered", tmp_path / "plain")
        check_same_files(tmp_path / "of_shards", tmp_path / "plain")
