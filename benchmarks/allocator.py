"""What Llama-3-8B's steps ask of CUDA's allocator and of NCCL, counted on emulated GPUs.

Nothing large is computed, so it needs little memory. EMU_MEMORY_MIB sets the size of a GPU.
"""

import argparse
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from benchmarks.arms import LIBRARIES, mesh_of, shard
from benchmarks.cases import Case, Result
from benchmarks.launch import RankFailed, launch
from benchmarks.modelled.llama import DIM, HIDDEN, KEYS, LAYERS, TOKENS, VOCAB
from benchmarks.options import positive, some_of
from tests import emulated_cuda

HEAD_DIM = 128
COUNTERS = ("nccl_launches", "host_syncs", "cudaMalloc", "cudaFree", "kernels")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(DIM), nn.RMSNorm(DIM)
        self.q, self.k, self.v = (linear(DIM, size) for size in (DIM, KEYS, KEYS))
        self.out, self.down = linear(DIM, DIM), linear(HIDDEN, DIM)
        self.gate, self.up = linear(DIM, HIDDEN), linear(DIM, HIDDEN)

    def compute(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def forward(self, x: Tensor, recompute: bool) -> Tensor:
        return checkpoint(self.compute, x, use_reentrant=False) if recompute else self.compute(x)


class Llama(nn.Module):
    def __init__(self, layers: int, recompute: bool) -> None:
        super().__init__()
        self.embed, self.recompute = nn.Embedding(VOCAB, DIM), recompute
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(DIM), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.recompute)
        return F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), tokens.flatten())


def build(args: argparse.Namespace, case: Case, tokens: Tensor) -> nn.Module:
    library = LIBRARIES[case.arms[0]]
    with torch.device("meta"):
        model = Llama(args.layers, args.recompute)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, getattr(torch, args.reduce))
    options: dict[str, Any] = {"mp_policy": policy}
    if library is hp and args.offload_activations:
        options["offload_activations"] = True
    if library is hp and args.memory:
        hp.auto_shard(model, mesh_of(case), memory=args.memory, batch=tokens, **options)
    else:
        shard(library, model, mesh_of(case), **options)
    return model.to_empty(device="cuda")


def measure(args: argparse.Namespace, case: Case) -> Result:
    """The samples are each figure's value at each step."""
    is_ours = case.arms == ("ours",)
    tokens = torch.zeros(1, args.tokens, dtype=torch.long, device="cuda")
    model = build(args, case, tokens)
    params = list(model.parameters())
    optimizer = hp.optim.AdamW(params) if is_ours else torch.optim.AdamW(params, fused=True)
    figures: dict[str, list[float]] = {}
    for _ in range(args.steps):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        with emulated_cuda.counting() as counts:
            model(tokens).backward()
            (hp.clip_grad_norm_ if is_ours else nn.utils.clip_grad_norm_)(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        step = {
            "allocated GiB": round(torch.cuda.max_memory_allocated() / 2**30, 2),
            "reserved GiB": round(torch.cuda.max_memory_reserved() / 2**30, 2),
            "retries so far": torch.cuda.memory_stats()["num_alloc_retries"],
        }
        for name, value in (step | {name: counts[name] for name in COUNTERS}).items():
            figures.setdefault(name, []).append(value)
    return Result(case.label, figures)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench allocator", description=__doc__)
    add = parser.add_argument
    add("--arms", type=some_of(LIBRARIES), default=list(LIBRARIES), help="some of ours,fsdp2")
    add("--ranks", type=positive, default=8, help="default: %(default)s")
    add("--replicas", type=positive, default=1, help="copies of the sharded model (HSDP)")
    add("--tokens", type=positive, default=TOKENS, help="a rank a step (default: %(default)s)")
    add("--layers", type=positive, default=LAYERS, help="default: %(default)s")
    add("--steps", type=positive, default=4, help="default: %(default)s")
    add("--reduce", choices=["float32", "bfloat16"], default="float32", help="gradients' dtype")
    add("--no-recompute", dest="recompute", action="store_false", help="keep all activations")
    add("--memory", metavar="SIZE", help="ours only: shard with auto_shard(memory=)")
    add("--offload-activations", action="store_true", help="ours only")
    args = parser.parse_args(argv)
    if not emulated_cuda.is_active():
        parser.error("run it as: scripts/emulate-cuda scripts/bench allocator")
    if args.ranks > torch.cuda.device_count():
        parser.error(f"--ranks {args.ranks} needs EMU_DEVICES={args.ranks}")
    if args.ranks % args.replicas:
        parser.error(f"--replicas {args.replicas} does not divide the {args.ranks} ranks")
    return args


def main(argv: Sequence[str]) -> int:
    args = parse_arguments(argv)
    os.environ.setdefault("EMU_HOLLOW_BYTES", "4096")
    mesh = (args.replicas, args.ranks // args.replicas) if args.replicas > 1 else (args.ranks,)
    print(f"torch {torch.__version__}, rank 0 of {args.ranks} emulated GPUs")
    for arm in args.arms:
        try:
            result = launch(functools.partial(measure, args), Case((arm,), mesh, "cuda"))
        except RankFailed as error:
            print(f"{arm} failed. {error}")
            return 1
        print(f"\n{arm + ', at step':<18}" + "".join(f"{n + 1:>9}" for n in range(args.steps)))
        for name, values in result.samples_ms.items():
            print(f"  {name:<16}" + "".join(f"{value:>9g}" for value in values), flush=True)
    return 0
