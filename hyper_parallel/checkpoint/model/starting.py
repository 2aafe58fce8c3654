"""First values for what pretrained files lack: a new head, the rows of new tokens, and adapters.

The first rank computes them on the host, a layer at a time, and every rank keeps its part. So they
are alike on all replicas, and depend only on that rank's seed, not on the mesh.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from hyper_parallel.checkpoint.format.pieces import BLOCK_BYTES, StoredTensor
from hyper_parallel.checkpoint.huggingface.transformers_models import initialised
from hyper_parallel.checkpoint.model import adapters
from hyper_parallel.checkpoint.model.names import canonical_name
from hyper_parallel.checkpoint.tensors.subclasses import as_plain, local_values
from hyper_parallel.comm.ranks import RankSet, tensor_digest
from hyper_parallel.comm.regions import Region, region_of
from hyper_parallel.comm.whole.gather import gather
from hyper_parallel.comm.whole.scatter import broadcast_object, scatter
from hyper_parallel.device.discovery import HOST
from hyper_parallel.text import listing

Tensors = dict[str, torch.Tensor]
_NOISE_VARIANCE = 1e-9
"""Of a new token's row, as a share of the old rows'. It is transformers' figure."""
_DRAWN = "_hyper_parallel_drawn"
"""A module's attribute: the names of its parameters that got their values here, from the seed."""


class Start(NamedTuple):
    make: Callable[[Tensors], Tensors]
    """From whole `inputs` to values, by name. One that is short is its tensor's last rows."""
    inputs: Sequence[str] = ()
    draws_inputs: bool = False
    """Whether its new values for `inputs` depend on the seed, as all of its others may."""


def drawn(model: nn.Module) -> set[torch.Tensor]:
    """The parameters that another `load_pretrained` would not give the same values."""
    return {
        param
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
        if name in vars(module).get(_DRAWN, ())
    }


def new_tensor(plain: nn.Module, name: str, targets: Sequence[str]) -> Start | None:
    """For a tensor of the skeleton `plain`, unless transformers would leave it unwritten."""
    path, _, leaf = name.rpartition(".")
    make = partial(initialised, plain, [(plain.get_submodule(path), leaf)], may_reset=False)

    def trial(fill: int) -> int:
        with torch.random.fork_rng(devices=[]):
            return tensor_digest(make(fill)[0])

    # What comes out the same from two different beginnings was really written.
    if trial(0) != trial(1):
        return None
    return Start(lambda _: dict.fromkeys(targets, make(0)[0].detach()))


def new_tokens(old: StoredTensor, count: int, targets: Sequence[str]) -> Start:
    """Rows with the old ones' mean and a little of their covariance.

    `resize_token_embeddings` draws from the same distribution, but holds the table four times over.
    """

    def make(_: Tensors) -> Tensors:
        length, width = old.shape[0], math.prod(old.shape[1:])
        total, mixed, weight = torch.zeros(width), torch.zeros(count, width), torch.zeros(count, 1)
        step = max(BLOCK_BYTES // (4 * width), 1)
        for start in range(0, length, step):
            rows = torch.empty(min(step, length - start), *old.shape[1:], dtype=torch.float32)
            old.read_into(rows, (start, *old.box.offsets[1:]))
            rows, draws = rows.view(len(rows), width), torch.randn(count, len(rows)).float()
            total, mixed = total + rows.sum(0), mixed + draws @ rows
            weight = weight + draws.sum(1, keepdim=True)
        mean = total / length
        noise = (mixed - weight * mean) * math.sqrt(_NOISE_VARIANCE / length)
        return dict.fromkeys(targets, (mean + noise).view(count, *old.shape[1:]))

    return Start(make)


def new_adapters(base: adapters.BaseModel, names: Collection[str]) -> list[Start]:
    """For the adapters that have the tensors `names`."""
    starts, left = {}, set(names)
    for layer in base.layers:
        for adapter, own in adapters.startable(layer).items():
            if left.intersection(own):
                inputs = adapters.needed_to_start(layer, adapter)
                make = partial(adapters.started, layer, adapter)
                start = Start(make, inputs, adapters.draws_base(layer, adapter))
                starts[layer.module, adapter] = start  # once, if it has two names
                left.difference_update(own)
    if left:
        raise ValueError(
            f"Cannot start {listing(sorted(left), 2)} as peft would. It may be trained if it was "
            "loaded or its config is from a file or for inference, but nothing loads on meta: "
            "give get_peft_model dataclasses.replace(config, inference_mode=False), and for "
            "trained values call load_adapter after load_pretrained. Only LoRA, IA3, LoHa and LoKr "
            "can start, without trainable tokens or tied adapters. For any other, load the "
            "weights before get_peft_model, and shard last."
        )
    return list(starts.values())


@torch.no_grad()
def run(model: nn.Module, starts: Sequence[Start], rank_set: RankSet) -> None:
    """All of `rank_set` call this with the same starts, while the model shows its shards."""
    if not starts:
        return
    state = {canonical_name(model, key): value for key, value in model.state_dict().items()}
    first, began = rank_set.ranks[0], torch.get_rng_state()
    seeded: set[str] = set()
    for make, inputs, draws_inputs in starts:
        wholes = gather({name: as_plain(state[name], name) for name in inputs}, first, rank_set)
        with rank_set.raising_together(), HOST:
            made = {} if wholes is None else make(wholes)
            values = {name: value.to(state[name].dtype) for name, value in made.items()}
        shapes = broadcast_object({name: v.shape for name, v in values.items()}, first, rank_set)
        for name, shape in shapes.items():
            tensor = as_plain(state[name], name)
            is_whole = shape == tensor.shape
            target = tensor if is_whole else torch.empty(shape, dtype=tensor.dtype, device=HOST)
            scatter(values, [(name, target)], first, rank_set)
            if not is_whole:
                _set_last_rows(tensor, target)
        seeded.update(name for name in shapes if draws_inputs or name not in inputs)
        del wholes, made, values
    for name in dict(model.named_parameters(remove_duplicate=False)):
        if canonical_name(model, name) in seeded:
            path, _, leaf = name.rpartition(".")
            vars(model.get_submodule(path)).setdefault(_DRAWN, set()).add(leaf)
    theirs, ended = broadcast_object((began, torch.get_rng_state()), first, rank_set)
    if torch.equal(began, theirs):  # ranks that were seeded alike stay so
        torch.set_rng_state(ended)


def _set_last_rows(tensor: torch.Tensor, rows: torch.Tensor) -> None:
    corner = tuple(a - b for a, b in zip(tensor.shape, rows.shape, strict=True))
    given, mine = Region(corner, tuple(rows.shape)), region_of(tensor)
    if (shared := given.overlap(mine)).numel:
        shared.within(mine).of(local_values(tensor)).copy_(shared.within(given).of(rows))
