import ast
import copy
import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.cli.main import main
from hyper_parallel.sizes import parse_size

transformers = pytest.importorskip("transformers", minversion="5")


LLAMA_405B = Path(__file__).parents[1] / "fixtures" / "llama_405b" / "config.json"
TINY = {"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 2048}
TINY |= {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    return tmp_path / "config.json"


def stack(layers=8):
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(layers)))


@pytest.mark.parametrize(
    ("typed", "rate", "expected"),
    [
        *((text, False, 80 * 10**9) for text in ("80G", "80gb", " 80 GB ", "80\xa0Gb", "0.08TB")),
        *((text, False, 80 * 2**30) for text in ("80 GiB", "80gi", "81920MiB", str(80 * 2**30))),
        ("1,5 GB", False, 15 * 10**8),
        (80e9, False, 80 * 10**9),
        *((text, True, 25 * 10**9) for text in ("25GB/s", "200Gb/s", "200 gbps", "200Gbit/s")),
    ],
)
def test_sizes_as_typed(typed, rate, expected):
    assert parse_size("size", typed, rate=rate) == expected


@pytest.mark.parametrize(
    ("typed", "rate"),
    [
        *((each, False) for each in ("80", 80, "", "GB", "-1GB", "0GB", "1,024MB", "8Gbit", None)),
        *((each, False) for each in ("80GB/s", "9" * 400 + "GB", float("nan"), True)),
        *((each, True) for each in ("25gb/s", "400G")),
    ],
)
def test_doubtful_sizes_are_refused(typed, rate):
    with pytest.raises(ValueError, match=r"size is .* Write it like"):
        parse_size("size", typed, rate=rate)


def test_405b_on_16384_devices():
    plan = hp.plan(LLAMA_405B, devices=16384, memory="80GB")
    assert plan.parameters == 405_853_388_800 and len(plan.choices) == 15 * 3
    assert plan.best.fits and plan.best.replicate * plan.best.shard == 16384
    assert plan.best.shards == pytest.approx(4 * plan.parameters / plan.best.shard, rel=0.01)
    assert plan.best.optimizer == pytest.approx(2 * plan.best.shards, rel=0.01)
    assert not dist.is_initialized()


def test_traffic_is_the_rings():
    count = 8 * 4096**2
    choices = hp.plan(stack(), devices=16, memory="80GB").choices
    sent = {choice.shard: choice.sent_bytes / count for choice in choices}
    # Two gathers in bf16, but one of the last unit. The reduce-scatter is in bf16 inside a node,
    # and else in fp32. Then the shard's all-reduce.
    each = {k: 2 * (2 - 1 / 8) + (2 if k <= 8 else 4) for k in sent}
    expected = {k: each[k] * (k - 1) / k + 8 / k * (1 - k / 16) for k in sent}
    assert sent == pytest.approx(expected, 1e-4)


def test_the_links_decide_the_mesh():
    def best(**links):
        choice = hp.plan(stack(), devices=16, memory="80GB", **links).best
        return choice.replicate, choice.shard, choice.offload

    assert best() == (2, 8, "none")
    assert best(devices_per_node=4) == (4, 4, "none")
    assert best(node_link="1GB/s")[1] in (1, 16)


def test_less_memory_means_more_offload():
    choices = hp.plan(stack(), devices=1, memory="80GB").choices
    for choice in choices:
        assert hp.plan(stack(), devices=1, memory=choice.device_bytes, reserve=0).best == choice
    tight = hp.plan(stack(), devices=1, memory=choices[2].device_bytes)
    assert tight.best is None and tight.code is None and "Nothing fits" in str(tight)


def test_what_would_fit_does():
    question = {"devices": 2, "memory": "700MB", "host_memory": "100MB"}
    advice = "\n".join(hp.plan(stack(), **question).advice)
    for name, pattern, kind in [
        ("memory", r"Devices with (.*) of memory", str),
        ("host_memory", r"(.*) of host memory", str),
        ("devices", r"(\d+) devices would", int),
    ]:
        assert hp.plan(stack(), **question | {name: kind(re.search(pattern, advice)[1])}).best
    assert "More devices would not" in str(hp.plan(stack(), devices=2, memory="10MB"))


def test_the_model_and_the_generator_are_left_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).eval()
    batch, before, params = torch.ones(4, 8), copy.deepcopy(model), list(model.parameters())
    generator = torch.get_rng_state()
    with torch.no_grad():
        plan = hp.plan(model, devices=2, memory="1GB", batch=batch)
    assert plan.counts_activations and torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(a is b and a.grad is None for a, b in zip(params, model.parameters(), strict=True))
    assert not any(m.training or m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_attention_is_fused_while_planning_only(config):
    def activations(tokens, **options):
        plan = hp.plan(config, devices=1, memory="1GB", batch=(1, tokens), **options)
        return plan.choices[0].activations

    plain = activations(2048)
    assert plain == pytest.approx(2 * activations(1024), rel=0.05)
    assert activations(2048, gradient_checkpointing=True) < 0.75 * plain
    query = torch.empty(1, 1, 4, 4, device="meta", requires_grad=True)
    output = nn.functional.scaled_dot_product_attention(query, query, query)
    assert "Fused" not in output.grad_fn.name()


class Branching(nn.Linear):
    def forward(self, values, mask=None):
        output = super().forward(values)
        return output.repeat(1000) if (output if mask is None else mask * 2).all() else output


def test_branches_follow_the_inputs_and_refuse_computed_values():
    def activations(**batch):
        batch["values"] = torch.ones(4)
        plan = hp.plan(Branching(4, 4), devices=1, memory="1GB", batch=batch)
        return plan.choices[0].activations

    assert activations(mask=torch.ones(4)) >= 8000 > activations(mask=torch.zeros(4))
    with pytest.raises(ValueError, match="leave the batch out"):
        activations()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"devices": 0}, "devices must be"),
        ({"devices": 2.0}, "devices must be"),
        ({"reserve": 10}, "reserve is a share"),
        ({"backend": "mpi"}, "backend must be"),
        ({"batch": (1, 128)}, "example inputs"),
        ({"gradient_checkpointing": True}, "no gradient checkpointing"),
        ({"model": nn.ReLU()}, "no parameters"),
        ({"model": nn.LazyLinear(2)}, "no shape yet"),
    ],
)
def test_bad_questions(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        hp.plan(**{"model": stack(1), "devices": 2, "memory": "1GB"} | change)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(config, encoding):
    expected = hp.plan(config, devices=2, memory="1GB")
    config.write_text(json.dumps(TINY, indent=1), encoding=encoding, newline="\r\n")
    assert hp.plan(config, devices=2, memory="1GB") == expected


LLAMA = '{"model_type": "llama", "num_hidden_layers": 1, %s}'


def test_the_plan_says_how_it_differs_from_the_config(config):
    config.write_text(LLAMA % '"architectures": ["Mine"], "quantization_config": {"bits": 4}')
    title = hp.plan(config, devices=1, memory="80GB").model
    assert title.endswith("(LlamaForCausalLM in place of ['Mine'], without its quantization)")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "Cannot read"),
        ("[]", "JSON object"),
        ("{}", "model_type"),
        ('{"model_type": "gpt2", "n_layer": 1, "n_layer": 2}', "twice"),
        ('{"model_type": "gpt2", "n_embd": 33, "n_head": 2}', "cannot build"),
        (LLAMA % '"rope_theta": null', '"rope_theta": null'),
        (LLAMA % '"rope_parameters": {"rope_theta": "1e4"}', 'rope_parameters.rope_theta": "1e4"'),
        (LLAMA % '"hidden_act": "sliu", "mlp_bias": false', '"hidden_act": "sliu"'),
        (LLAMA % '"num_attention_heads": 0, "rope_theta": []', '"rope_theta": \\[\\]'),
        ('{"model_type": "gpt2", "attn_implementation": "some/kernel"}', "remote code"),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}', "never run"),
    ],
)
def test_bad_configs(config, text, complaint):
    config.write_text(text)
    (config.parent / "mine.py").write_text("raise SystemExit('this ran')")
    with pytest.raises(ValueError, match=complaint):
        hp.plan(config.parent, devices=2, memory="1GB")


def test_a_hub_name_fetches_the_config_alone(config, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a: asked.append(a) or config)
    plan = hp.plan("someone/tiny", devices=2, memory="1GB")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_dict(dict(TINY)))
    assert asked == [("someone/tiny", "config.json")] and plan.parameters == model.num_parameters()
    texts = [
        node.value for node in ast.walk(ast.parse(plan.code)) if isinstance(node, ast.Constant)
    ]
    assert texts.count("someone/tiny") == 2


def test_command_line(config, capsys):
    command = ["plan", str(config), "--devices", "1,024"]
    assert main([*command, "--memory", "80", "GiB", "--sequence-length", "8", "--json"]) == 0
    expected = hp.plan(config, devices=1024, memory="80GiB", batch=(1, 8))
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(expected.to_dict()))
    assert main([*command, "--memory", "1kB"]) == 3
    assert re.search(r"NOT counted.*Nothing fits", capsys.readouterr().out, re.DOTALL)
    assert main([*command, "--memory", "80"]) == 1
    assert "has no unit" in capsys.readouterr().err


def test_summary_needs_a_sharded_model():
    with pytest.raises(ValueError, match="no sharded module"):
        hp.summary(stack(1))
