"""verl's FSDP2 helpers, against the same calls on FSDP2. Its Ray workers need accelerators."""

import types

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from verl.plugin.platform import platform_cuda, set_platform
from verl.utils import fsdp_utils
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from tests.integrations.hub_models import CLOSE, build, inputs
from tests.integrations.switching import sharder_of, switch, trained_weights
from tests.ranks import on_ranks
from tests.support.oracle import mesh_of


class Host(platform_cuda.PlatformCUDA):
    """verl has no platform for the CPU, but takes the user's."""

    device_name = "cpu"
    device_module = types.SimpleNamespace(empty_cache=lambda: None)

    def current_device(self):
        return "cpu"


def prepared(kind, seed):
    """As verl's engine does it: only rank 0 has the weights."""
    model = build("llama", seed + dist.get_rank())
    if kind == "lora":
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    offload = CPUOffloadPolicy(pin_memory=False) if kind == "offloaded" else None
    options = {
        **{"mesh": mesh_of("cpu"), "offload_policy": offload, "reshard_after_forward": True},
        "mp_policy": MixedPrecisionPolicy(torch.float32, torch.float32),
        "shard_placement_fn": fsdp_utils.get_shard_placement_fn(2) if kind == "whole" else None,
    }
    full = model.state_dict()
    fsdp_utils.apply_fsdp2(model, options, {"forward_prefetch": True})
    fsdp_utils.fsdp2_load_full_state_dict(model, full, options["mesh"], offload)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    return model, optimizer, FSDPCheckpointManager(model, optimizer)


def step(model, optimizer, number):
    """Between two updates the trainer gives the device to the inference engine."""
    fsdp_utils.load_fsdp_model_to_gpu(model)
    fsdp_utils.load_fsdp_optimizer(optimizer, "cpu")
    batch = inputs("llama", number, dist.get_rank())
    with torch.no_grad():
        old = model(**batch).loss
    model.reshard()
    model(**batch).loss.backward()
    norm = fsdp_utils.fsdp2_clip_grad_norm_(model.parameters(), 0.1).full_tensor()
    optimizer.step()
    optimizer.zero_grad()
    fsdp_utils.offload_fsdp_model_to_cpu(model)
    fsdp_utils.offload_fsdp_optimizer(optimizer)
    return old, norm


def job(kind, folder, resume=None):
    model, optimizer, checkpoints = prepared(kind, seed=5 if resume else 0)
    assert fsdp_utils.fsdp_version(model) == 2
    if resume:
        checkpoints.load_checkpoint(str(resume))
    else:
        step(model, optimizer, 0)
        checkpoints.save_checkpoint(str(folder))
    fsdp_utils.set_reshard_after_forward(model, False)
    seen = [step(model, optimizer, 1), fsdp_utils.get_fsdp_full_state_dict(model)]
    if kind == "lora":
        seen.append(fsdp_utils.collect_lora_params(model, True, True))
        seen.append(fsdp_utils.collect_merged_lora_params(model))
    return [*seen, step(model, optimizer, 2), trained_weights(model)], sharder_of(model)


@pytest.mark.parametrize("kind", ["whole", "offloaded", "lora"])
@on_ranks(2)
def test_sharding_loading_clipping_offloading_and_checkpoints(kind, tmp_path, monkeypatch):
    set_platform(Host())
    with monkeypatch.context() as context:  # verl's patch for abstract models breaks FSDP2 itself
        context.setattr(fsdp_utils, "fully_shard_module", None)
        want, theirs = job(kind, tmp_path / "theirs")
    switch()
    got, ours = job(kind, tmp_path / "ours")
    assert (theirs, ours) == ("FSDP2", "ours")
    torch.testing.assert_close(got, want, **CLOSE)
    for saved in ("theirs", "ours"):
        torch.testing.assert_close(job(kind, None, tmp_path / saved)[0], want, **CLOSE)
