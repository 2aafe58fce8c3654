"""Lightning's `ModelParallelStrategy`, against the same run on FSDP2."""

import lightning
import pytest
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed._composable.fsdp.fully_shard import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.integrations.hub_models import CLOSE
from tests.integrations.switching import sharder_of, switch, trained_weights
from tests.ranks import on_ranks
from tests.support.oracle import DIM, Net, mlp


class Task(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.net = Net(lambda: mlp(12))

    def configure_model(self):
        for block in self.net.blocks:
            if (tp := self.device_mesh["tensor_parallel"]).size() > 1:
                parallelize_module(block, tp, {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(block, mesh=self.device_mesh["data_parallel"])
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.net(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-4)


def fit(folder, is_distributed, epochs, seed=0, resume=None):
    world = torch.distributed.get_world_size()
    strategy = ModelParallelStrategy(2, world // 2, save_distributed_checkpoint=is_distributed)
    trainer = lightning.Trainer(
        **{"accelerator": "cpu", "devices": world, "strategy": strategy, "max_epochs": epochs},
        **{"plugins": [TorchElasticEnvironment()], "logger": False, "enable_progress_bar": False},
        **{"enable_checkpointing": False, "accumulate_grad_batches": 2},
        gradient_clip_val=0.1 if world == 2 else None,  # torch's clipping takes only one mesh
    )
    rows = torch.utils.data.DataLoader(torch.arange(16.0 * DIM).view(16, DIM).sin(), batch_size=2)
    trainer.fit(task := Task(seed), rows, rows, ckpt_path=resume)
    trainer.save_checkpoint(folder)
    return (trained_weights(task), trainer.callback_metrics["loss"]), sharder_of(task)


def compare(folder, is_distributed):
    want, theirs = fit(folder / "end", is_distributed, 2)
    fit(folder / "theirs", is_distributed, 1)
    switch()
    got, ours = fit(folder / "end", is_distributed, 2)
    assert (theirs, ours) == ("FSDP2", "ours")
    torch.testing.assert_close(got, want, **CLOSE)
    fit(folder / "ours", is_distributed, 1)
    for saved in ("theirs", "ours"):
        resumed, _ = fit(folder / "end", is_distributed, 2, seed=1, resume=folder / saved)
        torch.testing.assert_close(resumed, want, **CLOSE)


@pytest.mark.parametrize("is_distributed", [True, False], ids=["sharded", "one file"])
@on_ranks(2)
def test_it_trains_and_resumes_from_either_sides_checkpoint(is_distributed, tmp_path):
    compare(tmp_path, is_distributed)


@on_ranks(4)
def test_over_tensor_parallelism(tmp_path):
    compare(tmp_path, True)
