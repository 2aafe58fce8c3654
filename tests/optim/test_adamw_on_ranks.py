import io

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

import hyper_parallel as hp
from tests import simdevice
from tests.optim.flat_shards import assert_same_bits, sharded, step_all
from tests.ranks import ALL_DEVICES, on_ranks

SHAPES = [(8, 16), (32,), (5, 3), (1, 16), (), (64,), (6, 16), (7,)]


@on_ranks(2, devices=ALL_DEVICES)
def test_has_torch_s_values_and_layout_on_shards(device):
    for local_device in dict.fromkeys([device, "cpu"]):
        pairs = []
        for make, fused in ((hp.optim.AdamW, None), (torch.optim.AdamW, True)):
            shards = sharded(device, SHAPES, local_device=local_device)
            groups = [{"params": shards.params[:-1]}, {"params": shards.params[-1:]}]
            lr = torch.tensor(0.1, device=local_device)
            pairs.append((shards, make(groups, lr, amsgrad=True, fused=fused)))
        for missing in ((1,), (), (0, 5), ()):
            step_all(*pairs, missing=missing)
            assert_same_bits(*((s.params, each.state_dict()["state"]) for s, each in pairs))
            file = io.BytesIO()
            torch.save(pairs[0][1].state_dict(), file)
            saved = torch.load(io.BytesIO(file.getvalue()))
            pairs[0][1].load_state_dict(saved if missing else pairs[0][1].state_dict())


@on_ranks(1, devices=("sim",))
def test_the_host_never_waits(device):
    shards = sharded(device, SHAPES)
    optimizer = hp.optim.AdamW(shards.params)
    for missing in ((1,), (), (0, 5)):
        shards.give_grads(missing)
        with simdevice.watch() as report:
            optimizer.step()
        assert (report.host_waits, report.device_syncs, report.collectives) == (0, 0, [])


@on_ranks(2)
def test_partial_gradients_are_summed_first():
    mesh = init_device_mesh("cpu", (2,))
    for make in (hp.optim.AdamW, lambda params: hp.swap_optimizer(torch.optim.AdamW(params))):
        param = torch.nn.Parameter(DTensor.from_local(torch.zeros(4), mesh, [Replicate()]))
        param.grad = DTensor.from_local(torch.full((4,), mesh.get_rank() + 1.0), mesh, [Partial()])
        optimizer = make([param])
        optimizer.step()
        assert optimizer.state[param]["exp_avg"].to_local().tolist() == pytest.approx([0.3] * 4)
