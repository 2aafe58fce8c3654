"""All-or-nothing sharded saves. See Note [Commit] in format/folder.py."""

from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, overload

from hyper_parallel.checkpoint import background
from hyper_parallel.checkpoint.format.retention import Lineage
from hyper_parallel.checkpoint.model.changes import not_reentrant
from hyper_parallel.checkpoint.model.frozen import left_out
from hyper_parallel.checkpoint.model.stages import Models, Optimizers, Stages, listed
from hyper_parallel.checkpoint.storage.paths import PathOrUrl, locate
from hyper_parallel.checkpoint.warning import warn_loudly
from hyper_parallel.checkpoint.writing.snapshot import Snapshot
from hyper_parallel.checkpoint.writing.writer import Writer
from hyper_parallel.comm.ranks import RankSet, SideWorld
from hyper_parallel.device.discovery import on_rank_device


@overload
def save_checkpoint(
    path: PathOrUrl,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    blocking: Literal[False],
    keep: int | None = None,
    frozen: bool = True,
) -> Future[Any]: ...


@overload
def save_checkpoint(
    path: PathOrUrl,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    blocking: bool = True,
    keep: int | None = None,
    frozen: bool = True,
) -> Any: ...


def save_checkpoint(
    path: PathOrUrl,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    blocking: bool = True,
    keep: int | None = None,
    frozen: bool = True,
) -> Any:
    """Add a save to the folder `path`. It is either complete and stored, or does not exist.

    All ranks of the world must call this, and an error on one is raised on all.

    Args:
        path: A folder on a file system that all ranks share, or a URL.
        model: The model, sharded or not, or a list of this rank's pipeline stages.
        optimizer: One or a list, whose state is saved too.
        extra: This rank's own values, which `load_checkpoint` returns.
        blocking: With `False`, return once the state has been copied to the host, and write it in
            the background. The future raises a failure, and the next save then blocks.
        keep: If given, delete all but this many of this run's newest saves afterwards.
        frozen: `False` leaves out the parameters that have `requires_grad=False` and no state in
            `optimizer`, unless they have changed in training, were drawn at random or were
            resumed. A load leaves those as they are.

    Returns:
        The save's own folder, as a `Path` or a URL, or with `blocking=False` a future of it.
    """
    with not_reentrant(), on_rank_device():
        world = RankSet.world().announce("saves a checkpoint")
        with world.raising_together("All ranks must save in the same way.") as call:
            earlier_failure = background.wait()
            stages, optimizers = Stages.of(model), listed(optimizer)
            lineage = Lineage(locate(path), stages.modules)
            if keep is not None and (
                isinstance(keep, bool) or not isinstance(keep, int) or keep < 1
            ):
                raise ValueError(f"keep must be None or a whole number from 1 up, not {keep!r}.")
            count = optimizer is not None if stages.is_part else len(optimizers)
            call += [f"blocking={bool(blocking)}", f"a list={stages.is_part}"]
            call += [f"optimizers={count}", f"frozen={bool(frozen)}"]
        omit = tuple if frozen else partial(left_out, stages, optimizers, lineage.root)
        snapshot = Snapshot.take(stages, optimizers, extra, omit, copy=not blocking)
        result: Any
        if blocking:
            result = Writer(lineage, snapshot, keep, world).run()
            background.forget()
        else:
            result = background.start(Writer(lineage, snapshot, keep, SideWorld("saves")).run)
        if earlier_failure is not None:
            if not blocking:
                result.result()  # or a job whose saves all fail would train on for ever
            warn_loudly(f"This save is stored, but the one before it failed: {earlier_failure}")
        return result
