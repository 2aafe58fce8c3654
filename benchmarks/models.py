"""Two transformer shapes, and the sizes that they are measured at."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

HEAD_DIM = 32
SEQUENCE = 256


@dataclass(frozen=True)
class Workload:
    dim: int
    layers: int
    vocab: int
    tokens: int  # a rank a step


WORKLOADS = {
    "wide": Workload(768, 6, 2048, 128),  # bound by bytes
    "deep": Workload(128, 32, 512, 64),  # bound by the host's work for each unit
    "busy": Workload(512, 4, 2048, 1024),  # bound by arithmetic
    "long": Workload(256, 16, 512, 512),  # many units, each with arithmetic to hide a link behind
    "eight": Workload(512, 8, 2048, 64),  # for Muon
    "large": Workload(1024, 12, 8192, 4096),  # for accelerators
    "tiny": Workload(64, 2, 64, 16),  # to try the benchmark itself
}


def split_heads(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class GPTBlock(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.out(attend(*split_heads(self.qkv(self.attention_norm(x))).chunk(3, dim=1)))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class LlamaBlock(nn.Module):
    """RMS norms, rotary positions, two query heads to a key, a gated MLP and no biases."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        hidden = dim * 11 // 4
        self.attention_norm, self.mlp_norm = nn.RMSNorm(dim), nn.RMSNorm(dim)
        self.q, self.out = (nn.Linear(dim, dim, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(dim, dim // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(dim, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        q, k, v = (split_heads(project(normed)) for project in (self.q, self.k, self.v))
        q, k = (t * cos + t.roll(HEAD_DIM // 2, -1) * sin for t in (q, k))
        x = x + self.out(attend(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class GPT(nn.Module):
    def __init__(self, size: Workload) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocab, size.dim)
        self.positions = nn.Parameter(torch.zeros(min(size.tokens, SEQUENCE), size.dim))
        self.blocks = nn.ModuleList(GPTBlock(size.dim) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.dim)
        self.head = nn.Linear(size.dim, size.vocab, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Llama(nn.Module):
    def __init__(self, size: Workload) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocab, size.dim)
        self.blocks = nn.ModuleList(LlamaBlock(size.dim) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.dim)
        self.head = nn.Linear(size.dim, size.vocab, bias=False)
        speeds = 10_000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = torch.arange(min(size.tokens, SEQUENCE))[:, None] * speeds
        self.angles = nn.Buffer(torch.cat([-angles, angles], dim=1), persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        cos, sin = self.angles.cos().to(x.dtype), self.angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


MODELS: dict[str, type[GPT | Llama]] = {"gpt": GPT, "llama": Llama}


def build_model(name: str, size: Workload) -> GPT | Llama:
    """The same weights on every rank and for every arm."""
    torch.manual_seed(0)
    return MODELS[name](size)


class Adapted(nn.Module):
    """A linear layer with a LoRA adapter beside it."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


def add_adapters(model: nn.Module, rank: int = 16) -> None:
    """Freeze the model, and give the linear layers of its blocks fp32 adapters, as peft does."""
    model.requires_grad_(False)
    for block in model.get_submodule("blocks").children():
        for name, layer in list(block.named_children()):
            if isinstance(layer, nn.Linear):
                setattr(block, name, Adapted(layer, rank))


def make_batch(size: Workload, generator: torch.Generator) -> torch.Tensor:
    """Only a few words occur, so the loss falls fast and an arm that trains wrongly stands out."""
    length = min(size.tokens, SEQUENCE)
    return torch.randint(8, (size.tokens // length, length + 1), generator=generator)


def next_token_loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    logits = model(batch[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
