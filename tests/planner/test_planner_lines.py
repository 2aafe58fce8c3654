"""The lines that the planner prints must run and train; and `summary` describes what they made."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.planner import source
from hyper_parallel.planner.code import lines_to_paste
from tests.ranks import on_ranks

transformers = pytest.importorskip("transformers", minversion="5")


AWKWARD_NAME = "it's a \"model\"')\nraise SystemExit # {0} \\"


def tiny_llama(tied):
    sizes = {"hidden_size": 32, "intermediate_size": 45, "num_hidden_layers": 2, "vocab_size": 67}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def three_losses(model, optimizer, device):
    tokens, losses = torch.arange(12, device=device).view(2, 6), []
    for _ in range(3):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("weights", [True, False])
@on_ranks(2, devices=("cpu", "sim"))
def test_lines_for_a_folder_train(device, tmp_path, weights):
    if device == "cpu":  # the ranks' server may have loaded the simulated device
        torch.accelerator.current_accelerator = lambda check_available=False: None
    plain, folder = tiny_llama(tied=True), tmp_path / AWKWARD_NAME
    if dist.get_rank() == 0:
        (plain if weights else plain.config).save_pretrained(folder)
    dist.barrier()
    expected = three_losses(plain, torch.optim.AdamW(plain.parameters()), "cpu")
    policy = hp.MixedPrecisionPolicy()
    plan = hp.plan(folder, devices=2, memory="1GB", mp_policy=policy, gradient_checkpointing=True)
    model, origin = source.build(folder)
    switch = source.checkpointing_switch(model)
    others = [lines_to_paste(choice, origin, policy, switch) for choice in plan.choices[3:]]
    for code in (plan.code, *others):
        exec(code, made := {})
        model = made["model"]
        assert model.lm_head.weight is model.model.embed_tokens.weight
        inv_freq = model.model.rotary_emb.inv_freq
        torch.testing.assert_close(inv_freq.cpu(), plain.model.rotary_emb.inv_freq)
        losses = three_losses(model, made["optimizer"], device)
        # Without weights it starts from other random ones, of the same distribution.
        assert losses == pytest.approx(expected, abs=1e-4 if weights else 0.2)
        assert losses[2] < losses[0]


@on_ranks(2, devices=("sim",))
def test_lines_for_a_module_train():
    model = tiny_llama(tied=False)
    roomy = hp.plan(model, devices=2, memory="1GB", reserve=0)
    least = min(choice.device_bytes for choice in roomy.choices)
    plan = hp.plan(model, devices=2, memory=f"{least}B", reserve=0)
    exec(plan.code, made := {"model": model})
    losses = three_losses(model, made["optimizer"], "sim")
    assert losses[2] < losses[0]
    assert plan.best.offload == "all" and model.lm_head.weight.to_local().is_cpu


@on_ranks(2, devices=("sim",))
def test_lines_for_lora_train_only_the_adapters(tmp_path):
    if dist.get_rank() == 0:
        tiny_llama(tied=False).save_pretrained(tmp_path)
    dist.barrier()
    options = {"devices": 2, "memory": "1GB", "batch": (2, 6), "gradient_checkpointing": True}
    plan = hp.plan(tmp_path, lora_rank=2, **options)
    exec(plan.code, made := {})
    losses = three_losses(model := made["model"], made["optimizer"], "sim")
    assert losses[2] < losses[0]
    local = {param: param.to_local().nbytes for param in model.parameters()}
    trained = sum(nbytes for param, nbytes in local.items() if param.requires_grad)
    assert plan.parameters == sum(param.numel() for param in local)
    if dist.get_rank() == 0:  # whose shards the plan gives
        assert plan.best.optimizer == 2 * trained < sum(local.values())
        assert plan.best.shards == pytest.approx(sum(local.values()), rel=0.02)


@on_ranks(2, devices=("sim",))
def test_the_advice_to_offload_activations_can_be_followed():
    def plan_for(memory, **options):
        return hp.plan(model, devices=2, memory=memory, reserve=0, batch=x, **options)

    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(24)))
    x = torch.ones(4096, 32)
    memory = min(choice.device_bytes for choice in plan_for("1GB").choices) // 2
    assert any("offload_activations=True" in line for line in plan_for(f"{memory}B").advice)
    plan = plan_for(f"{memory}B", offload_activations=True)
    assert plan.best.host_bytes > memory
    exec(plan.code, made := {"model": model})
    model(x.to("sim")).sum().backward()
    made["optimizer"].step()
    assert torch.sim.max_memory_allocated() <= memory


@on_ranks(2)
def test_summary_counts_this_ranks_bytes_and_ties_once():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(4, 3, bias=False), nn.Linear(600, 300))
    model[1].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    hp.auto_shard(model, mp_policy=hp.MixedPrecisionPolicy(torch.float32))
    headings, *rows = (
        [cell.strip() for cell in line.split("  ") if cell.strip()]
        for line in hp.summary(model).split(os.linesep)
    )
    last = dist.get_rank() == 1
    assert headings[5:9] == ["tensors", "parameters", "trainable", "buckets"]
    assert [row[0] for row in rows] == ["(root)", "0", "0", "1", "2", "total"]
    assert rows[1][1:4] == ["1 x 2", "float32", "cpu"]
    assert rows[1][5:11] == ["1", "12", "12", "1", "32 B", "16 B" if last else "0 B"]
    assert rows[4][5:9] == ["2", "180,300", "180,000", "2"]
    assert rows[5][1:7] == ["4", "180,315", "180,015", "4", "352.2 KiB", "20 B" if last else "0 B"]
    with pytest.raises(ValueError, match="sharded already"):
        hp.plan(model, devices=2, memory="1GB")
