"""Fine-tune a language model with LoRA, without any rank ever holding all of it.

torchrun --nproc-per-node 2 examples/lora.py --output lora

Run it again with more --steps to resume. It leaves peft's adapter in lora/adapter, and a model
that transformers opens in lora/merged.
"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers

import hyper_parallel as hp


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a LoRA adapter on Python's help topics.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", default="lora", help="the folder for saves and exports")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(args.model)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    with torch.device("meta"):  # shapes without values
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model = peft.get_peft_model(base, lora)
    hp.auto_shard(model)
    torch.manual_seed(0)  # for the adapter's first values
    hp.load_pretrained(model, args.model)  # each rank reads its own slices
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-3)
    try:
        done = hp.load_checkpoint(f"{args.output}/saves", model, optimizer)["step"]
    except FileNotFoundError:
        done = 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer.encode(topics["specialnames"], verbose=False))
    sequences = tokens.unfold(0, 64, 64).to(base.device)
    rank = dist.get_rank()
    model.train()
    for step in range(done + 1, args.steps + 1):
        torch.manual_seed(step * dist.get_world_size() + rank)  # a resumed run draws the same
        batch = sequences[torch.randint(len(sequences), (2,))]
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        hp.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}  loss {loss.item():.3f}", flush=True)
        if step % 10 == 0 or step == args.steps:  # the adapter and its optimizer state alone
            hp.save_checkpoint(
                f"{args.output}/saves", model, optimizer, extra={"step": step}, frozen=False
            )

    # All ranks export and generate, since each holds a part of the weights.
    hp.export_safetensors(model, f"{args.output}/adapter")
    hp.export_safetensors(model, f"{args.output}/merged", merge_adapters=True)
    model.eval()
    prompt = tokenizer("A class can implement", return_tensors="pt").to(base.device)
    output = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    if rank == 0:
        tokenizer.save_pretrained(f"{args.output}/merged")
        print(f"exported to {args.output}\n{tokenizer.decode(output[0])}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
