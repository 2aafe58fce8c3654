"""`auto_shard(memory=, batch=)`."""

import copy
import gc
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from tests.ranks import ACCELERATORS, on_ranks
from tests.support.memory import Peak
from tests.support.oracle import mesh_of, whole
from tests.support.record import no_races

SIM = ("sim",)
WIDTH, DEPTH = 64, 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(DEPTH)
        )

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def tokens(rank, count=32):
    return (torch.arange(count) * (3 + rank)) % 50


def choice(model):
    """As `summary` shows it: how many blocks are offloaded, and how many are kept."""
    rows = [line for line in hp.summary(model).splitlines() if line.startswith("blocks")]
    return sum("cpu" in row for row in rows), sum("kept by" in row for row in rows)


def train(model, loss, optimizer):
    for _ in range(2):
        for _ in range(2):
            loss().backward()
        hp.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(2, devices=SIM)
def test_more_memory_buys_speed_and_the_budget_holds(monkeypatch):
    mesh, mine, choices = mesh_of("sim"), tokens(dist.get_rank()), []
    torch.manual_seed(0)
    plain = Model()
    start = copy.deepcopy(plain)
    train(
        plain,
        lambda: (plain(tokens(0)) + plain(tokens(1))) / 2,
        torch.optim.AdamW(plain.parameters(), eps=1e-3),
    )
    with pytest.raises(ValueError, match=r"too little.*would do") as refusal:
        hp.auto_shard(copy.deepcopy(start), mesh, memory="100kB", batch=mine)
    least = re.search("memory='([^']*)' would do", str(refusal.value))[1]
    for memory in least, 900_000, 1_300_000, 1_600_000, "1GB":
        gc.collect()
        before = torch.sim.memory_allocated()
        model = hp.auto_shard(copy.deepcopy(start), mesh, memory=memory, batch=mine)
        peak = Peak("sim", monkeypatch)
        optimizer = hp.optim.AdamW(model.parameters(), eps=1e-3, overlap=True)
        with no_races("sim"):
            train(model, lambda model=model: model(mine), optimizer)
        if isinstance(memory, int):
            assert 0.75 * memory < peak.allocated() - before < 0.93 * memory
        for got, want in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(whole(got), want.detach())
        choices.append(choice(model))
        del model, optimizer, got
    offloaded = [count for count, _ in choices]
    assert offloaded == sorted(offloaded, reverse=True) and 0 < offloaded[1] < DEPTH, choices
    assert choices[-1] == (0, DEPTH)


@on_ranks(2, devices=ACCELERATORS)
def test_ranks_choose_alike_and_fail_together(device):
    mesh, rank = mesh_of(device), dist.get_rank()
    large = choice(hp.auto_shard(Model(), mesh, memory=1_300_000, batch=tokens(0, 96)))
    assert large != choice(hp.auto_shard(Model(), mesh, memory=1_300_000, batch=tokens(0, 2)))
    assert large == choice(
        hp.auto_shard(Model(), mesh, memory=1_300_000, batch=tokens(0, 96 if rank else 2))
    )
    lighter = hp.auto_shard(
        Model(), mesh, memory=1_300_000, batch=tokens(0, 96), offload_activations=True
    )
    assert choice(lighter)[0] < large[0]
    model = Model()
    for options, message in (
        ({"memory": "1GB" if rank else "100kB"}, "too little"),
        ({"memory": 80}, "no plausible number"),
        ({}, "Give memory too"),
    ):
        with pytest.raises(ValueError, match=message):
            hp.auto_shard(model, mesh, batch=tokens(0), **options)
    with pytest.warns(UserWarning, match="Without a batch"):
        hp.auto_shard(model, mesh, memory="1GB")


@on_ranks(2, devices=ACCELERATORS)
def test_a_meta_model_with_ties_and_a_conditional_unit(device, tmp_path):
    mesh = mesh_of(device)
    with torch.device("meta"):
        model = Model()
    model.blocks[5][0].weight = model.blocks[0][0].weight
    hp.auto_shard(model, mesh, memory=1_000_000, batch=tokens(0), conditional=[model.blocks[4][2]])
    assert "meta, for cpu" in hp.summary(model) and f"meta, for {device}" in hp.summary(model)
    model.to_empty(device=device)
    for param in model.parameters():
        nn.init.constant_(param, 0.01)
    optimizer = hp.optim.AdamW(model.parameters(), overlap=True)
    train(model, lambda: model(tokens(0)), optimizer)
    assert {param.to_local().device.type for param in model.parameters()} == {"cpu", device}
    hp.save_checkpoint(tmp_path / "run", model, optimizer)
    loss = model(tokens(0)).item()
    train(model, lambda: model(tokens(0)), optimizer)
    hp.load_checkpoint(tmp_path / "run", model, optimizer)
    assert model(tokens(0)).item() == loss
