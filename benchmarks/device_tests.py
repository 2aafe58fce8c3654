"""Runs one device's tests in several pytest processes, until a deadline.

Each process loads this module as a plugin, collects the same list, and takes the next test that no
other has claimed. They write what happens to one file, which `run_tests` follows.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FIRST_FILE = "test_hardware"
NEXT_FILES = ("test_same_numbers", "test_checkpoints", "test_swap_on_ranks", "test_backward")
_FOLDER, _DEVICE = "HP_CHECK_FOLDER", "HP_TEST_DEVICES"


class Verdict(NamedTuple):
    test: str
    status: str
    """passed, failed, skipped, unfinished (at the deadline) or left out (never started)."""
    detail: str = ""
    seconds: float = 0.0


def most_telling_first(tests: Sequence[str]) -> list[str]:
    """The hardware's own checks, then one test of each file in turn, so a cut run is still wide."""
    files = defaultdict(list)
    for test in tests:
        files[Path(test.partition("::")[0]).stem].append(test)
    first = files.pop(FIRST_FILE, [])
    rest = [files[name] for name in dict.fromkeys([*NEXT_FILES, *sorted(files)])]
    return first + [test for turn in itertools.zip_longest(*rest) for test in turn if test]


def run_tests(
    targets: Sequence[str],
    device: str,
    jobs: int,
    deadline: float,
    environment: Mapping[str, str],
) -> Iterator[Verdict]:
    """A verdict for every test, each as soon as it is known. `deadline` is by `time.monotonic`."""
    with tempfile.TemporaryDirectory(prefix="check-") as name, contextlib.ExitStack() as cleanup:
        folder = Path(name)
        settings = {**environment, _FOLDER: name, _DEVICE: device}
        (folder / "events").touch()
        events = cleanup.enter_context((folder / "events").open())
        workers = [_start(targets, settings, folder / f"job{n}", cleanup) for n in range(jobs)]
        status: dict[str, str] = {}
        unread, over, codes = "", False, []
        while not over:
            time.sleep(0.1)
            codes = [worker.poll() for worker in workers]
            over = None not in codes or time.monotonic() >= deadline
            *lines, unread = (unread + events.read()).split("\n")
            for verdict in (Verdict(*json.loads(line)) for line in lines):
                if verdict.status == "left out":
                    status.setdefault(verdict.test, verdict.status)
                elif status.get(verdict.test) != verdict.status:  # all report a broken import
                    status[verdict.test] = verdict.status
                    if verdict.status != "unfinished":
                        yield verdict
        for number, code in enumerate(codes):
            if code not in (None, 0, 1):  # 1 is for failed tests, which have their verdicts
                output = (folder / f"job{number}.log").read_text(errors="replace")
                yield Verdict("pytest", "failed", f"{output}\nError: it ended with code {code}")
        if not status:
            output = (folder / "job0.log").read_text(errors="replace")
            yield Verdict(
                "collecting the tests", "unfinished" if None in codes else "failed", output
            )
        for test, last in status.items():
            if last == "unfinished" and None not in codes:
                yield Verdict(test, "failed", "pytest ended in the middle of it")
            elif last in ("left out", "unfinished"):
                yield Verdict(test, last)


def _start(
    targets: Sequence[str], settings: Mapping[str, str], own: Path, cleanup: contextlib.ExitStack
) -> subprocess.Popen:
    options = ["-q", "-p", __name__, "-p", "no:cacheprovider", f"--basetemp={own}"]
    worker = subprocess.Popen(
        [sys.executable, "-m", "pytest", *options, *targets],
        cwd=ROOT,
        # Whatever other plugins the user's environment holds would slow or change the tests.
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **settings},
        stdin=subprocess.DEVNULL,
        stdout=cleanup.enter_context(own.with_suffix(".log").open("w")),
        stderr=subprocess.STDOUT,
    )
    cleanup.callback(worker.wait)
    cleanup.callback(worker.kill)  # its server then ends the ranks
    return worker


def _tell(*verdicts: Verdict) -> None:
    # One unbuffered append, so that the lines of several processes do not mix.
    with Path(os.environ[_FOLDER], "events").open("ab", buffering=0) as events:
        events.write("".join(json.dumps(verdict) + "\n" for verdict in verdicts).encode())


def _tell_outcome(report: Any) -> None:
    detail = report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longreprtext
    seconds = getattr(report, "duration", 0.0)
    _tell(Verdict(report.nodeid, report.outcome, detail.removeprefix("Skipped: "), seconds))


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """A file that names no device has no test for one, and may need libraries that are missing."""
    if os.environ[_DEVICE] != "cpu" and collection_path.match("test_*.py"):
        return "devices=" not in collection_path.read_text() or None
    return None


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        _tell_outcome(report)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _tell_outcome(report)


def pytest_runtestloop(session: Any) -> bool:
    items = {
        item.nodeid: item
        for item in session.items
        if any(mark.kwargs["device"] == os.environ[_DEVICE] for mark in item.iter_markers("ranks"))
    }
    tests = most_telling_first(list(items))
    _tell(*(Verdict(test, "left out") for test in tests))
    for number, test in enumerate(tests):
        try:
            Path(os.environ[_FOLDER], f"claim{number}").touch(exist_ok=False)
        except FileExistsError:
            continue
        _tell(Verdict(test, "unfinished"))
        session.ihook.pytest_runtest_protocol(item=items[test], nextitem=None)
    return True
