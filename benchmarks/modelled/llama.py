"""Llama 3's parameters, in modules that only say how long their products take."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tests.simdevice import Speeds

DIM, HIDDEN, KEYS, VOCAB, LAYERS = 4096, 14336, 1024, 128256, 32
TOKENS = 8192
LEAST_SECONDS = 70e-6
"""What a module takes however little it computes, on the device and on the host."""
COUNTED_SECONDS = 10e-6
"""About what the host's clock counts of that by itself, for the calls of a `Layer`."""


@dataclass(frozen=True)
class Shape:
    dim: int
    hidden: int
    layers: int


LLAMA_8B, LLAMA_70B = Shape(DIM, HIDDEN, LAYERS), Shape(8192, 28672, 80)


def _compute(x: Tensor, seconds: float, name: str) -> None:
    if x.device.type == "sim":  # the planner runs the model on the meta device
        sim = torch.get_device_module("sim")
        sim.spend(LEAST_SECONDS - COUNTED_SECONDS)
        sim.occupy(max(seconds, LEAST_SECONDS), name)


class _Product(torch.autograd.Function):
    """Keeps its input and weight for backward, where each gradient takes as long as forward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, width: int, seconds: float, name: str) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.seconds, ctx.label = seconds, name
        _compute(x, seconds, name)
        return weight.new_empty(len(x), width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        _compute(grad, sum(ctx.needs_input_grad) * ctx.seconds, f"{ctx.label} backward")
        return for_x, for_weight, None, None, None


class Layer(nn.Module):
    """One weight, and a result `width` wide. A lookup and a norm multiply no matrices."""

    def __init__(self, name: str, width: int, *shape: int, multiplies: bool = True) -> None:
        super().__init__()
        self.name, self.width, self.multiplies = name, width, multiplies
        self.weight = nn.Parameter(torch.empty(shape, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        seconds = max(2 * len(x) * weight.numel() / Speeds.flops, weight.nbytes / Speeds.memory)
        return _Product.apply(x, weight, self.width, seconds * self.multiplies, self.name)


class Adapted(nn.Module):
    """A layer with an adapter beside it, as peft's LoRA makes it."""

    def __init__(self, base: Layer, rank: int) -> None:
        super().__init__()
        outputs, inputs = base.weight.shape
        self.base_layer = base
        self.lora_A = Layer(f"{base.name}.lora_A", rank, rank, inputs)
        self.lora_B = Layer(f"{base.name}.lora_B", base.width, outputs, rank)

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x) + self.lora_B(self.lora_A(x)) * 2.0


class Block(nn.Module):
    def __init__(self, index: int, shape: Shape, recompute: bool) -> None:
        super().__init__()
        dim, hidden = shape.dim, shape.hidden
        self.recompute = recompute
        self.layers = nn.Sequential(
            Layer(f"{index}.attention_norm", dim, dim, multiplies=False),
            Layer(f"{index}.q", dim, dim, dim),
            Layer(f"{index}.k", dim, KEYS, dim),
            Layer(f"{index}.v", dim, KEYS, dim),
            Layer(f"{index}.out", dim, dim, dim),
            Layer(f"{index}.mlp_norm", dim, dim, multiplies=False),
            Layer(f"{index}.gate", dim, hidden, dim),
            Layer(f"{index}.up", dim, hidden, dim),
            Layer(f"{index}.down", dim, dim, hidden),
        )

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.layers, x, use_reentrant=False) if self.recompute else self.layers(x)


class Llama(nn.Module):
    """On the meta device. Its input is a vector of tokens, and its result stands for the loss."""

    def __init__(self, shape: Shape, recompute: bool = False) -> None:
        super().__init__()
        self.embed = Layer("embed", shape.dim, VOCAB, shape.dim, multiplies=False)
        self.blocks = nn.ModuleList(Block(each, shape, recompute) for each in range(shape.layers))
        self.norm = Layer("norm", shape.dim, shape.dim, multiplies=False)
        self.head = Layer("head", shape.dim, VOCAB, shape.dim)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).sum()


def add_adapters(model: Llama, rank: int) -> None:
    """Freeze the model in bf16, and give the linear layers of its blocks fp32 adapters."""
    model.bfloat16().requires_grad_(False)
    for name, layer in list(model.blocks.named_modules()):
        if isinstance(layer, Layer) and layer.multiplies:
            model.blocks.set_submodule(name, Adapted(layer, rank))
