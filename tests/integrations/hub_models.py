"""Small transformers models, with sizes that two ranks split unevenly, and batches for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5")

# It compiles a thousand patterns, which each rank would otherwise do at its first save or load.
pytest.importorskip("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

VOCABULARY, IMAGE_TOKEN = 37, 36
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 21,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TEXT = {**_TOKENS, **_LAYERS, "num_key_value_heads": 1, "initializer_range": 0.2}
_VISION = {**_LAYERS, "image_size": 8, "patch_size": 4}
_GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 33, "initializer_range": 0.2}
_GPT2 |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
_EXPERTS = {"num_local_experts": 5, "intermediate_size": 20}  # grouped_mm wants 16-byte rows
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 21, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}

# Named here, not in the ranks, so that the slow imports happen once.
MODELS = {
    "llama": (transformers.LlamaForCausalLM, _TEXT),
    "gpt2": (transformers.GPT2LMHeadModel, _TOKENS | _GPT2),
    "t5": (transformers.T5ForConditionalGeneration, _TOKENS | _T5 | {"decoder_start_token_id": 0}),
    "mixtral": (transformers.MixtralForCausalLM, _TEXT | _EXPERTS),
    "llava": (
        transformers.LlavaForConditionalGeneration,
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE_TOKEN,
        },
    ),
    "vit": (transformers.ViTForImageClassification, _VISION | {"num_labels": 3}),
}


def build(name, seed=0):
    kind, settings = MODELS[name]
    copied = {key: dict(v) if isinstance(v, dict) else v for key, v in settings.items()}
    torch.manual_seed(seed)
    return kind(kind.config_class(**copied))


def inputs(name, step, rank):
    """Lengths differ by rank. For llava, one rank has images, then the other, then neither."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    images = torch.randn(2, 3, 8, 8, generator=generator)
    if name == "vit":
        return {"pixel_values": images, "labels": torch.randint(3, (2,), generator=generator)}
    ids = torch.randint(3, IMAGE_TOKEN, (2, 7 + rank), generator=generator)
    if name == "llava" and rank == step % 3:
        ids[:, 1:5] = IMAGE_TOKEN
        return {"input_ids": ids, "labels": ids, "pixel_values": images}
    return {"input_ids": ids, "labels": ids}


def loss_of(name):
    return lambda net, step, rank: net(**inputs(name, step, rank)).loss


def generate(net, name, rank, **options):
    """Rank 0 finishes three steps before rank 1."""
    prompt = inputs(name, 0, rank)
    del prompt["labels"]
    mask = torch.ones_like(prompt["input_ids"])
    length = dict.fromkeys(["min_new_tokens", "max_new_tokens"], 2 + 3 * rank)
    return net.generate(**prompt, attention_mask=mask, **length | options)


def check_same_files(got, want):
    """The same tensors under the same names, in every safetensors file."""
    from safetensors.torch import load_file

    files = sorted(path.name for path in want.glob("*.safetensors"))
    assert files and sorted(path.name for path in got.glob("*.safetensors")) == files
    for file in files:
        torch.testing.assert_close(load_file(got / file), load_file(want / file), **CLOSE)


CLOSE = {"atol": 1e-5, "rtol": 1e-4}
