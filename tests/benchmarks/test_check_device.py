"""`scripts/check-device`: its order, its deadline, its choice of backend and its report."""

import math
import os
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest

from benchmarks import check_device, device_tests
from benchmarks.cases import Case
from benchmarks.device_tests import Verdict, most_telling_first
from benchmarks.launch import launch
from benchmarks.training import measure_steps


def write_tests(folder, body):
    header = 'import os, time, pytest\nours = pytest.mark.ranks(device="cpu")\n'
    (folder / "test_made_up.py").write_text(header + textwrap.dedent(body))
    return [str(folder)]


def by_name(verdicts):
    return sorted((verdict.test.split("::")[-1], verdict.status) for verdict in verdicts)


def test_the_hardware_comes_first_and_then_every_file_in_turn():
    tests = ["test_a.py::1", "test_a.py::2", "test_hardware.py::1", "test_hardware.py::2"]
    tests += ["test_same_numbers.py::1", "test_same_numbers.py::2"]
    assert most_telling_first(tests) == [tests[index] for index in (2, 3, 4, 0, 5, 1)]


def test_each_of_the_devices_tests_runs_once_among_the_jobs(tmp_path):
    targets = write_tests(
        tmp_path,
        """
        @ours
        def test_good(): open(__file__ + ".ran", "x").close()
        @ours
        def test_bad(): assert os.environ["GIVEN"] == "other"
        @ours
        def test_shy(): pytest.skip("not today")
        @pytest.mark.ranks(device="sim")
        def test_of_another_device(): pass
        """,
    )
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    verdicts = list(device_tests.run_tests(targets, "cpu", 2, math.inf, {"GIVEN": "this"}))
    gists = sorted((each.status, check_device.gist(each.detail)) for each in verdicts)
    assert gists == [
        ("failed", "AssertionError: assert 'this' == 'other'"),
        ("failed", "ModuleNotFoundError: No module named 'no_such_module'"),
        ("passed", ""),
        ("skipped", "not today"),
    ]


def test_the_deadline_ends_a_hung_test_and_names_what_is_left(tmp_path, monkeypatch):
    targets = write_tests(
        tmp_path,
        """
        @ours
        def test_first(): pass
        @ours
        def test_hung():
            os.symlink(str(os.getpid()), __file__ + ".pid")
            time.sleep(600)
        @ours
        def test_last(): pass
        """,
    )
    hung = tmp_path / "test_made_up.py.pid"
    monkeypatch.setattr(
        device_tests, "time", SimpleNamespace(sleep=time.sleep, monotonic=hung.is_symlink)
    )
    assert by_name(device_tests.run_tests(targets, "cpu", 1, 1, {})) == [
        ("test_first", "passed"),
        ("test_hung", "unfinished"),
        ("test_last", "left out"),
    ]
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(hung)), 0)


@pytest.mark.parametrize("code", [0, 1, 7])
def test_a_job_that_dies_is_a_failure(tmp_path, code):
    targets = write_tests(tmp_path, f"@ours\ndef test_fatal(): os._exit({code})")
    verdicts = device_tests.run_tests(targets, "cpu", 1, math.inf, {})
    assert ("test_fatal", "failed") in by_name(verdicts)


def test_the_deadline_ends_a_benchmark():
    with pytest.raises(TimeoutError):
        launch(measure_steps, Case(("ours",), (1,)), deadline=0)


@pytest.mark.parametrize(
    ("statuses", "chosen", "said"),
    [
        ({"nccl": "passed"}, "nccl", "backend: NCCL, with ranks that share"),
        ({"nccl": "failed", "gloo": "passed"}, "gloo", "NOT NCCL"),
        ({"nccl": "unfinished", "gloo": "skipped"}, "", "without the tests"),
    ],
)
def test_the_probe_falls_back_and_says_so(tmp_path, monkeypatch, statuses, chosen, said):
    def probe(targets, device, jobs, deadline, environment):
        assert deadline < math.inf
        yield Verdict("probe", statuses[environment["HP_TEST_SHARING"]], "OSError: Duplicate GPU")

    monkeypatch.setattr(check_device, "run_tests", probe)
    report = check_device.Report(tmp_path)
    assert check_device.choose_sharing(report, math.inf)["HP_TEST_SHARING"] == chosen
    summary = report.summary.read_text()
    assert said in summary and ("Duplicate GPU" in summary) == (chosen != "nccl")


def test_the_probe_exists():
    path, _, name = check_device.PROBE.partition("::")
    assert f"def {name}(" in (check_device.ROOT / path).read_text()


def test_the_report_is_written_as_it_goes_and_a_failure_fails_the_run(tmp_path, monkeypatch):
    def tests(*_):
        yield Verdict("one", "passed")
        assert "passed     one" in (tmp_path / "check-device.txt").read_text()
        yield Verdict("two", "failed", "the whole story\nValueError: wrong")

    options = ["--device", "cpu", "--minutes", "1e-9", "--output", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["check-device", *options])
    monkeypatch.setattr(check_device, "run_tests", tests)
    monkeypatch.setattr(check_device.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match="1"):
        check_device.main()
    summary = (tmp_path / "check-device.txt").read_text()
    assert "two: ValueError: wrong" in summary and "1 passed, 1 failed, 8 left out" in summary
    assert "the whole story" in (tmp_path / "check-device.log").read_text()
