"""Gradients may take any path, and backward may be called in any way."""

import dataclasses
import functools
import gc
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.distributed import fsdp

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, sgd, squares
from tests.support.record import logged, no_races, units


@dataclasses.dataclass(frozen=True)
class Boxed:
    value: torch.Tensor


CONTAINERS = [
    (lambda t: {"a": [(None, t)]}, lambda c: c["a"][0][1]),
    (Boxed, lambda c: c.value),
    (lambda t: types.SimpleNamespace(value=t), lambda c: c.value),
    (lambda t: lambda: t, lambda c: c()),
    (lambda t: t.view(2, -1, DIM), lambda c: c.mul_(2).view(-1, DIM)),
]


@on_ranks(2, devices=ALL_DEVICES)
def test_outputs_in_any_container_or_changed_in_place(device):
    def build(wrap, unwrap):
        class Wrapping(nn.Sequential):
            def forward(self, x):
                return wrap(super().forward(x))

        class Unwrapping(Net):
            def forward(self, x):
                x = self.stem(x)
                for block in self.blocks:
                    x = x + unwrap(block(x))
                return wrap(x @ x.new_ones(DIM, DIM) + self.head(x).sum())

        return Unwrapping(lambda: Wrapping(*mlp()))

    for wrap, unwrap in CONTAINERS:
        twins = Twins(functools.partial(build, wrap, unwrap))
        twins.sharded(mesh_of(device), reshard_after_forward=True)
        twins.train(lambda n, s, r, u=unwrap: u(n(batch(s, r, n))).tanh().mean(), steps=2)


class Stashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.router = mlp(), mlp()

    def forward(self, x):
        out = self.body(x)
        self.auxiliary = self.router(out).square().mean()
        return out


@on_ranks(2, devices=ALL_DEVICES)
def test_losses_left_on_a_module(device):
    def with_auxiliary(net, step, rank):
        return squares(net, step, rank) + sum(block.auxiliary for block in net.blocks)

    def auxiliary_alone(net, step, rank):
        net(batch(step, rank, net))
        return net.blocks[(step + rank) % 3].auxiliary

    for loss in with_auxiliary, auxiliary_alone:
        for policy in None, False:
            twins = Twins(lambda: Net(Stashing))
            twins.sharded(mesh_of(device), reshard_after_forward=policy).train(loss, steps=2)


@on_ranks(2)
def test_a_unit_may_return_its_parameter():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(9, DIM))

        def forward(self, x):
            return self.table[: len(x)]

    Twins(lambda: Net(Positions)).sharded(mesh_of("cpu")).train()


class Looping(Net):
    def forward(self, x):
        x = self.stem(x)
        for index in 0, 1, 1, 0, 2:
            x = x + self.blocks[index](x)
        return self.head(x)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_unit_called_several_times_is_reduced_once(device):
    twins = Twins(Looping).sharded(mesh_of(device)).train()
    with logged() as lines:
        twins.backward()
    assert units(lines, "reduce-scatter") == ["blocks.2", "blocks.1", "blocks.0", "Looping"]
    assert units(lines, "gather").count("blocks.1") == 2


@on_ranks(2, devices=ALL_DEVICES)
def test_several_forwards_to_one_backward(device):
    def loss(net, step, rank):
        return squares(net, step, rank) * squares(net, step + 9, rank)

    with no_races(device):
        twins = Twins().sharded(mesh_of(device)).train(loss)
    with logged() as lines:
        twins.backward(loss)
    assert len(units(lines, "reduce-scatter")) == 4
    twins.step()
    twins.train()


@on_ranks(2, devices=ALL_DEVICES)
def test_backwards_in_any_order_and_retained_graphs(device):
    for policy in None, False:
        twins = Twins().sharded(mesh_of(device), reshard_after_forward=policy)
        for order in [0, 1, 2], [2, 0], [1, 1, 0]:
            losses = [squares(twins.model, step, twins.rank) for step in range(3)]
            for place, step in enumerate(order):
                losses[step].backward(retain_graph=step in order[place + 1 :])
                (sum(squares(twins.plain, step, rank) for rank in range(2)) / 2).backward()
            twins.step()


def penalty(net, step, rank):
    x = batch(step, rank, net).requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


@on_ranks(2, devices=ALL_DEVICES)
def test_double_backward(device):
    class Forces(Net):
        def forward(self, x):
            x = x.clone().requires_grad_()
            energy = super().forward(x).sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    Twins().sharded(mesh_of(device)).train(penalty)
    Twins(Forces).sharded(mesh_of(device), reshard_after_forward=True).train(steps=2)

    twins = Twins().sharded(mesh_of(device))
    waiting = penalty(twins.model, 0, twins.rank)
    twins.backward(step=1)
    waiting.backward()
    (sum(penalty(twins.plain, 0, rank) for rank in range(2)) / 2).backward()
    twins.step()


@on_ranks(2)
def test_backward_for_chosen_inputs():
    twins = Twins().sharded(mesh_of("cpu"))
    x = batch(0, 0, twins.model).requires_grad_()
    with logged() as lines:
        slopes = twins.both(lambda net: torch.autograd.grad(net(x).sum(), x)[0])
    twins.close("slope", *slopes)
    assert units(lines, "reduce-scatter") == []

    for net in twins.model, twins.plain:
        chosen = list(net.blocks[1].parameters())
        net(x).sum().backward(inputs=chosen)
    twins.check_gradients()


@on_ranks(2, devices=ALL_DEVICES)
def test_autograd_grad_returns_the_gradients_of_shards(device):
    twins = Twins().sharded(mesh_of(device))
    twins.both(lambda net: net.blocks[0].register_forward_hook(lambda *_: 0))  # cuts it out
    chosen = twins.both(lambda n: [n.head.weight, n.blocks[1][0].bias, n.blocks[0][0].bias])

    def loss(net, rank):
        bias = chosen[net is twins.plain][1]
        return squares(net, 0, rank) + bias.square().sum()

    mine, mean = loss(twins.model, twins.rank), (loss(twins.plain, 0) + loss(twins.plain, 1)) / 2
    gathered = twins.model.head.weight  # the root stays gathered until its backward
    assert gathered is not chosen[0][0]
    *got, unused = torch.autograd.grad(mine, chosen[0], retain_graph=True, allow_unused=True)
    assert unused is None and chosen[0][0].grad is None
    for pair in zip(got, torch.autograd.grad(mean, chosen[1][:2], retain_graph=True), strict=True):
        twins.close("gradient", *pair)
    (its,) = torch.autograd.grad(mine, gathered, retain_graph=True)
    twins.close("gathered", its, torch.autograd.grad(mean, chosen[1][0], retain_graph=True)[0])
    with pytest.raises(RuntimeError, match="allow_unused"):
        torch.autograd.grad(mine, chosen[0], retain_graph=True)
    mine.backward()
    mean.backward()
    twins.step()


@on_ranks(2)
def test_autograds_version_checks_still_hold():
    class Spoiled(nn.Linear):
        def forward(self, x):
            return super().forward(x).exp().add_(1)

    spoiled = Twins(lambda: Net(lambda: Spoiled(DIM, DIM))).sharded(mesh_of("cpu")).model
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares(spoiled, 0, 0).backward()

    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    stale = squares(twins.model, 0, 0)
    twins.train(steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()

    stale = squares(twins.model, 0, 0)
    twins.model.load_state_dict(twins.plain.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@on_ranks(2)
def test_one_forward_with_a_backward_and_an_optimizer_for_each_head():
    class ActorCritic(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = mlp(), mlp()

        def forward(self, x):
            return torch.distributions.Normal(self.actor(x), 1.0), self.critic(x)

    twins = Twins(ActorCritic)
    hp.fully_shard(twins.model, mesh_of("cpu"))
    for net in twins.model, twins.plain:
        actor, critic = sgd(net.actor), sgd(net.critic)
        policy, value = net(batch(0, 0, net))
        value.square().mean().backward()
        critic.step()
        policy.log_prob(torch.zeros(4, DIM)).mean().backward()
        actor.step()
    twins.check_weights()


@on_ranks(2)
def test_torch_func_inside_a_unit():
    class Slope(nn.Sequential):
        def forward(self, x):
            return torch.func.grad(lambda x: nn.Sequential.forward(self, x).sum())(x)

    Twins(lambda: Net(lambda: Slope(*mlp()))).sharded(mesh_of("cpu")).train(steps=2)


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
def test_a_hook_on_one_rank_sees_the_whole_gradient_of_its_batch(device):
    def reading_head(net, step, rank):
        reads = sum((net.head.weight @ row).square().sum() for row in batch(step, rank, net))
        return reads + squares(net, step, rank)

    twins, seen = Twins().sharded(mesh_of(device)), {}
    for name, param in twins.model.named_parameters() if twins.rank == 0 else ():
        param.register_hook(lambda grad, name=name: seen.update({name: grad.cpu()}))
    for step, loss in enumerate((squares, reading_head, reading_head)):
        plain = dict(twins.plain.named_parameters())
        own = torch.autograd.grad(loss(twins.plain, step, 0), list(plain.values()))
        twins.backward(loss, step)
        twins.step()
        for name, want in zip(plain, own, strict=True) if twins.rank == 0 else ():
            twins.close(name, seen.pop(name), want)


@on_ranks(2)
def test_hooks_that_cannot_be_honoured_raise():
    def fails(add_hook, message, loss=squares):
        model = Twins().sharded(mesh_of("cpu")).model
        add_hook(model)
        with pytest.raises(RuntimeError, match=message):
            loss(model, 0, 0).backward()

    def hook(tensor):
        return tensor * 2

    hook.__qualname__ = f"hook of rank {dist.get_rank()}"
    fails(lambda net: net.head.bias.register_hook(hook), "cannot change the gradient")
    fails(lambda net: net.head.bias.register_post_accumulate_grad_hook(hook), "Not every rank")

    def with_penalty(net, step, rank):
        return (net.head.weight @ batch(step, rank, net)[0]).sum() + net.head.weight.norm()

    fails(lambda net: net.head.weight.register_hook(hook), "gradient of a penalty", with_penalty)

    def freeze_from_hook(net):
        net.head.weight.register_hook(lambda _: [net.blocks[0].requires_grad_(False)].clear())

    fails(freeze_from_hook, r"has frozen blocks\.0\.0\.weight")


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
@on_ranks(2, devices=ALL_DEVICES)
def test_stepping_in_a_hook_frees_gradients_unit_by_unit(device, shape):
    twins, alive = Twins(lambda: Net(depth=6)).sharded(mesh_of(device, shape)), []
    own = {param: torch.optim.SGD([param], 0.1, 0.9) for param in twins.model.parameters()}
    optimizer = torch.optim.SGD(twins.plain.parameters(), 0.1, 0.9)

    def step_now(param):
        alive.append(sum(each.grad is not None for each in own))
        own[param].step()
        own[param].zero_grad()

    def twice(net, step, rank):
        return squares(net, step, rank) + squares(net, 9, rank)

    for param in own:
        param.register_post_accumulate_grad_hook(step_now)
    for step, loss in enumerate([squares, twice, squares]):
        twins.backward(loss, step)
        optimizer.step()
        optimizer.zero_grad()
        twins.check_weights()
    assert len(alive) == 3 * len(own) and max(alive) <= 3 * 4  # of 7 units, with 4 each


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
