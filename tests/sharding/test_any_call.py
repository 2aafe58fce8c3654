"""The model may be used in any order: evaluated, copied, converted, loaded, interrupted."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.test_same_numbers import OFFLOADS
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, sgd, shard, squares, whole
from tests.support.record import logged, no_races, units


def shows_shards(model):
    return all(isinstance(param, DTensor) for param in model.parameters())


def same_output(twins, call=lambda net, x: net(x)):
    twins.close("output", *twins.both(lambda net: call(net, batch(5, twins.rank, net))))


class Generating(Net):
    def piecewise(self, x):
        return self.head(self.blocks[1][2](self.blocks[1][0](self.blocks[0](self.stem(x)))))

    def project(self, x):
        return x @ self.stem.weight


@on_ranks(2, devices=ALL_DEVICES)
def test_methods_other_than_forward(device):
    twins = Twins(Generating).sharded(mesh_of(device))
    hp.register_fsdp_forward_method(twins.model, "project")
    for method in "piecewise", "project", "forward":
        with torch.no_grad():
            same_output(twins, lambda net, x, method=method: getattr(net, method)(x))
        assert shows_shards(twins.model)
        twins.train(lambda n, s, r, m=method: getattr(n, m)(batch(s, r, n)).tanh().sum(), steps=2)


@on_ranks(2, devices=ALL_DEVICES)
def test_evaluation_at_any_point(device):
    for mode in torch.inference_mode, torch.no_grad:
        for offload in OFFLOADS:
            twins = Twins().sharded(mesh_of(device), offload_policy=offload)
            with no_races(device):
                for step in range(2):
                    with mode():
                        same_output(twins)
                    assert shows_shards(twins.model)
                    loss = squares(twins.model, step, twins.rank)
                    with mode():
                        same_output(twins)
                    loss.backward()
                    (sum(squares(twins.plain, step, rank) for rank in range(2)) / 2).backward()
                    twins.step()


@on_ranks(2, devices=ALL_DEVICES)
def test_edits_to_the_shards_reach_the_next_forward(device):
    bf16 = {"mp_policy": hp.MixedPrecisionPolicy(torch.bfloat16)}
    for options in {}, {"offload_policy": OFFLOADS[1]}, {"offload_policy": OFFLOADS[1], **bf16}:
        twins = Twins(tolerance=0.03).sharded(
            mesh_of(device), reshard_after_forward=False, **options
        )
        shards = twins.both(lambda net: list(net.parameters()))
        with no_races(device):
            for mode in torch.no_grad, torch.enable_grad, torch.no_grad:
                with mode():
                    same_output(twins, lambda net, x: net(x).float())
                assert shows_shards(twins.model)  # the graph is gone, so no backward is pending
                with torch.no_grad():
                    for param in (*shards[0], *shards[1]):
                        param.mul_(-0.5)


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


@on_ranks(2, devices=ALL_DEVICES)
def test_deepcopy_is_an_independent_sharded_model(device):
    for offload in OFFLOADS:
        twins, mesh = Twins(Generating), mesh_of(device)
        twins.both(lambda net: setattr(net.blocks[2][0], "weight", net.blocks[0][0].weight))
        hp.fully_shard(list(twins.model.blocks[:2]), mesh, offload_policy=offload)
        hp.fully_shard(twins.model.blocks[2], mesh, offload_policy=offload)
        hp.fully_shard(twins.model, mesh, offload_policy=offload)
        hp.register_fsdp_forward_method(twins.model, "project")
        twins.train(steps=1)
        pending = squares(twins.model, 0, 0)
        copies = copy.copy(twins)
        copies.model, copies.plain, copies.optimizers = *twins.both(copy.deepcopy), None
        del pending
        assert copies.model.blocks[2][0].weight is copies.model.blocks[0][0].weight
        copies.train(steps=2)
        with torch.no_grad():
            same_output(copies, lambda net, x: net.piecewise(net.project(x)))
        twins.check_weights()
        twins.train(steps=1)
    with pytest.raises(TypeError, match="save_checkpoint"):
        pickle.dumps(twins.model)


def storages(model):
    return {param.to_local().untyped_storage().data_ptr() for param in model.parameters()}


@on_ranks(2, devices=ALL_DEVICES)
def test_meta_then_to_empty_then_load(device):
    for offload, home in zip(OFFLOADS, (device, "cpu"), strict=True):
        twins = Twins()
        source = shard(twins.model, mesh_of(device), offload_policy=offload)
        for state, assign in (source.state_dict(), False), (twins.plain.state_dict(), True):
            with torch.device("meta"):
                twins.model = shard(Net(), mesh_of(device), offload_policy=offload)
            if not assign:
                twins.model.to_empty(device=home)
            twins.model.load_state_dict(state, assign=assign)
            twins.optimizers = None
            twins.train(steps=1)


@on_ranks(2, devices=ALL_DEVICES)
def test_state_dict_aliases_the_live_shards(device):
    for offload in OFFLOADS:
        twins = Twins().sharded(mesh_of(device), offload_policy=offload)
        early = twins.model.state_dict()
        twins.train(steps=1)
        pending = squares(twins.model, 0, 0)
        file = io.BytesIO()
        torch.save(twins.model.state_dict(), file)
        file.seek(0)
        for state in early, torch.load(file), copy.deepcopy(early):
            for name, want in twins.plain.state_dict().items():
                twins.close(name, state[name], want)
        pending.backward()


@on_ranks(2)
def test_shards_that_leave_the_flat_buffer_are_repacked():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    assert len(storages(twins.model)) == 4
    twins.both(lambda net: net.double())
    twins.both(lambda net: net.blocks[1][0].float().double())
    twins.optimizers = None
    twins.train(lambda n, s, r: n(batch(s, r, n).double()).square().mean(), steps=2)
    assert len(storages(twins.model)) == 4


@pytest.mark.parametrize("zero_copy", [True, False])
@on_ranks(2)
def test_an_optimizer_may_rebind_data(zero_copy):
    for shape in (2,), (2, 1):
        twins = Twins().sharded(mesh_of("cpu", shape), comm_fusion_zero_copy=zero_copy)
        assert len(storages(twins.model)) == (4 if zero_copy else 16)
        for step in range(3):
            twins.backward(step=step)
            for param in (*twins.model.parameters(), *twins.plain.parameters()):
                if step == 1 and isinstance(param, DTensor):
                    param._local_tensor.data = (param.data - 0.1 * param.grad).to_local()
                else:
                    param.data = param.data - 0.1 * param.grad
                param.grad = None
            twins.check_weights()


@on_ranks(2, devices=ALL_DEVICES)
def test_a_kept_gradient_never_changes(device):
    for offload in OFFLOADS:
        twins = Twins().sharded(mesh_of(device), offload_policy=offload)
        twins.backward()
        kept = twins.both(lambda net: net.blocks[1][0].weight.grad)
        twins.step()
        twins.train(steps=2)
        twins.close("kept", *kept)


@on_ranks(2, devices=ALL_DEVICES)
def test_unshard_prefetch_and_reshard(device):
    twins = Twins().sharded(mesh_of(device))
    block, plain = twins.model.blocks[0], twins.plain.blocks[0]
    state = hp.get_hsdp_state(block)
    handle = block.unshard(async_op=True)
    assert isinstance(handle, hp.UnshardHandle) and state.is_shard
    handle.wait()
    assert not state.is_shard and block[0].weight is state.hsdp_params[0].unsharded_param
    twins.close("weight", block[0].weight, plain[0].weight)
    with torch.no_grad():
        twins.both(lambda net: net.blocks[0][0].weight.mul_(2))
    twins.close("edited", block.state_dict()["0.weight"], plain[0].weight)
    block.reshard()
    assert state.is_shard and block[0].weight is state.hsdp_params[0].sharded_param
    twins.check_weights()

    with logged() as lines, torch.no_grad():
        block.prefetch()
        same_output(twins)
    assert units(lines, "gather") == ["blocks.0", "Net", "blocks.1", "blocks.2"]

    twins.backward()
    twins.optimizers = twins.both(sgd)
    block.unshard()
    for optimizer in twins.optimizers:
        optimizer.step()
    same_output(twins)


@on_ranks(2, devices=ALL_DEVICES)
def test_staying_gathered_between_micro_batches(device):
    twins = Twins().sharded(mesh_of(device), reshard_after_forward=False)

    def before(last):
        twins.model.set_reshard_after_backward(last)
        twins.model.set_requires_gradient_sync(last)

    with logged() as lines:
        twins.train(steps=2, micro_batches=3, before_micro_batch=before)
    assert len(units(lines, "gather")) == len(units(lines, "reduce-scatter")) == 2 * 4
    twins.model.set_reshard_after_backward(False)
    twins.train()  # the optimizer's step makes what was kept stale


@on_ranks(2, devices=ALL_DEVICES)
def test_grad_scaler_skips_on_all_ranks_together(device):
    for offload in OFFLOADS:
        twins = Twins()
        model = twins.model
        twins.sharded(mesh_of(device), offload_policy=offload, replicate_params={model.stem.weight})
        optimizer, scaler = sgd(model), torch.amp.GradScaler(device, init_scale=8)
        scaler.scale(squares(model, 0, twins.rank)).backward()
        if twins.rank == 1:
            model.head.weight.grad.to_local().fill_(float("inf"))
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
        twins.check_weights()

        optimizer.zero_grad()
        scaler.scale(squares(model, 0, twins.rank)).backward()
        scaler.step(optimizer)
        (sum(squares(twins.plain, 0, rank) for rank in range(2)) / 2).backward()
        sgd(twins.plain).step()
        twins.check_weights()


@on_ranks(2, devices=ALL_DEVICES)
def test_main_grad(device):
    policy = hp.MixedPrecisionPolicy(torch.bfloat16, apply_grad_on_fp32_main_grad=True)
    for dtype in torch.float32, torch.bfloat16:
        for offload in OFFLOADS:
            layer = nn.Linear(DIM, 3, bias=False, dtype=dtype)
            hp.fully_shard(layer, mesh_of(device), mp_policy=policy, offload_policy=offload)
            optimizer = sgd(layer)
            for value in 256.0, 0.5, 0.25:  # bfloat16 would round the sum to 256
                layer(torch.full((1, DIM), value, device=device)).sum().backward()
            assert layer.weight.main_grad is layer.weight.grad
            assert torch.equal(whole(layer.weight.main_grad), torch.full((3, DIM), 256.75))
            if dtype == torch.bfloat16:
                with pytest.raises(RuntimeError, match="main_grad, which SGD does not know"):
                    optimizer.step()
            optimizer.zero_grad()
            assert layer.weight.main_grad is None


@on_ranks(2)
def test_a_prefetch_is_good_for_one_forward():
    twins = Twins().sharded(mesh_of("cpu"))
    with torch.no_grad():
        twins.model.prefetch()
        same_output(twins)
        twins.both(lambda net: net.stem.weight.mul_(0.5))
        same_output(twins)
