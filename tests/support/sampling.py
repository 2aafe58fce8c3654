"""Shortens the longest tests where `HP_TEST_SAMPLE` asks for a quick run, as CI does."""

import os

import pytest

IS_QUICK = int(os.environ.get("HP_TEST_SAMPLE") or 1) > 1
not_in_quick_runs = pytest.mark.skipif(IS_QUICK, reason="slow: run it without HP_TEST_SAMPLE")


def thinned(cases, turn=0):
    """All of `cases` or, in a quick run, every other one. The next `turn` gets the rest."""
    return list(cases)[turn % 2 :: 2] if IS_QUICK else list(cases)
