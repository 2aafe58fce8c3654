"""How `load_pretrained` matches files to models, in one process."""

import importlib
import json
import warnings

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from hyper_parallel.checkpoint.huggingface import hub_files
from tests.support.safetensors_files import load_file, save_file

transformers = pytest.importorskip("transformers", minversion="5")
loading = pytest.importorskip("transformers.core_model_loading")


SIZES = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert(cls=transformers.BertModel):
    return cls(transformers.BertConfig(**SIZES, vocab_size=11))


def llama(cls=transformers.LlamaForCausalLM):
    return cls(transformers.LlamaConfig(**SIZES, vocab_size=11, tie_word_embeddings=True))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, image_size=32))


def llava():
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=32)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config)
    return transformers.LlavaForConditionalGeneration(config)


def t5():
    config = transformers.T5Config(vocab_size=11, d_model=8, d_ff=6, d_kv=4, num_layers=1)
    return transformers.T5ForConditionalGeneration(config)


def assert_equal(found, expected):
    def everything(model):
        return {**model.state_dict(), **dict(model.named_buffers())}

    torch.testing.assert_close(everything(found), everything(expected), rtol=0, atol=0)


@pytest.mark.parametrize("build", [bert, llama, vit, llava, t5])
def test_both_ways_with_transformers(tmp_path, build):
    original = build()
    original.save_pretrained(tmp_path / "theirs")
    with torch.device("meta"):
        model = build()
    random_state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hp.load_pretrained(model, tmp_path / "theirs")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_equal(model, original)
    hp.export_safetensors(model, tmp_path / "ours")
    assert_equal(type(model).from_pretrained(tmp_path / "ours"), original)
    files = (load_file(tmp_path / who / "model.safetensors") for who in ("ours", "theirs"))
    torch.testing.assert_close(*files, rtol=0, atol=0)


def test_garbage_from_to_empty_is_replaced(tmp_path):
    original = llama()
    hp.export_safetensors(original, tmp_path)
    with torch.device("meta"):
        model = llama()
    rotary = model.to_empty(device="cpu").model.rotary_emb
    for name, table in list(rotary.named_buffers()):
        setattr(rotary, name, torch.full_like(table, -9))  # which a program might have chosen
    with pytest.raises(ValueError, match=r"whether you set model\.rotary_emb\.inv_freq"):
        hp.load_pretrained(model, tmp_path)
    rotary.inv_freq = original.model.rotary_emb.inv_freq / 2  # as another model's freed table is
    with pytest.raises(ValueError, match=r"whether you set model\.rotary_emb\.inv_freq"):
        hp.load_pretrained(model, tmp_path)
    for bits in 7, 0:
        with torch.device("meta"):
            model = llama()
        rotary = model.to_empty(device="cpu").model.rotary_emb
        for name, table in list(rotary.named_buffers()):
            setattr(rotary, name, torch.full(table.shape, bits).int().view(torch.float32))
        hp.load_pretrained(model, tmp_path)
        assert_equal(model, original)


def test_a_load_keeps_a_table_that_was_stretched(tmp_path):
    rotary = (model := llama()).model.rotary_emb
    hp.save_checkpoint(tmp_path, model)
    for stretch in lambda table: table.div_(4), lambda table: table / 4, torch.Tensor.zero_:
        rotary.inv_freq = stretch(rotary.inv_freq)
        expected = rotary.inv_freq.clone()
        hp.load_checkpoint(tmp_path, model)
        assert torch.equal(rotary.inv_freq, expected)
    rotary.inv_freq = rotary.inv_freq.clone()  # zeros, of which nothing says who made them
    with pytest.raises(ValueError, match="whether you set"):
        hp.load_checkpoint(tmp_path, model)


def test_prefix_old_names_new_head_and_dtype(tmp_path):
    base = bert().bfloat16()
    old = {
        k.replace("LayerNorm.weight", "LayerNorm.gamma"): v for k, v in base.state_dict().items()
    }
    save_file(old, tmp_path / "model.safetensors")
    model = bert(transformers.BertForSequenceClassification)
    head = model.classifier.weight.clone()
    with pytest.raises(ValueError, match=r"lacks 'classifier\.weight'.*strict=False"):
        hp.load_pretrained(model, tmp_path)
    hp.load_pretrained(model, tmp_path, strict=False)
    assert_equal(model.bert, base.float())
    assert torch.equal(model.classifier.weight, head)

    hp.export_safetensors(model, tmp_path / "with head")
    headless = bert()
    with pytest.warns(UserWarning, match=r"Leaving out 'classifier\.bias'"):
        hp.load_pretrained(headless, str(tmp_path / "with head"))
    assert_equal(headless, base)
    model.gain = nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match=r"'gain'.*meta device.*_init_weights"):
        hp.load_pretrained(model.to("meta"), tmp_path, strict=False)
    with pytest.raises(ValueError, match="another model"):
        hp.load_pretrained(llama(), tmp_path, strict=False)


def test_a_conversion_that_keeps_name_and_shape_is_not_skipped(tmp_path, monkeypatch):
    model = llama()
    hp.export_safetensors(model, tmp_path)
    rule = loading.WeightConverter("q_proj.weight", "q_proj.weight", [loading.PermuteForRope()])
    mapping = importlib.import_module("transformers.conversion_mapping")
    monkeypatch.setattr(mapping, "get_model_conversion_mapping", lambda *_, **__: [rule])
    with pytest.raises(ValueError, match=r"q_proj\.weight by PermuteForRope"):
        hp.load_pretrained(model, tmp_path)
    hp.export_safetensors(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    files = (load_file(tmp_path / who / "model.safetensors") for who in ("ours", "theirs"))
    torch.testing.assert_close(*files, rtol=0, atol=0)


class WithTable(nn.Linear):
    def __init__(self, fill=None):
        super().__init__(2, 2)
        self.fill = fill
        self.register_buffer("table", torch.arange(3.0), persistent=False)

    def reset_parameters(self):
        super().reset_parameters()
        if getattr(self, "fill", None):
            self.fill(self.table)


def test_other_models_buffers_are_rebuilt_or_named(tmp_path):
    original = WithTable()
    hp.export_safetensors(original, tmp_path)
    for fill in (None, nn.init.normal_, lambda table: table[:2].zero_()):
        model = WithTable(fill).to("meta")
        with pytest.raises(ValueError, match="no checkpoint holds them: table"):
            hp.load_pretrained(model, tmp_path)
        assert model.weight.is_meta
    model = WithTable(lambda table: table.copy_(torch.arange(3))).to("meta")
    hp.load_pretrained(model, tmp_path)
    assert_equal(model, original)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_are_not_cast(tmp_path, dtype):
    save_file({"weight": torch.ones(2, 2).to(dtype)}, tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="quantized"):
        hp.load_pretrained(nn.Linear(2, 2, bias=False), tmp_path)


def test_a_layer_is_not_loaded_without_its_bias(tmp_path):
    hp.export_safetensors(nn.Sequential(nn.Linear(2, 2)), tmp_path)
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    with pytest.raises(ValueError, match=r"layers lack '0\.bias'.*strict=False"):
        hp.load_pretrained(model, tmp_path)
    with pytest.warns(UserWarning, match=r"Leaving out '0\.bias'"):
        hp.load_pretrained(model, tmp_path, strict=False)


def test_an_index_that_was_edited(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_files, "MAX_FILE_BYTES", 1)
    original, model, path = nn.Linear(2, 2), nn.Linear(2, 2), tmp_path / "model"
    hp.export_safetensors(original, path)
    index = path / hub_files.INDEX_FILE
    text, second = index.read_text(), "model-00002-of-00002.safetensors"
    save_file(load_file(path / second), tmp_path / second)
    for edited, message in {
        text.replace(second, f"../{second}"): "not a file in its folder",
        text.replace(second, str(tmp_path / second)): "not a file in its folder",
        text.replace(second, "absent.safetensors"): r"absent\.safetensors is missing",
        text.replace("00002-of", "00001-of"): "'bias'.*which lacks it",
        text.replace('"bias"', '"weight"'): "'weight' twice",
        text[:-5]: "not valid JSON",
        json.dumps([]): "weight_map",
    }.items():
        index.write_text(edited)
        with pytest.raises((RuntimeError, FileNotFoundError), match=message):
            hp.load_pretrained(model, path)
    for encoding in ("utf-8-sig", "utf-16"):
        index.write_text(text.replace("\n", "\r\n"), encoding=encoding)
        hp.load_pretrained(model, path)
        assert_equal(model, original)
    for damaged in (
        b"version https://git-lfs.github.com/spec/v1",
        (path / second).read_bytes()[:-1],
    ):
        (path / second).write_bytes(damaged)
        with pytest.raises(RuntimeError, match=second):
            hp.load_pretrained(model, path)
