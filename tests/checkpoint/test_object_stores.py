"""Checkpoints in S3, through s3fs, against moto's server on the loopback."""

import os
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.cli.main import main
from tests.checkpoint.state_twins import (
    OPTIMIZERS,
    assert_same_weights,
    mesh_of,
    train,
    trained,
    twins,
    two_groups,
)
from tests.checkpoint.test_checkpoint_folder import load, save
from tests.checkpoint.test_store_faults import check_a_run
from tests.ranks import on_ranks
from tests.support.object_store import SECRET, object_store

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto")


@pytest.fixture(scope="module")
def environment():
    with object_store() as variables:
        yield variables


def connect(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def store(environment, monkeypatch):
    return connect(environment, monkeypatch)


def names(store, folder):
    return sorted(os.path.basename(name) for name in store.ls(folder))


@on_ranks(2)
def test_a_run_saves_resumes_and_exports(environment, monkeypatch):
    store, mesh, url = connect(environment, monkeypatch), mesh_of("cpu"), "s3://bucket/runs/a"
    model, optimizer, plain, reference = trained(mesh)
    with pytest.raises(FileNotFoundError, match=url):
        hp.load_checkpoint(url, model, optimizer)
    assert hp.save_checkpoint(url, model, optimizer, extra=1) == f"{url}/save-000001"
    hp.save_checkpoint(url, model, optimizer, extra=2, blocking=False)
    future = hp.save_checkpoint(url, model, optimizer, extra=3, blocking=False, keep=2)
    train(model, optimizer, mesh=mesh)
    assert future.result() == f"{url}/save-000003"
    assert names(store, url) == ["save-000002", "save-000003"]
    if dist.get_rank() == 0:
        data = store.cat_file(file := f"{url}/save-000003/optimizer-00001.safetensors")
        store.pipe_file(file, data[:-1] + bytes([data[-1] ^ 1]))
    dist.barrier()

    model, _ = twins(mesh, seed=1)
    optimizer = OPTIMIZERS["adamw"](two_groups(model))
    with pytest.warns(RuntimeWarning, match="DAMAGED.*optimizer-00001"):
        assert hp.load_checkpoint(url, model, optimizer) == 2
    train(model, optimizer, mesh=mesh)
    train(plain, reference)
    hp.export_safetensors(model, f"{url}/final")
    model, _ = twins(mesh, seed=2)
    hp.load_pretrained(model, f"{url}/final")
    assert_same_weights(model, plain)
    assert names(store, f"{url}/final") == ["model.safetensors"]


@on_ranks(2)
def test_a_rank_fetches_only_its_own_part(environment, monkeypatch):
    def counting(path, start, end):
        fetched.append(end - (start or 0))
        return store.read_bytes(path, start=start, end=end)

    store, fetched, url = connect(environment, monkeypatch), [], "s3://bucket/ranges"
    torch.manual_seed(0)
    hp.save_checkpoint(url, plain := nn.Linear(1024, 2048, bias=False))
    model = hp.fully_shard(nn.Linear(1024, 2048, bias=False))
    monkeypatch.setattr(s3fs.S3FileSystem(), "cat_file", counting)
    hp.load_checkpoint(url, model)
    assert_same_weights(model, plain)
    assert 4 << 20 <= sum(fetched) < 1.01 * (4 << 20)


def test_urls_as_people_type_them(store):
    forms = ["s3://bucket/a b/[é]*", " S3://bucket//a b/[é]*/\n", "s3://bucket/./a b/[é]*"]
    for step, form in enumerate(forms):
        assert load(save(form, step, keep=1)) == step
        assert [load(other) for other in forms] == [step] * 3
    assert store.find("bucket/a b")[0] == "bucket/a b/[é]*/save-000003/checkpoint.json"
    with pytest.raises(ValueError, match="must name a bucket"):
        save("s3://", 1)
    with pytest.raises(ValueError, match=r"Cannot open.*s4"):
        save("s4://bucket/run", 1)
    with pytest.raises(OSError, match="s3://mistyped/run"):
        save("s3://mistyped/run", 1)
    assert not store.exists("mistyped")


def test_a_run_and_a_mistyped_bucket(store):
    check_a_run("s3://bucket/driver/run")
    with pytest.raises(OSError, match="bucket's name") as caught:
        load("s3://mistyped/run")
    assert type(caught.value) is OSError


def test_credentials_are_in_no_message(store):
    for url in f"s3://testing:{SECRET}@bucket/run", f"s3://bucket/run?secret={SECRET}":
        for call in load, lambda url: save(url, 1), lambda url: hp.load_pretrained(nn.ReLU(), url):
            with pytest.raises(ValueError, match="cannot carry credentials") as caught:
                call(url)
            assert "real-secret" not in "".join(traceback.format_exception(caught.value))


def test_a_save_whose_manifest_never_arrives_does_not_exist(store, monkeypatch):
    def dying(fs, path, *arguments, open=s3fs.S3FileSystem._open, **options):
        if path.endswith("checkpoint.json"):
            raise KeyboardInterrupt
        return open(fs, path, *arguments, **options)

    save(url := "s3://bucket/cut", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(s3fs.S3FileSystem, "_open", dying)
        save(url, 2, keep=1)
    assert load(url) == 1
    newest = save(url, 3, keep=1)
    assert names(store, url) == [os.path.basename(newest)] and load(url) == 3


def test_the_commands(store, capsys):
    model = nn.Linear(3, 2)
    hp.save_checkpoint(url := "s3://bucket/commands", model, torch.optim.SGD(model.parameters()))
    assert [main([command, url]) for command in ("inspect", "verify", "consolidate")] == [0] * 3
    assert "version 2" in capsys.readouterr().out
    assert names(store, f"{url}-consolidated") == ["model.safetensors", "optimizer.pt"]
    store.rm_file(f"{url}/save-000001/model-00000.safetensors")
    assert main(["verify", url]) == 1


def test_other_spellings_and_marked_folders_are_pruned_whole(store):
    save("s3://bucket/marked", 1)
    store.call_s3("put_object", Bucket="bucket", Key="marked/save-000001/", Body=b"")
    save("s3a://bucket/marked/", 2, keep=1)
    assert names(store, "bucket/marked") == ["save-000002"]
    with pytest.raises(ValueError, match="chain of URLs"):
        save("s3://bucket/a::b", 1)
