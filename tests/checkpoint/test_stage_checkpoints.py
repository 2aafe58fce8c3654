"""Ranks that hold different layers save one checkpoint."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.interop.pipelines import Part, Pipeline, grid, sharding
from tests.support import oracle
from tests.support.safetensors_files import load_file


def muon_and_adamw(net, library):
    matrices = [param for param in net.parameters() if param.ndim == 2]
    others = [param for param in net.parameters() if param.ndim != 2]
    return [library.Muon(matrices, lr=1e-3), torch.optim.AdamW(others, lr=1e-3, eps=1e-3)]


def build(name, mesh, per_rank):
    pipeline = Pipeline(name, mesh, sharding(mesh["dp"]), per_rank=per_rank)
    own = [each for part in pipeline.parts for each in muon_and_adamw(part, hp.optim)]
    return pipeline, own


def clip_and_step(pipeline):
    pipeline.backward()
    params = [param for part in pipeline.parts for param in part.parameters()]
    norm = hp.clip_grad_norm_(params, 0.1, pp_mesh=pipeline.mesh["pp"])
    expected = nn.utils.clip_grad_norm_(pipeline.plain.parameters(), 0.1)
    torch.testing.assert_close(norm.cpu(), expected, rtol=1e-3, atol=0)
    pipeline.update()
    pipeline.check(2e-4, gradients=False)  # Muon computes in bf16


@on_ranks(4, devices=ALL_DEVICES)
def test_a_resume_on_another_split_and_in_one_model(device, tmp_path):
    first, own = build("ScheduleInterleaved1F1B", grid(device), 2)
    references = muon_and_adamw(first.plain, torch.optim)
    first.optimizers = own + references
    clip_and_step(first)
    hp.save_checkpoint(tmp_path / "run", first.parts, own, blocking=False)
    hp.export_safetensors(first.parts, tmp_path / "final")
    exported = load_file(tmp_path / "final/model.safetensors")
    torch.testing.assert_close(exported, dict(first.plain.state_dict()), rtol=0, atol=2e-4)

    optimizers = muon_and_adamw(whole := copy.deepcopy(first.plain), torch.optim)
    hp.load_checkpoint(tmp_path / "run", whole, optimizers)
    torch.testing.assert_close(dict(whole.state_dict()), exported, rtol=0, atol=0)
    for found, expected in zip(optimizers, references, strict=True):
        torch.testing.assert_close(found.state_dict()["state"], expected.state_dict()["state"])

    second, own = build("Schedule1F1B", grid(device, (4, 1)), 1)
    hp.load_checkpoint(tmp_path / "run", second.parts, own)
    second.plain, second.optimizers = first.plain, own + references
    clip_and_step(second)


@on_ranks(4)
def test_one_name_for_two_tensors_is_an_error(tmp_path):
    def stage(name, seed):
        torch.manual_seed(seed)
        return hp.fully_shard(Part({name: nn.Linear(3, 3)}), mesh=mesh["dp"])

    mesh = grid("cpu")
    number = mesh["pp"].get_local_rank()
    for stages in [stage("0", number)], [stage(str(number), 0), stage(str(number), 1)]:
        with pytest.raises(ValueError, match=r"name 'layers\.\d\.weight' for different tensors"):
            hp.save_checkpoint(tmp_path, stages)
        with pytest.raises(ValueError, match="for different tensors"):
            hp.export_safetensors(stages, tmp_path)
    with pytest.raises(ValueError, match="pass each rank's as a list"):
        hp.save_checkpoint(tmp_path, stage(str(number), 0))
    dist.barrier()
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_averaged_copies_follow_their_layers_or_the_load_says_so(tmp_path):
    def stage(split):
        layers = {}
        for number in split[dist.get_rank()]:
            torch.manual_seed(number)
            layers[str(number)] = checkpoint_wrapper(nn.Linear(3, 3, bias=False))
        return hp.fully_shard(Part(layers), mesh=mesh["dp"])

    def copies(part):
        return {n: p.detach().clone() for n, p in part.named_parameters() if ".0." not in n}

    mesh = grid("cpu", (2, 1))
    old, new = stage([[0, 1, 2], [3]]), stage([[0, 1], [2, 3]])
    hp.save_checkpoint(tmp_path, [old], extra=copies(old))
    found = hp.load_checkpoint(tmp_path, [new])
    wholes = ({n: oracle.whole(t) for n, t in each.items()} for each in (found, copies(new)))
    torch.testing.assert_close(*wholes)
    hp.save_checkpoint(tmp_path, [old], extra=copies(old) | {"a buffer": torch.ones(2)})
    with pytest.raises(ValueError, match="plain tensors in extra are those that this rank saved"):
        hp.load_checkpoint(tmp_path, [new])
    assert "a buffer" in hp.load_checkpoint(tmp_path, [new], strict=False)
    hp.save_checkpoint(tmp_path, [old], extra=[p.detach() for p in old.parameters()])
    with pytest.raises(ValueError, match=r"layers\.2\.weight', which this rank no longer has"):
        hp.load_checkpoint(tmp_path, [new])
