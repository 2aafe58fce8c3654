"""A diffusion transformer with an averaged copy, under accelerate's FSDP2 configuration.

The oracle is DDP. FSDP2 cannot run this model, which calls a part of its first block from outside.
"""

import accelerate
import pytest
import torch
import torch.distributed as dist
from diffusers import DDPMScheduler, DiTTransformer2DModel
from diffusers.training_utils import EMAModel
from torch.distributed import checkpoint

import hyper_parallel as hp
from tests.integrations.hub_models import CLOSE
from tests.integrations.switching import (
    forget_accelerate,
    sharder_of,
    trained_weights,
)
from tests.ranks import on_ranks

SIZES = {"num_attention_heads": 2, "attention_head_dim": 6, "num_layers": 2, "sample_size": 4}


def loss_at(model, step):
    torch.manual_seed(100 * step + dist.get_rank())
    images, noise, times = torch.randn(2, 4, 4, 4), torch.randn(2, 4, 4, 4), torch.tensor([9, 700])
    noisy = DDPMScheduler().add_noise(images, noise, times)
    return (model(noisy, times, torch.tensor([0, 3])).sample - noise).square().mean()


def job(folder, foreach, resume=False, shards=True):
    forget_accelerate()
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["BasicTransformerBlock"],
        state_dict_type="SHARDED_STATE_DICT",
    )
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin if shards else None)
    torch.manual_seed(int(resume))
    model = DiTTransformer2DModel(num_embeds_ada_norm=5, **SIZES)
    model.enable_gradient_checkpointing()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), eps=1e-4))
    average = EMAModel(model.parameters(), decay=0.5, foreach=foreach)
    if resume:
        accelerator.load_state(folder)
        checkpoint.load(state := average.state_dict(), checkpoint_id=folder / "average")
        average.load_state_dict(state)
    for step in range(2 if resume else 0, 4):
        accelerator.backward(loss_at(model, step))
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())
        if step == 1:
            accelerator.save_state(folder)
            checkpoint.save(average.state_dict(), checkpoint_id=folder / "average")
    model = accelerator.unwrap_model(model)
    trained = trained_weights(model)
    average.store(model.parameters())
    average.copy_to(model.parameters())
    with torch.no_grad():
        loss = loss_at(model, 9)
    averaged = trained_weights(model)
    average.restore(model.parameters())
    torch.testing.assert_close(trained_weights(model), trained, atol=0, rtol=0)
    assert any(not torch.equal(trained[name], averaged[name]) for name in trained)
    return (trained, averaged, loss), sharder_of(model)


@pytest.mark.parametrize("foreach", [False, True])
@on_ranks(2)
def test_it_trains_averages_saves_and_resumes_as_under_ddp(foreach, tmp_path):
    want, theirs = job(tmp_path / "theirs", foreach, shards=False)
    hp.replace_fsdp2()
    got, ours = job(tmp_path / "ours", foreach)
    assert (theirs, ours) == ("nobody", "ours")
    torch.testing.assert_close(got, want, **CLOSE)
    torch.testing.assert_close(job(tmp_path / "ours", foreach, True)[0], got, atol=0, rtol=0)
