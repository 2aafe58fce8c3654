"""What a save, a load and an export may conclude from a store's answers, and from other jobs."""

import itertools
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

import hyper_parallel as hp
from hyper_parallel.checkpoint.format import folder, retention, version_2
from hyper_parallel.checkpoint.huggingface import hub_files
from hyper_parallel.checkpoint.storage import location
from tests.checkpoint.test_checkpoint_folder import load, save

pytestmark = pytest.mark.filterwarnings("error:DAMAGED")
RUN = "store://bucket/run"
ERRORS = [PermissionError, FileNotFoundError, TimeoutError]


class Store(MemoryFileSystem):
    """Counts requests, and calls `before` with the number of each."""

    protocol = "store"
    requests, before, is_busy = 0, None, False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("store://"))


def counted(method):
    def request(*arguments, **options):
        if Store.is_busy:
            return method(*arguments, **options)
        Store.requests, Store.is_busy = Store.requests + 1, True
        try:
            if Store.before:
                Store.before(Store.requests)
            return method(*arguments, **options)
        finally:
            Store.is_busy = False

    return request


for name in "ls", "info", "cat_file", "_open", "rm_file", "cp_file", "rmdir", "makedirs":
    setattr(Store, name, counted(getattr(MemoryFileSystem, name)))


@pytest.fixture(autouse=True)
def store(monkeypatch):
    fsspec.register_implementation("store", Store, clobber=True)
    for name, value in {"store": {}, "pseudo_dirs": ["", "/bucket"], "before": None}.items():
        monkeypatch.setattr(Store, name, value)
    monkeypatch.setattr(location, "_PAUSES", (0, 0, 0, 0))


def at_each_request(event, call):
    """From the same files, runs `call` with `event` before each request in turn. Yields results."""
    files, folders = dict(Store.store), list(Store.pseudo_dirs)
    for number in itertools.count(1):
        Store.store, Store.pseudo_dirs, Store.requests = dict(files), list(folders), 0
        Store.before = lambda count, number=number: event(count - number)
        try:
            result = call()
        except OSError as error:
            result = error
        Store.before = None
        if Store.requests < number:
            assert number > 5 and not isinstance(result, OSError)
            return
        yield result


def failing(kind, lasting):
    def event(since):
        if since == 0 or (lasting and since > 0):
            raise kind("injected")

    return event


def as_another_job(call, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments, **options).result()


def leave_a_killed_save(number):
    Store().pipe_file(f"{RUN}/.unfinished-{number:06d}-{'0' * 16}", b"")
    Store().pipe_file(f"{RUN}/save-{number:06d}/rank-00000.json", b"{")


@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize("kind", ERRORS)
def test_no_error_sends_a_load_back_or_to_step_0(kind, lasting):
    save(RUN, 1), save(RUN, 2), leave_a_killed_save(3)
    for result in at_each_request(failing(kind, lasting), lambda: load(RUN)):
        assert result == 2 or type(result) in (OSError, PermissionError)


@pytest.mark.filterwarnings("ignore:.*(tidying up|Could not delete)")
@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize("kind", ERRORS)
def test_no_error_in_a_save_or_its_pruning_loses_one(kind, lasting):
    save(RUN, 1), save(RUN, 2), leave_a_killed_save(3)
    Store().pipe_file(f"{RUN}/.unfinished-000002-{'0' * 16}", b"")  # killed just after its commit
    for result in at_each_request(failing(kind, lasting), lambda: save(RUN, 4, keep=2)):
        assert load(f"{RUN}/save-000002") == 2
        if not isinstance(result, OSError):
            assert load(RUN) == load(result) == 4
            continue
        assert load(f"{RUN}/save-000001") == 1
        with warnings.catch_warnings():  # a store that denies having a file does not delete it
            warnings.simplefilter("ignore" if kind is FileNotFoundError else "error")
            assert load(RUN) in (2, 4)


def test_pruning_goes_past_a_save_that_cannot_be_read(monkeypatch):
    def ls(fs, path, *arguments, ls=Store.ls, **options):
        if path.endswith("save-000002"):
            raise PermissionError("injected")
        return ls(fs, path, *arguments, **options)

    save(RUN, 1), save(RUN, 2)
    monkeypatch.setattr(Store, "ls", ls)
    save(RUN, 3, keep=1)
    assert sorted(Store().ls(RUN, detail=False)) == [f"/bucket/run/save-00000{n}" for n in (2, 3)]


def test_a_reader_beside_a_writer_that_prunes():
    def write(since):
        if not since:
            as_another_job(save, RUN, 2, keep=1)

    save(RUN, 1)
    assert set(at_each_request(write, lambda: load(RUN))) == {2}


def test_a_reader_at_any_moment_of_a_save():
    def read(since):
        seen.extend([] if since else [as_another_job(load, RUN)])

    save(RUN, 1)
    seen = []
    assert not any(
        isinstance(r, OSError) for r in at_each_request(read, lambda: save(RUN, 2, keep=1))
    )
    assert seen == sorted(seen) and set(seen) == {1, 2}


@pytest.mark.filterwarnings("ignore:ANOTHER RUN")
def test_a_second_job_at_any_moment_of_a_save():
    def second_job(since):
        if not since:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(retention, "_histories", {})
                theirs.append(as_another_job(save, RUN, 3))

    save(RUN, 1)
    theirs = []
    for ours in at_each_request(second_job, lambda: save(RUN, 2, keep=1)):
        assert load(theirs.pop()) == 3
        assert load(RUN) == 3 if isinstance(ours, OSError) else load(ours) == 2


def test_a_save_that_is_committed_while_another_job_clears_it_is_refused(tmp_path, monkeypatch):
    def first_job():
        with pytest.raises(OSError, match="Another job") as caught:
            save(tmp_path, 1)
        refusals.append(caught)

    def write_sealed(file, content, write=version_2.checksums.write_sealed):
        if file.name == "checkpoint.json" and threading.current_thread() is first:
            at_commit.set(), go_on.wait(60)
        return write(file, content)

    def empty(path, empty=folder._empty):
        if threading.current_thread() is not first:
            go_on.set(), first.join()
        empty(path)

    at_commit, go_on, refusals = threading.Event(), threading.Event(), []
    monkeypatch.setattr(version_2.checksums, "write_sealed", write_sealed)
    monkeypatch.setattr(folder, "_empty", empty)
    (first := threading.Thread(target=first_job)).start()
    assert at_commit.wait(60)
    save(tmp_path, 2)
    assert refusals and load(tmp_path) == 2 and os.listdir(tmp_path) == ["save-000002"]


def test_a_loads_requests_do_not_grow_with_old_saves():
    counts = []
    for step in range(12):
        save(RUN, step)
        Store.requests = 0
        load(RUN)
        counts.append(Store.requests)
    assert len(set(counts)) == 1


def test_only_a_folder_that_is_proved_empty_is_a_first_run(tmp_path):
    def folder_with(*files):
        run = tmp_path / str(len(os.listdir(tmp_path)))
        for file in files:
            (run / file).parent.mkdir(parents=True, exist_ok=True)
            (run / file).touch()
        return run

    for path in RUN, f"{RUN}/a/b", folder_with("log.txt", "data.pt", "step-5/samples.txt"):
        with pytest.raises(FileNotFoundError):
            load(path)
    (tmp_path / "scratch").symlink_to("not-mounted")
    for path in "store://bukcet/run", tmp_path / "scratch/run":
        with pytest.raises(OSError, match=r"bucket's name|leads nowhere") as caught:
            load(path)
        assert type(caught.value) is OSError
    theirs = "step-50/.metadata", "out/dcp/__0_0.distcp", "checkpoint-9/optimizer.pt", "last.ckpt"
    for file in theirs:
        with pytest.raises(ValueError, match="To start from step 0"):
            load(folder_with(file, "log.txt"))


@pytest.mark.parametrize("limits", [(24, 24), (24, 99), (99, 24), (99, 99)], ids=str)
def test_an_export_that_fails_leaves_one_of_the_two(monkeypatch, limits):
    def export(value):
        monkeypatch.setattr(hub_files, "MAX_FILE_BYTES", limits[value])
        for param in model.parameters():
            nn.init.constant_(param, value)
        hp.export_safetensors(model, RUN)

    def copy(fs, source, target, copy=Store.cp_file):
        assert "-of-" not in source  # copying them all would outlast the other ranks' patience
        copy(fs, source, target)

    model = nn.Linear(3, 2)
    monkeypatch.setattr(Store, "cp_file", copy)
    export(0)
    for result in at_each_request(failing(TimeoutError, lasting=True), lambda: export(1)):
        hp.load_pretrained(model, RUN)
        values = {*model.weight.flatten().tolist(), *model.bias.tolist()}
        assert values == {1} or (values == {0} and isinstance(result, OSError))
    assert len(Store().find(RUN)) == (3 if limits[1] == 24 else 1)


class Disk(LocalFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("driver://"))


class Hadoop(ArrowFSWrapper):
    """The driver of hdfs://, over a local disk."""

    def __init__(self):
        super().__init__(pytest.importorskip("pyarrow.fs").LocalFileSystem())


def check_a_run(url):
    """Also run on S3, in test_object_stores.py."""
    fs, inside = fsspec.url_to_fs(url)
    with pytest.raises(FileNotFoundError):
        load(url)
    save(url, 1)
    fs.pipe_file(f"{inside}/save-000001/tokenizer.json", b"mine")
    save(url, 2), save(url, 3, keep=2, blocking=False).result()
    assert fs.cat_file(f"{inside}/save-000001/tokenizer.json") == b"mine"
    assert load(url) == 3
    fs.rm_file(f"{inside}/save-000003/model-00000.safetensors")
    with pytest.warns(RuntimeWarning, match="DAMAGED.*is missing"):
        assert load(url) == 2
    for _ in range(2):
        hp.export_safetensors(exported := nn.Linear(3, 2), f"{url}/final")
    hp.load_pretrained(model := nn.Linear(3, 2), f"{url}/final")
    assert model.weight.equal(exported.weight)


@pytest.mark.parametrize("driver", [Disk, Hadoop, Store])
def test_a_run_on_each_driver(tmp_path, driver):
    fsspec.register_implementation("driver", driver, clobber=True)
    check_a_run(RUN if driver is Store else f"driver://{tmp_path}/run")
