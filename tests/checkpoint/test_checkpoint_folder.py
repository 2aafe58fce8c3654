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
from benchmarks.many_ranks import Files
from hyper_parallel.checkpoint.format import retention
from hyper_parallel.checkpoint.storage import local

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"


def save(path, step, model=None, **options):
    model = model or nn.Linear(3, 2)
    nn.init.constant_(model.weight, step)
    return hp.save_checkpoint(path, model, extra=step, **options)


def load(path, model=None):
    model = model or nn.Linear(3, 2)
    step = hp.load_checkpoint(path, model)
    assert (model.weight == step).all()
    return step


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_a_save_that_a_stale_listing_lacks_is_not_overwritten(tmp_path, monkeypatch):
    first, names = save(tmp_path, 1), local.LocalPath.names
    monkeypatch.setattr(local.LocalPath, "names", lambda p: [*{*names(p)} - {first.name}])
    second = save(tmp_path, 2)
    assert (load(first), load(second)) == (1, 2)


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
    edit_json(newer / "checkpoint.json", lambda manifest: manifest.update(version=3, files=None))
    with pytest.raises(RuntimeError, match=r"format version 3.*Upgrade"):
        load(tmp_path)
    save(tmp_path, 3, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["save-000002", "save-000003"]


@pytest.mark.parametrize("listed", [False, True])
def test_files_outside_the_save_are_not_read(tmp_path, listed):
    def point_outside(index):
        index["pieces"]["model.0.weight"][0][0] = outside

    def sign(manifest):
        data = (path / "index.json").read_bytes()
        manifest["files"]["index.json"] = {"bytes": len(data), "crc32": zlib.crc32(data)}
        if listed:
            manifest["files"][outside] = manifest["files"]["model-00000.safetensors"]

    path = shutil.copytree(FORMAT_1 / "save-000001", tmp_path / "save-000001")
    outside = "../copy.safetensors"
    shutil.copy(path / "model-00000.safetensors", path / outside)
    edit_json(path / "index.json", point_outside)
    edit_json(path / "checkpoint.json", sign)
    with pytest.raises(RuntimeError, match=r"\.\./copy\.safetensors"):
        load(path)


def test_everything_is_synced_before_the_manifest_and_nothing_is_renamed(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    for name in "rename", "replace":  # as in a mounted bucket
        monkeypatch.setattr(os, name, None)
    path = save(tmp_path / "new", 1)
    commit = synced.index((path / "checkpoint.json").stat().st_ino)
    earlier = {tmp_path, path.parent, path, *path.iterdir()} - {path / "checkpoint.json"}
    assert {*synced[:commit]} >= {each.stat().st_ino for each in earlier}
    assert synced[commit + 1 :] == [path.stat().st_ino, path.parent.stat().st_ino]
    save(tmp_path / "new", 2, keep=1)
    assert os.listdir(tmp_path / "new") == ["save-000002"]


def test_keep_spares_a_run_that_this_job_did_not_resume(tmp_path, monkeypatch):
    def restart():
        monkeypatch.setattr(retention, "_histories", {})

    real = save(tmp_path, 9000)
    restart()
    for step in range(3):
        with pytest.warns(RuntimeWarning, match=f"ANOTHER RUN.*load {real}"):
            save(tmp_path, step, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["save-000001", "save-000004"]
    restart()
    model = nn.Linear(3, 2)
    assert load(real, model) == 9000
    with pytest.warns(RuntimeWarning, match="ANOTHER RUN.*save-000004"):
        hp.save_checkpoint(tmp_path, nn.Sequential(model), keep=1)
    assert sorted(os.listdir(tmp_path)) == ["save-000004", "save-000005"]


def test_keep_spares_what_the_saved_model_did_not_grow_from(tmp_path, monkeypatch):
    real = [save(tmp_path, step) for step in (1000, 2000, 3000)]
    monkeypatch.setattr(retention, "_histories", {})
    teacher, student = nn.Linear(3, 2), nn.Linear(3, 2)
    load(tmp_path, teacher)
    with pytest.warns(RuntimeWarning, match="ANOTHER RUN"):
        save(tmp_path, 1, student, keep=1)
    assert all(path.exists() for path in real)
    load(real[1], student)  # as a forgotten --resume would
    with pytest.warns(RuntimeWarning, match=f"ANOTHER RUN.*load {real[2]}"):
        save(tmp_path, 2001, student, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["save-000003", "save-000005"]


def test_keep_spares_a_save_that_a_link_leads_to(tmp_path):
    (tmp_path / "best").symlink_to(save(tmp_path, 1).name)
    save(tmp_path, 2)
    save(tmp_path, 3, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["best", "save-000001", "save-000003"]
    assert load(tmp_path / "best") == 1


def test_a_compressed_save_is_not_passed_over_in_silence(tmp_path):
    save(tmp_path, 1)
    for file in list(save(tmp_path, 2).iterdir()):
        file.rename(f"{file}.gz")
    with pytest.warns(RuntimeWarning, match="DAMAGED.*save-000002"):
        assert load(tmp_path) == 1


def test_file_urls_that_were_put_together_by_hand(tmp_path):
    save(run := tmp_path / "drop10%data", 1)
    assert load(f"file://{run}") == load(f"file://127.0.0.1{run}") == load(run.as_uri()) == 1


def test_a_name_that_nfs_remembers_as_absent_is_looked_up_again(tmp_path, monkeypatch):
    def remembering(look):
        def call(path, *arguments, **options):
            if not opened and str(path).startswith(str(tmp_path / "run")):
                raise FileNotFoundError(errno.ENOENT, "cached", str(path))
            return look(path, *arguments, **options)

        return call

    def scandir(path, real=os.scandir):
        opened.extend([path] if path == tmp_path else [])
        return real(path)

    save(tmp_path / "run", 7)
    opened = []
    monkeypatch.setattr(os, "scandir", scandir)
    for name in "stat", "listdir":
        monkeypatch.setattr(os, name, remembering(getattr(os, name)))
    assert load(tmp_path / "run") == 7


MANGLINGS = {
    "nested": lambda file: file.write_text("[" * 200_000),
    "a list": lambda file: file.write_text("[]"),
    "a long number": lambda file: file.write_text('{"version": ' + "9" * 100_000 + "}"),
    "no text": lambda file: file.write_bytes(b"\xff\xfe\0" * 9),
    "huge": lambda file: os.truncate(file, 1 << 40),
    "a folder": lambda file: file.unlink() or file.mkdir(),
    "a pipe": lambda file: file.unlink() or os.mkfifo(file),
    "a loop": lambda file: file.unlink() or file.symlink_to(file),
    "another save's": lambda file: shutil.copy(file.parents[1] / "save-000001" / file.name, file),
}


@pytest.mark.parametrize("how", MANGLINGS)
def test_any_unreadable_file_is_damage(tmp_path, how):
    for name in "checkpoint.json", "index.json", "rank-00000.json", "model-00000.safetensors":
        save(run := tmp_path / name, 1)
        MANGLINGS[how](save(run, 2) / name)
        with pytest.warns(RuntimeWarning, match="DAMAGED.*save-000002"):
            assert load(run) == 1
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            save(run, 3, keep=2)
        assert [load(run), load(run / "save-000001")] == [3, 1]


def test_a_file_that_changes_between_two_reads_is_not_loaded(tmp_path, monkeypatch):
    def flip_later_reads(path, *arguments, **options):
        opens.append(path)
        if path == file and opens.count(file) == 2:
            data = file.read_bytes()
            file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        return open(path, *arguments, **options)

    opens, file = [], save(tmp_path, 1) / "model-00000.safetensors"
    monkeypatch.setattr(local, "open", flip_later_reads, raising=False)
    with pytest.raises(RuntimeError, match="does not match its checksum"):
        load(tmp_path)


def test_what_a_rank_opens_does_not_grow_with_the_ranks(tmp_path, monkeypatch):
    def recording(path, mode, **options):
        opened.update({path.name: path.stat().st_size} if mode == "rb" else {})
        return open(path, mode, **options)

    monkeypatch.setattr(local, "open", recording, raising=False)
    totals = []
    for ranks in 4, 40:
        opened = {}
        files = Files(tmp_path / str(ranks), ranks)
        assert not opened  # by the seal
        files.load(3)
        own = {"rank-00003.json", "model-00003.safetensors"}
        assert opened.keys() == {"checkpoint.json", "index.json", *own}
        totals.append(sum(opened.values()))
    assert totals[1] < 1.01 * totals[0]


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "my run [é] 100%"
    forms = [name, f"./{name}/", f"~/{name}", Path("~", name), (tmp_path / name).as_uri()]
    for step, form in enumerate(forms):
        assert load(save(form, step, keep=1)) == step
        assert [load(other) for other in forms] == [step] * len(forms)
    assert os.listdir(tmp_path) == [name] and len(os.listdir(name)) == 1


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
    monkeypatch.chdir(tmp_path)
    for mangled in Path("s3://bucket/run"), "gs:/bucket", os.path.abspath("s3://bucket/run"):
        for call in load, lambda path: save(path, 2):
            with pytest.raises(ValueError, match="Pass the URL as a str"):
                call(mangled)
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
    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    save(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"Input/output error.*unfinished-000002"):
        save(tmp_path, 2)
    monkeypatch.setattr(local, "open", fail, raising=False)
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
    extra = hp.load_checkpoint(FORMAT_1, model, optimizer)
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
