"""Training goes on after an exception in a forward or a backward."""

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS, shows_shards
from tests.support.oracle import Net, Twins, batch, mesh_of, mlp, squares
from tests.support.record import no_races


class Failure(Exception):
    pass


class Fragile(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fails = mlp(), None

    def forward(self, x):
        def fail(*_):
            raise self.kind

        hidden = self.body[0](x)
        if self.fails == "forward":
            fail()
        if self.fails == "backward":
            hidden.register_hook(fail)
        return self.body[2](hidden.tanh())


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4, devices=ALL_DEVICES)
def test_zero_grad_is_enough_after_an_exception(device, shape):
    for offload in OFFLOADS:
        twins = Twins(lambda: Net(Fragile)).sharded(mesh_of(device, shape), offload_policy=offload)
        model = twins.train(steps=1).model
        for index, when, kind, clear in [
            (1, "forward", Failure, twins.optimizers[0].zero_grad),
            (0, "backward", Failure, twins.optimizers[0].zero_grad),
            (2, "forward", KeyboardInterrupt, model.zero_grad),
            (1, "backward", Failure, lambda model=model: model.zero_grad(set_to_none=False)),
            (2, "backward", Failure, model.reset_iter_state),
        ]:
            with no_races(device):
                model.set_requires_gradient_sync(False)
                squares(model, 8, twins.rank).backward()
                model.set_requires_gradient_sync(True)
                model.blocks[index].fails, model.blocks[index].kind = when, kind
                with pytest.raises(kind):
                    squares(model, 9, twins.rank).backward()
                model.blocks[index].fails = None
                clear()
                assert shows_shards(model)
                twins.train(steps=1)


@on_ranks(2)
def test_training_goes_on_after_the_output_cast_runs_out_of_memory():
    class Expanding(Net):
        def forward(self, x, copies=1):
            return super().forward(x).expand(copies, -1, -1)

    twins = Twins(Expanding)
    for block in twins.model.blocks:
        hp.fully_shard(block)
    hp.fully_shard(twins.model, mp_policy=hp.MixedPrecisionPolicy(output_dtype=torch.float64))
    with pytest.raises(RuntimeError, match="allocate"):
        twins.model(batch(0, 0, twins.model), 1 << 50)
    twins.model.zero_grad()
    twins.train()
