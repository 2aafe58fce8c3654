"""Trainer and accelerate with a model that is already sharded, against the plain model."""

import shutil
import sys

import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from tests.integrations.hub_models import (
    CLOSE,
    IMAGE_TOKEN,
    build,
    check_same_files,
    transformers,
)
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, batch, mesh_of, sgd, squares, whole
from tests.support.sampling import IS_QUICK

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
Trainer, TrainingArguments = transformers.Trainer, transformers.TrainingArguments
Seq2SeqTrainer = transformers.Seq2SeqTrainer
# accelerate does not know the simulated device, and a sample has no time for these on CUDA.
DEVICES = ("cpu",) if IS_QUICK else ("cpu", *ALL_DEVICES[2:])


def on_cpu():
    """As `auto_shard` chooses."""
    return not torch.cuda.is_available()


def rows(count, seed):
    """Rows have unequal numbers of labels, so a wrong weighting of micro-batches shows."""
    ids = torch.randint(3, IMAGE_TOKEN, (count, 9), generator=torch.Generator().manual_seed(seed))
    labels = ids.masked_fill(torch.arange(9) < (torch.arange(count) % 5)[:, None], -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def make(kind, seed=0):
    if kind != "lora":
        return build(kind, seed)
    base = build("llama")
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(base, config)


def trainer_for(model, folder, **settings):
    arguments = {
        **{"use_cpu": on_cpu(), "report_to": [], "disable_tqdm": True},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "max_grad_norm": 0.1},
        **{"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2},
        **{"per_device_eval_batch_size": 2, "label_names": ["labels"]},
    }
    arguments = TrainingArguments(folder, **arguments | settings)
    return Trainer(model, arguments, train_dataset=rows(24, 0), eval_dataset=rows(7, 1))


def history(trainer):
    log = trainer.state.log_history
    keys = ("loss", "grad_norm", "eval_loss")
    return {key: [float(entry[key]) for entry in log if key in entry] for key in keys}


def weights(model):
    return {name: whole(param).cpu() for name, param in model.named_parameters()}


@pytest.mark.parametrize("kind", ["gpt2", "lora"])
@on_ranks(2, devices=DEVICES)
def test_trainer_trains_evaluates_saves_and_resumes_as_under_ddp(device, kind, tmp_path):
    plain = trainer_for(make(kind), tmp_path / "plain")
    plain.train()
    assert min(history(plain)["grad_norm"]) > 0.1

    sharded = trainer_for(hp.auto_shard(make(kind)), tmp_path / "sharded")
    sharded.evaluate()
    sharded.train()
    assert sharded.model_wrapped is sharded.model
    torch.testing.assert_close(history(sharded), history(plain), **CLOSE)
    torch.testing.assert_close(weights(sharded.model), weights(plain.model), **CLOSE)
    saves = [tmp_path / run / "checkpoint-2" for run in ("sharded", "plain")]
    check_same_files(*saves)
    assert {path.name for path in saves[0].iterdir()} == {path.name for path in saves[1].iterdir()}
    states = [torch.load(save / "optimizer.pt", map_location="cpu") for save in saves]
    torch.testing.assert_close(states[0]["state"], states[1]["state"], **CLOSE)
    assert states[0]["param_groups"] == states[1]["param_groups"]

    resumed = trainer_for(hp.auto_shard(make(kind, seed=1)), tmp_path / "resumed")
    resumed.train(str(saves[0]))
    torch.testing.assert_close(weights(resumed.model), weights(sharded.model), atol=0, rtol=0)

    if IS_QUICK and kind == "lora":
        return
    if dist.get_rank() == 0:  # as a kill while it was written would have left it
        for name in "optimizer.pt", "trainer_state.json":
            (tmp_path / "sharded" / "checkpoint-4" / name).unlink()
    dist.barrier()
    resumed = trainer_for(hp.auto_shard(make(kind, seed=1)), tmp_path / "sharded")
    with pytest.warns(UserWarning, match="Passing over .*checkpoint-4"):
        resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed.model), weights(sharded.model), atol=0, rtol=0)

    offloaded = hp.auto_shard(
        make(kind, seed=1), mesh_of(device, (2, 1)), offload_policy=hp.CPUOffloadPolicy()
    )
    trainer_for(offloaded, tmp_path / "from_plain").train(str(saves[1]))
    torch.testing.assert_close(weights(offloaded), weights(plain.model), **CLOSE)


@on_ranks(2, devices=DEVICES)
def test_trainer_with_adafactor_trains_saves_and_resumes_as_under_ddp(tmp_path):
    def run(name, model, resume=None):
        settings = {"optim": "adafactor", "max_steps": 2, "save_steps": 1, "eval_strategy": "no"}
        trainer = trainer_for(model, tmp_path / name, gradient_accumulation_steps=1, **settings)
        trainer.train(resume and str(tmp_path / resume / "checkpoint-1"))
        return trainer

    want = weights(run("plain", build("llama")).model)
    got = weights(run("sharded", hp.auto_shard(build("llama"))).model)
    torch.testing.assert_close(got, want, **CLOSE)
    files = [tmp_path / name / "checkpoint-2/optimizer.pt" for name in ("sharded", "plain")]
    torch.testing.assert_close(*(torch.load(file, "cpu")["state"] for file in files), **CLOSE)
    resumed = run("resumed", hp.auto_shard(build("llama", seed=1)), "sharded")
    torch.testing.assert_close(weights(resumed.model), got, atol=0, rtol=0)

    model, optimizer = resumed.model, resumed.optimizer.optimizer
    hp.save_checkpoint(tmp_path / "ours", model, optimizer)
    fresh = type(optimizer)(optimizer.param_groups)
    hp.load_checkpoint(tmp_path / "ours", model, fresh)
    states = (
        hp.consolidate_optimizer_state(model, each, recipient_rank=None)["state"]
        for each in (fresh, optimizer)
    )
    torch.testing.assert_close(*states, atol=0, rtol=0)
    optimizer.state[model.lm_head.weight]["exp_avg_sq_col"] += dist.get_rank()
    with pytest.raises(ValueError, match=r"exp_avg_sq_col.*no mean of the whole"):
        hp.consolidate_optimizer_state(model, optimizer)


@on_ranks(2, devices=DEVICES)
def test_trainer_with_checkpointing_loads_its_best_model(tmp_path):
    """Mixtral's files name the experts otherwise than the model does."""
    settings = {"load_best_model_at_end": True, "greater_is_better": True, "eval_steps": 1}
    settings |= {"metric_for_best_model": "eval_loss", "save_steps": 1, "max_steps": 2}
    settings |= {"gradient_checkpointing": True}
    trainer = trainer_for(hp.auto_shard(build("mixtral")), tmp_path, **settings)
    if not on_cpu():  # the emulator has no histogram of integers
        trainer.model.set_experts_implementation("eager")
    trainer.eval_dataset = trainer.train_dataset
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
    best = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    torch.testing.assert_close(weights(trainer.model), weights(best), atol=0, rtol=0)


@on_ranks(2, devices=DEVICES)
def test_trainer_saves_a_prompt_whose_encoder_needs_every_rank(tmp_path):
    sizes = {"num_virtual_tokens": 3, "encoder_hidden_size": 5}
    for run, prepare in {"plain": lambda model: model, "sharded": hp.auto_shard}.items():
        config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", **sizes)
        model = prepare(peft.get_peft_model(build("llama"), config))
        trainer_for(model, tmp_path / run, max_steps=2).train()
    check_same_files(tmp_path / "sharded/checkpoint-2", tmp_path / "plain/checkpoint-2")


@on_ranks(2, devices=DEVICES)
def test_seq2seq_trainer_predicts_by_generating(tmp_path):
    settings = {"predict_with_generate": True, "generation_max_length": 6, "use_cpu": on_cpu()}
    arguments = transformers.Seq2SeqTrainingArguments(tmp_path, **settings)
    got, want = (
        Seq2SeqTrainer(model, arguments).predict(rows(7, 1))
        for model in (hp.auto_shard(build("t5")), build("t5"))
    )
    assert got.predictions.tolist() == want.predictions.tolist()
    assert got.metrics["test_loss"] == pytest.approx(want.metrics["test_loss"])


class Regression(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1][0].weight = self.blocks[0][0].weight

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


@on_ranks(2, devices=DEVICES)
def test_trainer_with_a_module_of_ones_own_and_a_swapped_optimizer(tmp_path):
    def run(seed, resume=None):
        torch.manual_seed(seed)
        model = hp.auto_shard(Regression())
        optimizer = hp.swap_optimizer(
            torch.optim.AdamW(model.parameters()), hp.SwapOptimizerConfig(min_numel=1)
        )
        arguments = TrainingArguments(
            tmp_path / str(seed), use_cpu=on_cpu(), max_steps=4, save_steps=2, disable_tqdm=True
        )
        data = [{"x": row} for row in torch.arange(7.0 * 32).view(32, 7).sin()]
        Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train(resume)
        return weights(model)

    torch.testing.assert_close(run(0), run(1, str(tmp_path / "0/checkpoint-2")), atol=0, rtol=0)


@on_ranks(2)
def test_trainer_refuses_what_would_be_wrong(tmp_path):
    with pytest.raises(ValueError, match="save_on_each_node"):
        trainer_for(hp.auto_shard(build("gpt2")), tmp_path, save_on_each_node=True)
    with pytest.raises(ValueError, match=r"over 1 data-parallel ranks.*2 ways"):
        trainer_for(hp.auto_shard(build("gpt2"), mesh_of("cpu", (2, 1))["shard"]), tmp_path)
    rootless = build("gpt2")
    for block in rootless.transformer.h:
        hp.fully_shard(block)
    with pytest.raises(ValueError, match=r"transformer\.wte\.weight.*shard the root"):
        trainer_for(rootless, tmp_path)

    trainer = trainer_for(hp.auto_shard(build("gpt2")), tmp_path, max_steps=2)
    trainer.train()
    own = shutil.copytree(tmp_path / "checkpoint-2", tmp_path / f"host{dist.get_rank()}")
    if dist.get_rank() == 1:
        (own / "optimizer.pt").unlink()
    with pytest.raises(ValueError, match="All hosts must share"):
        trainer.train(str(own))
    dist.barrier()
    (tmp_path / "checkpoint-2/scheduler.pt").unlink(missing_ok=True)
    with pytest.raises(FileNotFoundError, match=r"has no scheduler\.pt.*Copy that file"):
        trainer.train(str(tmp_path / "checkpoint-2"))


@on_ranks(2)
def test_an_accelerate_loop_accumulates_clips_saves_and_loads(tmp_path):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)

    def tied():
        net = Net()
        net.blocks[1][0].weight = net.blocks[0][0].weight
        return net

    twins = Twins(tied).sharded(mesh_of("cpu"))
    model, optimizer = accelerator.prepare(twins.model, sgd(twins.model))
    assert model is twins.model
    plain_optimizer = sgd(twins.plain)

    def step(number):
        for micro in (2 * number, 2 * number + 1):
            with accelerator.accumulate(model):
                accelerator.backward(squares(model, micro, twins.rank))
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return norm

    def plain_step(number):
        micros = [(2 * number + micro, rank) for micro in range(2) for rank in range(2)]
        (sum(squares(twins.plain, *each) for each in micros) / 4).backward()
        norm = torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1)
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        return norm

    torch.testing.assert_close(step(0), plain_step(0))
    for safe in (True, False):
        accelerator.save_state(tmp_path / f"state{safe}", safe_serialization=safe)
        step(5)
        accelerator.load_state(tmp_path / f"state{safe}")
        torch.testing.assert_close(step(1), plain_step(1))
        twins.check_weights()

    accelerator.save_model(model, tmp_path / "model")
    accelerator.wait_for_everyone()
    loaded = tied()
    hp.load_pretrained(loaded, tmp_path / "model")
    torch.testing.assert_close(weights(loaded), weights(model), atol=0, rtol=0)


@on_ranks(2)
def test_accelerates_autocast():
    twins = Twins(tolerance=2e-2).sharded(mesh_of("cpu"))
    model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(twins.model)
    x = batch(0, twins.rank, model)
    with torch.autocast("cpu"):
        assert torch.equal(model(x), twins.plain(x).float())
    twins.train(steps=2)


@on_ranks(1)
def test_a_library_that_is_imported_after_sharding_is_adapted(monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.trainer")
    hp.fully_shard(Net())
    from transformers.trainer import Trainer as Late

    assert Late is not Trainer
    assert hasattr(Late.save_model, "__wrapped__")
    assert not hasattr(Trainer.save_model, "__wrapped__")


@on_ranks(2)
def test_training_goes_on_after_a_resume_that_found_no_folder_on_one_rank(tmp_path):
    trainer = trainer_for(hp.auto_shard(build("llama")), tmp_path, max_steps=1)
    trainer.args.output_dir = str(tmp_path / "not yet" if dist.get_rank() else tmp_path)
    with pytest.raises(FileNotFoundError if dist.get_rank() else ValueError):
        trainer.train(resume_from_checkpoint=True)
    trainer.args.output_dir = str(tmp_path)
    assert trainer.train().global_step == 1
