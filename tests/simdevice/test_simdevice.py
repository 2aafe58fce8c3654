"""The simulated device. Installing it lasts for a process, so its own tests run in children."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import simdevice
from tests.simdevice import compiler

ROOT = Path(__file__).resolve().parents[2]
REASON = simdevice.unavailable_reason()


def start_pytest(log, modules, **environment):
    paths = [f"tests/simdevice/selftest_{module}.py" for module in modules]
    options = ["-q", "--noconftest", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    environment |= {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with log.open("w") as output:
        return subprocess.Popen(
            [sys.executable, "-m", "pytest", *options, *paths],
            cwd=ROOT,
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


@pytest.mark.skipif(REASON is not None, reason=str(REASON))
def test_the_device_passes_its_selftests(tmp_path):
    simdevice.build()
    logs = [tmp_path / f"rank{rank}.log" for rank in range(2)]
    # The tests that need no second rank are split between the two.
    ranks = [
        start_pytest(logs[rank], ["collectives", *own], RANK=str(rank), STORE_FILE=f"{tmp_path}/s")
        for rank, own in enumerate([["device", "paced"], ["races"]])
    ]
    try:
        codes = [process.wait(timeout=180) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)


def test_importing_registers_nothing():
    assert not hasattr(torch, "sim")


def test_a_missing_compiler_is_a_reason_to_skip_except_in_ci(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("CI", raising=False)
    assert "no-such-compiler" in simdevice.unavailable_reason()
    monkeypatch.setenv("CI", "true")
    assert simdevice.unavailable_reason() is None


@pytest.mark.skipif(REASON is not None, reason=str(REASON))
def test_another_accelerator_is_a_reason_to_skip(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert "cuda" in simdevice.unavailable_reason()


@pytest.mark.skipif(REASON is not None, reason=str(REASON))
def test_the_build_is_cached_until_a_source_changes(tmp_path, monkeypatch):
    source = tmp_path / "csrc" / "simdevice.cpp"
    source.parent.mkdir()
    monkeypatch.setattr(compiler, "SOURCES", source.parent)
    monkeypatch.setattr(compiler, "BUILD_DIR", tmp_path / "build")
    source.write_text("int answer;")
    built_at = simdevice.build().stat().st_mtime_ns
    assert simdevice.build().stat().st_mtime_ns == built_at
    source.write_text("#error planted")
    with pytest.raises(RuntimeError, match="planted"):
        simdevice.build()
