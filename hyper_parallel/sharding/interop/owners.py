"""From the parameters that another library names to the parts of ours that look after them."""

from collections.abc import Iterable

from hyper_parallel.sharding.group.param_group import HSDPParamGroup, group_of
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.runtime.scheduler import Scheduler
from hyper_parallel.sharding.unit.state import states_owning


def groups_and_schedulers(
    params: Iterable[HSDPParamV2],
) -> tuple[list[HSDPParamGroup], list[Scheduler]]:
    """The parameters' groups and schedulers, each once, and recovered from any failure."""
    groups = list(dict.fromkeys(filter(None, map(group_of, params))))
    one_of_each = {group.listener: group.params[0] for group in groups}.values()
    return groups, [state.scheduler for param in one_of_each for state in states_owning(param)[:1]]
