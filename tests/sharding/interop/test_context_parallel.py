"""Sequences that are split over ranks, by torch's `context_parallel` and as Ulysses does it."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from tests.ranks import EMULATED_CUDA, on_ranks
from tests.support.oracle import DIM, Net, Twins

HEADS, WIDTH, LENGTH = 2, 8, 12
plain_attention = functional.scaled_dot_product_attention


def scores(query, key, is_causal):
    products = query @ key.mT * WIDTH**-0.5
    return products + torch.full_like(products, -torch.inf).triu(1) if is_causal else products


def flash(query, key, value, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    products, unused = scores(query, key, is_causal), query.new_empty(())
    sizes = query.size(2), key.size(2)
    out = products.softmax(-1) @ value
    return out, products.logsumexp(-1), None, None, *sizes, unused, unused, unused


def flash_backward(grad, query, key, value, out, logsumexp, *rest, scale=None):
    weights = (scores(query, key, is_causal=rest[5]) - logsumexp[..., None]).exp()
    inner = weights * (grad @ value.mT - (grad * out).sum(-1, keepdim=True)) * WIDTH**-0.5
    return inner @ key, inner.mT @ query, weights.mT @ grad


def stand_in_for_flash_attention(device, monkeypatch):
    """torch's ring needs a GPU's kernel. All around the kernel is torch's own."""

    def scaled_dot_product_attention(*heads, is_causal):
        return torch.ops.aten._scaled_dot_product_flash_attention(*heads, 0.0, is_causal)[0]

    monkeypatch.setattr(functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", flash, device.upper())
    library.impl("_scaled_dot_product_flash_attention_backward", flash_backward, device.upper())
    return library


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, parts, group):
        ctx.group, parts = group, parts.contiguous()
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=group)
        return received

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, ctx.group), None


def ulysses(group, *heads, is_causal):
    """Trades a part of the sequence for a part of the heads, and back."""

    def trade(tensor, split, join):
        parts = torch.stack(tensor.chunk(group.size(), split))
        return torch.cat(AllToAll.apply(parts, group).unbind(), join)

    return trade(plain_attention(*(trade(h, 1, 2) for h in heads), is_causal=is_causal), 2, 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(DIM, 3 * HEADS * WIDTH), nn.Linear(HEADS * WIDTH, DIM)

    def forward(self, x, attend):
        heads = self.qkv(x).unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
        return self.out(attend(*heads, is_causal=True).transpose(1, 2).flatten(2))


def sequences(step, rank):
    return torch.randn(3, LENGTH, DIM, generator=torch.Generator().manual_seed(10 * step + rank))


def by_ring(model, x, mesh):
    with context_parallel(mesh, buffers=[x], buffer_seq_dims=[1], no_restore_buffers={x}):
        assert x.size(1) == LENGTH // 2
        model(x, functional.scaled_dot_product_attention).square().mean().backward()


def by_ulysses(model, x, mesh):
    part = x.chunk(mesh.size(), 1)[mesh.get_local_rank()]
    model(part, functools.partial(ulysses, mesh.get_group())).square().mean().backward()


@on_ranks(4, devices=("cpu", *EMULATED_CUDA))
def test_split_sequences_train_as_whole_ones_do(device, monkeypatch):
    _registered = stand_in_for_flash_attention(device, monkeypatch)
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "cp"))
    flat = hp.init_device_mesh(device, (4,))
    for backward in by_ring, by_ulysses:
        for shard_over in flat, mesh:
            twins = Twins(lambda: Net(Attention, depth=2))
            first = twins.model.blocks[0]  # its attention runs again, inside backward
            first.forward = functools.partial(checkpoint, first.forward, use_reentrant=False)
            twins.sharded(shard_over)
            for step in range(2):
                x = sequences(step, mesh["dp"].get_local_rank()).to(device)
                backward(twins.model, x, mesh["cp"])
                batch = torch.cat([sequences(step, rank) for rank in range(2)])
                twins.plain(batch, plain_attention).square().mean().backward()
                twins.step()
