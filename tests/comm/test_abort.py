"""Breaking the connections of backends that are not here, through stand-ins."""

from unittest import mock

import pytest
import torch

from hyper_parallel.comm import abort

GPU = torch.device("cuda", 3)
GROUPED = ("_group_start", "_group_end")
COALESCED = ("_start_coalescing", "_end_coalescing")


@pytest.fixture
def log(monkeypatch):
    log = mock.Mock()
    monkeypatch.setattr(abort, "backend_name", lambda group, device_type: "not gloo")
    monkeypatch.setattr(torch.cuda, "set_device", log.set_device)
    return log


def group_with(log, name, *methods, debugged=False):
    backend = mock.Mock(spec=["abort", *methods])
    backend.supports_coalescing = COALESCED[0] in methods
    log.attach_mock(backend, name)
    shown = mock.Mock(spec=["abort", "wrapped_pg"], wrapped_pg=backend) if debugged else backend
    return mock.Mock(group_name=name, _get_backend=lambda device: shown)


def calls(log):
    return [name for name, *_ in log.mock_calls]


@pytest.mark.parametrize("debugged", [False, True])
@pytest.mark.parametrize("bracket", [GROUPED, COALESCED])
def test_all_are_aborted_together_on_the_ranks_device(log, bracket, debugged):
    a, b = (group_with(log, name, *bracket, debugged=debugged) for name in "ab")
    abort.break_connections([a, b, a], GPU)
    assert calls(log) == ["set_device", f"b.{bracket[0]}", "b.abort", "a.abort", f"b.{bracket[1]}"]
    log.set_device.assert_called_once_with(GPU)


def test_hccl_has_an_abort_of_its_own(log):
    abort.break_connections([group_with(log, name, "abort_hccl_comm") for name in "ab"], GPU)
    assert calls(log) == ["set_device", "b.abort_hccl_comm", "a.abort_hccl_comm"]


@pytest.mark.parametrize("failing", ["abort", *GROUPED])
def test_a_failure_does_not_spare_the_rest(log, failing):
    groups = [group_with(log, name, *GROUPED) for name in "ab"]
    getattr(log.b, failing).side_effect = RuntimeError
    abort.break_connections(groups, GPU)
    assert "a.abort" in calls(log)
    assert ("b._group_end" in calls(log)) == (failing != "_group_start")
