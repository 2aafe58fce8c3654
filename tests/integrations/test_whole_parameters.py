"""`whole_parameters`, against the plain model and peft's own merge."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel as hp
from tests.integrations.hub_models import build, inputs
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, mlp, shard, squares

peft = pytest.importorskip("peft")


def check(model, plain, device="cpu", tolerance=0.0, **options):
    got = list(hp.whole_parameters(model, **options))
    assert all(type(t) is torch.Tensor and t.is_contiguous() for _, t in got)
    assert {(t.device.type, t.requires_grad) for _, t in got} == {(device, False)}
    dtype = options.get("dtype")
    want = {n: p.to(dtype) if p.is_floating_point() else p for n, p in plain.named_parameters()}
    assert [name for name, _ in got] == list(want)
    on_host = {name: tensor.cpu() for name, tensor in got}
    torch.testing.assert_close(on_host, want, atol=tolerance, rtol=tolerance)
    return got


class Varied(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1][0].weight = self.blocks[0][0].weight
        self.large = nn.Parameter(torch.randn(701, 300), requires_grad=False)
        self.counts = nn.Parameter(torch.arange(5), requires_grad=False)
        self.cube = nn.Parameter(torch.randn(2, 3, 5), requires_grad=False)
        self.scalar = nn.Parameter(torch.tensor(2.0), requires_grad=False)
        self.ignored = nn.Parameter(torch.randn(3), requires_grad=False)


@on_ranks(3, devices=ALL_DEVICES)
def test_any_layout_gives_the_plain_models_parameters(device):
    bf16 = hp.MixedPrecisionPolicy(torch.bfloat16)
    for options in ({}, {"offload_policy": hp.CPUOffloadPolicy(), "mp_policy": bf16}):
        twins = Twins(Varied)
        options["shard_placement_fn"] = lambda param: Shard(2) if param.ndim == 3 else None
        twins.sharded(mesh_of(device), ignored_params={twins.model.ignored}, **options)
        for _, tensor in check(twins.model, twins.plain, device):
            tensor.zero_()  # they are the caller's own
        twins.model.unshard()
        check(twins.model, twins.plain, device, dtype=torch.float16)
        twins.model.reshard()
        with hp.offloaded(twins.model):
            check(twins.model, twins.plain, device)


@on_ranks(2, devices=ALL_DEVICES)
def test_it_follows_training_and_what_is_kept_stays(device):
    twins = Twins().sharded(mesh_of(device))
    kept, before = check(twins.model, twins.plain, device), copy.deepcopy(twins.plain)
    for _ in range(2):
        twins.train(steps=1)
        check(twins.model, twins.plain, device, 1e-5)
        next(hp.whole_parameters(twins.model))  # all ranks may stop early
    check(twins.model.blocks[1][0], twins.plain.blocks[1][0], device, 1e-5)
    torch.testing.assert_close({n: t.cpu() for n, t in kept}, dict(before.named_parameters()))
    with pytest.raises(ValueError, match="dtype must be a floating"):
        next(hp.whole_parameters(twins.model, dtype="bfloat16"))


@on_ranks(2, devices=ACCELERATORS)
def test_one_bucket_is_on_the_device_at_a_time(device):
    model = shard(Net(lambda: mlp(20_000), depth=8), mesh_of(device))
    unit = sum(param.numel() * 4 for param in model.blocks[0].parameters())
    memory = torch.get_device_module(device)
    next(hp.whole_parameters(model))
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    assert sum(1 for _ in hp.whole_parameters(model)) == 36
    assert unit / 2 < memory.max_memory_allocated() - before < 2 * unit


@on_ranks(4)
def test_hsdp_tensor_parallelism_and_wrappers():
    twins = Twins().sharded(mesh_of("cpu", (2, 2)))
    check(twins.model, twins.plain)
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    twins = Twins(lambda: Net(lambda: mlp(10)))
    for block in twins.model.blocks:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    twins.model.blocks[0] = checkpoint_wrapper(twins.model.blocks[0])
    check(twins.model, twins.plain)
    check(torch.compile(twins.sharded(mesh["dp"]).model), twins.plain, dtype=torch.bfloat16)


@on_ranks(2, isolated=True)
def test_a_rank_that_leaves_the_loop_alone_is_an_error():
    model = Twins().sharded(mesh_of("cpu")).model
    with pytest.raises(RuntimeError, match="whole_parameters"):
        for _ in hp.whole_parameters(model):
            if dist.get_rank() == 1:
                break
        squares(model, 0, 0)


def lora(**settings):
    return peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)


ADAPTERS = [
    ("llama", lora(target_modules="all-linear", use_rslora=True, modules_to_save=["lm_head"])),
    ("llama", lora(target_modules=["q_proj", "embed_tokens"], use_dora=True)),
    ("llama", lora(target_modules=["q_proj"], trainable_token_indices=[3, 5])),
    ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True)),
    ("mixtral", lora(target_modules=[], target_parameters=["gate_up_proj", "experts.down_proj"])),
    ("llama", peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
]


@on_ranks(2, devices=ALL_DEVICES)
def test_merged_adapters_are_pefts_own_and_the_model_is_untouched(device):
    for name, config in ADAPTERS if device == "cpu" else ADAPTERS[:1]:
        plain = peft.get_peft_model(build(name), copy.deepcopy(config))
        for param in plain.parameters():
            param.data += 0.1 * torch.randn_like(param) * param.requires_grad
        offload = hp.CPUOffloadPolicy()
        model = hp.auto_shard(copy.deepcopy(plain), mesh_of(device), offload_policy=offload)
        merged = copy.deepcopy(plain).merge_and_unload()
        check(model, merged, device, 1e-6, merge_adapters=True)
        if config is ADAPTERS[0][1]:  # the cast comes after any kind of merge
            check(model, merged, device, 1e-2, merge_adapters=True, dtype=torch.bfloat16)
        with model.disable_adapter():
            check(model, build(name), device, merge_adapters=True)
        check(model, plain, device)
        if device == "cpu":
            batch = inputs(name, 0, 0)
            torch.testing.assert_close(model(**batch).logits, plain(**batch).logits)


@on_ranks(2)
def test_an_adapter_on_one_end_of_a_tie_and_one_that_cannot_be_merged():
    model = hp.auto_shard(peft.get_peft_model(build("gpt2"), lora(target_modules=["wte"])))
    untied = build("gpt2")
    untied.lm_head.weight = nn.Parameter(untied.lm_head.weight.clone())
    untied.load_state_dict(dict(hp.whole_parameters(model, merge_adapters=True)))
    batch = inputs("gpt2", 0, 0)
    torch.testing.assert_close(untied(**batch).logits, model(**batch).logits)

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    plain = peft.get_peft_model(build("llama"), config)
    model = hp.auto_shard(copy.deepcopy(plain))
    with pytest.raises(ValueError, match=r"PROMPT_TUNING.*Leave merge_adapters off"):
        next(hp.whole_parameters(model, merge_adapters=True))
    check(model, plain)
