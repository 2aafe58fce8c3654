"""A small transformer on a GPU, and its plain twin, trained with no wait until the end.

`oracle.Twins` reads the results at every step, and each such wait of the host could hide a missing
one. These layers are also large enough to travel in place, and to reach the allocator's large pool.
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from tests.support.oracle import mesh_of, shard, whole

VOCABULARY, WIDTH, HIDDEN = 101, 128, 2048
BF16 = {"mp_policy": hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
OFFLOAD = {"offload_policy": hp.CPUOffloadPolicy()}
ADAM = {"lr": 1e-2, "eps": 1e-3}  # a small eps would turn the rounding of a zero into a whole step


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, 1e-5)
        self.attention = nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        heads = self.attention(self.first(x)).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.down(F.gelu(self.up(self.second(x))))


class Transformer(nn.Module):
    recomputes = False

    def __init__(self, depth=2, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), tokens.roll(1, 1).flatten())


def tokens(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(VOCABULARY, (2, 8), generator=generator)


def own_tokens(step):
    return tokens(step, dist.get_rank()).pin_memory().cuda(non_blocking=True)


def on_gpus(model, shape=None, **options):
    return shard(model, mesh_of("cuda", shape), **options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), **ADAM, **options)


def our_adamw(model, **options):
    return hp.optim.AdamW(model.parameters(), **ADAM, **options)


def assert_near(name, got, expected, tolerance):
    error = float((got.double() - expected.double()).norm() / expected.double().norm())
    assert error <= tolerance, f"{name} is off by {error:.2g} of its size"


class TransformerTwins:
    """The plain model is on the CPU, and sees every rank's batch."""

    def __init__(self, optimizer=sgd, *, wrap=on_gpus, depth=2, **options):
        self.plain, self.batches = Transformer(depth), 0
        self.initial = copy.deepcopy(self.plain.state_dict())
        self.model = wrap(copy.deepcopy(self.plain), **options)
        self.optimizer = optimizer(self.model)
        self.plain_optimizer = (sgd if optimizer is sgd else adamw)(self.plain)
        self.tolerance = 0.08 if "mp_policy" in options else 1e-3

    def plain_backward(self, batch):
        """Return this rank's loss."""
        losses = [self.plain(tokens(batch, rank)) for rank in range(dist.get_world_size())]
        (sum(losses) / len(losses)).backward()
        return losses[dist.get_rank()].detach()

    def train(self, steps=3, clip=None, micro_batches=1, defers_sync=False):
        results = []
        for _ in range(steps):
            for micro in range(micro_batches):
                self.batches += 1
                if defers_sync:
                    self.model.set_requires_gradient_sync(micro == micro_batches - 1)
                loss = self.model(own_tokens(self.batches))
                loss.backward()
                results.append(("the loss", loss.detach(), self.plain_backward(self.batches)))
            if clip is not None:
                expected = nn.utils.clip_grad_norm_(self.plain.parameters(), 0.5)
                results.append(("the norm", clip(self.model.parameters(), 0.5), expected))
            for optimizer in self.optimizer, self.plain_optimizer:
                optimizer.step()
                optimizer.zero_grad()
        for name, got, expected in results:
            assert_near(name, whole(got), expected, self.tolerance / 2)
        return self.check_weights()

    def check_weights(self):
        for name, expected in self.plain.named_parameters():
            got, start = whole(self.model.get_parameter(name)), self.initial[name]
            change = expected.detach() - start
            assert_near(f"the change of {name}", got - start, change, self.tolerance)
        return self
