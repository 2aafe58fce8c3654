"""Small uneven models, and the plain model in one process that sharded training must equal."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import hyper_parallel as hp
from hyper_parallel.comm.shared.connect import SWITCH
from hyper_parallel.torch_internals import dtensor

DIM = 7


def mesh_of(device, shape=None):
    shape = shape or (dist.get_world_size(),)
    names = ("replicate", "shard")[-len(shape) :]
    return hp.init_device_mesh(device, shape, mesh_dim_names=names)


def use_transport(name):
    """For this rank's CPU groups that have not been used yet: "shared memory" or "gloo"."""
    os.environ[SWITCH] = {"shared memory": "1", "gloo": "0"}[name]


def whole(tensor):
    """On the host, wherever the shards are."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        local = tensor.to_local().to(tensor.device_mesh.device_type, copy=True)
        tensor = dtensor.wrap(local, dtensor.spec_of(tensor)).full_tensor()
    return tensor.cpu()


def own_chunk(plain, sharded):
    placement, mesh = sharded.placements[-1], sharded.device_mesh
    if placement.is_replicate():
        return plain
    chunks = plain.chunk(mesh.size(mesh.ndim - 1), placement.dim)
    rank = mesh.get_coordinate()[-1]
    return chunks[rank] if rank < len(chunks) else plain.narrow(placement.dim, 0, 0)


def mlp(hidden=11):
    return nn.Sequential(nn.Linear(DIM, hidden), nn.Tanh(), nn.Linear(hidden, DIM))


class Net(nn.Module):
    """Blocks, each to be a unit, between a stem and a head with fewer rows than most worlds."""

    def __init__(self, block=mlp, depth=3):
        super().__init__()
        self.stem = nn.Linear(DIM, DIM)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(DIM, 2)

    def forward(self, x, *extra):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x, *extra)
        return self.head(x)


def batch(step, rank, net):
    """On the device that `net` computes on."""
    state = hp.get_hsdp_state(net)
    x = torch.randn(4, DIM, generator=torch.Generator().manual_seed(100 * step + rank))
    return x if state is None else x.to(state.mesh_info.device)


def squares(net, step, rank):
    return net(batch(step, rank, net)).float().square().mean()


def shard(model, mesh, **options):
    for block in model.blocks:
        hp.fully_shard(block, mesh, **options)
    return hp.fully_shard(model, mesh, **options)


def sgd(net):
    # With decay and momentum, a zero gradient and a missing one train differently.
    params = list(net.parameters())
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01, foreach=False)


class Twins:
    """A model to shard, and a plain copy that takes the mean of all the ranks' losses."""

    def __init__(self, make=Net, *, tolerance=1e-5, rank=None, ranks=None):
        torch.manual_seed(0)
        self.model = make()
        self.plain = copy.deepcopy(self.model)
        self.tolerance = tolerance
        self.rank = dist.get_rank() if rank is None else rank
        self.ranks = ranks or dist.get_world_size()
        self.optimizers = None

    def sharded(self, mesh, **options):
        shard(self.model, mesh, **options)
        return self

    def both(self, action):
        return [action(net) for net in (self.model, self.plain)]

    def backward(self, loss=squares, step=0, **options):
        loss(self.model, step, self.rank).backward(**options)
        losses = [loss(self.plain, step, rank) for rank in range(self.ranks)]
        (sum(losses) / self.ranks).backward(**options)

    @torch.no_grad()
    def close(self, name, got, want):
        want = want.to_dense()
        assert got.shape == want.shape, name
        if isinstance(got, DTensor) and (got.device_mesh.mesh_dim_names or "?")[-1] == "shard":
            got, want = got.to_local(), own_chunk(want, got)  # far quicker than gathering
        got, limit = whole(got), self.tolerance
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        if not torch.allclose(got, want, limit, limit):
            raise AssertionError(f"{name} is off by {(got - want).abs().max()}")

    def pairs(self):
        for name, want in self.plain.named_parameters(remove_duplicate=False):
            yield name, self.model.get_parameter(name), want

    def check_gradients(self):
        for name, got, want in self.pairs():
            assert (got.grad is None) == (want.grad is None), f"{name}.grad"
            if want.grad is not None:
                self.close(f"{name}.grad", got.grad, want.grad)

    def check_weights(self):
        for name, got, want in self.pairs():
            self.close(name, got, want)

    def step(self, set_to_none=True):
        self.check_gradients()
        self.optimizers = self.optimizers or self.both(sgd)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        self.check_weights()

    def train(self, loss=squares, steps=3, micro_batches=1, before_micro_batch=None):
        for step in range(steps):
            for micro in range(micro_batches):
                if before_micro_batch is not None:
                    before_micro_batch(micro == micro_batches - 1)
                self.backward(loss, step * micro_batches + micro)
            self.step()
        return self
