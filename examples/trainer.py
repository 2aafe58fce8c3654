"""Train a sharded language model with transformers' Trainer. Run it again to resume.

torchrun --nproc-per-node 2 examples/trainer.py --output run
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hyper_parallel as hp


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune on Python's help topics with Trainer.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", type=Path, default="run", help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
    args = parser.parse_args()

    # Before sharding, so that it is Trainer that starts the process group. No `fsdp` argument.
    settings = TrainingArguments(
        output_dir=str(args.output),
        use_cpu=not torch.cuda.is_available() and not hasattr(torch, "npu"),
        max_steps=args.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        logging_steps=5,
        save_steps=10,
        save_total_limit=2,
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = hp.auto_shard(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))

    tokens = torch.tensor(tokenizer.encode(topics["specialnames"], verbose=False))
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]
    trainer = Trainer(model, settings, train_dataset=rows[16:], eval_dataset=rows[:16])
    trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model(str(args.output / "final"))  # on every rank
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(args.output / "final")
        print(f"step {trainer.state.global_step}  held-out loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
