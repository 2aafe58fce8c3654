"""What every swapping MindSpore optimizer does: choose the state, walk the batches, load."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from hyper_parallel.swapping.batches import StateSize, plan_batches
from hyper_parallel.swapping.config import MASTER, SwapOptimizerConfig
from hyper_parallel.swapping.marker import SwapOptimizerBase
from hyper_parallel.swapping.mindspore.slot import SwappedParameter

# For each kind of state, its tensors by the index of their parameter.
State = dict[str, dict[int, Parameter]]


class Swapping(nn.Optimizer, SwapOptimizerBase):
    """Goes before an optimizer's own class, and gives it batched, uncompiled steps.

    The cell's registry lists each slot's host twin in place of the working parameter. So all of
    MindSpore's ways to save and load, on this cell or a parent, see the true values.
    """

    _swap_batches: list[tuple[slice, list[SwappedParameter]]]

    @staticmethod
    def _find_state(optimizer: Any) -> State:
        """The state of an optimizer that does not swap yet. Raises if it cannot be made to."""
        raise NotImplementedError

    def _step(self, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
        """Advances the counters once, and updates the parameters through `_each_batch`."""
        raise NotImplementedError

    @classmethod
    def _adopt(cls, optimizer: Any, config: SwapOptimizerConfig) -> None:
        """Makes `optimizer` an instance of this class. Every check precedes the first change."""
        state = cls._find_state(optimizer)
        _check_names(optimizer, state)
        kinds = _chosen_kinds(optimizer, state, config)
        chosen = [
            [state[kind][index] for kind in kinds if index in state[kind]]
            if param.size >= max(config.min_numel, 1)
            else []
            for index, param in enumerate(optimizer.parameters)
        ]
        sizes = [
            StateSize(param.size, sum(tensor.itemsize for tensor in tensors))
            for param, tensors in zip(optimizer.parameters, chosen, strict=True)
        ]
        keys = {id(param): key for key, param in optimizer._params.items()}

        optimizer.__class__ = cls
        optimizer._swap_batches = []
        for pieces in plan_batches(sizes, config.swap_times):
            slots = [SwappedParameter(tensor) for piece in pieces for tensor in chosen[piece.index]]
            for slot in slots:
                optimizer._params[keys[id(slot.working)]] = slot.host
            optimizer._swap_batches.append((slice(pieces[0].index, pieces[-1].index + 1), slots))

    def construct(self, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
        """Update the parameters with `gradients`, which has one for each."""
        # Everything is a constant to uncompiled code; a parameter is not one to the compiler.
        if not ops.isconstant(self.global_step):
            raise ValueError(
                "A swapping optimizer cannot be compiled. Call it in PyNative mode, outside jit."
            )
        self._check_gradients(gradients)
        return self._step(gradients)

    def _each_batch(self, update: Callable[[slice], Sequence[Any]]) -> tuple[Any, ...]:
        """Calls `update` on each span of parameters, with its state in. Joins the results."""
        results: list[Any] = []
        for span, slots in self._swap_batches:
            resident = []
            try:
                for slot in slots:
                    slot.swap_in()
                    resident.append(slot)
                results.extend(update(span))
            finally:
                for slot in resident:
                    slot.swap_out()
        return tuple(results)

    def _check_gradients(self, gradients: Sequence[Tensor]) -> None:
        count = len(self.parameters)
        if not isinstance(gradients, tuple | list) or len(gradients) != count:
            got = len(gradients) if isinstance(gradients, tuple | list) else type(gradients)
            raise ValueError(
                f"Expected a tuple of {count} gradients, got {got}. "
                "Pass one for each of optimizer.parameters, in that order."
            )
        for param, gradient in zip(self.parameters, gradients, strict=True):
            if not isinstance(gradient, Tensor) or gradient.shape != param.shape:
                raise ValueError(
                    f"The gradient of {param.name!r} must be a dense Tensor of shape "
                    f"{param.shape}, got {_describe(gradient)}."
                )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """As `Cell.load_state_dict`, but a state that does not fit changes nothing."""
        own = self.state_dict()
        missing = [key for key in own if key not in state_dict]
        unexpected = [key for key in state_dict if key not in own]
        if strict and (missing or unexpected):
            raise ValueError(
                f"The state is of another optimizer: it lacks {missing} and adds {unexpected}. "
                "Pass strict=False to load what matches."
            )
        for key, tensor in own.items():
            value = state_dict.get(key, tensor)
            if not isinstance(value, Tensor) or value.shape != tensor.shape:
                raise ValueError(
                    f"State {key!r} must be a Tensor of shape {tensor.shape}, "
                    f"got {_describe(value)}."
                )
        # MindSpore's own strict mode takes each dotted name, such as a moment's, for unexpected.
        return type(super().load_state_dict(state_dict, strict=False))(missing, unexpected)


def _describe(value: Any) -> str:
    return f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__


def _check_names(optimizer: Any, state: State) -> None:
    """Refuse state whose names clash, since checkpoints go by name."""
    tensors = [tensor for kind in state.values() for tensor in kind.values()]
    everything = [*optimizer.get_parameters(), *optimizer.parameters, *tensors]
    counts = Counter({id(tensor): tensor.name for tensor in everything}.values())
    registered = {id(param) for param in optimizer._params.values()}
    # A clash at construction leaves one of the two out of the registry, even if renamed since.
    clashes = {name for name, count in counts.items() if count > 1}
    clashes |= {tensor.name for tensor in tensors if id(tensor) not in registered}
    if clashes:
        raise ValueError(
            f"The optimizer has duplicate state names, {sorted(clashes)}, so a checkpoint would "
            "lose values. Rename the model's parameters, then build the optimizer."
        )


def _chosen_kinds(optimizer: Any, state: State, config: SwapOptimizerConfig) -> list[str]:
    """The kinds of state that `config` swaps. Raises if it names one that is not there."""
    present = [kind for kind, tensors in state.items() if tensors]
    wanted = list(config.state_keys or (kind for kind in present if kind != MASTER))
    if lacking := [kind for kind in wanted if kind not in present]:
        raise ValueError(
            f"state_keys names {lacking}, which this {type(optimizer).__name__} lacks. "
            f"Choose from {present}."
        )
    if config.include_master_params:
        if MASTER not in state and any(param.itemsize < 4 for param in optimizer.parameters):
            raise ValueError(
                f"include_master_params is set, but {type(optimizer).__name__} keeps no fp32 "
                "masters of its low-precision parameters. Turn it off, or use mindformers' AdamW."
            )
        wanted.append(MASTER)
    return [kind for kind in present if kind in wanted]
