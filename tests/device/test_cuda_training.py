"""Training on CUDA's own streams, allocators and process group, with the host running ahead."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import hyper_parallel as hp
from tests import emulated_cuda
from tests.ranks import EMULATED_CUDA, on_ranks
from tests.support.oracle import mesh_of
from tests.support.transformer import (
    BF16,
    OFFLOAD,
    Transformer,
    TransformerTwins,
    adamw,
    on_gpus,
    our_adamw,
    own_tokens,
    tokens,
)

CUDA = ("cuda",)
fused_adamw, overlapped_adamw = partial(adamw, fused=True), partial(our_adamw, overlap=True)


@on_ranks(2, devices=CUDA)
def test_precisions_accumulation_and_recomputation():
    TransformerTwins(depth=3).train(micro_batches=2)
    TransformerTwins(**BF16).train(2, micro_batches=2, defers_sync=True)
    twins = TransformerTwins(mp_policy=hp.MixedPrecisionPolicy(torch.bfloat16))
    twins.model.recomputes = True
    twins.train()


@on_ranks(2, devices=CUDA)
def test_offloaded_weights_and_activations():
    twins = TransformerTwins(adamw, **OFFLOAD).train(clip=nn.utils.clip_grad_norm_)
    assert all(param.to_local().is_pinned() for param in twins.model.parameters())
    TransformerTwins(offload_policy=hp.CPUOffloadPolicy(pin_memory=False)).train()
    TransformerTwins(depth=4, offload_activations=True).train()


@on_ranks(2, devices=CUDA, backend="cpu:gloo,cuda:nccl")
def test_torchs_clipping_with_a_backend_for_the_host():
    for options in {}, OFFLOAD:
        TransformerTwins(fused_adamw, **options).train(2, clip=nn.utils.clip_grad_norm_)


@on_ranks(2, devices=CUDA)
def test_our_optimizers():
    clip, device_cast = hp.clip_grad_norm_, hp.CPUOffloadPolicy(cast_on_device=True)
    TransformerTwins(our_adamw, **BF16).train(clip=clip)
    TransformerTwins(overlapped_adamw, **BF16, **OFFLOAD).train(clip=clip, micro_batches=2)
    TransformerTwins(overlapped_adamw, **BF16, offload_policy=device_cast).train()
    for make in our_adamw, adamw, fused_adamw:
        TransformerTwins(lambda model, make=make: hp.swap_optimizer(make(model)), depth=1).train()


@on_ranks(2, devices=CUDA)
def test_training_on_another_stream_and_back():
    """As the warm-up for a CUDA graph does."""
    twins, other = TransformerTwins(**BF16).train(1), torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        twins.train(2)
    torch.cuda.current_stream().wait_stream(other)
    twins.train(1)


@on_ranks(2, devices=CUDA)
def test_all_ranks_skip_the_fp16_step_that_overflows_on_one():
    for optimizer in our_adamw, fused_adamw:
        policy = hp.MixedPrecisionPolicy(torch.float16)
        twins = TransformerTwins(optimizer, depth=1, mp_policy=policy)
        scaler = torch.amp.GradScaler(init_scale=256.0)
        for step in range(3):
            overflow = torch.inf if (step, dist.get_rank()) == (1, 1) else 1.0
            scaler.scale(twins.model(own_tokens(step)) * overflow).backward()
            scaler.step(twins.optimizer)
            scaler.update()
            twins.optimizer.zero_grad()
            if step != 1:
                twins.plain_backward(step)
                twins.plain_optimizer.step()
                twins.plain_optimizer.zero_grad()
        twins.check_weights()
        assert scaler.get_scale() == 128


@on_ranks(2, devices=CUDA)
def test_a_profile_is_timed_by_the_devices_events():
    twins = TransformerTwins(our_adamw, **BF16, **OFFLOAD).train(2)
    with hp.profile(twins.model) as report:
        twins.train(1)
    assert report.seconds > 0 and "waited" in str(report)


@on_ranks(2, devices=CUDA)
def test_a_memory_budget_offloads_some_units():
    def wrap(model):
        return hp.auto_shard(model, mesh_of("cuda"), memory="28MB", batch=tokens(0, 0).cuda())

    twins = TransformerTwins(overlapped_adamw, wrap=wrap, depth=6)
    assert {param.device.type for param in twins.model.parameters()} == {"cpu", "cuda"}
    twins.train(clip=hp.clip_grad_norm_)


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, devices=CUDA)
def test_a_save_does_not_see_the_step_that_follows_it(tmp_path, blocking):
    for name, make, options in ("resident", adamw, {}), ("offloaded", overlapped_adamw, OFFLOAD):
        twins, folder = TransformerTwins(make, depth=1, **options).train(2), tmp_path / name
        extra = {"random": torch.cuda.get_rng_state(), "ones": torch.ones(3, device="cuda")}
        saving = hp.save_checkpoint(
            folder, twins.model, twins.optimizer, extra=extra, blocking=blocking
        )
        twins.model(own_tokens(0)).backward()
        twins.optimizer.step()
        if not blocking:
            saving.result()
        twins.model = on_gpus(Transformer(1, seed=1), **options)
        twins.optimizer = make(twins.model)
        assert hp.load_checkpoint(folder, twins.model, twins.optimizer)["ones"].tolist() == [1] * 3
        twins.check_weights().train(2)


@on_ranks(2, devices=CUDA)
def test_memory_that_was_given_back_may_be_overwritten_at_once():
    twins = TransformerTwins(our_adamw, **BF16).train(2)
    shards_and_moments = 3 * sum(param.nbytes for param in twins.plain.parameters()) // 2
    for _ in range(2):
        before = torch.cuda.memory_allocated()
        with hp.offloaded(twins.model, twins.optimizer):
            assert before - torch.cuda.memory_allocated() >= 0.99 * shards_and_moments
            torch.full((shards_and_moments,), 255, dtype=torch.uint8, device="cuda")
        twins.train(1)


def steady_step(library, **options):
    """What the fifth step calls, and the most that the allocator has reserved in it."""
    torch.ones(1, device="cuda", requires_grad=True).exp().backward()  # frees the last graph
    gc.collect()
    torch.cuda.empty_cache()
    model, batch = Transformer(depth=6), own_tokens(0)
    for unit in *model.blocks, model:
        library.fully_shard(unit, mesh=mesh_of("cuda"), **options)
    optimizer = (our_adamw if library is hp else fused_adamw)(model)
    clip = hp.clip_grad_norm_ if library is hp else nn.utils.clip_grad_norm_
    for _ in range(5):
        torch.cuda.synchronize()  # as a loop does that logs its loss
        torch.cuda.reset_peak_memory_stats()
        with emulated_cuda.counting() as counts:
            model(batch).backward()
            if "offload_policy" not in options:
                clip(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return counts, torch.cuda.max_memory_reserved()


@on_ranks(2, devices=EMULATED_CUDA)
def test_a_steady_step_neither_waits_nor_allocates_and_reserves_no_more_than_fsdp2():
    bf16 = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for options in {}, bf16, bf16 | {"offload_policy": fsdp.CPUOffloadPolicy()}:
        (counts, ours), (_, theirs) = (steady_step(library, **options) for library in (hp, fsdp))
        print(f"{list(options)}: reserved {ours >> 20} MiB, FSDP2 {theirs >> 20} MiB")
        assert counts["kernels"] and not counts["cudaMalloc"] and not counts["device_syncs"]
        assert "offload_policy" in options or not counts["host_syncs"]
        assert ours <= theirs, options
