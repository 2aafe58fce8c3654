"""What torch's FSDP2 offers means the same here."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.utils._pytree import tree_map_only

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, shard, squares, whole
from tests.support.record import logged, no_races, units


def test_every_method_of_fsdpmodule_is_overridden_with_its_arguments():
    for name, theirs in vars(fsdp.FSDPModule).items():
        if inspect.isfunction(theirs):
            own = getattr(hp.HSDPModule, name) is not getattr(fsdp.FSDPModule, name)
            assert own, f"{name} would reach into FSDP2's state"
            wanted = list(inspect.signature(theirs).parameters)
            found = list(inspect.signature(getattr(hp.HSDPModule, name)).parameters)
            assert found == wanted or wanted == ["self", "args", "kwargs"]
    ours = inspect.signature(hp.fully_shard).parameters
    assert set(inspect.signature(fsdp.fully_shard).parameters) <= set(ours)


@on_ranks(2, devices=ALL_DEVICES)
def test_torchs_own_policies_give_fsdp2s_numbers(device):
    mesh, results = mesh_of(device), []
    options = {
        "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": fsdp.CPUOffloadPolicy(pin_memory=device != "cpu"),
    }
    for library in hp, fsdp:
        model = Twins().model
        for module in *model.blocks, model:
            library.fully_shard(module, mesh=mesh, **options)
        model(batch(0, dist.get_rank(), Net()).to(device)).float().square().mean().backward()
        results.append(
            [(p.placements, p.to_local(), p.grad.to_local()) for p in model.parameters()]
        )
    for ours, theirs in zip(*results, strict=True):
        assert ours[0] == theirs[0] and all(map(torch.equal, ours[1:], theirs[1:]))


@on_ranks(2)
def test_a_sharded_module_passes_for_what_it_was():
    block = hp.fully_shard(mlp())
    assert isinstance(block, fsdp.FSDPModule) and isinstance(block, hp.FSDPModule)
    assert isinstance(block, nn.Sequential) and type(block).__name__ == "Sequential"
    assert list(inspect.signature(block.forward).parameters) == ["input"]
    assert type(block[:2]) is nn.Sequential
    assert block[:2](torch.ones(1, DIM)).shape == (1, 11)
    assert block[0]._is_fsdp_managed_module and block[0]._fsdp_use_orig_params
    assert block[0].weight.device_mesh.shape == (2,)
    assert hp.get_hsdp_state(block[0]) is None


class Counting:
    def __init__(self, collective):
        self.collective, self.calls, self.allocated = collective, 0, set()

    def allocate(self, size, *, dtype, device):
        tensor = torch.empty(size, dtype=dtype, device=device)
        self.allocated.add(tensor.data_ptr())
        return tensor

    def __call__(self, output_tensor, input_tensor, group, async_op=False, **op):
        assert output_tensor.data_ptr() in self.allocated
        self.calls += 1
        return self.collective(output_tensor, input_tensor, group=group, async_op=async_op, **op)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks(2, devices=ALL_DEVICES)
def test_communication_switches(device):
    twins = Twins().sharded(mesh_of(device))
    model, (first, second, third) = twins.model, twins.model.blocks
    gather, scatter = Counting(dist.all_gather_into_tensor), Counting(dist.reduce_scatter_tensor)
    first.set_custom_all_gather(gather)
    first.set_custom_reduce_scatter(scatter)
    second.set_separate_reduce_scatter_group()
    third.set_force_sum_reduction_for_comms(True)
    model.set_reduce_scatter_max_input_buffers(2)
    model.set_is_last_backward(False)
    model.set_reduce_scatter_unused_params(True)
    with logged() as lines, no_races(device):
        twins.train(steps=2)
    assert (gather.calls, scatter.calls) == (4, 2)
    assert lines.index("reduce-scatter blocks.1") < lines.index("wait for reduce-scatter blocks.2")


@on_ranks(2, devices=ALL_DEVICES)
def test_all_reduce_hook(device):
    module = torch.get_device_module(device)
    for stream in (None,) if device == "cpu" else (None, module.Stream()):
        twins = Twins().sharded(mesh_of(device))
        twins.model.set_all_reduce_hook(lambda reduced: reduced.mul_(3), stream=stream)
        with no_races(device):
            twins.backward()
            twins.close("hooked", twins.model.head.weight.grad, 3 * twins.plain.head.weight.grad)


@on_ranks(2)
def test_no_gather_in_backward():
    class Table(nn.Embedding):
        def forward(self, x):
            return super().forward(x.argmax(1))

    twins = Twins(lambda: Net(lambda: Table(DIM, DIM))).sharded(mesh_of("cpu"))
    twins.model.blocks[1].set_unshard_in_backward(False)
    with logged() as lines:
        twins.train(steps=1)
    assert units(lines, "gather")[4:] == ["blocks.0"]

    model = shard(Net(), mesh_of("cpu"))
    model.blocks[1].set_unshard_in_backward(False)
    with pytest.raises(RuntimeError, match=r"set_unshard_in_backward\(False\) only where"):
        squares(model, 0, 0).backward()


@on_ranks(2, devices=ALL_DEVICES)
def test_pipeline_stages_share_a_scheduler(device):
    twins = Twins(lambda: nn.Sequential(mlp(), mlp(), mlp()))
    stages = [hp.fully_shard(stage, mesh_of(device)) for stage in twins.model]
    hp.share_comm_ctx(stages)
    with logged() as lines:
        twins.train(lambda n, s, r: n(batch(s, r, n[0])).square().mean(), steps=2)
    reduces = [line.split()[0] for line in lines if "reduce" in line]
    assert reduces == ["reduce-scatter", "wait"] * 6
    with pytest.raises(ValueError, match="Linear"):
        hp.share_comm_ctx([stages[0], nn.Linear(1, 1)])


class SentAsHalf(torch.Tensor):
    """Like float8 training's weights: gathered in a narrower type, with a scale beside it."""

    KEPT = ("detach", "clone", "slice", "view", "_to_copy", "copy_", "empty_like", "alias")

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return cls(result) if op.__name__.split(".")[0] in cls.KEPT else result

    def fsdp_pre_all_gather(self, mesh, size, stride, module, policy):
        assert isinstance(module, nn.Linear) and mesh.size() == 2 and size == module.full_size
        return ((self.inner * 4).half(),), 4

    def fsdp_post_all_gather(self, outputs, scale, dtype, *, out=None):
        full = outputs[0].to(dtype) / scale
        if out is not None:
            out.copy_(full[: len(out)])
            return None
        return full, (full,)


@on_ranks(2, devices=ALL_DEVICES)
def test_tensor_subclasses_choose_what_is_gathered(device):
    twins = Twins()
    for block, plain in zip(twins.model.blocks, twins.plain.blocks, strict=True):
        block[0].full_size = block[0].weight.shape
        plain[0].weight.data = plain[0].weight.data.half().float()
        block[0].weight = nn.Parameter(SentAsHalf(block[0].weight.data))
    twins.sharded(mesh_of(device))
    assert isinstance(twins.model.blocks[0][0].weight.to_local(), SentAsHalf)
    with no_races(device):
        for step in range(2):
            twins.backward(step=step)
    twins.check_gradients()
    torch.optim.SGD(twins.model.parameters(), lr=1, foreach=False).step()
    weight = twins.plain.blocks[0][0].weight
    twins.model.blocks[0].unshard()
    want = (weight - weight.grad).detach()
    torch.testing.assert_close(whole(twins.model.blocks[0][0].weight), want, atol=1e-3, rtol=0)
