"""Warnings that a run may depend on."""

import logging
import warnings


def warn_loudly(message: str) -> None:
    """Many scripts silence all warnings. Those get it in the log."""
    if warnings.filters and warnings.filters[0] == ("ignore", None, Warning, None, 0):
        logging.getLogger(__name__).error(message)
    warnings.warn(message, RuntimeWarning, stacklevel=4)
