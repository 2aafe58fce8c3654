"""torch's `async_save` copies tensors by their attributes, so ours must show them all."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import state_dict as helpers

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.late_worker import LateWorker
from tests.support.oracle import Twins, mesh_of, squares, whole


def values_of(state):
    return hp.sharding.map_tensors(lambda tensor: whole(tensor).clone(), state)


@on_ranks(2, devices=ALL_DEVICES)
def test_it_saves_the_values_at_its_call(device, tmp_path, monkeypatch):
    def step():
        squares(model, 0, dist.get_rank()).backward()
        optimizer.step()
        optimizer.zero_grad()

    def torch_state():
        return dict(zip("mo", helpers.get_state_dict(model, optimizer), strict=True))

    def live_state():
        return {"m": dict(model.named_parameters()), "o": [*optimizer.state.values()]}

    # From torch's new thread, this loader would wait for a stream of GPU 0 on every rank.
    serial = filesystem._SerialCpuLoader
    monkeypatch.setattr(filesystem, "_OverlappingCpuLoader", lambda resolve, **_: serial(resolve))
    LateWorker(monkeypatch)
    group = dist.new_group(backend="gloo")
    for number, (state, policy) in enumerate(
        [(torch_state, hp.OffloadPolicy()), (live_state, hp.CPUOffloadPolicy())]
    ):
        model = Twins().sharded(mesh_of(device), offload_policy=policy).model
        optimizer = hp.optim.AdamW(model.parameters(), overlap=True)
        step()
        where = {"checkpoint_id": tmp_path / str(number), "process_group": group}
        future = dcp.async_save(state(), **where)
        want = values_of(state())
        step()
        future.result()
        dcp.load(got := state(), **where)
        torch.testing.assert_close(values_of(got["m"]), want["m"], rtol=0, atol=0)
        moments = (each["o"] if number else each["o"]["state"] for each in (values_of(got), want))
        torch.testing.assert_close(*moments, rtol=0, atol=0)
