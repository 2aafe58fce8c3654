"""The examples for LoRA, Trainer and the kinds of parallelism, on small random models."""

import contextlib
import io
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from examples import experts_muon, hsdp_tp, pipeline
from tests.integrations.hub_models import MODELS, check_same_files, transformers
from tests.ranks import on_ranks

lora = pytest.importorskip("examples.lora")
trainer = pytest.importorskip("examples.trainer")


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.ByT5Tokenizer()  # the one that needs no vocabulary file
    kind, settings = MODELS["gpt2"]
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_positions": 64}
    kind(kind.config_class(**settings | sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def run(example, monkeypatch, *arguments):
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", [example.__file__, *arguments])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example.main()
    return output.getvalue()


def losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+ .* ?loss (\S+)$", output, re.MULTILINE)]


@on_ranks(2)
def test_lora_learns_resumes_and_exports_a_merged_model(model_folder, tmp_path, monkeypatch):
    def train(folder, steps):
        arguments = (f"--model={model_folder}", f"--output={tmp_path / folder}", f"--steps={steps}")
        return run(lora, monkeypatch, *arguments)

    output, first, second = train("unbroken", 10), train("broken", 6), train("broken", 10)
    for export in "adapter", "merged":
        check_same_files(tmp_path / "broken" / export, tmp_path / "unbroken" / export)
    if dist.get_rank() == 0:
        assert losses(first) + losses(second) == losses(output)
        assert sum(losses(output)[-3:]) < sum(losses(output)[:3])
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "broken/merged")
        adapted = lora.peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "broken/adapter")
        assert all(param.any() for name, param in adapted.named_parameters() if "lora_B" in name)
        torch.testing.assert_close(adapted.merge_and_unload().state_dict(), model.state_dict())
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "broken/merged")
        prompt = tokenizer("A class can implement", return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False)
        assert output.endswith(tokenizer.decode(tokens[0]) + "\n")


@on_ranks(2)
def test_trainer_resumes_to_where_an_unbroken_run_ends(model_folder, tmp_path, monkeypatch):
    def train(folder, steps):
        arguments = (f"--model={model_folder}", f"--output={tmp_path / folder}", f"--steps={steps}")
        return losses(run(trainer, monkeypatch, *arguments))

    unbroken, first, steps = train("unbroken", 4), train("broken", 2), []
    register_optimizer_step_post_hook(lambda *_: steps.append(None))
    second = train("broken", 4)
    assert len(steps) == 2
    check_same_files(tmp_path / "broken/final", tmp_path / "unbroken/final")
    if dist.get_rank() == 0:
        assert second == unbroken < first


def plain_losses(model, optimizers, loss_at, steps):
    found = []
    for step in range(1, steps + 1):
        (loss := loss_at(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        found.append(loss.item())
    return found


@on_ranks(8)
def test_hsdp_with_tp_has_the_losses_of_one_process(monkeypatch):
    output = run(hsdp_tp, monkeypatch, "--replicas=2", "--tp=2", "--steps=3")
    if dist.get_rank() == 0:
        model = hsdp_tp.build_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        expected = plain_losses(
            model, [optimizer], lambda step: hsdp_tp.loss_on(model, hsdp_tp.global_batch(step)), 3
        )
        assert losses(output) == pytest.approx(expected, abs=1e-4)


@on_ranks(4)
def test_the_pipeline_resumes_on_other_stages_with_the_losses_of_one_process(tmp_path, monkeypatch):
    arguments = "--steps=2", f"--save={tmp_path}"
    output = "".join(run(pipeline, monkeypatch, f"--stages={n}", *arguments) for n in (2, 4, 1))
    if dist.get_rank() == 0:
        model = pipeline.build_stage(0, 1)

        def loss_at(step):
            rows = pipeline.global_batch(step)
            return pipeline.next_token_loss(model(rows[:, :-1]), rows[:, 1:])

        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        expected = plain_losses(model, [optimizer], loss_at, 6)
        assert losses(output) == pytest.approx(expected, abs=1e-4)


@on_ranks(4)
def test_experts_with_muon_resume_on_another_degree_as_one_process(tmp_path, monkeypatch):
    arguments = "--steps=2", f"--save={tmp_path}"
    output = "".join(run(experts_muon, monkeypatch, f"--ep={n}", *arguments) for n in (2, 4))
    if dist.get_rank() == 0:
        model = experts_muon.build_model()
        expected = plain_losses(
            model,
            experts_muon.build_optimizers(model, torch.optim),
            lambda step: experts_muon.loss_on(model, experts_muon.global_batch(step)),
            4,
        )
        assert losses(output) == pytest.approx(expected, abs=1e-3)
