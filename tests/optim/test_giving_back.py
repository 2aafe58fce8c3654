"""Phases and colours: the device is really freed, and training goes on as if it had not been."""

import contextlib
import gc
import io

import pytest
import torch
from hypothesis import strategies as st

import hyper_parallel as hp
from examples import train_and_generate
from tests import simdevice
from tests.ranks import ACCELERATORS, ALL_DEVICES, given_on_ranks, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, squares
from tests.support.record import no_races
from tests.support.sampling import IS_QUICK


def buffered():
    net = Net()
    net.register_buffer("table", torch.arange(5.0))
    net.blocks[1].register_buffer("same_table", net.table[1:])
    return net


def adam(net):
    return torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-4)


@on_ranks(2, devices=("sim",))
def test_nothing_stays_on_the_device_and_nothing_grows():
    twins = Twins(buffered).sharded(mesh_of("sim"))
    twins.optimizers = twins.both(adam)
    model, params, sizes = twins.model, list(twins.model.parameters()), []
    for cycle in range(50):
        twins.backward(step=cycle)
        if cycle % 10 == 0:
            twins.step()
        with no_races("sim"), hp.offloaded(model, twins.optimizers[0]):
            assert torch.sim.memory_allocated() == 0
        if cycle % 10 == 1:
            sizes.append((torch.sim.memory_allocated(), torch.sim.pinned_bytes()))
            sizes[-1] += (torch.sim.pinned_allocations(),)
    twins.step()
    assert len(set(sizes)) == 1
    assert all(now is was for now, was in zip(model.parameters(), params, strict=True))
    assert model.table.device.type == "sim" and model.table.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
@on_ranks(2, devices=("sim",))
def test_pending_gradients_survive(shape):
    for options in {}, {"comm_fusion_zero_copy": False}, {"offload_policy": hp.CPUOffloadPolicy()}:
        for switch in "set_requires_gradient_sync", "set_requires_all_reduce":
            twins = Twins(buffered)
            gc.collect()
            twins.sharded(mesh_of("sim", shape), **options).backward(step=7)
            getattr(twins.model, switch)(False)
            twins.backward(step=8)
            with no_races("sim"), hp.offloaded(twins.model):
                assert torch.sim.memory_allocated() == 0
            getattr(twins.model, switch)(True)
            twins.train(steps=1)


@on_ranks(2, devices=("sim",))
def test_weights_move_as_flat_buffers_once():
    model = Twins().sharded(mesh_of("sim")).train(steps=1).model
    down, up = torch.sim.d2h_copies(), torch.sim.h2d_copies()
    state = model.state_dict()
    with simdevice.watch() as report:
        for call in (model.offload_weights,) * 2 + (model.onload_weights,) * 2:
            call()
    assert torch.sim.d2h_copies() - down == torch.sim.h2d_copies() - up <= 8
    assert report.races == [] and report.device_syncs == 0
    assert torch.equal(state["head.weight"].to_local(), model.head.weight.to_local())


@on_ranks(2, devices=ALL_DEVICES)
def test_running_without_memory_names_the_call_to_make(device):
    twins = Twins()
    twins.model.blocks[1][0].weight.color = "expert"
    model = twins.sharded(mesh_of(device)).train(steps=1).model
    for take, give in [
        (model.offload_weights, model.onload_weights),
        (lambda: model.clear_param_storage("expert"), model.reset_param_storage),
        (model.free_grad_buffers, model.build_grad_buffers),
    ]:
        take()
        with pytest.raises(RuntimeError, match=rf"{give.__name__}\(\)"):
            squares(model, 0, 0).backward()
        for name, value in model.state_dict().items():
            twins.close(name, value, twins.plain.get_parameter(name))
        give()
        twins.train(steps=1)


@on_ranks(2, devices=("sim",))
def test_clearing_a_colour_frees_its_bytes_and_no_others():
    twins = Twins()
    model = twins.model
    model.blocks[0][0].weight.color = "expert"
    model.blocks[2][0].weight.color = {"color": "expert"}
    model.head.weight.color = "head"
    twins.sharded(mesh_of("sim")).train(steps=1)
    start = torch.sim.memory_allocated()
    for color in None, "unused":
        model.clear_param_storage(color)
    assert torch.sim.memory_allocated() == start
    for _ in range(2):
        model.clear_param_storage("expert")
        assert start - torch.sim.memory_allocated() == 2 * 6 * 7 * 4
    with hp.offloaded(model):
        pass
    assert start - torch.sim.memory_allocated() == 2 * 6 * 7 * 4
    model.reset_param_storage()
    assert torch.sim.memory_allocated() == start
    twins.train(steps=1)


class Machine:
    """Each rule acts on the sharded model, and tracks what must then be refused."""

    def __init__(self, mesh, swap, path):
        self.twins, self.path, self.saved = Twins(buffered), path, None
        self.model = self.twins.model
        self.model.blocks[1][0].weight.color = "expert"
        self.twins.sharded(mesh)
        self.optimizer, plain = self.twins.both(adam)
        if swap:
            config = hp.SwapOptimizerConfig(swap_times=3, min_numel=1)
            self.optimizer = hp.swap_optimizer(self.optimizer, config)
        self.twins.optimizers = [self.optimizer, plain]
        self.owed = set()
        self.calls = {
            "onload_weights": (self.model.offload_weights, self.model.onload_weights),
            "reset_param_storage": (
                lambda: self.model.clear_param_storage("expert"),
                self.model.reset_param_storage,
            ),
            "build_grad_buffers": (self.free_gradients, self.model.build_grad_buffers),
            "onload_optimizer_states": (
                lambda: hp.offload_optimizer_states(self.optimizer),
                lambda: hp.onload_optimizer_states(self.optimizer),
            ),
        }

    def free_gradients(self):
        self.model.free_grad_buffers()
        self.twins.plain.zero_grad()

    def take(self, number):
        name = list(self.calls)[number % 4]
        self.calls[name][0]()
        self.owed.add(name)

    def give(self, number):
        for name in sorted(self.owed)[number % 2 :] or [list(self.calls)[number % 4]]:
            self.calls[name][1]()
            self.owed.discard(name)

    def refused(self, allowed):
        owed = self.owed - {allowed}
        return (
            pytest.raises(RuntimeError, match="|".join(owed)) if owed else contextlib.nullcontext()
        )

    def backward(self, number):
        with self.refused("onload_optimizer_states"):
            self.twins.backward(step=number)

    def step(self, number):
        with self.refused("build_grad_buffers"):
            self.twins.step()

    def lend(self, number):
        with hp.offloaded(self.model, self.optimizer):
            self.twins.check_weights()
            if number % 2:
                self.save(number)

    def save(self, number):
        hp.save_checkpoint(self.path, self.model, self.optimizer, keep=1)
        plain = self.twins.plain.state_dict(), self.twins.optimizers[1].state_dict()
        self.saved = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, plain)

    def load(self, number):
        if self.saved is not None:
            hp.load_checkpoint(self.path, self.model, self.optimizer)
            weights, state = torch.utils._pytree.tree_map_only(
                torch.Tensor, torch.clone, self.saved
            )
            self.twins.plain.load_state_dict(weights)
            self.twins.optimizers[1].load_state_dict(state)


@on_ranks(2, devices=ACCELERATORS)
def test_any_sequence_of_phases_steps_and_checkpoints(device, tmp_path):
    """A state machine driven by a drawn list, since every rank must take the same path."""
    mesh = mesh_of(device)
    rules = st.sampled_from(["take", "give", "backward", "step", "lend", "save", "load"])
    scripts = st.lists(st.tuples(rules, st.integers(0, 11)), min_size=6, max_size=14)

    @given_on_ranks(swap=st.booleans(), script=scripts, max_examples=4 if IS_QUICK else 8)
    def check(swap, script):
        machine = Machine(mesh, swap, tmp_path)
        ending = [("give", 0), ("backward", 0), ("step", 0)]
        with no_races(device):
            for rule, number in [("backward", 0), ("step", 0), *script, *ending]:
                getattr(machine, rule)(number)
                machine.twins.check_weights()

    check()


@on_ranks(2, devices=ACCELERATORS)
def test_the_example_that_alternates_with_generation_learns():
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        train_and_generate.main(rounds=12)
    if torch.distributed.get_rank() == 0:
        _, first, _, last = printed.getvalue().split()
        assert float(last) > 2 * float(first)


@on_ranks(2, devices=ACCELERATORS)
def test_a_state_dict_read_while_offloaded_is_not_overwritten(device):
    twins = Twins().sharded(mesh_of(device))
    with hp.offloaded(twins.model):
        kept = twins.model.state_dict()["stem.weight"]
    values = twins.plain.stem.weight.clone()
    with hp.offloaded(twins.train(steps=1).model):
        twins.close("kept", kept, values)
