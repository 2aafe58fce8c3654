"""Code that reaches into FSDP2's private state gets what it needs, or an error with the name."""

import abc
import copy
from typing import Generic, TypeVar

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import alloc_storage, free_storage

import hyper_parallel as hp
from tests.ranks import on_ranks
from tests.support.oracle import Net, Twins, mesh_of, squares
from tests.support.record import logged, units


@on_ranks(2)
def test_what_libraries_read_and_set():
    twins = Twins()
    first, second, third = twins.model.blocks
    hp.fully_shard([second, third], mesh := mesh_of("cpu"))
    hp.fully_shard(first, mesh)
    state = fsdp.fully_shard.state(hp.fully_shard(twins.model, mesh))
    assert state is twins.model._get_fsdp_state()
    assert second._get_fsdp_state() is third._get_fsdp_state()
    assert set(state._state_ctx.all_states) == {state, *map(fsdp.fully_shard.state, (first, third))}
    assert state._auto_reshard_after_forward

    def gathers():
        with logged() as lines:
            twins.train(steps=1)
        return units(lines, "gather").count("Net")

    assert gathers() == 1
    group = state._fsdp_param_group  # verl's way to reshard the root after forward
    state._auto_reshard_after_forward, group.post_forward_mesh_info = False, group.mesh_info
    assert gathers() == 2
    group._training_state = TrainingState.IDLE

    twin = copy.deepcopy(twins.model)
    twin._get_fsdp_state()._fsdp_param_group.post_forward_mesh_info = None
    assert gathers() == 2
    with logged() as lines:
        squares(twin, 0, 0).backward()
    assert units(lines, "gather").count("Net") == 1


class Quantized(nn.Linear):
    """Like bitsandbytes' Linear4bit, it also saves what hangs on its weight."""

    def __init__(self):
        super().__init__(5, 3)
        self.weight.quant_state = torch.ones(2)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(self.weight, "quant_state"):
            destination[prefix + "weight.absmax"] = self.weight.quant_state


@on_ranks(2)
def test_the_policy_the_shards_and_the_keys_are_fsdp2s(tmp_path):
    def facts():
        torch.manual_seed(0)
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
        model = fsdp.fully_shard(nn.Sequential(Quantized()), mp_policy=policy)
        state = model._get_fsdp_state()
        params = state._fsdp_param_group.fsdp_params
        assert all(a.sharded_param is b for a, b in zip(params, model.parameters(), strict=True))
        for param in params:
            alloc_storage(param._sharded_param_data)  # as torchtitan does; it must cut off nothing
        data = [p._sharded_param_data[: p.sharded_param.to_local().numel()] for p in params]
        keys = list(model.state_dict())
        return model, (state._mp_policy, state._device, [each.tolist() for each in data], keys)

    theirs, want = facts()
    dcp.save(theirs.state_dict(), checkpoint_id=tmp_path)
    del theirs
    hp.replace_fsdp2()
    ours, got = facts()
    assert isinstance(ours, hp.HSDPModule) and got == want
    dcp.load(ours.state_dict(), checkpoint_id=tmp_path)
    assert ours[0].weight.quant_state.shape == (2,)
    assert "weight.absmax" in hp.fully_shard(Quantized()).state_dict()
    with pytest.raises(RuntimeError, match="not resizable"):
        free_storage(ours._get_fsdp_state()._fsdp_param_group.fsdp_params[0]._sharded_param_data)


@on_ranks(2)
def test_a_model_whose_first_base_is_no_module():
    class Abstract(abc.ABC, Net):
        pass

    class Typed(Generic[TypeVar("T")], Net):
        pass

    for kind in Abstract, Typed:
        twins = Twins(kind).sharded(mesh_of("cpu")).train(steps=1)
        assert isinstance(twins.model, kind) and isinstance(twins.model, hp.HSDPModule)
        assert type(type(twins.model)()) is kind
        torch.testing.assert_close(
            squares(copy.deepcopy(twins.model), 0, 0), squares(twins.plain, 0, 0)
        )


@on_ranks(1)
def test_anything_else_is_refused_by_name():
    state = hp.fully_shard(Net())._get_fsdp_state()
    with pytest.raises(NotImplementedError, match=r"reads FSDPParamGroup\.comm_ctx.* Net "):
        getattr(state._fsdp_param_group, "comm_ctx", None)
    with pytest.raises(NotImplementedError, match=r"sets FSDPState\._is_root"):
        state._is_root = True
    with pytest.raises(NotImplementedError, match=r"FORWARD as FSDPParamGroup\._training_state"):
        state._fsdp_param_group._training_state = TrainingState.FORWARD
