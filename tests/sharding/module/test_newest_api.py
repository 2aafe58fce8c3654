"""The newest FSDP2's interface, on whichever torch is installed."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp._fully_shard import _fsdp_common

import hyper_parallel as hp
from hyper_parallel.planner.inventory import take_inventory
from hyper_parallel.sharding.policies import KNOWN_FIELDS
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, sgd, shard, squares
from tests.support.record import logged, no_races, units

BF16, FP32 = torch.bfloat16, torch.float32
SINCE_2_15 = torch.__version__ >= "2.15"


def test_we_know_every_field_of_the_installed_torchs_options():
    for argument, kind in [
        ("mp_policy", fsdp.MixedPrecisionPolicy),
        ("offload_policy", fsdp.OffloadPolicy),
        ("offload_policy", fsdp.CPUOffloadPolicy),
        ("dp_mesh_dims", getattr(fsdp, "DataParallelMeshDims", None)),
        ("shard_placement_fn's result", getattr(_fsdp_common, "ShardPlacementResult", None)),
    ]:
        if kind is not None:
            assert {each.name for each in dataclasses.fields(kind)} <= KNOWN_FIELDS[argument]
    theirs = {kind for kind in fsdp.OffloadPolicy.__subclasses__() if "torch." in kind.__module__}
    assert theirs == {fsdp.CPUOffloadPolicy}


@on_ranks(1)
def test_what_a_later_torch_adds_is_refused_by_name(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Precision(fsdp.MixedPrecisionPolicy):
        buffer_dtype: torch.dtype | None = None

    @dataclasses.dataclass
    class Offload(fsdp.CPUOffloadPolicy):
        disks: list = dataclasses.field(default_factory=list)

    with pytest.raises(ValueError, match=r"mp_policy sets Precision\.buffer_dtype"):
        hp.fully_shard(Net(), mp_policy=Precision(buffer_dtype=BF16))
    with pytest.raises(ValueError, match=r"Precision\.buffer_dtype"):
        hp.plan(Net(), devices=2, memory="1GB", mp_policy=Precision(buffer_dtype=BF16))
    with pytest.raises(ValueError, match=r"offload_policy sets Offload\.disks"):
        hp.fully_shard(Net(), offload_policy=Offload(disks=["a"]))
    monkeypatch.setattr(fsdp.FSDPModule, "set_warp", lambda self, factor: None, raising=False)
    model = hp.fully_shard(Net(), mp_policy=Precision(), offload_policy=Offload(pin_memory=False))
    with pytest.raises(NotImplementedError, match=r"FSDPModule\.set_warp"):
        model.set_warp(9)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.linear = nn.Parameter(torch.rand(DIM)), nn.Linear(DIM, DIM, bias=False)

    def forward(self, x):
        self.seen = self.scale.dtype, self.linear.weight.dtype, x.dtype
        return self.linear((x * self.scale).to(x.dtype))


def keep_vectors(param):
    return param.dtype if param.shape == (DIM,) else None


@on_ranks(2, devices=ALL_DEVICES)
def test_some_parameters_keep_their_dtype(device):
    has_field = "param_dtype_override_fn" in fsdp.MixedPrecisionPolicy.__dataclass_fields__
    for library in (hp, fsdp) if has_field else (hp,):
        policy = library.MixedPrecisionPolicy(BF16, FP32, param_dtype_override_fn=keep_vectors)
        twins = Twins(lambda: nn.Sequential(Normed(), Normed()), tolerance=1e-2)
        for module in *twins.model, twins.model:
            hp.fully_shard(module, mesh_of(device), mp_policy=policy)
        with no_races(device):
            twins.train(steps=2)
        assert [block.seen for block in twins.model] == [(FP32, BF16, BF16)] * 2
        planned = take_inventory(nn.Sequential(Normed()), policy).groups
        assert {group.shapes[0]: group.compute_dtype for group in planned} == {
            (DIM,): FP32,
            (DIM, DIM): BF16,
        }


@on_ranks(1)
def test_a_bad_override_names_its_parameter():
    for answer in torch.float16, "float32":
        policy = hp.MixedPrecisionPolicy(BF16, param_dtype_override_fn=lambda _, a=answer: a)
        with pytest.raises(ValueError, match=r"param_dtype_override_fn returned .* for scale"):
            hp.fully_shard(Normed(), mp_policy=policy)
    first, second = Normed(), Normed()
    second.scale = first.scale
    exempting = hp.MixedPrecisionPolicy(BF16, param_dtype_override_fn=keep_vectors)
    hp.fully_shard(first, mp_policy=exempting)
    with pytest.raises(ValueError, match=r"scale is tied.*same function"):
        hp.fully_shard(second, mp_policy=hp.MixedPrecisionPolicy(BF16))
    hp.fully_shard(second, mp_policy=exempting)


@pytest.mark.parametrize(
    ("dtype", "param_dtype", "grad_dtype"),
    [(FP32, BF16, "unset"), (BF16, None, FP32), (FP32, BF16, BF16), (FP32, BF16, None)],
)
@on_ranks(2)
def test_no_reduce_dtype_means_what_the_installed_torch_means(dtype, param_dtype, grad_dtype):
    results, policy = [], fsdp.MixedPrecisionPolicy(param_dtype)
    for library in hp, fsdp:
        model = Twins().model.to(dtype)
        for param in model.parameters() if grad_dtype != "unset" else ():
            param.grad_dtype = grad_dtype
        (planned,) = {group.reduce_dtype for group in take_inventory(model, policy).groups}
        for module in *model.blocks, model:
            library.fully_shard(module, mesh=mesh_of("cpu"), mp_policy=policy)
        model.to("cpu", dtype)  # a conversion must not lose it
        sent = []
        model.set_all_reduce_hook(lambda reduced, sent=sent: sent.append(reduced.dtype))
        model(batch(0, dist.get_rank(), Net()).to(dtype)).float().square().mean().backward()
        assert sent == [planned]
        results.append([param.grad.to_local() for param in model.parameters()])
    if grad_dtype == "unset":
        assert planned == (FP32 if SINCE_2_15 else BF16)
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4, devices=ALL_DEVICES)
def test_the_caller_finalizes_backward(device, shape):
    for offload in hp.OffloadPolicy(), hp.CPUOffloadPolicy():
        twins = Twins().sharded(mesh_of(device, shape), offload_policy=offload)
        model = twins.model
        model.set_manual_backward_finalization(True)
        assert model.finalize_backward() is None  # nothing has run
        for step, async_op in enumerate([False, True, True]):
            model.set_requires_gradient_sync(step == 2)
            model.set_reshard_after_backward(False)
            with logged() as lines, no_races(device):
                for micro in range(2):
                    twins.backward(step=2 * step + micro)
                model.set_requires_gradient_sync(True)
                model.set_reshard_after_backward(True)
                if (handle := model.finalize_backward(async_op=async_op)) is not None:
                    assert isinstance(handle, hp.GradientReductionHandle)
                    handle.wait()
                    handle.wait()
                assert all(hp.get_hsdp_state(m).is_shard for m in (model, *model.blocks))
                twins.step()
            order = ["blocks.2", "blocks.1", "blocks.0", "Net"]
            assert units(lines, "reduce-scatter") == order * (2 if step == 2 else 1)


@on_ranks(2)
def test_finalizing_out_of_turn():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    model = twins.model
    with pytest.raises(RuntimeError, match=r"set_manual_backward_finalization\(True\)"):
        model.finalize_backward()
    for call in (
        model.blocks[0].finalize_backward,
        lambda: model.blocks[0].set_manual_backward_finalization(True),
    ):
        with pytest.raises(RuntimeError, match=r"on the root module, not on blocks\.0"):
            call()
    model.set_manual_backward_finalization(True)
    model.set_requires_gradient_sync(False)
    squares(model, 0, 0).backward()
    model.set_requires_gradient_sync(True)
    handle = model.finalize_backward(async_op=True)
    too_early = sgd(model).step, model.zero_grad, model.finalize_backward
    for call in *too_early, lambda: squares(model, 0, 0):
        with pytest.raises(RuntimeError, match="must be waited on"):
            call()
    model.reset_iter_state()
    with pytest.raises(RuntimeError, match="invalidated"):
        handle.wait()
    model.zero_grad()
    twins.train(steps=1)


@on_ranks(2, devices=ALL_DEVICES)
def test_kept_storage_stays_at_one_address(device):
    twins = Twins().sharded(mesh_of(device))
    layer, seen = twins.model.blocks[1][0], []
    layer.register_forward_pre_hook(lambda m, _: seen.append((m.weight, m.weight.data_ptr())))
    twins.model.set_keep_unsharded_storage(True)
    with no_races(device):
        twins.train()
    storage = seen[0][0].untyped_storage()
    assert len({address for _, address in seen}) == 1 and storage.nbytes()
    twins.model.offload_weights()
    assert not storage.nbytes()
    twins.model.onload_weights()
    twins.model.set_keep_unsharded_storage(False)
    twins.train(steps=1)
    assert not storage.nbytes()


@on_ranks(4, devices=ALL_DEVICES)
def test_a_custom_all_reduce(device):
    mesh, groups = mesh_of(device, (2, 2)), []

    def all_reduce(tensor, group, op, async_op=False):
        groups.append(group)
        return dist.all_reduce(tensor, op, group, async_op)

    twins = Twins().sharded(mesh)
    twins.model.blocks[1].set_custom_all_reduce(all_reduce)
    with no_races(device):
        twins.train(
            steps=2, micro_batches=2, before_micro_batch=twins.model.set_requires_all_reduce
        )
    assert groups == [mesh.get_group("replicate")] * 2
    twins.model.blocks[1].set_custom_all_reduce(None)
    twins.train(steps=1)
    assert len(groups) == 2
    with pytest.raises(ValueError, match="replication mesh"):
        shard(Net(), mesh["shard"]).set_custom_all_reduce(all_reduce)


@on_ranks(2, devices=ALL_DEVICES)
def test_streams_and_copy_in(device):
    twins, streams = Twins().sharded(mesh_of(device)), []
    model, module = twins.model, torch.get_device_module(device)

    class Gather:
        def allocate(self, size, *, dtype, device):
            return torch.empty(size, dtype=dtype, device=device)

        def __call__(self, output_tensor, input_tensor, group, async_op=False):
            streams.append(module.current_stream())
            dist.all_gather(list(output_tensor.chunk(2)), input_tensor.clone(), group)

    model.set_custom_all_gather(Gather())
    model.set_unshard_in_current_stream(True)
    model.set_reduce_scatter_input_fn(None)
    twins.train(steps=1)
    stream = model.get_all_gather_copy_in_stream()
    module.current_stream().wait_stream(stream)
    assert device == "cpu" or streams == [stream]
    with pytest.raises(NotImplementedError, match="set_reduce_scatter_input_fn"):
        model.set_reduce_scatter_input_fn(lambda grads, **_: None)
