"""The host's time for what an unedited job does to its shards: torch's clipping, and optimizers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from benchmarks.arms import LIBRARIES, MAX_NORM, mesh_of, shard
from benchmarks.cases import Case, Result
from benchmarks.timing import Timed, interleave

DIM = 16


class Small(nn.Module):
    """290 parameters, as in a GPT of 24 blocks, too small for their arithmetic to matter."""

    def __init__(self) -> None:
        super().__init__()
        blocks = (nn.Sequential(*(nn.Linear(DIM, DIM) for _ in range(6))) for _ in range(24))
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(DIM, DIM)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(x))


class Lion(torch.optim.Optimizer):
    """An optimizer as other libraries write them: tensor by tensor, and through `data`."""

    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        super().__init__(params, {"lr": 1e-4})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                grad, state = param.grad, self.state[param]
                if not state:
                    state["average"] = torch.zeros_like(param)
                param.data.mul_(1 - group["lr"] * 0.01)
                update = state["average"] * 0.9 + grad * 0.1
                param.add_(update.sign_(), alpha=-group["lr"])
                state["average"].mul_(0.99).add_(grad, alpha=0.01)


def _hooked(params: list[torch.Tensor], **options: Any) -> Callable[[], Any]:
    optimizer = torch.optim.AdamW(params, **options)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer.step


JOBS: dict[str, Callable[[list[torch.Tensor]], Callable[[], Any]]] = {
    "clip": lambda params: functools.partial(nn.utils.clip_grad_norm_, params, MAX_NORM),
    "step hook": _hooked,
    "step hook, foreach": lambda params: _hooked(params, foreach=True),
    "Lion": lambda params: Lion(params).step,
    "AdamW": lambda params: torch.optim.AdamW(params).step,
    "AdamW, foreach": lambda params: torch.optim.AdamW(params, foreach=True).step,
    "AdamW, fused": lambda params: torch.optim.AdamW(params, fused=True).step,
    "SGD": lambda params: torch.optim.SGD(params).step,
    "SGD, foreach": lambda params: torch.optim.SGD(params, foreach=True).step,
}


def measure_shard_ops(case: Case) -> Result:
    """Each job alone, on the gradients of a backward that has just run."""
    x = torch.ones(DIM, device=case.device)

    def backward(model: nn.Module) -> None:
        model.zero_grad()
        model(x).sum().backward()

    arms = {}
    for arm in case.arms:
        shard(LIBRARIES[arm], model := Small(), mesh_of(case))
        for name, make in JOBS.items():
            prepare = functools.partial(backward, model)
            arms[f"{name}: {arm}"] = Timed(make(list(model.parameters())), prepare)
    result = Result("290 parameters", interleave(arms, case.rounds, case.device), compared=False)
    medians = result.median_ms
    for name in JOBS if set(case.arms) == set(LIBRARIES) else ():
        ratio = medians[f"{name}: ours"] / medians[f"{name}: fsdp2"]
        result.figures[f"{name}: our time over fsdp2's"] = ratio
    return result
