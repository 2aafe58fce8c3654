"""ms-swift's `sft` with `--fsdp`, against the same run on FSDP2."""

import json

import pytest
import torch
import torch.distributed as dist
from swift import SftArguments
from swift.pipelines.train.sft import SwiftSft
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer, TrainerCallback

from tests.integrations.hub_models import CLOSE
from tests.integrations.switching import (
    forget_accelerate,
    let_accelerate_shard_on_the_cpu,
    sharder_of,
    switch,
    trained_weights,
)
from tests.ranks import on_ranks

# The preset's sharded checkpoints lack the adapter's own files, from which ms-swift resumes LoRA.
WHOLE = {"fsdp_version": 2, "state_dict_type": "FULL_STATE_DICT", "activation_checkpointing": True}
CONFIGS = {"full": "fsdp2", "lora": json.dumps({"fsdp_config": WHOLE})}


def publish(folder, monkeypatch):
    """A tiny Qwen2 whose tokens are bytes, and some chats."""
    for cache in ("MODELSCOPE_CACHE", "HF_DATASETS_CACHE"):
        monkeypatch.setenv(cache, str(folder / "cache"))
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: n for n, token in enumerate(sorted(ByteLevel.alphabet()) + special)}
    sizes = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=len(vocabulary), **sizes, **heads))
    model.save_pretrained(folder / "base")
    if dist.get_rank() == 0:
        tokenizer = Qwen2Tokenizer(vocabulary, [], extra_special_tokens=special)
        tokenizer.save_pretrained(folder / "base")
        chats = ({"query": f"{n} squared?", "response": f"{n * n}"} for n in range(32))
        (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    dist.barrier()
    let_accelerate_shard_on_the_cpu()


def sft(folder, name, tuner, callbacks=(), resume=None):
    forget_accelerate()
    arguments = SftArguments(
        **{"model": str(folder / "base"), "model_type": "qwen2", "template": "qwen"},
        **{"dataset": [str(folder / "chats.jsonl")], "check_model": False, "report_to": []},
        **{"fsdp": CONFIGS[tuner], "use_cpu": True, "torch_dtype": "float32", "bf16": False},
        **{"fp16": False, "tuner_type": tuner, "lora_dropout": 0.0, "lora_rank": 3},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4},
        **{"learning_rate": 1e-2, "adam_epsilon": 1e-4, "max_grad_norm": 0.1},
        **{"logging_steps": 1, "save_steps": 2, "dataloader_num_workers": 0},
        **{"output_dir": str(folder / name), "add_version": False, "disable_tqdm": True},
        resume_from_checkpoint=resume and str(folder / resume / "checkpoint-2"),
    )
    trainers = []

    class Job(SwiftSft):
        def train(self, trainer):
            trainers.append(trainer)
            for callback in callbacks:
                trainer.add_callback(callback)
            return super().train(trainer)

    Job(arguments).main()
    (trainer,) = trainers
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return (losses, trained_weights(trainer.model)), sharder_of(trainer.model)


@pytest.mark.parametrize("tuner", ["full", "lora"])
@on_ranks(2, timeout=300)
def test_it_trains_and_resumes_from_either_sides_checkpoint(tuner, tmp_path, monkeypatch):
    publish(tmp_path, monkeypatch)
    want, theirs = sft(tmp_path, "theirs", tuner)
    switch()
    for name, resume in (("ours", None), ("from theirs", "theirs"), ("from ours", "ours")):
        got, ours = sft(tmp_path, name, tuner, resume=resume)
        assert (theirs, ours, len(got[0])) == ("FSDP2", "ours", 4)
        torch.testing.assert_close(got, want, **CLOSE)


class NanInSecondStep(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        def spoil(module, inputs, output):
            return output * torch.nan if state.global_step == 1 else output

        model.model.norm.register_forward_hook(spoil)


@on_ranks(2, timeout=300)
def test_its_guard_keeps_nan_out_of_the_weights(tmp_path, monkeypatch):
    publish(tmp_path, monkeypatch)
    (_, want), _ = sft(tmp_path, "theirs", "full", [NanInSecondStep])
    switch()
    (_, got), ours = sft(tmp_path, "ours", "full", [NanInSecondStep])
    assert ours == "ours" and all(weight.isfinite().all() for weight in got.values())
    torch.testing.assert_close(got, want, **CLOSE)
