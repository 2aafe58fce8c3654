"""TRL's DPOTrainer with LoRA on a sharded model, against the same run under DDP."""

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import hyper_parallel as hp
from tests.integrations.hub_models import CLOSE, VOCABULARY, build, transformers
from tests.ranks import on_ranks
from tests.support.oracle import whole

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
hub_constants = pytest.importorskip("huggingface_hub.constants")
peft = pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")
DPOConfig, DPOTrainer = trl.DPOConfig, trl.DPOTrainer

STEPS = 4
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


def trainer_for(folder, checkpointing):
    """There is no `ref_model`, so the reference is the same model with its adapter off."""
    settings = {
        **{"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        # Unlike Adam or clipping, plain SGD shows gradients that are wrong only by a factor.
        **{"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0},
        **{"max_steps": STEPS, "logging_steps": 1, "save_strategy": "no"},
        **{"gradient_checkpointing": checkpointing},
    }
    lora = peft.LoraConfig(
        r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False
    )
    return DPOTrainer(
        build("llama"),
        args=DPOConfig(str(folder), **settings),
        train_dataset=preferences(8 * STEPS),
        processing_class=tokenizer(),
        peft_config=lora,
    )


def history(trainer):
    log = trainer.state.log_history
    keys = ("loss", "rewards/chosen", "rewards/rejected")
    return {key: [float(entry[key]) for entry in log if key in entry] for key in keys}


def adapter(model):
    params = model.named_parameters()
    return {name: whole(param).detach().clone() for name, param in params if "lora_" in name}


@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks(2)
def test_dpo_with_lora_trains_as_under_ddp(checkpointing, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_TELEMETRY", True)  # or TRL pings the hub
    plain = trainer_for(tmp_path / "plain", checkpointing)
    initial = adapter(plain.model)
    plain.train()
    assert isinstance(plain.model_wrapped, DistributedDataParallel)
    want = adapter(plain.model)
    assert len(history(plain)["loss"]) == STEPS
    assert min((want[name] - initial[name]).abs().max() for name in want) > 100 * CLOSE["atol"]

    sharded = trainer_for(tmp_path / "sharded", checkpointing)
    hp.auto_shard(sharded.model)  # only now, because the trainer is what adds the adapter
    sharded.train()
    assert sharded.model_wrapped is sharded.model
    assert all(isinstance(p, DTensor) for p in sharded.model.parameters() if p.requires_grad)
    assert sharded.ref_model is None and list(sharded.model.peft_config) == ["default"]
    assert sharded.model.is_gradient_checkpointing == checkpointing
    torch.testing.assert_close(history(sharded), history(plain), **CLOSE)
    torch.testing.assert_close(adapter(sharded.model), want, **CLOSE)
