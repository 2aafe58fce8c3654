"""Llama-3-8B's parameters, in modules that only say how long their products take."""

from typing import Any

import torch
from torch import Tensor, nn

DIM, HIDDEN, KEYS, VOCAB, LAYERS = 4096, 14336, 1024, 128256, 32
TOKENS = 8192
FLOPS = 500e12


def _compute(x: Tensor, seconds: float, name: str) -> None:
    if x.device.type == "sim":  # the planner runs the model on the meta device
        torch.get_device_module("sim").occupy(seconds, name)


class _Product(torch.autograd.Function):
    """Keeps its input and weight for backward, which takes twice as long, as a product does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, seconds: float, name: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.seconds, ctx.label = seconds, name
        _compute(x, seconds, name)
        return weight.new_empty(len(x), DIM)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _compute(grad, 2 * ctx.seconds, f"{ctx.label} backward")
        for_x = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        return for_x, torch.empty_like(weight), None, None


class Layer(nn.Module):
    """One weight. A lookup and a norm multiply no matrices, so they take no time."""

    def __init__(self, name: str, *shape: int, multiplies: bool = True) -> None:
        super().__init__()
        self.name, self.multiplies = name, multiplies
        self.weight = nn.Parameter(torch.empty(shape, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        seconds = 2 * len(x) * self.weight.numel() / FLOPS if self.multiplies else 0.0
        return _Product.apply(x, self.weight, seconds, self.name)


class Block(nn.Sequential):
    def __init__(self, index: int) -> None:
        super().__init__(
            Layer(f"{index}.attention_norm", DIM, multiplies=False),
            Layer(f"{index}.q", DIM, DIM),
            Layer(f"{index}.k", KEYS, DIM),
            Layer(f"{index}.v", KEYS, DIM),
            Layer(f"{index}.out", DIM, DIM),
            Layer(f"{index}.mlp_norm", DIM, multiplies=False),
            Layer(f"{index}.gate", HIDDEN, DIM),
            Layer(f"{index}.up", HIDDEN, DIM),
            Layer(f"{index}.down", DIM, HIDDEN),
        )


class Llama(nn.Module):
    """On the meta device. Its input is a vector of tokens, and its result stands for the loss."""

    def __init__(self, layers: int = LAYERS) -> None:
        super().__init__()
        self.embed = Layer("embed", VOCAB, DIM, multiplies=False)
        self.blocks = nn.ModuleList(map(Block, range(layers)))
        self.norm = Layer("norm", DIM, multiplies=False)
        self.head = Layer("head", VOCAB, DIM)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).sum()


def materialize(model: nn.Module, device: str) -> None:
    model.to_empty(device=device)
    with torch.no_grad():
        for param in model.parameters():
            param.to_local().fill_(0.02)  # type: ignore[attr-defined]
