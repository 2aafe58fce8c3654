"""Sharded models to and from Hugging Face's layout, against transformers itself."""

import errno
import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard

import hyper_parallel as hp
from hyper_parallel.checkpoint import export
from hyper_parallel.checkpoint.format.checksums import CheckedReader
from hyper_parallel.checkpoint.huggingface import hub_files
from hyper_parallel.sharding.unit.blank_buffers import blank_buffers
from tests.checkpoint.state_twins import assert_same, assert_same_weights, mesh_of, twins
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.safetensors_files import load_file

transformers = pytest.importorskip("transformers", minversion="5")


# Named here so that the slow imports are made once, before the ranks are forked.
GPT2, MIXTRAL = transformers.GPT2LMHeadModel, transformers.MixtralForCausalLM
LLAMA = transformers.LlamaForCausalLM
SMALL = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
TOKENS = torch.tensor([[5, 17, 3, 30, 9]])


def sharded_on_meta(cls, config, device, **options):
    with torch.device("meta"):
        model = cls(config).eval()
    mesh = mesh_of(device)
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    for module in (*blocks, model):
        hp.fully_shard(module, mesh=mesh, **options)
    return model


def saved_by_transformers(cls, config, path):
    torch.manual_seed(0)
    plain = cls(config).eval()
    plain.save_pretrained(path, max_shard_size="4KB")  # only rank 0 writes
    dist.barrier()
    return plain


@torch.no_grad()
def assert_same_logits(model, plain, device="cpu"):
    torch.testing.assert_close(model(TOKENS.to(device)).logits.cpu(), plain(TOKENS).logits)


@on_ranks(2, timeout=600)
def test_distilgpt2_from_the_hub(device):
    name = "distilbert/distilgpt2"
    model = sharded_on_meta(GPT2, transformers.AutoConfig.from_pretrained(name), device)
    hp.load_pretrained(model, name)
    with torch.no_grad():
        logits = model(TOKENS).logits
        expected = [None if dist.get_rank() else GPT2.from_pretrained(name)(TOKENS).logits]
    dist.broadcast_object_list(expected)
    torch.testing.assert_close(logits, expected[0])


@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2, devices=ALL_DEVICES)
def test_a_meta_model_comes_out_whole(device, tmp_path, monkeypatch, offload):
    def counting(reader, checksums, offset, target, read=CheckedReader.read_into):
        sizes.append(target.nbytes)
        read(reader, checksums, offset, target)

    sizes, config = [], transformers.LlamaConfig(**SMALL, tie_word_embeddings=True)
    plain = saved_by_transformers(LLAMA, config, tmp_path)
    policy = hp.CPUOffloadPolicy(pin_memory=device != "cpu") if offload else hp.OffloadPolicy()
    model = sharded_on_meta(LLAMA, config, device, offload_policy=policy)
    monkeypatch.setattr(CheckedReader, "read_into", counting)
    hp.load_pretrained(model, tmp_path)
    assert sum(sizes) == sum(param.to_local().nbytes for param in model.parameters())
    assert model.lm_head.weight.to_local().device.type == ("cpu" if offload else device)
    assert model.model.rotary_emb.inv_freq.device.type == device
    assert_same_logits(model, plain, device)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("count", torch.tensor(7))
        self.register_buffer("angles", torch.arange(3.0), persistent=False)
        self.register_buffer("order", torch.tensor([2, 0, 1]), persistent=False)

    def reset_parameters(self):
        self.angles = torch.arange(3.0)

    def forward(self, x):
        return (self.linear(x) + self.angles)[self.order] * self.count


@on_ranks(2, devices=ALL_DEVICES)
def test_what_to_empty_leaves_is_rebuilt_or_named(device, tmp_path):
    def emptied():
        with torch.device("meta"):
            model = Tables()
        return hp.fully_shard(model, mesh=mesh_of(device)).to_empty(device=device)

    torch.manual_seed(0)
    plain, x = Tables(), torch.ones(3)
    hp.save_checkpoint(tmp_path / "saves", plain)
    hp.export_safetensors(plain, tmp_path / "export")
    for load, name in ((hp.load_checkpoint, "saves"), (hp.load_pretrained, "export")):
        model = emptied()
        arguments = (tmp_path / name, model)[:: 1 if name == "saves" else -1]
        with pytest.raises(ValueError, match=r"no checkpoint holds them: order\."):
            load(*arguments)
        model.order.copy_(plain.order)
        load(*arguments)
        assert blank_buffers(model) == []
        torch.testing.assert_close(model(x.to(device)).cpu(), plain(x))

    del plain.count
    hp.export_safetensors(plain, tmp_path / "export")
    model = emptied()
    model.order.zero_()
    model.angles.fill_(5)
    with pytest.raises(ValueError, match=r"lacks 'count', which to_empty"):
        hp.load_pretrained(model, tmp_path / "export", strict=False)
    model.count.zero_()
    hp.load_pretrained(model, tmp_path / "export", strict=False)
    assert model.angles.tolist() == [5] * 3


@on_ranks(3)
def test_experts_are_merged_and_exported_in_several_files(device, tmp_path, monkeypatch):
    config = transformers.MixtralConfig(**SMALL, num_local_experts=11)
    plain = saved_by_transformers(MIXTRAL, config, tmp_path)
    model = sharded_on_meta(
        MIXTRAL, config, device, shard_placement_fn=lambda p: Shard(p.ndim // 2)
    )
    hp.load_pretrained(model, tmp_path)
    assert_same_weights(model, plain)

    monkeypatch.setattr(hub_files, "MAX_FILE_BYTES", 16_000)
    monkeypatch.setattr(export, "BATCH_BYTES", 2000)
    hp.export_safetensors(model, tmp_path)  # over transformers' own files
    files = set(json.loads((tmp_path / hub_files.INDEX_FILE).read_text())["weight_map"].values())
    assert len(files) > 1 and files == {file.name for file in tmp_path.glob("*.safetensors")}
    assert_same(MIXTRAL.from_pretrained(tmp_path).state_dict(), plain.state_dict(), 0)
    model = sharded_on_meta(MIXTRAL, config, device)
    hp.load_pretrained(model, tmp_path)
    assert_same_logits(model, plain)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_failed_export_leaves_the_earlier_one(device, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, plain = twins(mesh_of(device), offload=True)
    hp.export_safetensors(model, tmp_path)
    other, _ = twins(mesh_of(device), seed=1)
    monkeypatch.setattr(hub_files, "byte_blocks", full_disk)
    with pytest.raises(OSError, match="No space left"):
        hp.export_safetensors(other, tmp_path)
    dist.barrier()
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert "tied.weight" not in load_file(tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="rank 1"):
        hp.load_pretrained(other, tmp_path / "absent" if dist.get_rank() else tmp_path)
    hp.load_pretrained(other, tmp_path)
    assert_same_weights(other, plain)
