"""Code that reaches into FSDP2's private state gets what it needs, or an error with the name."""

import copy

import pytest
from torch.distributed import fsdp
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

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


@on_ranks(1)
def test_anything_else_is_refused_by_name():
    state = hp.fully_shard(Net())._get_fsdp_state()
    with pytest.raises(NotImplementedError, match=r"reads FSDPParamGroup\.fsdp_params.* Net "):
        getattr(state._fsdp_param_group, "fsdp_params", None)
    with pytest.raises(NotImplementedError, match=r"sets FSDPState\._is_root"):
        state._is_root = True
    with pytest.raises(NotImplementedError, match=r"FORWARD as FSDPParamGroup\._training_state"):
        state._fsdp_param_group._training_state = TrainingState.FORWARD
