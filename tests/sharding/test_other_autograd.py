"""`torch.func`, hooks on one rank, the memory of checkpoints, and threads."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, batch, mesh_of, squares


def dual(net, x):
    with forward_ad.dual_level():
        output, slope = forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.cos())))
    return output * slope.detach()


def with_stand_in(net, x):
    return torch.func.functional_call(net, {"head.bias": x[0, :2]}, (x,))


TRANSFORMS = {
    "jvp": lambda net, x: torch.mul(*torch.func.jvp(net, (x,), (x.cos(),))),
    "dual": dual,
    "vmap": lambda net, x: torch.func.vmap(net)(x),
    "grad": lambda net, x: torch.func.grad(lambda x: net(x).square().sum())(x),
    "vjp": lambda net, x: torch.func.vjp(net, x)[1](x[:, :2])[0],
    "jacrev": lambda net, x: torch.func.vmap(torch.func.jacrev(net))(x),
    "jacfwd": lambda net, x: torch.func.jacfwd(net)(x[0]),
    "functional_call": with_stand_in,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@on_ranks(2)
def test_torch_func(name):
    def loss(net, step, rank):
        return TRANSFORMS[name](net, batch(step, rank, net)).square().mean()

    Twins().sharded(mesh_of("cpu")).train(loss)


@on_ranks(2, devices=ALL_DEVICES)
def test_hooks_on_one_rank_cause_no_collective(device):
    twins, seen = Twins().sharded(mesh_of(device)), []
    if dist.get_rank() == 0:
        for param in twins.model.parameters():
            param.register_hook(lambda grad: seen.append(grad.reshape(-1).max().item()))
            param.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.std().item()))
        with pytest.warns(UserWarning, match="Not every rank has this hook"):
            twins.train()
        assert len(seen) == 3 * 2 * len(list(twins.plain.parameters()))
    else:
        twins.train()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("span", [1, 4])
@on_ranks(2)
def test_no_pattern_of_checkpoints_keeps_every_unit_gathered(reentrant, span):
    wholes, counts = {}, []

    def count(module, args):
        wholes[module] = module.weight
        held = [w for w in wholes.values() if w.untyped_storage().size() or w.grad is not None]
        counts.append(len(held))

    class Checkpointed(Net):
        def part(self, x, start):
            for block in self.blocks[start : start + span]:
                x = x + block(x)
            return x

        def forward(self, x):
            x = self.stem(x)
            for start in range(0, len(self.blocks), span):
                x = checkpoint(self.part, x, start, use_reentrant=reentrant)
            return self.head(x)

    twins = Twins(lambda: Checkpointed(depth=8)).sharded(mesh_of("cpu"))
    for block in twins.model.blocks:
        block[0].register_forward_pre_hook(count)
    twins.train(lambda net, step, rank: squares(net, step, rank) - squares(net, 9, rank) / 2)
    assert max(counts) <= 3


@on_ranks(2, devices=("sim",))
def test_the_first_step_of_several_forwards_peaks_no_higher_than_fsdp2(device):
    mesh, peaks = mesh_of(device), []
    for library in fsdp, hp:
        gc.collect()
        before = torch.sim.memory_allocated()
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(8)))
        for unit in (*model, model):
            library.fully_shard(unit, mesh=mesh)
        x = torch.ones(2, 128).to(device)
        torch.sim.reset_peak_memory_stats()
        (model(x).sum() + model(x).sum() + model(x).sum()).backward()
        peaks.append(torch.sim.max_memory_allocated() - before)
        del model, unit, x
    assert peaks[1] <= peaks[0]


class WithLoss(Net):
    def forward(self, x):
        logits = super().forward(x)
        return {"loss": logits.square().mean(), "logits": logits}


@on_ranks(2)
def test_any_thread_may_run_any_part_of_a_step():
    def loss(net, step, rank):
        return net(batch(step, rank, net))["loss"]

    def from_two_threads(net, step, rank):
        return sum(pool.submit(loss, net, step + i, rank).result() for i, pool in enumerate(pools))

    twins = Twins(WithLoss).sharded(mesh_of("cpu"))
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        pools = first, second
        for pool in first, second, first, second:
            pool.submit(twins.train, loss, 1).result()
        twins.train(lambda *args: first.submit(loss, *args).result())
        twins.train(from_two_threads)


@on_ranks(2)
def test_another_graph_is_not_mistaken_for_ours():
    def train_something_else():
        x = torch.ones(3, requires_grad=True)
        sum(x * i for i in range(200)).sum().backward()

    def loss(net, step, rank):
        result = pool.submit(squares, net, step, rank).result()
        if dist.get_rank() == 0:
            thread = threading.Thread(target=train_something_else)
            thread.start()
            thread.join()
        return result

    with ThreadPoolExecutor(1) as pool:
        Twins().sharded(mesh_of("cpu")).train(loss)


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
