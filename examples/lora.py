"""Train a LoRA adapter on a sharded language model, save it, and generate with it.

torchrun --nproc-per-node 2 examples/lora.py --output adapter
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
    parser.add_argument("--output", default="adapter", help="the folder for the adapter")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    torch.manual_seed(0)  # every rank must start from the same adapter
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = hp.auto_shard(peft.get_peft_model(base, config))  # the adapter first, then shard
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-3)

    tokens = torch.tensor(tokenizer.encode(topics["specialnames"], verbose=False))
    sequences = tokens.unfold(0, 64, 64).to(base.device)
    rank = dist.get_rank()
    torch.manual_seed(1 + rank)
    model.train()
    for step in range(1, args.steps + 1):
        batch = sequences[torch.randint(len(sequences), (2,))]
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        hp.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}  loss {loss.item():.3f}", flush=True)

    # All ranks save and generate, since each holds a part of the weights.
    model.save_pretrained(args.output)
    model.eval()
    prompt = tokenizer("A class can implement", return_tensors="pt").to(base.device)
    output = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    if rank == 0:
        print(f"saved the adapter in {args.output}\n{tokenizer.decode(output[0])}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
