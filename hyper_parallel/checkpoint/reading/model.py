"""Checks a save against a model, and plans the reads of this rank's part."""

from collections.abc import Sequence

from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.format.pieces import Reads, StoredTensor
from hyper_parallel.checkpoint.format.store import Record, Save
from hyper_parallel.checkpoint.model.frozen import LEFT_OUT
from hyper_parallel.checkpoint.model.loading import ModelLoad
from hyper_parallel.checkpoint.model.stages import LIST_HINT, Stages
from hyper_parallel.checkpoint.warning import refuse_if_strict
from hyper_parallel.comm.ranks import RankSet, this_rank, world_size
from hyper_parallel.text import listing


def record_for(save: Save, stages: Stages, loads: Sequence[ModelLoad], strict: bool) -> Record:
    """This rank's own values, where it can have its own."""
    same_world = save.world_size == world_size()
    first = save.record()
    record = save.record(this_rank()) if same_world else save.record()
    sharded = {n for load in loads for n, t in load.tensors.items() if isinstance(t, DTensor)}
    for section in ("model", "state"):
        record[section].update({name: first[section][name] for name in sharded & {*first[section]}})
    merged = [
        name
        for names in stages.parameter_names().values()
        for name in names
        if "tensor" in (first["model"].get(name) or ()) and (name in sharded or not same_world)
    ]
    if merged and any(this_rank() == load.rank_set.ranks[0] for load in loads):
        differing = set(save.differing())
        if lost := [name for name in merged if name in differing]:
            problem = (
                f"The ranks that saved {save.path} each had their own {listing(lost)}, which only "
                f"a world of {save.world_size} that does not shard them can keep apart."
            )
            refuse_if_strict(problem, "all ranks get the first one's", strict)
    return record


def names_in_all_stages(loads: Sequence[ModelLoad], rank_set: RankSet) -> set[str]:
    held = rank_set.distinct([name for load in loads for name in load.keys])
    return {name for each in held for name in each.value}


def plan_model(
    save: Save,
    record: Record,
    loads: Sequence[ModelLoad],
    held: set[str] | None,
    reads: Reads,
    *,
    strict: bool,
) -> None:
    """`held` are the names that any rank has, if ranks have different ones."""
    saved = record["model"]
    own = dict.fromkeys(name for load in loads for name in load.keys)
    missing = [name for name in own if name not in saved]
    unexpected = [name for name in saved if name not in (own if held is None else held)]
    if missing or unexpected:
        mismatch = (
            f"{save.path} was saved from another model."
            + (f" It lacks {listing(missing)}." if missing else "")
            + (f" The model lacks {listing(unexpected)}." if unexpected else "")
        )
        if len(unexpected) == len(saved):
            raise ValueError(mismatch)
        if strict and held is None and not missing and world_size() > 1:
            mismatch += f" {LIST_HINT}"
        is_first = any(this_rank() == load.rank_set.ranks[0] for load in loads)
        refuse_if_strict(mismatch, "what both have is loaded", strict, logs=is_first)
    for load in loads:
        sources = {n: save.outline(saved[n]) for n in load.tensors if n in saved}
        sources = {name: value for name, value in sources.items() if saved[name] != LEFT_OUT}
        if wrong := [n for n, value in sources.items() if not isinstance(value, StoredTensor)]:
            raise ValueError(f"In {save.path}, {listing(wrong)} is not a tensor.")
        if blank := load.without_values(sources):
            raise ValueError(
                f"{save.path} does not hold {listing(blank)}, for which the model has no values "
                "either. Initialise them first, or load them, as with load_pretrained."
            )
        load.plan_files(sources, save.path)
        load.stage(reads)
        for name in load.keys:
            if name in saved and name not in load.tensors:  # such as extra state
                load.add_value(name, save.read(saved[name]))
