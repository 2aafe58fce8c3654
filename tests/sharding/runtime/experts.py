"""A mixture of experts with a real all-to-all, sharded as torchtitan shards one."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import hyper_parallel as hp
from tests.support.oracle import DIM

EXPERTS = 4


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, received, sent, group):
        ctx.back = sent, received, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.back), None, None, None


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, DIM, 5) / 3)
        self.down = nn.Parameter(torch.randn(EXPERTS, 5, DIM) / 3)

    def forward(self, rows, choices):
        """`choices` count from this rank's first expert. With no rows, no weight is read."""
        out = rows * 0
        for expert in sorted(set(choices)):
            up, down = (w.to_local() if isinstance(w, DTensor) else w for w in (self.up, self.down))
            mask = rows.new_tensor([[each == expert] for each in choices])
            out = out + mask * ((rows @ up[expert]).tanh() @ down[expert])
        return out


class Mixture(nn.Module):
    """Routes each row to one of the `open` experts."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(DIM, EXPERTS), Experts()
        self.open, self.group = list(range(EXPERTS)), None

    def compute(self, rows, choices):
        return self.experts(rows, choices)

    def forward(self, x):
        gates, best = self.router(x).softmax(-1)[:, self.open].max(-1, keepdim=True)
        choices = torch.tensor(self.open)[best.cpu()[:, 0]]
        if self.group is None:
            return gates * self.compute(x, choices.tolist())
        ranks, (choices, order) = self.group.size(), choices.sort(stable=True)
        sent = torch.bincount(choices // (EXPERTS // ranks), minlength=ranks)
        ones = [1] * ranks
        received = AllToAll.apply(sent.to(x.device), ones, ones, self.group).tolist()
        there, back = (received, sent.tolist(), self.group), (sent.tolist(), received, self.group)
        local = AllToAll.apply((choices % (EXPERTS // ranks)).to(x.device), *there).tolist()
        rows = AllToAll.apply(x[order.to(x.device)], *there)
        return (
            gates * AllToAll.apply(self.compute(rows, local), *back)[order.argsort().to(x.device)]
        )


def meshes(device, degree):
    """The dense mesh, and the same ranks as `(efsdp, ep)`."""
    world = dist.get_world_size()
    dense = hp.init_device_mesh(device, (world,), mesh_dim_names=("shard",))
    names = ("efsdp", "ep")
    return dense, hp.init_device_mesh(device, (world // degree, degree), mesh_dim_names=names)


def spread(mixture, mesh):
    mixture.group = mesh.get_group()
    for name, param in list(mixture.experts.named_parameters()):
        spread_out = distribute_tensor(param.detach(), mesh, [Shard(0)], src_data_rank=None)
        setattr(mixture.experts, name, nn.Parameter(spread_out))


def shard_mixture(mixture, dense, sparse, *, conditional=False, **options):
    """The experts are a unit of their own, inside the mixture's."""
    spread(mixture, sparse["ep"])
    hp.fully_shard(mixture.experts, sparse["efsdp"], conditional=conditional, **options)
    mixture.experts.set_gradient_divide_factor(dense.size())
    hp.fully_shard(mixture, dense, **options)


def shard_model(model, dense, sparse, *, conditional=False, **options):
    for mixture in model.blocks:
        shard_mixture(mixture, dense, sparse, conditional=conditional, **options)
    return hp.fully_shard(model, dense, **options)
