"""Runs any per-parameter optimizer on whole tensors, each on one rank."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.whole.owners import OwnerTask, WholeSpec
from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.nesting import map_leaves
from hyper_parallel.optim.state import (
    Settings,
    local_gradients,
    note_stepped,
    run_closure,
    settings_of,
)
from hyper_parallel.optim.trial import sandbox, stand_in, tiny_stand_in
from hyper_parallel.optim.whole import state as owned_state
from hyper_parallel.optim.whole.dispatcher import Dispatcher, Dispatchers
from hyper_parallel.optim.whole.single import (
    OptimizerFactory,
    SingleTensorOptimizer,
    common_changes,
    try_out,
)
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import gradients


class WholeTensorOptimizer(Optimizer):
    """Steps each sharded parameter whole, on one rank, with an unchanged optimizer class.

    For optimizers whose update is not element by element, such as Adafactor and Shampoo. Only a
    tensor's owner has its entry in `state`. Each rank builds its own, after `fully_shard`.

    Args:
        params: The parameters or their groups, in the same order on all ranks.
        optimizer_class: Called as `optimizer_class(params, **defaults)`, once for each tensor.
        **defaults: Its other arguments.

    Raises:
        ValueError: Its update of one parameter depends on the others.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., Optimizer],
        **defaults: Any,
    ) -> None:
        if not callable(optimizer_class):
            raise TypeError(
                "WholeTensorOptimizer takes the parameters, then an optimizer's class, as in "
                "WholeTensorOptimizer(model.parameters(), torch.optim.Adafactor, lr=0.01). Its "
                f"second argument was a {type(optimizer_class).__name__}."
            )
        self._class, self._arguments = optimizer_class, defaults
        self._factories: list[OptimizerFactory] = []
        self._owners: dict[Tensor, int] = {}
        self._singles: dict[Tensor, SingleTensorOptimizer] = {}
        super().__init__(params, {})

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_class", "_arguments", "_factories", "_owners")
        return {**super().__getstate__(), **{name: vars(self)[name] for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the state of a pickle or of `load_state_dict`, and drop the tensors' optimizers."""
        super().__setstate__(state)
        self._singles = {}

    @functools.cached_property
    def _dispatchers(self) -> Dispatchers:
        return Dispatchers("WholeTensorOptimizer")

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. All ranks must add the same.

        Args:
            param_group: The parameters and their settings, as in torch.
        """
        make = OptimizerFactory(self._class, self._arguments, settings_of(param_group))
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # until it has passed
        sample = try_out(make, _examples(group))
        group.update(settings_of(sample.param_groups[0]))
        self.defaults = sample.defaults
        self.param_groups.append(group)
        self._factories.append(make)

    def factory_of(self, group: int) -> OptimizerFactory:
        """What makes the optimizers of a group's tensors. It is not part of the public API."""
        return self._factories[group]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. All ranks of their meshes must call this.

        If the optimizer raises on an owner, the other tensors are stepped and then all ranks raise.

        Args:
            closure: If given, it is called first, with gradients enabled.

        Returns:
            The closure's result, or `None`.
        """
        loss = run_closure(closure)
        params = self._params()
        grads = gradients(params)
        step = _WholeStep(self)
        with torch.no_grad():
            for dispatcher, positions in self._dispatchers.of(params):
                stepped = [n for n in positions if grads[n] is not None]
                self._owners.update(
                    _owners_for(dispatcher, params, positions, stepped, self._owners)
                )
                step.run(dispatcher, {n: params[n] for n in stepped})
            step.finish(RankSet.holding(params))
        note_stepped(self)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, whose tensors are DTensors. All ranks must call this."""

        def spread(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            state, params = {}, self._params()
            for dispatcher, positions in self._dispatchers.of(params):
                owned = {n: saved["state"][n] for n in positions if len(saved["state"].get(n, ()))}
                state.update(
                    owned
                    if dispatcher.ranks.mesh is None
                    else owned_state.spread(dispatcher, owned)
                )
            for n, entry in state.items():
                if not len(self.state.get(params[n], ())):
                    self.state[params[n]] = _OwnedElsewhere(entry)
            return {**saved, "state": dict(sorted(state.items()))}

        with self.register_state_dict_post_hook(spread, prepend=True), torch.no_grad():
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Give each owner a copy of its state, in the saved dtype. All ranks must call this.

        Args:
            state_dict: This rank's own, as `state_dict` returned it, or an unsharded optimizer's.
        """
        params = self._params()
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        entries = {n: state_dict["state"].get(key) for n, key in enumerate(keys)}
        owners: dict[Tensor, int] = {}
        owned = {}
        with torch.no_grad():
            for dispatcher, positions in self._dispatchers.of(params):
                saved = {n: entries[n] for n in positions if entries.get(n)}
                owners.update(_owners_for(dispatcher, params, positions, list(saved), {}))
                owned.update(
                    owned_state.collect(dispatcher, saved, {n: owners[params[n]] for n in saved})
                )

        def withhold(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            """Keep the state from torch, which would cast it. The next step moves it."""
            owned.update({n: given["state"][key] for n, key in enumerate(keys) if n in owned})
            return {**given, "state": {}}

        def restore(_: Optimizer) -> None:
            self._owners = owners
            self.state.update({param: {} for param in owners})
            self.state.update({params[n]: entry for n, entry in owned.items()})

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict({**state_dict, "state": {keys[n]: owned[n] for n in owned}})


class _OwnedElsewhere(dict[str, Any]):
    """Empty, but it yields the owner's keys, by which torch's helpers unflatten a state dict."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._keys = list(keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __bool__(self) -> bool:
        return True  # or the newest of them would pass over its parameter


def _examples(group: dict[str, Any]) -> list[Tensor]:
    return group["params"] or [torch.empty(2, 2, device="meta")]


def _owners_for(
    dispatcher: Dispatcher,
    params: Sequence[Tensor],
    positions: list[int],
    needed: list[int],
    known: dict[Tensor, int],
) -> dict[Tensor, int]:
    """Choose owners for the `needed` tensors. Frozen ones get none, to keep the balance."""
    if all(params[n] in known for n in needed):
        return {}
    chosen = [params[n] for n in sorted({*needed, *(n for n in positions if params[n] in known)})]
    owners = dispatcher.choose_owners(
        list(map(WholeSpec.like, chosen)), list(map(known.get, chosen))
    )
    return dict(zip(chosen, owners, strict=True))


class _WholeStep:
    """One step. Every tensor starts from the settings that its group had before it."""

    def __init__(self, optimizer: WholeTensorOptimizer) -> None:
        self._optimizer = optimizer
        groups = optimizer.param_groups
        self._settings = list(map(settings_of, groups))
        self._places = [
            (g, i) for g, group in enumerate(groups) for i in range(len(group["params"]))
        ]
        self._changes: dict[int, list[Settings]] = defaultdict(list)
        self._idle = set(range(len(groups)))
        self._error: Exception | None = None

    def run(self, dispatcher: Dispatcher, params: dict[int, Tensor]) -> None:
        owners, state = self._optimizer._owners, self._optimizer.state
        send = dispatcher.prepare(
            f"steps a WholeTensorOptimizer with {len(params)} gradients",
            {n: WholeSpec.like(param) for n, param in params.items()},
            [owners[param] for param in params.values()],
        )
        chosen = list(params.values())
        grads = dict(zip(params, local_gradients(chosen, gradients(chosen)), strict=True))
        for n, param in params.items():
            # torch's helpers step an optimizer whose state is empty, which all must do or none.
            state.setdefault(param, {})
            self._idle.discard(self._places[n][0])

        def work(n: int, weight: Tensor, grad: Tensor) -> Tensor:
            try:
                return self._step_whole(n, params[n], weight, grad)
            except Exception as error:  # the other ranks are waiting for this tensor
                self._error = self._error or error
                return weight

        send(
            OwnerTask(
                read=[lambda n: local_or_self(params[n]), lambda n: grads[n].to_dense()],
                work=work,
                write=lambda n, shard: local_or_self(params[n]).copy_(shard),
            )
        )

    def _step_whole(self, n: int, param: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        optimizer, (group, index) = self._optimizer, self._places[n]
        single = optimizer._singles.get(param)
        if single is None or not single.suits(weight):
            names = optimizer.param_groups[group].get("param_names")
            single = SingleTensorOptimizer(
                optimizer.factory_of(group), stand_in(param, weight), names and names[index]
            )
            optimizer._singles[param] = single
        weight, changed = single.step(weight, grad, optimizer.state[param], self._settings[group])
        self._changes[group].append(changed)
        return weight

    def finish(self, ranks: RankSet) -> None:
        """Tell all ranks of an owner's error, and of what the step has done to the groups."""
        groups = self._optimizer.param_groups
        has_news = self._error is not None or any(map(any, self._changes.values()))
        with ranks.explaining_divergence():
            if ranks.max([has_news])[0]:
                reports = [each.value for each in ranks.run(self._report)]
                for index in sorted({index for report in reports for index in report}):
                    changes = (report[index] for report in reports if index in report)
                    groups[index].update(common_changes(self._optimizer.factory_of(index), changes))
        for index in sorted(self._idle):
            groups[index].update(self._changes_without_gradients(index))

    def _report(self) -> dict[int, Settings]:
        if self._error is not None:
            raise self._error
        make = self._optimizer.factory_of
        common = {index: common_changes(make(index), each) for index, each in self._changes.items()}
        return map_leaves(lambda _, x: x.to(HOST) if isinstance(x, Tensor) else x, common)

    def _changes_without_gradients(self, index: int) -> Settings:
        """What a step does to a group that has no gradients. Some optimizers count it even so."""
        with sandbox():
            param = tiny_stand_in(_examples(self._optimizer.param_groups[index])[0])
            single = SingleTensorOptimizer(self._optimizer.factory_of(index), param)
            return single.step(param.data, None, {}, self._settings[index])[1]
