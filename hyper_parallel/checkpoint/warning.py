"""Telling the user what a run may depend on."""

import logging
import warnings


def warn_loudly(message: str) -> None:
    """Many scripts silence all warnings. Those get it in the log."""
    if warnings.filters and warnings.filters[0] == ("ignore", None, Warning, None, 0):
        logging.getLogger(__name__).error(message)
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def refuse_if_strict(problem: str, outcome: str, strict: bool, *, logs: bool = True) -> None:
    """Raise where a load cannot give what was saved. Without `strict`, log what it does instead."""
    if strict:
        raise ValueError(f"{problem} With strict=False, {outcome}.")
    if logs:
        logging.getLogger("hyper_parallel").warning("%s Since strict=False, %s.", problem, outcome)
