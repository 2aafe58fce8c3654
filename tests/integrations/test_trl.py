"""TRL's trainers, whole and with LoRA, against the same runs under DDP."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import hyper_parallel as hp
from tests.integrations.hub_models import CLOSE, VOCABULARY, build, transformers
from tests.integrations.switching import forget_accelerate, sharder_of, trained_weights
from tests.ranks import on_ranks
from tests.support.sampling import IS_QUICK

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
hub_constants = pytest.importorskip("huggingface_hub.constants")
peft = pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")
TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
}

STEPS = 2
WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def preferences(count):
    """Lengths differ by row, so the ranks' batches have different shapes."""
    generator = torch.Generator().manual_seed(0)

    def text(length):
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator)
        return "".join(f" {WORDS[index]}" for index in ids)

    rows = [
        {"prompt": text(2 + row % 3), "chosen": text(2 + row % 4), "rejected": text(1 + row % 5)}
        for row in range(count)
    ]
    return datasets.Dataset.from_list(rows)


def even_words(completions, **_):
    return [float(sum(word[-1] in "02468" for word in text.split())) for text in completions]


def trainer_for(kind, folder, is_lora, **more):
    """With LoRA the reference is the same model with its adapter off, and else a second one."""
    forget_accelerate()
    settings = {
        **{"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        # Unlike Adam or clipping, plain SGD shows gradients that are wrong only by a factor.
        **{"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0},
        **{"max_steps": STEPS, "logging_steps": 1, "save_strategy": "no"},
    }
    data, arguments = preferences(8 * STEPS), {}
    if kind != "dpo":
        data = data.remove_columns("rejected").rename_column("chosen", "completion")
    if kind == "grpo":
        data, arguments = data.remove_columns("completion"), {"reward_funcs": even_words}
        settings |= {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
    if is_lora:
        arguments["peft_config"] = peft.LoraConfig(
            r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False
        )
    trainer, config = TRAINERS[kind]
    args = config(str(folder / "run"), **settings | more)
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "model")
    torch.manual_seed(1)
    return trainer(model, args=args, train_dataset=data, processing_class=tokenizer(), **arguments)


def history(trainer):
    log = trainer.state.log_history
    keys = ("loss", "rewards/chosen", "rewards/rejected", "reward", "kl")
    return {key: [float(entry[key]) for entry in log if key in entry] for key in keys}


def under_ddp(kind, folder, is_lora, monkeypatch, **more):
    monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_TELEMETRY", True)  # or TRL pings the hub
    build("llama").save_pretrained(folder / "model")
    torch.distributed.barrier()
    plain = trainer_for(kind, folder, is_lora, **more)
    initial = trained_weights(plain.model)
    plain.train()
    assert isinstance(plain.model_wrapped, DistributedDataParallel)
    want = trained_weights(plain.model)
    assert len(history(plain)["loss"]) == STEPS
    assert min((want[name] - initial[name]).abs().max() for name in want) > 10 * CLOSE["atol"]
    return history(plain), want


def check(trainer, want):
    trainer.train()
    assert sharder_of(trainer.model) == "ours"
    torch.testing.assert_close((history(trainer), trained_weights(trainer.model)), want, **CLOSE)


CASES = [(kind, is_lora) for kind in TRAINERS for is_lora in (False, True)]


@pytest.mark.parametrize(
    ("kind", "is_lora"), [("sft", True), ("grpo", False)] if IS_QUICK else CASES
)
@on_ranks(2)
def test_an_fsdp2_configuration_trains_as_under_ddp(kind, is_lora, tmp_path, monkeypatch):
    want = under_ddp(kind, tmp_path, is_lora, monkeypatch)
    hp.replace_fsdp2()
    trainer = trainer_for(kind, tmp_path, is_lora, fsdp=True)
    check(trainer, want)
    if kind != "sft" and not is_lora:
        assert sharder_of(trainer.ref_model) == "ours"


@pytest.mark.parametrize("checkpointing", [True] if IS_QUICK else [False, True])
@on_ranks(2)
def test_a_model_can_be_sharded_after_the_trainer_has_added_lora(
    checkpointing, tmp_path, monkeypatch
):
    want = under_ddp("dpo", tmp_path, True, monkeypatch, gradient_checkpointing=checkpointing)
    sharded = trainer_for("dpo", tmp_path, True, gradient_checkpointing=checkpointing)
    hp.auto_shard(sharded.model)
    check(sharded, want)
    assert sharded.model_wrapped is sharded.model
    assert sharded.ref_model is None and list(sharded.model.peft_config) == ["default"]
    assert sharded.model.is_gradient_checkpointing == checkpointing
