"""A model cut into stages under torch's schedules, beside the plain model that it must equal."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import PipelineScheduleSingle
from torch.distributed.tensor import DTensor

import hyper_parallel as hp
from tests.support.oracle import DIM, own_chunk, sgd, whole

SCHEDULES = [name for name in pipelining.__all__ if name.startswith("Schedule")]
IN_A_V = ("ScheduleZBVZeroBubble", "ScheduleDualPipeV")


class Block(nn.Sequential):
    def __init__(self):
        up, norm = nn.Linear(DIM, 10), nn.LayerNorm(DIM, bias=False)
        nn.init.uniform_(norm.weight, 0.1, 0.3)  # small, or rounding errors grow with the depth
        super().__init__(up, nn.Tanh(), nn.Linear(10, DIM, bias=False), norm)

    def forward(self, x):
        return x + super().forward(x)


class Part(nn.Module):
    """Some of a model's layers, under the names that they have in the whole."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleDict(layers)

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def grid(device, shape=(2, 2), names=("pp", "dp")):
    return hp.init_device_mesh(device, shape, mesh_dim_names=names)


def mse(output, target):
    return F.mse_loss(output.float(), target)


def check_close(name, got, want, tolerance=1e-5):
    limit = tolerance * (1 + want.abs().max())
    if isinstance(got, DTensor) and got.device_mesh.mesh_dim_names[-1] in ("dp", "shard"):
        got, want = got.to_local(), own_chunk(want, got)  # far quicker than gathering
    error = (whole(got) - want).abs()
    assert (error <= limit).all(), f"{name} is off by {error.max()}"


class Pipeline:
    """`shard(part)` is called on each of this rank's stages, which have three layers each."""

    def __init__(
        self, name, mesh, shard, *, per_rank=2, micro_batches=4, layer=Block, width=DIM, **options
    ):
        kind = getattr(pipelining, name)
        is_single = issubclass(kind, PipelineScheduleSingle)
        self.mesh, self.micro_batches, self.width = mesh, micro_batches, width
        pp, self.device = mesh["pp"], torch.device(mesh.device_type)
        count, rank = pp.size() * (1 if is_single else per_rank), pp.get_local_rank()
        own = [rank, count - 1 - rank] if name in IN_A_V else range(rank, count, pp.size())
        torch.manual_seed(0)
        self.plain = Part({str(index): layer() for index in range(3 * count)})
        options.pop("prepare", id)(self.plain)
        layers = list(copy.deepcopy(self.plain).layers.items())
        parts = [Part(dict(layers[3 * index : 3 * index + 3])) for index in own]
        self.parts = [shard(part) or part for part in parts]
        self._plan = kind, own, count, {"loss_fn": mse, **options}
        self.connect()
        others = [name for name in mesh.mesh_dim_names if name not in ("pp", "tp")]
        self.replicas, self.replica = 1, 0
        for dim in (mesh[name] for name in others):
            self.replicas *= dim.size()
            self.replica = self.replica * dim.size() + dim.get_local_rank()
        self.optimizers = [sgd(net) for net in (*self.parts, self.plain)]
        self.steps = 0

    def connect(self):
        """Make new stages and a new schedule."""
        kind, own, count, options = self._plan
        group = self.mesh["pp"].get_group()
        self.stages = [
            pipelining.PipelineStage(part, index, count, self.device, group=group)
            for part, index in zip(self.parts, own, strict=True)
        ]
        for stage in self.stages if torch.__version__ < "2.12" else ():
            stage._get_init_p2p_neighbors_ops = list  # gloo cannot greet a stage on its own rank
        stages = self.stages[0] if issubclass(kind, PipelineScheduleSingle) else self.stages
        self.schedule = kind(stages, self.micro_batches, **options)

    def batch(self, replica):
        generator = torch.Generator().manual_seed(100 * self.steps + replica)
        return torch.randn(2, 2 * self.micro_batches, self.width, generator=generator)

    def run(self, method="step"):
        """Returns the micro-batches' losses, on the last stage's ranks."""
        x, y = self.batch(self.replica).to(self.device)
        inputs = [x] if any(stage.is_first for stage in self.stages) else []
        losses = []
        last = {"target": y, "losses": losses} if any(s.is_last for s in self.stages) else {}
        getattr(self.schedule, method)(*inputs, **last)
        return [loss.detach() for loss in losses]

    def plain_loss(self, replica):
        x, y = self.batch(replica)
        return mse(self.plain(x), y)

    def backward(self):
        self.run()
        (sum(map(self.plain_loss, range(self.replicas))) / self.replicas).backward()

    def pairs(self):
        for part in self.parts:
            for name, got in part.named_parameters():
                for wrapper in "_checkpoint_wrapped_module.", "_orig_mod.":
                    name = name.replace(wrapper, "")
                yield name, got, self.plain.get_parameter(name)

    def check(self, tolerance=1e-5, *, gradients=True):
        for name, got, want in self.pairs():
            if gradients:
                got, want = got.grad, want.grad
                assert (got is None) == (want is None), f"{name}.grad"
            if want is not None:
                check_close(name, got, want, tolerance)

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1

    def train(self, steps=2, tolerance=1e-5):
        for _ in range(steps):
            self.backward()
            self.check(tolerance)
            self.update()
        return self

    def evaluate(self, tolerance=1e-5):
        if losses := self.run("eval"):
            want = self.plain_loss(self.replica).detach()
            got = torch.stack(losses).mean().cpu()
            torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
        dist.barrier()


def sharding(mesh, fully_shard=hp.fully_shard, before=lambda part: None, **options):
    """Two layers of a stage are units, and the root has the third."""

    def shard(part):
        before(part)
        for layer in list(part.layers.values())[:2]:
            fully_shard(layer, mesh=mesh, **options)
        return fully_shard(part, mesh=mesh, **options)

    return shard
