"""Shards that the program reads outside their own unit."""

import copy
import gc
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, batch, mesh_of, shard, squares, whole
from tests.support.record import no_races
from tests.support.sampling import thinned


class Fused(torch.autograd.Function):
    """As fused losses do, it computes the weight's gradient during the forward."""

    @staticmethod
    def forward(ctx, x, weight):
        logits, slope = x @ weight.t(), torch.zeros_like(weight)
        slope += 2 * logits.t() @ x
        ctx.save_for_backward(2 * logits @ weight, slope)
        return logits.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return tuple(grad * each for each in ctx.saved_tensors)


def length(x):
    return 1 + int(x[0].argmax())


def accumulated(total, factor, module):
    for param in module.parameters():
        total += factor * param.norm()
    total *= factor
    return total


READS = [
    lambda x, head: (x @ head.weight.t()).square().mean(),
    lambda x, head: F.linear(x, head.weight, head.bias).square().mean(),
    lambda x, head: torch.einsum("bd,vd->bv", x, F.normalize(head.weight)).square().mean(),
    lambda x, head: (x * head.weight[1]).sum().sin(),
    lambda x, head: F.embedding(x.argmax(1) % 2, head.weight).mul(x).mean(),
    lambda x, head: head(x).square().mean() + 0.1 * head.weight.square().sum(),
    lambda x, head: x.mean() + sum(param.norm() for param in head.parameters()),
    lambda x, head: x.mean() + head.weight.square().sum() / (x > 0).sum(),
    lambda x, head: x.mean() + x.mean().item() * head.weight.norm(),
    lambda x, head: (x @ head.weight[int(x.sum() > 0)]).square().mean(),
    lambda x, head: (x[:, : length(x)] @ head.weight[:, : length(x)].T).square().mean(),
    lambda x, head: (x @ getattr(head.weight, "full_tensor", head.weight.clone)().T).std(),
    lambda x, head: x.mean() + accumulated(x.new_zeros(()), x.std().item(), head),
    lambda x, head: x.mean() + accumulated(0, x.std().item(), head),
    lambda x, head: x.mean() + (head.weight * length(x)).square().sum(),
    lambda x, head: x.mean() + (head.weight.flatten().cumsum(0) / length(x)).square().sum(),
    lambda x, head: Fused.apply(x, head.weight) / 8,
]


class Headless(Net):
    def forward(self, x, read=None):
        for block in self.blocks:
            x = x + block(x)
        return x if read is None else read(x, self.head)


@pytest.mark.parametrize("inside", [True, False])
@on_ranks(4, devices=ALL_DEVICES)
def test_the_loss_reads_a_weight_without_calling_its_module(device, inside):
    meshes = mesh_of(device), mesh_of(device, (2, 2))
    # Each read meets each mesh on each device, and both inside and outside the forward.
    for turn, read in enumerate(thinned(READS, inside), start=inside + (device == "cpu")):

        def loss(net, step, rank, read=read):
            x = batch(step, rank, net)
            return net(x, read) if inside else read(net(x), net.head)

        twins, mesh = Twins(lambda: Headless(depth=1)), meshes[turn % 2]
        hp.fully_shard(twins.model.head, mesh)
        with no_races(device):
            twins.sharded(mesh).train(loss, steps=2)


@on_ranks(2)
def test_a_number_from_a_shard_is_right_or_refused():
    twins = Twins().sharded(mesh_of("cpu"))
    twins.backward()
    for read in (
        lambda net: net.stem.weight.grad.norm().item(),
        lambda net: float(net.stem.weight.detach().abs().max()),
        lambda net: net.head.weight.data.mean().item(),
        lambda net: f"{net.stem.weight.grad.sum():.6f}",
        lambda net: bool(net.stem.weight.grad.square().sum()),
        lambda net: torch.tensor([p.grad.norm() for p in net.parameters()]),
    ):
        with pytest.raises(RuntimeError, match=r"of (stem|head)\.weight.*full_tensor.*to_local"):
            read(twins.model)
    for read in (
        lambda net: net.stem.weight[5, 1].item(),
        lambda net: float(bool((net.stem.bias == net.stem.bias.max()).any())),
        lambda net: float(bool((net.stem.bias < net.stem.bias.max()).all())),
        lambda net: nn.utils.clip_grad_norm_(net.parameters(), 100.0).item(),
        lambda net: whole(net.stem.weight.grad.norm()).item(),
    ):
        got, want = twins.both(read)
        assert got == pytest.approx(want, abs=1e-5)
    for row in 0, -1:
        (spoilt := twins.model.stem.weight.detach().clone())[row, 0] = torch.nan
        for extreme in spoilt.max(), spoilt.amin(0), spoilt.norm(torch.inf):
            assert extreme.full_tensor().isnan().sum() == 1 and (extreme + 1).isnan().any()
    got, want = twins.both(lambda net: net.stem.weight.grad.square().sum())
    dist.all_reduce(by_hand := torch.tensor(got.to_local().item()))
    torch.testing.assert_close(by_hand, want)
    torch.save(twins.model.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["stem.weight"]
    outlived = shard(Net(), mesh_of("cpu")).stem.weight.detach().clone()
    gc.collect()
    for tensor in loaded, 2 * loaded, copy.deepcopy(loaded), outlived:
        with pytest.raises(RuntimeError, match="full_tensor"):
            tensor.norm().item()
    torch.testing.assert_close(loaded.norm().full_tensor(), twins.plain.stem.weight.norm())
    for kind in torch.optim.Adam, torch.optim.AdamW, hp.optim.AdamW:
        (optimizer := kind(twins.model.parameters())).step()
        for _ in "made", "loaded":
            with pytest.raises(RuntimeError, match="full_tensor"):
                optimizer.state[twins.model.stem.weight]["exp_avg"].norm().item()
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            optimizer.step()


@on_ranks(3)
def test_clipping_by_the_largest_entry_with_an_empty_shard():
    twins = Twins().sharded(mesh_of("cpu"))
    twins.backward()
    for order in torch.inf, -torch.inf, 1:
        for foreach in False, True:
            got, want = (
                nn.utils.get_total_norm([p.grad for p in net.parameters()], order, False, foreach)
                for net in (twins.model, twins.plain)
            )
            torch.testing.assert_close(whole(got), want)
    twins.both(lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.05, torch.inf))
    twins.check_gradients()


@on_ranks(2)
def test_a_penalty_on_a_gathered_weight_outlives_its_resharding():
    def early(net, step, rank):
        getattr(net.blocks[1], "unshard", int)()
        return net.blocks[1][0].weight.square().sum() + squares(net, step, rank)

    def late(net, step, rank):
        loss = squares(net, step, rank) + net.stem.weight.square().sum()
        getattr(net, "reshard", int)()
        return loss

    for loss in early, late:
        Twins().sharded(mesh_of("cpu")).train(loss)


@on_ranks(2)
def test_ranks_that_read_different_weights_are_told():
    model = shard(Net(), mesh_of("cpu"))
    layer = model.blocks[dist.get_rank()][0]
    squares(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match=r"reads blocks\.0\.0\.weight outside its unit"):
        batch(0, 0, model) @ layer.weight.t()
    assert whole(model.stem.weight.grad).any()


@on_ranks(2)
def test_a_loss_that_is_added_into_a_penalty_in_place():
    def loss(net, step, rank):
        penalty = alias = net.head.weight.square().sum()
        penalty.add_(squares(net, step, rank))
        alias.mul_(0.5)
        return penalty.full_tensor() if step and isinstance(penalty, DTensor) else penalty

    twins = Twins().sharded(mesh_of("cpu")).train(loss, steps=2)
    twins.train(lambda net, step, rank: (net.head.weight * (1 + rank)).square().sum(), steps=1)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_penalty_on_the_shards(device):
    def with_spare():
        net = Net()
        net.blocks[2][0].spare = nn.Parameter(torch.randn(6))
        return net

    def loss(net, step, rank):
        sums = [param.square().sum() for param in net.parameters()]
        decay = sum(each.full_tensor() if isinstance(each, DTensor) else each for each in sums)
        return 0.1 * decay + squares(net, step, rank)

    with no_races(device):
        twins = Twins(with_spare).sharded(mesh_of(device)).train(loss, steps=2)
    twins.train(lambda net, step, rank: net.head.bias.sum() + squares(net, step, rank), steps=1)
