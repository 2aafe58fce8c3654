"""A new thread's current device is GPU 0, on every rank. No call of ours may take it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from tests.ranks import on_ranks
from tests.support.oracle import Net, Twins, mesh_of, shard


def elsewhere(call, *args, **kwargs):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(call, *args, **kwargs).result()
    assert not torch._C._cuda_hasPrimaryContext(1 - dist.get_rank()), call
    return result


@on_ranks(2, devices=("cuda",), timeout=60)
def test_calls_from_another_thread_use_the_meshs_device(device, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    mesh = mesh_of(device)
    early = elsewhere(shard, Net(), mesh)
    assert early.head.weight.to_local().device.index == dist.get_rank()

    twins = Twins().sharded(mesh).train(steps=1)
    model, optimizer = twins.model, torch.optim.AdamW(twins.model.parameters(), lr=0)
    twins.backward()
    elsewhere(hp.clip_grad_norm_, list(model.parameters()), 1e9)
    optimizer.step()
    elsewhere(hp.optim.Muon([model.head.weight], lr=0).step)
    twins.step()

    elsewhere(hp.save_checkpoint, tmp_path / "run", model, optimizer)
    elsewhere(hp.save_checkpoint, tmp_path / "run", model, optimizer, blocking=False).result()
    elsewhere(hp.load_checkpoint, tmp_path / "run", model, optimizer)
    elsewhere(hp.export_safetensors, model, tmp_path / "export")
    elsewhere(hp.load_pretrained, model, tmp_path / "export")
    state = elsewhere(hp.consolidate_optimizer_state, model, optimizer)
    elsewhere(hp.load_consolidated_optimizer_state, model, optimizer, state)
    full = hp.StateDictOptions(full_state_dict=True)
    weights, moments = elsewhere(hp.get_state_dict, model, optimizer, options=full)
    states = {"model_state_dict": weights, "optim_state_dict": moments}
    elsewhere(hp.set_state_dict, model, optimizer, **states, options=full)
    assert len(elsewhere(dict, hp.whole_parameters(model))) == len(weights)
    assert not elsewhere(hp.Preemption().requested)
    twins.train(steps=1)
