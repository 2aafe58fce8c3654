"""QLoRA on bitsandbytes' and torchao's 4-bit weights, and torchao's float8 training."""

import copy

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchao import float8
from torchao.quantization import to_nf4

import hyper_parallel as hp
from tests.integrations.hub_models import CLOSE, VOCABULARY, check_same_files, inputs
from tests.integrations.switching import forget_accelerate, sharder_of, switch, trained_weights
from tests.integrations.test_trainer import history, trainer_for
from tests.ranks import on_ranks
from tests.support.oracle import Twins, mesh_of

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
LORA = {"r": 3, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **SIZES)
    return transformers.LlamaForCausalLM(config)


def with_bitsandbytes(folder):
    """FSDP2 can shard the packed weights only if they are stored in a floating dtype."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32
    )
    base = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=config)
    torch.manual_seed(1)
    return peft.get_peft_model(base, peft.LoraConfig(**LORA))


def dequantized(model):
    """The plain model with the same values."""
    plain, weights = peft.get_peft_model(llama(), peft.LoraConfig(**LORA)), {}
    for name, param in model.named_parameters():
        if isinstance(param, bnb.nn.Params4bit):
            param = bnb.functional.dequantize_4bit(param.data, param.quant_state)
        weights[name] = param.to(torch.float32)
    plain.load_state_dict(weights)
    return plain


def check_handed_over(model, plain):
    merged = dict(plain.merge_and_unload().named_parameters())
    torch.testing.assert_close(
        dict(hp.whole_parameters(model, merge_adapters=True)), merged, **CLOSE
    )


@on_ranks(2)
def test_qlora_with_bitsandbytes_under_trainer_equals_ddp(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    dist.barrier()
    plain = trainer_for(
        with_bitsandbytes(tmp_path / "base"), tmp_path / "plain", eval_strategy="no"
    )
    plain.train()
    hp.replace_fsdp2()
    for resume in (None, str(tmp_path / "ours/checkpoint-2")):
        forget_accelerate()
        model = with_bitsandbytes(tmp_path / "base")
        ours = trainer_for(model, tmp_path / "ours", fsdp=True, eval_strategy="no")
        ours.train(resume)
        packed = model.base_model.model.model.layers[0].mlp.up_proj.weight
        assert sharder_of(model) == "ours" and packed.to_local().numel() == 64 * 128 // 8 // 2
        torch.testing.assert_close(history(ours), history(plain), **CLOSE)
        torch.testing.assert_close(trained_weights(model), trained_weights(plain.model), **CLOSE)
    check_handed_over(model, dequantized(plain.model))
    hp.export_safetensors(model, tmp_path / "adapter")
    if dist.get_rank() == 0:
        plain.model.save_pretrained(tmp_path / "peft")
        check_same_files(tmp_path / "adapter", tmp_path / "peft")
    with pytest.raises(ValueError, match="4-bit weights cannot be cast or merged"):
        hp.export_safetensors(model, tmp_path / "merged", merge_adapters=True)


def with_nf4():
    model = peft.get_peft_model(llama(), peft.LoraConfig(**LORA))
    for layer in model.base_model.model.model.layers.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
            layer.weight = nn.Parameter(to_nf4(layer.weight.data, 64, 8), requires_grad=False)
    return model


def sharded(model, **options):
    for layer in [m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"]:
        fully_shard(layer, mesh=mesh_of("cpu"), **options)
    return fully_shard(model, mesh=mesh_of("cpu"), **options)


def train(model, after_step=lambda model: None):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(3):
        ids = inputs("llama", step, 1)["input_ids"].roll(dist.get_rank())  # float8 wants 16 rows
        losses.append(model(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(model)
    weights = trained_weights(model).items()
    return losses, {name: getattr(value, "_tensor", value) for name, value in weights}


@on_ranks(2)
def test_qlora_with_torchaos_nf4_equals_fsdp2():
    want = train(sharded(with_nf4()))
    switch()
    for options in ({}, {"offload_policy": hp.CPUOffloadPolicy()}):
        model = sharded(with_nf4(), **options)
        assert sharder_of(model) == "ours"
        check_handed_over(model, dequantized(with_nf4()))
        twin = copy.deepcopy(model)
        torch.testing.assert_close(train(model), want, **CLOSE)
    torch.testing.assert_close(train(twin), want, **CLOSE)


@pytest.mark.parametrize(("rows", "blocks"), [(9, 1), (6, 2)], ids=["uneven rows", "odd blocks"])
@on_ranks(2)
def test_an_nf4_weight_that_cannot_be_cut_is_refused_and_the_remedies_work(rows, blocks):
    def quantized(rows, blocks):
        torch.manual_seed(0)
        net = nn.Linear(64, rows)
        net.weight = nn.Parameter(to_nf4(net.weight.data, 64, blocks), requires_grad=False)
        return net

    def loss(net, step, rank):
        return net(torch.full((2, 64), step + rank + 1.0)).square().mean()

    twins = Twins(nn.Identity)
    twins.model, twins.plain = quantized(rows, blocks), quantized(rows, blocks)
    with pytest.raises(ValueError, match=r"weight is a NF4Tensor.*ignored_params.*quantize it in"):
        hp.fully_shard(twins.model)
    hp.fully_shard(twins.model, ignored_params={twins.model.weight})
    twins.backward(loss)
    twins.close("bias", twins.model.bias.grad, twins.plain.bias.grad)
    even = hp.fully_shard(quantized(6, 3))
    torch.testing.assert_close(loss(even, 0, 0), loss(quantized(6, 3), 0, 0))


@pytest.mark.parametrize("gathers_float8", [False, True])
@on_ranks(2)
def test_float8_training_equals_fsdp2(gathers_float8):
    def run():
        config = float8.Float8LinearConfig(
            enable_fsdp_float8_all_gather=gathers_float8, emulate=True
        )
        model = llama()
        float8.convert_to_float8_training(model.model.layers, config=config)
        sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return train(model, float8.precompute_float8_dynamic_scale_for_fsdp), model

    want, theirs = run()
    switch()
    got, ours = run()
    assert (sharder_of(theirs), sharder_of(ours)) == ("FSDP2", "ours")
    torch.testing.assert_close(got, want, **CLOSE)
    torch.testing.assert_close(dict(hp.whole_parameters(ours)), got[1], atol=0, rtol=0)
