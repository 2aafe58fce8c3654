"""Mixed precision keeps what the program relies on in a unit's inputs and buffers."""

import dataclasses

import torch
from torch import nn

import hyper_parallel as hp
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp

BF16 = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@dataclasses.dataclass
class Notes:
    latest: torch.Tensor


SHARED = [
    (lambda x: {"latest": x}, lambda d: d["latest"], lambda d, x: d.update(latest=x)),
    (lambda x: [x], lambda entries: entries[-1], list.append),
    (Notes, lambda notes: notes.latest, lambda notes, x: setattr(notes, "latest", x)),
    (lambda x: (x, [x]), lambda pair: pair[1][-1], lambda pair, x: pair[1].append(x)),
]


@on_ranks(2, devices=ALL_DEVICES)
def test_blocks_share_a_container_under_bf16(device):
    for make, read, write in SHARED:

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = mlp()

            def forward(self, x, shared, read=read, write=write):
                out = self.body(x + 3 * read(shared).to(x.dtype))
                write(shared, out.float())
                return out

        def loss(net, step, rank, make=make, read=read):
            x = batch(step, rank, net)
            output = net(x, shared := make(x / 2))
            assert read(shared).dtype == torch.float32
            return output.float().square().mean() + read(shared).mean()

        twins = Twins(lambda: Net(Block), tolerance=0.02)
        twins.sharded(mesh_of(device), mp_policy=BF16).train(loss, steps=2)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(DIM))
        self.layer = nn.Linear(DIM, DIM)

    def forward(self, x):
        return self.layer(x * self.scale)


@on_ranks(2)
def test_modules_with_fp32_buffers_under_bf16():
    def normed():
        return nn.Sequential(nn.Linear(DIM, DIM, bias=False), nn.BatchNorm1d(DIM), nn.Tanh())

    for block in normed, Scaled:
        twins = Twins(lambda block=block: Net(block, depth=2), tolerance=0.04)
        twins.sharded(mesh_of("cpu"), mp_policy=BF16).train(steps=2)
        buffers = [buffer for buffer in twins.model.buffers() if buffer.is_floating_point()]
        assert {buffer.dtype for buffer in buffers} == {torch.float32}


@on_ranks(1, devices=ACCELERATORS)
def test_a_packed_sequence_keeps_its_sizes_on_the_host(device):
    class Reading(nn.Linear):
        def forward(self, packed):
            return packed.batch_sizes.device.type, packed.data.device.type

    layer = hp.fully_shard(Reading(3, 3), mesh_of(device))
    assert layer(nn.utils.rnn.pack_sequence([torch.ones(2, 3)])) == ("cpu", device)
