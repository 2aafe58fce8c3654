"""A folder of saves, in a process with no process group."""

import errno
import json
import os
import shutil
import warnings
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn

import hyper_parallel as hp


def save(path, step, **options):
    model = nn.Linear(3, 2)
    nn.init.constant_(model.weight, step)
    return hp.save_checkpoint(path, model, extra=step, **options)


def load(path):
    model = nn.Linear(3, 2)
    step = hp.load_checkpoint(path, model)
    assert (model.weight == step).all()
    return step


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_keep_deletes_only_what_was_saved(tmp_path):
    saves = [save(tmp_path, step) for step in range(3)]
    shutil.copytree(saves[0], tmp_path / "best")
    foreign = [tmp_path / "notes.txt", saves[1] / "tokenizer.json", tmp_path / "save-000009/a.pt"]
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (tmp_path / "save-000000").symlink_to(tmp_path / "best")
    abandoned = tmp_path / ".saving-0123456789abcdef"
    shutil.copytree(saves[0], abandoned)
    assert save(tmp_path, 3, keep=2).name == "save-000010"
    assert all(file.read_text() == "mine" for file in foreign)
    assert not saves[0].exists() and not abandoned.exists()
    assert os.listdir(saves[1]) == ["tokenizer.json"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [load(path) for path in (tmp_path, saves[2], tmp_path / "best")] == [3, 2, 0]


def test_a_damaged_save_does_not_count_as_kept(tmp_path):
    first, second = save(tmp_path, 1), save(tmp_path, 2)
    (second / "index.json").unlink()
    save(tmp_path, 3, keep=2)
    assert load(first) == 1


def test_no_changed_byte_is_loaded(tmp_path):
    save(tmp_path, 1)
    newest = save(tmp_path, 2)
    for file in sorted(newest.iterdir()):
        data = file.read_bytes()
        flips = (data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(0, len(data), 11))
        for damaged in (None, b"", data[: len(data) // 2], data + b"x", *flips):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.warns(RuntimeWarning, match="DAMAGED.*save-000002"):
                assert load(tmp_path) == 1
            with pytest.raises(RuntimeError, match="save-000002"):
                load(newest)
        file.write_bytes(data)
    assert load(tmp_path) == 2


def test_damage_is_reported_even_if_warnings_are_off(tmp_path, caplog):
    save(tmp_path, 1)
    (save(tmp_path, 2) / "checkpoint.json").unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert load(tmp_path) == 1
    assert "checkpoint.json is missing" in caplog.text


def test_a_newer_format_is_refused_and_kept(tmp_path):
    save(tmp_path, 1)
    newer = save(tmp_path, 2)
    edit_json(newer / "checkpoint.json", lambda manifest: manifest.update(version=2, files=None))
    with pytest.raises(RuntimeError, match=r"format version 2.*Upgrade"):
        load(tmp_path)
    save(tmp_path, 3, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["save-000002", "save-000003"]


@pytest.mark.parametrize("listed", [False, True])
def test_files_outside_the_save_are_not_read(tmp_path, listed):
    def point_outside(index):
        index["pieces"]["model.weight"][0][0] = outside

    def sign(manifest):
        data = (path / "index.json").read_bytes()
        manifest["files"]["index.json"] = {"bytes": len(data), "crc32": zlib.crc32(data)}
        if listed:
            manifest["files"][outside] = manifest["files"]["model-00000.safetensors"]

    path, outside = save(tmp_path, 1), "../copy.safetensors"
    shutil.copy(path / "model-00000.safetensors", path / outside)
    edit_json(path / "index.json", point_outside)
    edit_json(path / "checkpoint.json", sign)
    with pytest.raises(RuntimeError, match=r"\.\./copy\.safetensors"):
        load(path)


def test_everything_is_synced_before_the_rename_and_the_rename_after(tmp_path, monkeypatch):
    events, rename = [], Path.rename
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino))
    monkeypatch.setattr(Path, "rename", lambda *paths: events.append("rename") or rename(*paths))
    path = save(tmp_path / "new", 1)
    commit = events.index("rename")
    assert {*events[:commit]} == {p.stat().st_ino for p in (tmp_path, path, *path.iterdir())}
    assert events[commit + 1 :] == [path.parent.stat().st_ino]


def test_bad_paths_and_arguments(tmp_path, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=str(path)):
            load(path)
    first = save(tmp_path, 1)
    for keep in (0, -1, 1.5, True):
        with pytest.raises(ValueError, match="keep"):
            save(tmp_path, 2, keep=keep)
    with pytest.raises(ValueError, match="itself a save"):
        save(first, 2)
    with pytest.raises(ValueError, match="mounted file system"):
        save("s3://bucket/run", 2)
    with pytest.raises(ValueError, match="no values yet"):
        hp.save_checkpoint(tmp_path, nn.Linear(3, 2, device="meta"))
    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(OSError, match="Read-only"):
        save(tmp_path, 2, keep=1)
    assert load(tmp_path) == 1


def test_a_path_in_the_place_of_the_model(tmp_path):
    for call in (hp.save_checkpoint, hp.load_checkpoint, hp.export_safetensors, hp.load_pretrained):
        with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
            call(tmp_path, tmp_path)


def test_an_error_of_the_disk_names_the_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    save(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"Input/output error.*model-00000"):
        save(tmp_path, 2)
    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(OSError, match=r"Input/output error.*checkpoint\.json"):
        load(tmp_path)


def test_a_model_that_does_not_fit_is_untouched(tmp_path):
    def build(width=2):
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, width))

    hp.save_checkpoint(tmp_path, build())
    tied, wide, right = build(), build(3), build()
    tied[1].weight = tied[0].weight
    for model, optimizer, message in (
        (tied, None, "tied in the model"),
        (wide, None, r"1\.weight is \(2, 2\) there and \(3, 2\)"),
        (right, torch.optim.SGD(right.parameters()), "without an optimizer"),
    ):
        before = model[0].bias.clone()
        with pytest.raises(ValueError, match=message):
            hp.load_checkpoint(tmp_path, model, optimizer)
        assert torch.equal(model[0].bias, before)


def test_a_save_in_format_version_1_opens():
    """Two ranks wrote this fixture. Never write it again: later releases must open it as it is."""
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(2, 3, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    extra = hp.load_checkpoint(Path(__file__).parents[1] / "fixtures/format_1", model, optimizer)
    assert model[2].weight.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert model[0].bias.tolist() == [10, 11, 12]
    assert model[1].running_mean.tolist() == [0.5] * 3
    assert list(optimizer.state) == [model[0].weight]
    assert {key: value.tolist() for key, value in optimizer.state[model[0].weight].items()} == {
        "step": 7,
        "exp_avg": [[0, -1], [-2, -3], [-4, -5]],
        "exp_avg_sq": [[0, 1], [4, 9], [16, 25]],
    }
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (
        0.25,
        (0.5, 0.75),
    )
    assert torch.equal(extra.pop("tensor"), torch.tensor([1.5, -2], dtype=torch.bfloat16))
    assert repr(extra) == (
        "{'rank': 0, 3: [None, True, -inf, 'é', b'\\x00', (1,), {2}, frozenset({3}), 1j, "
        "range(0, 4), bytearray(b'a'), deque([1], maxlen=2), Counter({'a': 1}), torch.int8, "
        "device(type='cpu'), torch.Size([5]), PosixPath('a/b'), array([1, 2], dtype=int16)]}"
    )
