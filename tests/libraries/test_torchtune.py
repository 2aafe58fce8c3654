"""torchtune's own distributed recipes, against the same runs on FSDP2."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torchtune
from omegaconf import OmegaConf
from torchtune import training

from tests.integrations.hub_models import CLOSE, VOCABULARY, build, check_same_files
from tests.integrations.switching import sharder_of, switch, trained_weights
from tests.ranks import on_ranks

SIZES = {
    **{"vocab_size": VOCABULARY, "num_layers": 2, "num_heads": 2, "num_kv_heads": 1},
    **{"embed_dim": 16, "intermediate_dim": 21, "max_seq_len": 16},
}
LLAMA = {"_component_": "torchtune.models.llama2.llama2", **SIZES}
LORA = {
    **{"_component_": "torchtune.models.llama2.lora_llama2", **SIZES},
    **{"lora_attn_modules": ["q_proj", "v_proj"], "apply_lora_to_mlp": True},
    **{"lora_rank": 3, "lora_alpha": 6},
}
IN_BACKWARD = {"optimizer_in_bwd": True, "clip_grad_norm": None, "gradient_accumulation_steps": 1}
RUNS = {
    "full": ("full", {"model": LLAMA, "custom_sharded_layers": ["tok_embeddings", "output"]}),
    "stepping in backward": ("full", {"model": LLAMA, **IN_BACKWARD}),
    "lora": ("lora", {"model": LORA}),
    "dora": ("lora", {"model": LORA | {"use_dora": True}}),
}
CLASSES = {"full": "FullFinetuneRecipeDistributed", "lora": "LoRAFinetuneRecipeDistributed"}


def tokenizer():
    return SimpleNamespace(pad_id=0)


def rows(tokenizer):
    """All of one length, or ranks would run a sharded head on unequal numbers of chunks."""
    drawn = torch.randint(3, VOCABULARY, (16, 16), generator=torch.Generator().manual_seed(0))
    return [
        {"tokens": tokens, "labels": [-100] * (n % 5) + tokens[n % 5 :]}
        for n, tokens in enumerate(drawn.tolist())
    ]


def configure(base, folder, resumes, kind):
    weights = "epoch_0/model-00001-of-00001" if resumes and kind == "full" else "model"
    return {
        **{"device": "cpu", "dtype": "fp32", "seed": 0, "output_dir": str(folder)},
        **{"epochs": 2, "max_steps_per_epoch": None, "batch_size": 2, "shuffle": True},
        **{"gradient_accumulation_steps": 2, "clip_grad_norm": 0.1},
        **{"enable_activation_checkpointing": True, "resume_from_checkpoint": resumes},
        "tokenizer": {"_component_": f"{__name__}.tokenizer"},
        "dataset": {"_component_": f"{__name__}.rows"},
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-2, "eps": 1e-4},
        "lr_scheduler": {
            "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
            "num_warmup_steps": 0,
        },
        "metric_logger": {"_component_": "torchtune.training.metric_logging.StdoutLogger"},
        "checkpointer": {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            **{"checkpoint_dir": str(base), "checkpoint_files": [f"{weights}.safetensors"]},
            **{"output_dir": str(folder), "model_type": "LLAMA2"},
        },
    }


def tune(run, base, folder, resume=None):
    """Two epochs, or with `resume` the second of that run."""
    if resume and dist.get_rank() == 0:
        shutil.copytree(resume, folder, ignore=shutil.ignore_patterns("epoch_1"))
    dist.barrier()
    kind, settings = RUNS[run]
    config = OmegaConf.create(configure(base, folder, bool(resume), kind) | settings)
    script = Path(torchtune.__file__).parents[1] / f"recipes/{kind}_finetune_distributed.py"
    recipe = runpy.run_path(script)[CLASSES[kind]](config)
    recipe.setup(config)
    for name, param in recipe._model.named_parameters():
        if "lora_a" in name and not resume:  # on a CPU the two sides draw different numbers
            local = param.detach().to_local()
            assert 0 < local.abs().max() <= local.size(1) ** -0.5, name
            local.normal_(0, 0.2, generator=torch.Generator().manual_seed(dist.get_rank()))
    recipe.train()
    return trained_weights(recipe._model), sharder_of(recipe._model)


@pytest.mark.parametrize("run", RUNS)
@on_ranks(2)
def test_a_recipe_trains_saves_and_resumes_from_either_sides_save(run, tmp_path, monkeypatch):
    monkeypatch.setattr(dist, "init_process_group", lambda backend: None)  # it is up
    monkeypatch.setattr(training, "get_memory_stats", lambda device: {})  # these need a GPU
    monkeypatch.setattr(training, "log_memory_stats", lambda stats: None)
    monkeypatch.setattr(training, "cleanup_before_training", lambda: None)
    build("llama").save_pretrained(base := tmp_path / "base")
    want, theirs = tune(run, base, tmp_path / "theirs")
    want_resumed, _ = tune(run, base, tmp_path / "resumed", tmp_path / "theirs")
    switch()
    got, ours = tune(run, base, tmp_path / "ours")
    assert (theirs, ours) == ("FSDP2", "ours")
    torch.testing.assert_close(got, want, **CLOSE)
    for epoch in ("epoch_0", "epoch_1"):
        check_same_files(tmp_path / "ours" / epoch, tmp_path / "theirs" / epoch)
    for saved in ("theirs", "ours"):
        resumed, _ = tune(run, base, tmp_path / f"from {saved}", tmp_path / saved)
        torch.testing.assert_close(resumed, want_resumed, **CLOSE)
    if run != "dora":  # whose resumed run differs from an unbroken one on FSDP2 too
        torch.testing.assert_close(want_resumed, want, **CLOSE)
