"""Settings for every test. The MindSpore environment has neither torch nor hypothesis."""

import os
from importlib.util import find_spec

import pytest

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
    settings.load_profile("repeatable")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(device): set by on_ranks, to select a device's tests")


def pytest_collection_modifyitems(config, items):
    if every := os.environ.get("HP_TEST_SAMPLE"):
        from tests.ranks.sampling import left_out_of_sample

        if not every.isdigit() or int(every) < 1:
            raise pytest.UsageError(f"HP_TEST_SAMPLE must be 1 or more, not {every!r}")
        left_out = left_out_of_sample(items, int(every))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _leave_plain_tests_to_rank_0(items)


def _leave_plain_tests_to_rank_0(items):
    """Under torchrun, a test without ranks runs once, as it would in a plain process."""
    from tests.ranks.client import torchrun_variables

    if torchrun_variables()["RANK"] != "0":
        for item in items:
            if not item.get_closest_marker("ranks"):
                item.add_marker(pytest.mark.skip(reason="rank 0 runs the tests without ranks"))
