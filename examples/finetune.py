"""Fine-tune a causal language model from the Hugging Face hub, sharded across ranks.

torchrun --nproc-per-node 2 examples/finetune.py --data notes.txt --save run
"""

import argparse
import codecs
import os
import shlex
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed import run as torchrun

import hyper_parallel as hp


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a language model, sharded.")
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    add("--tiny", action="store_true", help="a small random model instead, with no download")
    add("--data", type=Path, metavar="FILE", help="a text file (default: Python's help topics)")
    add("--encoding", default="utf-8", help="of a file that has no byte-order mark")
    add("--ranks", type=positive, help="ranks to start (default: one a device, or 2 on the CPU)")
    add("--replicas", type=positive, default=1, help="copies of the sharded model (HSDP)")
    add("--device", help="cpu, cuda or npu (default: the accelerator, if there is one)")
    add("--offload", action="store_true", help="keep shards and optimizer state on the host")
    add("--bf16", action="store_true", help="compute in bfloat16")
    add("--steps", type=positive, default=30, help="steps to take in this run")
    add("--batch", type=positive, default=2, help="sequences a rank a step")
    add("--length", type=positive, default=128, help="tokens a sequence")
    add("--lr", type=float, default=1e-4, help="learning rate")
    add("--no-dropout", action="store_true", help="so that losses compare between devices")
    add("--save", type=Path, metavar="FOLDER", help="save there at the end, or on SIGTERM")
    add("--resume", type=Path, metavar="FOLDER", help="go on from the checkpoint there")
    args = parser.parse_args()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type
    args.device = args.device or present
    if args.device not in ("cpu", present):
        parser.error(f"--device {args.device}: torch finds no such device")
    count = 2 if args.device == "cpu" else torch.accelerator.device_count()
    args.ranks = int(os.environ.get("WORLD_SIZE", args.ranks or count))
    if args.ranks % args.replicas:
        parser.error(f"--replicas {args.replicas} does not divide the {args.ranks} ranks")
    if args.device != "cpu" and "RANK" not in os.environ and args.ranks > count:
        parser.error(f"there are {count} {present} devices: use --ranks {count} or --device cpu")
    if args.resume and not args.resume.is_dir():
        parser.error(f"--resume {args.resume}: there is no such folder")
    if args.save and args.save.is_file():
        parser.error(f"--save {args.save}: that is a file, not a folder")
    return args


def read_text(path: Path, encoding: str) -> str:
    try:
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            encoding = "utf-32"
        elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        elif data.startswith(codecs.BOM_UTF8):
            encoding = "utf-8-sig"
        text = data.decode(encoding)
        if "\0" in text:
            raise UnicodeError("it holds NUL characters")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except (UnicodeError, LookupError) as error:
        sys.exit(
            f"Cannot read {path} as {encoding} text ({error}). "
            "Name its encoding, as in --encoding cp1252 or --encoding utf-16-le."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load_model_and_tokens(args: argparse.Namespace, text: str) -> tuple[Any, list[int]]:
    if args.tiny:
        torch.manual_seed(0)
        sizes: dict[str, Any] = {"vocab_size": 256, "n_embd": 64, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config), list(text.encode())
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(args.model).encode(text)
    except Exception as error:  # the hub's client raises many kinds
        sys.exit(
            f"Could not load {args.model}: {error}\nIf the Hugging Face hub is out of reach, "
            "--tiny trains a small random model, and --model takes a folder."
        )


def split_into_sequences(tokens: list[int], length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences to train on, and up to 16 from the end to hold out. Each has one token to spare."""
    if len(tokens) <= 2 * length:
        sys.exit(
            f"The text is too short: it has {len(tokens)} tokens, and --length {length} needs "
            f"{2 * length + 1}. Give more text or a smaller --length."
        )
    sequences = torch.tensor(tokens).unfold(0, length + 1, length)
    held_out = min(max(len(sequences) // 10, 1), 16)
    return sequences[:-held_out], sequences[-held_out:]


def next_token_loss(model: Any, batch: torch.Tensor) -> torch.Tensor:
    logits = model(batch[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: Any, sequences: torch.Tensor) -> float:
    was_training = model.training
    model.eval()
    total = sum(next_token_loss(model, batch).item() * len(batch) for batch in sequences.split(4))
    model.train(was_training)
    return total / len(sequences)


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def closing_words(saved: Path | str | None) -> str:
    ideas = {
        "--data notes.txt": "train on a text of your own",
        "--offload --bf16": "keep the shards on the host, and compute in bfloat16",
        "--ranks 4 --replicas 2": "HSDP; add --device cpu if you have fewer devices",
    }
    wrote = "Wrote no checkpoint: --save FOLDER does."
    if saved:
        size = sum(file.stat().st_size for file in Path(saved).iterdir())
        wrote = f"Wrote the weights and the optimizer state, {size / 1e6:,.0f} MB, to {saved}"
        resume = f"--resume {shlex.quote(str(Path(saved).parent))} --ranks 1"
        ideas = {resume: "go on from that save, on another mesh", **ideas}
    options = "".join(f"\n  {flags}  # {effect}" for flags, effect in ideas.items())
    return f"\n{wrote}\nNext, run it again with:{options}\nThen read docs/tutorial.md."


def train(args: argparse.Namespace, model: Any, data: torch.Tensor, held_out: torch.Tensor) -> None:
    device = args.device
    if device != "cpu":
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
    if not dist.is_initialized():
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, **({} if "RANK" in os.environ else alone))
    shape = (args.replicas, args.ranks // args.replicas) if args.replicas > 1 else (args.ranks,)
    mesh = hp.init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    options: dict[str, Any] = {
        "mp_policy": hp.MixedPrecisionPolicy(param_dtype=torch.bfloat16 if args.bf16 else None),
        "offload_policy": hp.CPUOffloadPolicy() if args.offload else hp.OffloadPolicy(),
    }
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in (*blocks, model):
        hp.fully_shard(module, mesh, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)

    done = hp.load_checkpoint(args.resume, model, optimizer)["step"] if args.resume else 0
    last = done + args.steps
    say(f"{model.num_parameters():,} parameters on {args.ranks} {device} ranks, from step {done}")
    preemption = hp.Preemption() if args.save else None
    model.train(not args.no_dropout)
    before = evaluate(model, held_out.to(device))
    for step in range(done + 1, last + 1):
        # Batches and dropout follow from the step, so a resumed run goes on as an unbroken one.
        torch.manual_seed(step * args.ranks + dist.get_rank())
        batch = data[torch.randint(len(data), (args.batch,))].to(device)
        started = time.perf_counter()
        loss = next_token_loss(model, batch)
        loss.backward()
        hp.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress = f"step {step}/{last}  training loss {loss.item():.4f}"
        speed = args.ranks * args.batch * args.length / (time.perf_counter() - started)
        say(f"{progress}  {speed:,.0f} tokens/s")
        if preemption and preemption.requested():
            say("stopping early, for a signal")
            last = step
            break

    saved = None
    if args.save:
        saved = hp.save_checkpoint(args.save, model, optimizer, extra={"step": last})
        say(f"saved step {last} in {args.save}")
    state = hp.consolidate_optimizer_state(model, optimizer)
    if state is not None:
        say(f"consolidated the optimizer state of {len(state['state'])} tensors on rank 0")
    after = evaluate(model, held_out.to(device))
    say(f"loss {before:.4f} -> {after:.4f}")
    say(closing_words(saved))
    dist.destroy_process_group()


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    if "RANK" in os.environ:
        transformers.logging.disable_progress_bar()
    elif not args.tiny:
        print(f"Loading {args.model}; a model from the hub is downloaded once", flush=True)
    text = read_text(args.data, args.encoding) if args.data else "\n".join(topics.values())
    model, tokens = load_model_and_tokens(args, text)
    if args.length > getattr(model.config, "max_position_embeddings", args.length):
        sys.exit(f"--length is at most {model.config.max_position_embeddings} for this model.")
    sequences = split_into_sequences(tokens, args.length)
    if args.ranks == 1 or "RANK" in os.environ:
        train(args, model, *sequences)
    else:
        # Checked and downloaded here first, so that a mistake is reported once, not by each rank.
        del model
        print(f"Starting {args.ranks} {args.device} ranks", flush=True)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // args.ranks, 1)))
        torchrun.main(["--standalone", f"--nproc-per-node={args.ranks}", "--", *sys.argv])


if __name__ == "__main__":
    main()
