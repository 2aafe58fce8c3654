"""From the meta device to an export, against peft and transformers on the whole model."""

import copy
import dataclasses
import functools
import json

import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.checkpoint import export
from hyper_parallel.checkpoint.model import starting
from tests.integrations.hub_models import (
    CLOSE,
    MODELS,
    VOCABULARY,
    build,
    check_same_files,
    inputs,
    transformers,
)
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import mesh_of
from tests.support.safetensors_files import load_file

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CLASSIFIER = transformers.LlamaForSequenceClassification
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def lora(*targets, **settings):
    return peft.LoraConfig(r=2, lora_alpha=5, target_modules=list(targets), **settings)


def adapted(base, config):
    return peft.get_peft_model(base, copy.deepcopy(config))


def saved(model, folder):
    model.save_pretrained(folder)  # only rank 0 writes
    dist.barrier()
    return folder


def on_meta(make, mesh=None, **options):
    with torch.device("meta"):
        model = make()
    return hp.auto_shard(model, mesh, **options)


def wholes(model):
    return {name: tensor.cpu() for name, tensor in hp.whole_parameters(model)}


STARTS = [
    (
        "llama",
        lora("q_proj", "embed_tokens", modules_to_save=["lm_head"], rank_pattern={"q_proj": 3}),
    ),
    ("llama", lora("v_proj", "embed_tokens", use_dora=True, init_lora_weights="gaussian")),
    ("llama", lora("up_proj", init_lora_weights="pissa", use_dora=True)),
    ("llama", lora("up_proj", init_lora_weights="olora")),
    ("gpt2", lora("c_attn", fan_in_fan_out=True, use_dora=True, modules_to_save=["lm_head"])),
    ("mixtral", lora(**EXPERTS)),
    ("llama", peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
    ("llama", peft.LoHaConfig(r=2, target_modules=["o_proj"])),
    ("llama", peft.LoKrConfig(r=2, target_modules=["o_proj"])),
]


def check_start(name, config, folder, mesh, to_empty=False, **options):
    plain = build(name)
    saved(plain, folder)
    torch.manual_seed(7)
    plain, random_state = adapted(plain, config), torch.get_rng_state()
    model = on_meta(lambda: adapted(build(name), config), mesh, **options)
    if to_empty:
        model.to_empty(device="cpu")
    is_seeded_alike = dist.get_rank() < 2
    torch.manual_seed(7 if is_seeded_alike else 8)
    hp.load_pretrained(model, folder)
    assert torch.equal(torch.get_rng_state(), random_state) == is_seeded_alike
    torch.testing.assert_close(wholes(model), dict(plain.named_parameters()), **CLOSE)
    return model, plain


@on_ranks(2, devices=ALL_DEVICES)
def test_adapters_start_as_in_peft(device, tmp_path):
    for index, (name, config) in enumerate(STARTS if device == "cpu" else STARTS[2:3]):
        options = {"offload_policy": hp.CPUOffloadPolicy()} if index % 2 else {}
        model, plain = check_start(name, config, tmp_path / name, mesh_of(device), **options)
        if device == "cpu":
            batch = inputs(name, 0, 0)
            for net in model, plain:
                net(**batch).loss.backward()
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                grad = ours.grad if ours.grad is None else ours.grad.full_tensor()
                torch.testing.assert_close(grad, theirs.grad, **CLOSE)


@on_ranks(4)
def test_any_mesh_starts_alike_from_one_weight_at_a_time(tmp_path, monkeypatch):
    def counting(tensors, *args, gather=starting.gather):
        counts.append(len(tensors))
        return gather(tensors, *args)

    counts = []
    monkeypatch.setattr(starting, "gather", counting)
    check_start(*STARTS[0], tmp_path, mesh_of("cpu"), to_empty=True)  # some shards are empty
    assert set(counts) == {0}
    check_start(*STARTS[1], tmp_path, mesh_of("cpu", (2, 2)))
    assert max(counts) == 1


@on_ranks(2)
def test_a_new_head_and_new_tokens_start_as_in_transformers(tmp_path):
    config = build("llama").config
    config.num_labels = 3
    for folder in (
        saved(CLASSIFIER(build("llama").config), tmp_path / "other labels"),
        (saved(build("llama"), tmp_path / "no head")),
    ):
        model = on_meta(lambda: adapted(CLASSIFIER(config), lora("q_proj", task_type="SEQ_CLS")))
        with pytest.raises(ValueError, match=r"score\..*strict=False"):
            hp.load_pretrained(model, folder)
        torch.manual_seed(dist.get_rank())
        hp.load_pretrained(model, folder, strict=False)
        torch.manual_seed(0)
        want = torch.empty(3, 16).normal_(std=config.initializer_range)
        heads = [tensor for name, tensor in wholes(model).items() if "score" in name]
        torch.testing.assert_close(heads, [want, want])

    for name in "llama", "gpt2":
        plain = build(name)
        folder = saved(plain, tmp_path / name)
        plain.resize_token_embeddings(VOCABULARY + 50)  # a rank has none of the old rows
        model = on_meta(lambda plain=plain: type(plain)(plain.config))
        with pytest.raises(ValueError, match="strict=False"):
            hp.load_pretrained(model, folder)
        hp.load_pretrained(model, folder, strict=False)
        got = wholes(model)
        torch.testing.assert_close(got, dict(plain.named_parameters()), atol=1e-4, rtol=0)
        for key, param in plain.named_parameters():
            assert torch.equal(got[key][:VOCABULARY], param[:VOCABULARY])
            if len(param) == VOCABULARY + 50:
                spreads = got[key][VOCABULARY:].std(0).mean() / param[VOCABULARY:].std(0).mean()
                assert 0.8 < spreads < 1.25


def test_a_block_that_is_used_twice_starts_once(tmp_path):
    def twice():
        model = build("llama")
        model.model.layers[1] = model.model.layers[0]
        return model

    config = lora("up_proj", init_lora_weights="pissa")
    hp.export_safetensors(twice(), tmp_path)
    with torch.device("meta"):
        model = adapted(twice(), config)
    hp.load_pretrained(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), adapted(twice(), config).state_dict())


def test_what_cannot_be_started_is_refused_before_anything_changes(tmp_path):
    build("llama").save_pretrained(tmp_path)
    for config in (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        lora("q_proj", trainable_token_indices=[3]),
        lora("q_proj", inference_mode=True),
    ):
        with torch.device("meta"):
            model = adapted(build("llama"), config)
        with pytest.raises(ValueError, match=r"Cannot start.*before get_peft_model"):
            hp.load_pretrained(model, tmp_path, strict=False)
        assert all(param.is_meta for param in model.parameters())
    model = adapted(build("llama", seed=1), lora("q_proj", use_dora=True))
    with pytest.raises(ValueError, match="already have values"):
        hp.load_pretrained(model, tmp_path)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(FileNotFoundError, match="load_adapter"):
        hp.load_pretrained(model, tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_a_trained_adapter_is_loaded_last_or_refused(tmp_path):
    base, path = tmp_path / "base", tmp_path / "adapter"
    build("llama").save_pretrained(base)
    trained = adapted(build("llama"), lora("q_proj", init_lora_weights=False))
    trained.save_pretrained(path)
    load = functools.partial(peft.PeftModel.from_pretrained, model_id=path, is_trainable=True)
    models = [build("llama").to("meta") for _ in range(5)]
    models[0] = load(models[0])
    models[1] = load(models[1], config=lora("q_proj"))
    models[2] = load(models[2], config=lora("q_proj"), low_cpu_mem_usage=True)
    models[3] = adapted(models[3], lora("q_proj"))
    models[3].load_adapter(path, "default", is_trainable=True)
    models[4].load_adapter(str(path), peft_config=lora("q_proj"), is_trainable=True)
    for model in models:
        with pytest.raises(ValueError, match=r"dataclasses\.replace.*load_adapter"):
            hp.load_pretrained(model, base)
    config = dataclasses.replace(peft.PeftConfig.from_pretrained(path), inference_mode=False)
    with torch.device("meta"):
        model = adapted(build("llama"), config)
    hp.load_pretrained(model, base)
    model.load_adapter(path, "default", is_trainable=True)
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


@on_ranks(2)
def test_frozen_weights_that_started_at_random_are_not_lost(tmp_path):
    def start(config, seed):
        model = on_meta(lambda: adapted(CLASSIFIER(build("llama").config), config))
        torch.manual_seed(seed)
        hp.load_pretrained(model, base, strict=False)
        return model

    base = saved(build("llama"), tmp_path / "base")
    for config, lost in (
        (lora("q_proj"), "score"),
        (lora("q_proj", init_lora_weights="pissa_niter_1", task_type="SEQ_CLS"), "base_layer"),
        (lora("q_proj", init_lora_weights="pissa", task_type="SEQ_CLS"), None),
    ):
        model, resumed = start(config, 0), start(config, 1)
        hp.save_checkpoint(tmp_path / "run", model, frozen=False)
        hp.load_checkpoint(tmp_path / "run", resumed)
        torch.testing.assert_close(wholes(resumed), wholes(model))
        if lost is None:
            hp.export_safetensors(model, tmp_path / "adapter")
            continue
        with pytest.raises(ValueError, match=rf"{lost}\.weight started at random"):
            hp.export_safetensors(model, tmp_path / "adapter")


def settings_in(file):
    settings = json.loads(file.read_text())  # its lists were sets
    return {key: set(v) if isinstance(v, list) else v for key, v in settings.items()}


EXPORTS = [
    ("llama", lora("q_proj", use_dora=True, modules_to_save=["lm_head"], task_type="CAUSAL_LM")),
    ("mixtral", lora("q_proj", **EXPERTS)),
    ("gpt2", lora("wte")),  # one end of a tie
    ("t5", lora("q", "lm_head")),
]


@on_ranks(2)
def test_exports_open_in_peft_and_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "BATCH_BYTES", 2000)  # less than one layer's experts
    for name, config in EXPORTS:
        folder, kind, batch = tmp_path / name, MODELS[name][0], inputs(name, 0, 0)
        plain = adapted(build(name), config).eval()
        for param in plain.parameters():
            param.data += 0.1 * torch.randn_like(param) * param.requires_grad
        model, want = hp.auto_shard(copy.deepcopy(plain)), plain(**batch).logits
        hp.export_safetensors(model, folder / "adapter")
        hp.export_safetensors(model, folder / "merged", merge_adapters=True)
        hp.export_safetensors(model, folder / "bf16", merge_adapters=True, dtype=torch.bfloat16)
        torch.testing.assert_close(model(**batch).logits, want, **CLOSE)
        if name == "mixtral":
            torch.testing.assert_close(model.merge_and_unload()(**batch).logits, want, **CLOSE)
        if dist.get_rank() == 1:
            plain.save_pretrained(folder / "peft")
            check_same_files(folder / "adapter", folder / "peft")
            configs = [folder / who / "adapter_config.json" for who in ("adapter", "peft")]
            assert settings_in(configs[0]) == settings_in(configs[1])
            continue
        torch.testing.assert_close(
            kind.from_pretrained(folder / "merged")(**batch).logits, want, **CLOSE
        )
        merged, narrow = (
            load_file(folder / f"{who}/model.safetensors") for who in ("merged", "bf16")
        )
        torch.testing.assert_close(narrow, {key: t.bfloat16() for key, t in merged.items()})
        written = kind.config_class.from_pretrained(folder / "bf16")
        assert (written.dtype, written.architectures) == (torch.bfloat16, [kind.__name__])
        if name == "mixtral":
            plain.merge_and_unload().save_pretrained(folder / "transformers")
            check_same_files(folder / "merged", folder / "transformers")


def test_exports_that_would_open_as_another_model_are_refused(tmp_path):
    model = adapted(build("llama"), lora("q_proj"))
    hp.export_safetensors(model, tmp_path / "adapter")
    hp.export_safetensors(model, tmp_path / "merged", merge_adapters=True)
    for folder, merge in ("adapter", True), ("merged", False):
        with pytest.raises(ValueError, match="a folder of its own"):
            hp.export_safetensors(model, tmp_path / folder, merge_adapters=merge)
    with pytest.raises(ValueError, match="dtype must be"):
        hp.export_safetensors(model, tmp_path, dtype="bfloat16")
    model.get_base_model().lm_head.requires_grad_()
    with pytest.raises(ValueError, match=r"lm_head\.weight is trained.*modules_to_save"):
        hp.export_safetensors(model, tmp_path)
    model.add_adapter("second", lora("v_proj"))
    with pytest.raises(ValueError, match=r"several adapters.*save_pretrained"):
        hp.export_safetensors(model, tmp_path)
