"""Operators, memory and counters. Run in a child process by test_simdevice.py."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import simdevice

simdevice.install()
sim = torch.get_device_module("sim")


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(16, 8), nn.LayerNorm(8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 16)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, dim=-1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def test_installing_again_changes_nothing():
    simdevice.install()
    assert torch.get_device_module("sim") is sim is torch.sim
    assert torch.accelerator.current_accelerator().type == "sim"
    assert simdevice.unavailable_reason() is None


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_transformer_trains_as_on_the_cpu(options):
    torch.manual_seed(0)
    plain, tokens = Transformer(), torch.randint(16, (2, 5))
    simulated = copy.deepcopy(plain).to("sim")
    for model, device in ((plain, "cpu"), (simulated, "sim")):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, **options)
        for _ in range(2):
            model(tokens.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            optimizer.step()
    torch.testing.assert_close(simulated.cpu().state_dict(), plain.state_dict())


def test_convolution_matches_the_cpu():
    plain, image = nn.Conv2d(2, 3, 3), torch.randn(1, 2, 5, 5)
    simulated = copy.deepcopy(plain).to("sim")
    plain(image).sum().backward()
    simulated(image.to("sim")).sum().backward()
    torch.testing.assert_close(simulated.weight.grad.cpu(), plain.weight.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_replays_dropout(reentrant):
    x = torch.ones(64, device="sim", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_grad_scaler_skips_a_step_that_overflowed():
    weight = nn.Parameter(torch.ones(2, device="sim"))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("sim", init_scale=4)
    for factor in (float("inf"), 3):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([-2, -2], 2)


def test_autocast_lowers_matrix_products():
    with torch.autocast("sim", torch.bfloat16):
        output = nn.Linear(2, 2, device="sim")(torch.ones(2, device="sim"))
    assert output.dtype == torch.bfloat16


def test_bucket_copies():
    flat, parts = torch.arange(6.0, device="sim"), [torch.empty(3, device="sim") for _ in range(2)]
    torch.split_with_sizes_copy(flat, [3, 3], out=parts)
    assert torch._chunk_cat(parts, 0, 2).tolist() == [[0, 1, 3, 4], [2, 0, 5, 0]]
    torch._foreach_copy_(flat.split(3), parts[::-1])
    assert flat.tolist() == [3, 4, 5, 0, 1, 2]


def test_an_out_argument_is_resized():
    out = torch.empty(0, device="sim")
    torch.add(torch.ones(3, device="sim"), 1, out=out)
    assert out.tolist() == [2, 2, 2]


def test_set_rebinds_without_touching_the_old_storage():
    flat = torch.arange(4.0, device="sim")
    view = torch.empty(0, device="sim").set_(flat.untyped_storage(), 2, (2,))
    assert view.tolist() == [2, 3]
    view.set_()
    assert (view.numel(), flat.tolist()) == (0, [0, 1, 2, 3])


def test_saving_and_loading_keeps_the_device():
    file = io.BytesIO()
    torch.save(torch.ones(2, device="sim"), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.device.type, loaded.tolist()) == ("sim", [1, 1])


def test_mixing_devices_is_an_error():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="sim") + torch.ones(2)


def test_resizing_storage_frees_it_and_fresh_memory_is_nan():
    before = sim.memory_allocated()
    sim.reset_peak_memory_stats()
    tensor = torch.zeros(100, device="sim")
    tensor.untyped_storage().resize_(0)
    assert (sim.memory_allocated(), sim.max_memory_allocated()) == (before, before + 400)
    with pytest.raises(RuntimeError, match="storage was freed"):
        tensor.sum()
    tensor.untyped_storage().resize_(400)
    assert tensor.isnan().all()


def test_pinned_memory_is_rounded_up_to_a_power_of_two():
    size, count = sim.pinned_bytes(), sim.pinned_allocations()
    tensor = torch.empty(1025, dtype=torch.uint8, pin_memory=True)
    assert tensor[5:].is_pinned()
    assert sim.pinned_bytes() == size + 2048
    del tensor
    assert (sim.pinned_bytes(), sim.pinned_allocations()) == (size, count + 1)


def test_copies_are_counted():
    def totals():
        return torch.tensor([sim.h2d(), sim.h2d_copies(), sim.d2h(), sim.d2h_copies()])

    host, before = torch.ones(10, pin_memory=True), totals()
    host.to("sim").clone()[:4].cpu()
    # The cast happens on the device, so all four bytes of each element cross.
    host.to("sim", torch.bfloat16, non_blocking=True)
    assert (totals() - before).tolist() == [80, 2, 16, 1]


def test_the_current_stream_is_local_to_a_thread():
    side = sim.Stream()
    with sim.stream(side), ThreadPoolExecutor(1) as pool:
        assert sim.current_stream() == side
        assert pool.submit(sim.current_stream).result() == sim.default_stream()
    assert sim.current_stream() == sim.default_stream()


def test_backward_runs_on_its_own_thread_and_the_stream_of_its_forward():
    side, seen = sim.Stream(), []
    with sim.stream(side):
        y = torch.ones(1, device="sim", requires_grad=True) * 2
    y.register_hook(lambda _: seen.extend([threading.get_ident(), sim.current_stream()]))
    y.backward()
    assert seen[0] != threading.get_ident()
    assert seen[1] == side
