"""examples/finetune.py, with its small random model."""

import codecs
import contextlib
import io
import os
import re
import signal
import sys
from functools import partial

import pytest
import torch.distributed as dist

from tests.examples import demo_on_cuda
from tests.ranks import on_ranks

finetune = pytest.importorskip("examples.finetune")

QUICK = ["--tiny", "--length=16", "--lr=3e-3"]
TEXT = "Größe\nnaïve 文字\n"


def losses(output):
    return tuple(map(float, re.search(r"^loss (\S+) -> (\S+)$", output, re.MULTILINE).groups()))


def signalling(function):
    return lambda *args: signal.raise_signal(signal.SIGTERM) or function(*args)


@on_ranks(1, bare=True)  # as a process that has done the slow imports already
def test_the_demo_starts_its_ranks_and_learns(tmp_path, monkeypatch):
    monkeypatch.delenv("RANK")
    monkeypatch.delenv("WORLD_SIZE")
    options = [*QUICK, "--steps=10", "--device=cpu", f"--save={tmp_path / 'run'}"]
    monkeypatch.setattr(sys, "argv", [finetune.__file__, *options])
    with open(tmp_path / "output", "w") as file:
        os.dup2(file.fileno(), 1)
    finetune.main()
    output = (tmp_path / "output").read_text()
    assert "on 2 cpu ranks" in output and "tokens/s" in output
    before, after = losses(output)
    assert after < before - 1
    assert f"MB, to {tmp_path / 'run' / 'save-000001'}" in output
    assert f"--resume {tmp_path / 'run'} " in output


def run_in_this_process(monkeypatch, *options):
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    monkeypatch.setattr(sys, "argv", ["finetune.py", *QUICK, *options])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        finetune.main()
    return output.getvalue()


@on_ranks(2, devices=("cuda",), backend="cpu:gloo,cuda:nccl")
def test_on_cuda_it_saves_and_resumes_with_the_losses_of_the_cpu(tmp_path, monkeypatch):
    found = demo_on_cuda.run_all(partial(run_in_this_process, monkeypatch), 2, tmp_path)
    if dist.get_rank() == 0:
        assert len(found["cpu"]) == 5
        assert demo_on_cuda.largest_difference(found) <= demo_on_cuda.TOLERANCE, found


@pytest.mark.parametrize("options", [[], ["--replicas=2", "--offload", "--bf16"]], ids=" ".join)
@on_ranks(2)
def test_a_preempted_run_resumes_and_ends_as_an_unbroken_one(options, tmp_path, monkeypatch):
    run = partial(run_in_this_process, monkeypatch, "--device=cpu", *options)
    unbroken = run("--steps=4")
    with monkeypatch.context() as patch:  # a signal to one rank, during the first step
        if dist.get_rank() == 1:
            patch.setattr(finetune.hp, "clip_grad_norm_", signalling(finetune.hp.clip_grad_norm_))
        first = run("--steps=50", f"--save={tmp_path}")
    second = run("--steps=2", f"--resume={tmp_path}")
    if dist.get_rank() == 0:
        assert losses(second) == (losses(first)[1], losses(unbroken)[1])
        assert losses(second)[1] < losses(second)[0]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_marks_and_line_ends_do_not_change_the_text(encoding, newline, tmp_path):
    (tmp_path / "data").write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert finetune.read_text(tmp_path / "data", "utf-8") == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
@pytest.mark.parametrize("text", ["Größe\n", "plain ÿ\n"])
def test_an_unmarked_encoding_is_asked_for_and_not_guessed(encoding, text, tmp_path):
    (tmp_path / "data").write_bytes(codecs.encode(text, encoding))
    with pytest.raises(SystemExit, match="--encoding"):
        finetune.read_text(tmp_path / "data", "utf-8")
    assert finetune.read_text(tmp_path / "data", encoding) == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tiny", "--data=missing.txt"], "missing.txt: No such file"),
        (["--tiny", "--data=short.txt"], "it has 5 tokens, and --length 128 needs 257"),
        (["--tiny", "--data=binary"], "NUL"),
        (["--tiny", "--length=2000"], "at most 1024"),
        (["--ranks=2", "--replicas=3"], "does not divide"),
        (["--device=tpu"], "no such device"),
        (["--resume=missing"], "no such folder"),
        (["--save=short.txt"], "not a folder"),
        (["--model=./missing"], "--tiny"),
    ],
)
def test_bad_input_is_refused_before_training(options, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "short.txt").write_text("short")
    (tmp_path / "binary").write_bytes(b"a\0" * 500)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["finetune.py", *options])
    with pytest.raises(SystemExit) as refusal:
        finetune.main()
    assert message in str(refusal.value) + capsys.readouterr().err


@pytest.mark.parametrize("count", [9, 12, 1000])
def test_no_held_out_token_is_trained_on(count):
    training, held_out = finetune.split_into_sequences(list(range(count)), 4)
    assert training[:, 1:].max() < held_out[:, 1:].min()
