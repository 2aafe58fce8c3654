"""Hypothesis on ranks, where every rank must see the same examples in the same order."""

import functools
import inspect
import os
from unittest import mock

import hypothesis
from hypothesis.errors import UnsatisfiedAssumption
from hypothesis.internal.conjecture import providers


class _Falsified(BaseException):
    """Carries a failure past hypothesis, which would replay the example on this rank alone."""


def given_on_ranks(*strategies, max_examples=20, **named_strategies):
    """`hypothesis.given` for use under `on_ranks`. It stops at the first failure, unshrunk."""
    settings = hypothesis.settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),  # some depend on a rank's speed
    )

    def decorate(body):
        @functools.wraps(body)
        def run_example(*args, **kwargs):
            try:
                body(*args, **kwargs)
            except UnsatisfiedAssumption:
                raise
            except Exception as error:
                example = inspect.signature(body).bind(*args, **kwargs).arguments
                print(f"Falsifying example: {example}")
                raise _Falsified from error

        search = settings(hypothesis.given(*strategies, **named_strategies)(run_example))
        if seed := os.environ.get("HP_SEED"):  # for a sweep over other examples than CI's
            search = hypothesis.seed(int(seed))(search)

        def test(**arguments):
            # Hypothesis also draws from constants in the imported source, which may differ by rank.
            with mock.patch.object(providers, "_get_local_constants", providers.Constants):
                try:
                    return search(**arguments)
                except _Falsified as falsified:
                    error = falsified.__cause__
            raise error

        return functools.wraps(search)(test)

    return decorate
