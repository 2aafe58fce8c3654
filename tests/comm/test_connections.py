"""The gloo connections that training has to itself."""

import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.comm import direct
from hyper_parallel.comm.groups import group_states
from tests.ranks import on_ranks
from tests.support.oracle import Twins, mesh_of

linux_only = pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux's scheduler")


def policies():
    return {
        int(t.name): os.sched_getscheduler(int(t.name)) for t in Path("/proc/self/task").iterdir()
    }


@linux_only
@on_ranks(2)
def test_only_our_threads_change_policy_and_the_connections_go_with_the_group():
    group = dist.new_group()
    before = policies()
    direct.connect(group)
    after = policies()
    assert before.items() < after.items()
    assert {after[thread] for thread in after.keys() - before.keys()} == {os.SCHED_BATCH}
    direct.connect(group)
    assert policies() == after
    dist.barrier()
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert not any(state.gloo for state in group_states.values())


@linux_only
@on_ranks(2)
def test_training_goes_on_where_the_policy_cannot_be_set():
    with mock.patch.object(os, "sched_setscheduler", side_effect=PermissionError) as refused:
        Twins().sharded(mesh_of("cpu")).train()
    assert refused.call_count == 1


def test_receives_are_posted_before_sends():
    link, message = mock.Mock(), (torch.zeros(1), 1)
    with mock.patch.object(direct, "connections_of", return_value=link):
        direct._Exchange(None, 0, [message] * 2, [message] * 2)
    assert [name for name, *_ in link.method_calls] == ["recv", "recv", "send", "send"]
