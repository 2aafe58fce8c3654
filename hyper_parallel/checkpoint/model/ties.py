"""Tied weights: one parameter under several names. A file holds it once, under the first."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from hyper_parallel.checkpoint.model.names import parameter_names

Ties = Iterable[Sequence[str]]


def ties_of(model: nn.Module, modifiers: str | None = None) -> list[list[str]]:
    """The canonical names of each parameter that has more than one."""
    return [names for names in parameter_names(model, modifiers).values() if len(names) > 1]


def repeats(names: Collection[str], ties: Ties) -> dict[str, str]:
    """Each of `names` that is tied to an earlier one of them, with the earliest."""
    found = {}
    for tied in ties:
        present = [name for name in tied if name in names]
        found.update({name: present[0] for name in present[1:]})
    return found


def retied(state: Mapping[str, Any], ties: Ties) -> dict[str, Any]:
    """`state` with one object for each tied weight, so that it is gathered and stored once."""
    return {**state, **{name: state[first] for name, first in repeats(state, ties).items()}}


def fill_ties(state: dict[str, Any], ties: Ties, only: Collection[str] | None = None) -> None:
    """Add the tied names that `state` lacks, or `only` some, with the value that it has."""
    for tied in ties:
        if present := next((name for name in tied if name in state), None):
            for name in tied:
                if only is None or name in only:
                    state.setdefault(name, state[present])
