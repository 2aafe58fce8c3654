"""The command line, on the save that two ranks wrote for the format's fixture."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from hyper_parallel.cli.main import main
from tests.support.safetensors_files import load_file


@pytest.fixture
def saves(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", tmp_path / "run")


def add_damaged_save(saves):
    file = shutil.copytree(saves / "save-000001", saves / "save-000002") / "model-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")


def test_inspect(saves, capsys):
    assert main(["inspect", str(saves)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for fact in ("0.weight float32 (3, 2)", "AdamW, with state for 1 of 4", "lr=0.25", "version 1"):
        assert fact in shown
    assert main(["inspect", "--json", str(saves / "save-000001")]) == 0
    (save,) = json.loads(capsys.readouterr().out)["saves"]
    assert (save["world_size"], save["model"]["0.bias"]["shape"]) == (2, [3])


def test_names_do_not_drive_the_terminal(tmp_path, capsys):
    hp.save_checkpoint(tmp_path, nn.ModuleDict({"\x1b[2J": nn.Linear(1, 1)}))
    main(["inspect", str(tmp_path)])
    assert "\\x1b[2J.weight" in capsys.readouterr().out


def test_verify(saves, capsys):
    assert main(["verify", str(saves)]) == 0
    assert "100%" in capsys.readouterr().err
    add_damaged_save(saves)
    assert main(["verify", str(saves)]) == 1
    shown = capsys.readouterr().out
    assert "save-000002/model-00001.safetensors does not match" in shown
    assert "save-000001: ok" in shown


def test_consolidate(saves, capsys):
    add_damaged_save(saves)
    assert main(["consolidate", str(saves)]) == 0
    assert "DAMAGED" in capsys.readouterr().err
    output = saves.with_name("run-consolidated")
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(2, 3, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(load_file(output / "model.safetensors"))
    optimizer.load_state_dict(torch.load(output / "optimizer.pt", weights_only=True))
    assert model[0].weight.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert torch.equal(optimizer.state[model[0].weight]["exp_avg"], -model[0].weight)
    assert (len(optimizer.state), optimizer.param_groups[0]["lr"]) == (1, 0.25)

    assert main(["consolidate", str(saves)]) == 1
    assert "--force" in capsys.readouterr().err
    assert main(["consolidate", str(saves), "-o", str(output), "--force", "--no-optimizer"]) == 0
    assert [file.name for file in output.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("command", ["inspect", "verify", "consolidate"])
def test_a_missing_path_is_one_line(tmp_path, capsys, command):
    assert main([command, str(tmp_path / "absent")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "absent" in line and not list(tmp_path.iterdir())


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "hyper_parallel", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "consolidate" in result.stdout and " torch\n" not in result.stderr
