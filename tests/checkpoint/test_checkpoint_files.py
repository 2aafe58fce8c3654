"""Values and tensors on their way to a file and back."""

import io
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyper_parallel as hp
from hyper_parallel.checkpoint import staging
from hyper_parallel.checkpoint.format import checksums, pieces, tensor_files
from hyper_parallel.checkpoint.format.tensor_files import read_header
from hyper_parallel.checkpoint.storage.local import LocalPath
from hyper_parallel.torch_internals import checkpoint as internals
from tests.support.safetensors_files import load_file, save_file


def round_trip(path, extra):
    hp.save_checkpoint(path, nn.Identity(), extra=extra, blocking=False).result()
    return hp.load_checkpoint(path, nn.Identity())


def test_values_keep_their_types(tmp_path):
    values = [
        {1: (None, True), ("a", 2): [2**80, -0.0, 0.1, float("inf"), float("nan")]},
        {"tensor": {"key": "looks like ours"}, "\ud800 é\n": b"\xff"},
        *(OrderedDict(a=1), Counter({3: 2}), deque([1], 5), {1}, frozenset({2}), range(1, 9, 2)),
        *(bytearray(b"a"), 1j, torch.bfloat16, torch.device("cpu"), torch.Size([2]), Path("a")),
        *(random.Random(0).getstate(), np.random.RandomState(0).get_state()),
        *(np.float64(0.1), np.array(3), np.bool_(True), np.ones((0, 2)), np.eye(2, 3).T),
    ]
    assert repr(round_trip(tmp_path, values)) == repr(values)
    assert round_trip(tmp_path, io.BytesIO(b"state")).read() == b"state"
    for file in tmp_path.glob("*/*.json"):
        json.loads(file.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("blocking", [True, False])
def test_tensors_of_any_dtype_and_strides(tmp_path, monkeypatch, blocking):
    monkeypatch.setattr(pieces, "BLOCK_BYTES", 32)
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 24)
    base = torch.arange(60.0).view(3, 4, 5)
    tensors = {str(dtype): base.to(dtype)[1] for dtype in tensor_files.DTYPE_CODES}
    tensors |= {
        "wide": (base * 1j).to(torch.complex128).conj(),
        "strided": base.permute(2, 0, 1)[::2],
        "expanded": base[0, 0].expand(3, 5),
        "empty": base[:0],
        "scalar": base[1, 1, 1],
        "a.b": base[0],
        "a": {"b": base[1]},
    }
    hp.save_checkpoint(tmp_path, nn.Identity(), extra=tensors, blocking=blocking)
    loaded = hp.load_checkpoint(tmp_path, nn.Identity())
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    (file,) = tmp_path.glob("*/*.safetensors")
    assert torch.equal(load_file(file)["extra.strided"], tensors["strided"])
    assert read_header(LocalPath(file))["extra.scalar"].nbytes == 4  # not the storage that it views


def test_what_training_loops_put_in_extra(tmp_path):
    optimizer, kinds = torch.optim.SGD(nn.Linear(1, 1).parameters()), torch.optim.lr_scheduler
    schedulers = [
        kinds.SequentialLR(
            optimizer, [kinds.LinearLR(optimizer), kinds.MultiStepLR(optimizer, [3])], [2]
        ),
        kinds.LambdaLR(optimizer, lambda step: 1),
        kinds.OneCycleLR(optimizer, 0.1, 10),
        kinds.CyclicLR(optimizer, 0.1, 0.2),
        kinds.CosineAnnealingWarmRestarts(optimizer, 4),
        kinds.ReduceLROnPlateau(optimizer),
    ]
    extra = {
        "states": [each.state_dict() for each in (*schedulers, torch.amp.GradScaler("cpu"))],
        "numpy": np.random.default_rng(0).bit_generator.state,
        "version": torch.__version__,
    }
    loaded = round_trip(tmp_path, {**extra, "rng": torch.get_rng_state()})
    assert torch.equal(
        torch.Generator().set_state(loaded.pop("rng")).get_state(), torch.get_rng_state()
    )
    assert loaded == extra


def test_non_blocking_saves_share_their_host_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_spare", [])
    memories = []
    for step, size in enumerate((4000, 4001, 10, 9000)):
        tensor = torch.arange(size) + step
        assert torch.equal(round_trip(tmp_path, tensor), tensor)
        memories += staging._spare
    assert [memory is memories[0] for memory in memories] == [True, True, True, False]


looped = []
looped.append(looped)


@pytest.mark.parametrize(
    "value",
    [print, defaultdict(list), np.array([None]), torch.eye(2).to_sparse(), looped, nn.ReLU()],
    ids=lambda value: type(value).__name__,
)
def test_what_could_not_be_loaded_is_refused(tmp_path, value):
    with pytest.raises(TypeError, match="Cannot save extra"):
        hp.save_checkpoint(tmp_path, nn.Identity(), extra={"key": value})
    assert not list(tmp_path.iterdir())


def nested(depth, wrap):
    value = torch.ones(1)
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "wrap", [lambda v: {"a": v}, lambda v: [v], lambda v: (v,), lambda v: deque([v])]
)
def test_the_deepest_value_that_is_saved_loads(tmp_path, wrap):
    assert repr(round_trip(tmp_path, nested(100, wrap))) == repr(nested(100, wrap))
    for depth in 101, 250, 5000:
        with pytest.raises(ValueError, match="nested more than 100 deep"):
            hp.save_checkpoint(tmp_path, nn.Identity(), extra=nested(depth, wrap), keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["save-000001"]


def test_values_too_large_to_load_are_refused(tmp_path):
    doubling = nested(60, lambda value: [value, value])
    for value in doubling, [bytes(1 << 20)] * 200, np.zeros(1 << 27, np.uint8), 10**5000:
        with pytest.raises(ValueError, match="Cannot save extra"):
            hp.save_checkpoint(tmp_path, nn.Identity(), extra=value)
    assert not list(tmp_path.iterdir())


@given(st.data())
def test_any_box_is_read(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 6), max_size=3))
    start = [data.draw(st.integers(0, size)) for size in shape]
    stop = [data.draw(st.integers(a, size)) for a, size in zip(start, shape, strict=True)]
    whole = torch.randn(shape)
    file = tmp_path_factory.getbasetemp() / "boxes.safetensors"
    save_file({"other": torch.ones(3), "x": whole}, file)
    expected = whole[tuple(map(slice, start, stop))].to(data.draw(st.sampled_from(FLOATS)))
    target = torch.empty_like(expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "BLOCK_BYTES", data.draw(st.sampled_from([16, 4096])))
        patch.setattr(pieces, "_SKIPPED_ROW_BYTES", 16)
        read_header(LocalPath(file))["x"].read_into(target, start)
    assert torch.equal(target, expected)


FLOATS = [torch.float32, torch.bfloat16]


def test_a_bare_copy_shares_no_table():
    module = nn.Sequential(nn.ReLU())
    module.register_buffer("table", torch.ones(1), persistent=False)
    copy = internals.bare_copy(module, nn.Sequential)
    internals.set_children(copy, lambda _: nn.Tanh())
    params, buffers = internals.own_tensors(copy)
    params["weight"], buffers["table"] = nn.Parameter(torch.ones(1)), torch.zeros(1)
    assert internals.non_persistent_buffer_names(copy) == {"table"}
    assert (type(copy[0]), copy.table.item(), [*copy.state_dict()]) == (nn.Tanh, 0, ["weight"])
    assert (type(module[0]), module.table.item(), [*module.state_dict()]) == (nn.ReLU, 1, [])
