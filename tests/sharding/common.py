"""Options, checks and models that several files of tests use."""

from torch.distributed.tensor import DTensor

import hyper_parallel as hp
from tests.support.oracle import Net, batch

OFFLOADS = [hp.OffloadPolicy(), hp.CPUOffloadPolicy()]


def accumulations(model):
    return [
        None,
        lambda last: None,
        model.set_requires_gradient_sync,
        model.set_requires_all_reduce,
    ]


def shows_shards(model):
    return all(isinstance(param, DTensor) for param in model.parameters())


def same_output(twins, call=lambda net, x: net(x)):
    twins.close("output", *twins.both(lambda net: call(net, batch(5, twins.rank, net))))


class Generating(Net):
    def piecewise(self, x):
        return self.head(self.blocks[1][2](self.blocks[1][0](self.blocks[0](self.stem(x)))))

    def project(self, x):
        return x @ self.stem.weight
