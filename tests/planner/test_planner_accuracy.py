"""The planner against the simulated device's counters. Run with -s to see each error.

Each model runs in some of the settings, or with HP_TEST_PLANS=all in every one.
"""

import gc
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.device import capabilities
from hyper_parallel.planner.source import checkpointing_switch
from tests.ranks import on_ranks

transformers = pytest.importorskip("transformers", minversion="5")


MIXED = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
FP32 = hp.MixedPrecisionPolicy()  # for real batches, since bf16 is slow on most CPUs


# The planner expects fused attention and SiLU kernels, and the simulated device has neither.
EAGER = {"attn_implementation": "eager"}


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 1031, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(
        **sizes,
        **EAGER,
        hidden_act="gelu",
        vocab_size=2003,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def gpt2():
    """Its tied embedding outweighs its blocks."""
    config = transformers.GPT2Config(
        **EAGER, vocab_size=4001, n_embd=128, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def t5():
    sizes = {"vocab_size": 1501, "d_model": 192, "d_ff": 771, "num_layers": 2, "num_heads": 3}
    config = transformers.T5Config(**sizes, **EAGER, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def partly_frozen():
    blocks = [nn.Sequential(nn.Linear(400, 701), nn.GELU(), nn.Linear(701, 400)) for _ in range(4)]
    blocks[1].requires_grad_(False)
    blocks[2][0].requires_grad_(False)
    return nn.Sequential(nn.Embedding(1000, 400), *blocks, nn.LayerNorm(400))


def loss_of(model, tokens):
    if isinstance(model, transformers.PreTrainedModel):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return model(tokens).sum()


def measure(build, choice, mesh, batch, mp_policy, micro_batches=1, gradient_checkpointing=False):
    """The peak of two steps, the pinned bytes, and the bytes that the second step copies."""
    gc.collect()
    before, pinned = torch.sim.memory_allocated(), torch.sim.pinned_bytes()
    model = build()
    if gradient_checkpointing:
        getattr(model, checkpointing_switch(model))()
    offload = hp.CPUOffloadPolicy() if choice.offload == "all" else hp.OffloadPolicy()
    hp.auto_shard(model, mesh, mp_policy=mp_policy, offload_policy=offload)
    optimizer = hp.optim.AdamW(model.parameters())
    if choice.offload == "optimizer":
        optimizer = hp.swap_optimizer(optimizer)
    tokens = torch.ones(batch, dtype=torch.long, device="sim")
    torch.sim.reset_peak_memory_stats()
    for _ in range(2):
        copied = torch.sim.h2d() + torch.sim.d2h()
        for _ in range(micro_batches):
            loss_of(model, tokens).backward()
        hp.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.sim.max_memory_allocated() - before
    return peak, torch.sim.pinned_bytes() - pinned, torch.sim.h2d() + torch.sim.d2h() - copied


def check(build, shape, backend, batch=None, mp_policy=MIXED, **options):
    """Without a batch, training runs on two tokens, whose activations are next to nothing."""
    capabilities._TABLE["simccl"] = capabilities._TABLE[backend]
    mesh = hp.init_device_mesh("sim", shape, mesh_dim_names=("replicate", "shard"))
    with torch.device("meta"):
        model = build()
    example = batch
    if batch and not isinstance(model, transformers.PreTrainedModel):
        example = torch.ones(batch, dtype=torch.long)
    options["mp_policy"] = mp_policy
    plan = hp.plan(
        model, devices=mesh.size(), memory="1GB", backend=backend, batch=example, **options
    )
    choices = [each for each in plan.choices if (each.replicate, each.shard) == shape]
    assert [choice.offload for choice in choices] == ["none", "optimizer", "all"]
    measured = [measure(build, choice, mesh, batch or (1, 2), **options) for choice in choices]
    if dist.get_rank():
        return  # the plan is for rank 0, whose shards are the largest
    errors = [c.device_bytes / peak - 1 for c, (peak, *_) in zip(choices, measured, strict=True)]
    print("error:", build.__name__, shape, backend, batch, *(f"{e:+.2%}" for e in errors))
    assert errors == pytest.approx([0, 0, 0], abs=0.05)
    for choice, (_, pinned, copied) in zip(choices, measured, strict=True):
        assert choice.host_copy_bytes == pytest.approx(copied, rel=0.02, abs=4096)
        if choice.offload == "all":  # AdamW's state is on the host too, but is not pinned
            pinned += 8 * sum(p.numel() for p in model.parameters() if p.requires_grad) / shape[1]
        assert choice.host_bytes == pytest.approx(pinned, rel=0.1)


RUNS_ALL = os.environ.get("HP_TEST_PLANS") == "all"
LAYOUTS = list(itertools.product([llama, gpt2, t5], ["nccl", "hccl"]))


@pytest.mark.parametrize(("build", "backend"), LAYOUTS if RUNS_ALL else [(gpt2, "hccl")])
@on_ranks(2, devices=("sim",))
def test_peak_without_activations(build, backend):
    check(build, (1, 2), backend)


@pytest.mark.parametrize("build", [llama, gpt2, t5] if RUNS_ALL else [t5])
@on_ranks(2, devices=("sim",))
def test_peak_with_activations(build):
    check(build, (1, 2), "nccl", batch=(2, 64), mp_policy=FP32)


@on_ranks(2, devices=("sim",))
def test_peak_with_gradient_checkpointing():
    check(llama, (1, 2), "nccl", batch=(2, 64), mp_policy=FP32, gradient_checkpointing=True)


@on_ranks(2, devices=("sim",))
def test_peak_of_replicas_in_one_dtype():
    check(partly_frozen, (2, 1), "nccl", mp_policy=FP32)


@on_ranks(2, devices=("sim",))
def test_peak_when_accumulating_in_bf16():
    policy = hp.MixedPrecisionPolicy(torch.bfloat16)
    check(partly_frozen, (1, 2), "nccl", batch=(1, 16), mp_policy=policy, micro_batches=2)


@on_ranks(4, devices=("sim",))
def test_peak_under_hsdp():
    check(llama if RUNS_ALL else gpt2, (2, 2), "nccl")
