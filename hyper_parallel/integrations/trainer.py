"""transformers' `Trainer`: the checkpoints of a plain run, written from and read into shards."""

import functools
import json
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from hyper_parallel.checkpoint.consolidate import consolidate_optimizer_state
from hyper_parallel.checkpoint.huggingface.hub_files import INDEX_FILE, SINGLE_FILE
from hyper_parallel.checkpoint.model.ties import repeats, ties_of
from hyper_parallel.checkpoint.pretrained import load_pretrained
from hyper_parallel.integrations import fsdp2_files
from hyper_parallel.integrations.accelerator import bare, check_setup, is_ours_to_handle, uses_fsdp2
from hyper_parallel.integrations.common import (
    any_needs_adapting,
    is_sharded,
    rank_set_of,
    roll_call,
)
from hyper_parallel.integrations.patching import check_module, patch, shadowed
from hyper_parallel.integrations.pretrained import prepare_to_save

Method = Callable[..., Any]
_MODULE = "transformers.trainer"
OPTIMIZER_FILE, SCHEDULER_FILE = "optimizer.pt", "scheduler.pt"


def _is_ours(self: Any, /, *args: Any, **kwargs: Any) -> bool:
    return is_ours_to_handle(self.accelerator, self.model)


def _may_resume(self: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Resuming is also helped under an FSDP2 configuration, where `Trainer` alone would fail."""
    return _is_ours(self) or (is_sharded(self.model) and uses_fsdp2(self.accelerator))


def _init(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if _is_ours(self):
        _check_arguments(self)


def _train(
    original: Method, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """A trainer that adds adapters, as TRL's do, has its model sharded after `__init__`."""
    if _is_ours(self):
        _check_arguments(self)
        self._mixed_mesh_grads = False  # leaves clipping to accelerate, where ours spans meshes
    if resume_from_checkpoint is True:
        resume_from_checkpoint = _newest_finished(Path(self.args.output_dir)) or True
        hint = f"All hosts must see the same checkpoints in {self.args.output_dir}."
        rank_set_of(self.model).check_same([Path(str(resume_from_checkpoint)).name], hint=hint)
    return original(self, resume_from_checkpoint, *args, **kwargs)


def _newest_finished(run: Path) -> str | None:
    """The newest checkpoint that no kill cut short. `Trainer` writes its own state last."""
    # Only the first rank makes the folder, and the others must not raise without it.
    folders = [each for each in run.glob("*") if re.fullmatch(r"checkpoint-\d+", each.name)]
    for folder in sorted(folders, key=lambda each: -int(each.name.partition("-")[2])):
        try:
            json.loads((folder / "trainer_state.json").read_text())
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
            warnings.warn(f"Passing over {folder}, whose save did not finish.", stacklevel=1)
        else:
            return str(folder)
    return None


def _check_arguments(self: Any) -> None:
    check_module(_MODULE)
    check_setup(self.accelerator, self.model)
    if self.args.n_gpu > 1:
        raise ValueError(
            "Trainer would copy the sharded model to several devices with DataParallel. Launch "
            "one process a device with torchrun."
        )
    if self.args.save_on_each_node:
        raise ValueError(
            "save_on_each_node is not supported for a sharded model, which only the first rank "
            "gathers. Make output_dir a folder that all hosts share."
        )


def _stay_in_place(original: Method, self: Any, model: Any, device: torch.device) -> None:
    """`fully_shard` has put the shards where they belong, which may be the host."""
    with shadowed(model, to=lambda *_: model):
        original(self, model, device)


def _save_model(
    original: Method, self: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    rank_set = roll_call(self.model, "Trainer.save_model")
    output_dir = self.args.output_dir if output_dir is None else output_dir
    state = prepare_to_save(self.model, rank_set, output_dir)
    if not hasattr(self.model, "save_pretrained"):  # safetensors refuses one tensor under two names
        tied = repeats(state, ties_of(self.model))
        state = {name: value for name, value in state.items() if name not in tied}
    save = self._save

    def save_gathered(folder: str, state_dict: None = None) -> None:
        if self.args.should_save:
            save(folder, state_dict=state)

    with rank_set.raising_together(), shadowed(self, _save=save_gathered):
        original(self, output_dir, _internal_call=True)  # no push yet: that saves on all ranks
        if state and not self.args.should_save:
            self.model.save_pretrained(output_dir, state_dict=state, is_main_process=False)
    if self.args.push_to_hub and not _internal_call:
        self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)


def _save_optimizer(original: Method, self: Any, output_dir: str) -> None:
    state = consolidate_optimizer_state(self.model, bare(self.optimizer))
    rank_set = rank_set_of(self.model)
    with rank_set.raising_together(), shadowed(self.optimizer, state_dict=lambda: state):
        original(self, output_dir)


def _present(self: Any, folder: str, *files: str) -> list[bool]:
    found = {file: Path(folder, file).is_file() for file in files}
    facts = [f"{'a' if there else 'no'} file {file}" for file, there in found.items()]
    rank_set_of(self.model).check_same(facts, hint=f"All hosts must share {folder}.")
    return list(found.values())


def _reads_by_itself(self: Any, path: Path | None) -> bool:
    """With an FSDP2 configuration, `Trainer` reads the one kind of file that it is set to write."""
    if path is None or not uses_fsdp2(self.accelerator):
        return False
    kind = self.accelerator.state.fsdp_plugin.state_dict_type.name
    return path.is_dir() == (kind == "SHARDED_STATE_DICT")


def _reading_with(read: Callable[[], None], original: Method, self: Any, *args: Any) -> None:
    """Call `original`, which would open the whole checkpoint on each rank, but have `read` do that.

    `Trainer` leaves the reading to a function that can be exchanged only if it sees FSDP.
    """

    def reader(*_: Any, **__: Any) -> SimpleNamespace:
        read()
        return SimpleNamespace(missing_keys=[], unexpected_keys=[])

    readers = ("load_fsdp_model", "load_fsdp_optimizer", "load_sharded_checkpoint")
    with (
        shadowed(sys.modules[_MODULE], **dict.fromkeys(readers, reader)),
        shadowed(self, is_fsdp_enabled=True),
        shadowed(self.accelerator.state, fsdp_plugin=None),
    ):
        original(self, *args)


def _load_optimizer(original: Method, self: Any, checkpoint: str | None) -> None:
    if checkpoint is None:
        return original(self, checkpoint)
    is_plain, has_schedule = _present(self, checkpoint, OPTIMIZER_FILE, SCHEDULER_FILE)
    path = fsdp2_files.find(self.model, checkpoint, fsdp2_files.OPTIMIZER)
    path = Path(checkpoint, OPTIMIZER_FILE) if is_plain else path
    if path is None:
        warnings.warn(
            f"{checkpoint} holds no optimizer state, so training goes on with a fresh optimizer "
            "and learning-rate schedule. To resume those too, save with save_only_model=False.",
            stacklevel=1,
        )
        return original(self, checkpoint)
    if not has_schedule:
        raise FileNotFoundError(
            f"{checkpoint} has no {SCHEDULER_FILE}, without which Trainer would drop its optimizer "
            "state too. Copy that file, or resume from an earlier checkpoint."
        )
    if not is_plain and _reads_by_itself(self, path):
        return original(self, checkpoint)
    read = functools.partial(fsdp2_files.load_optimizer, self.model, bare(self.optimizer), path)
    return _reading_with(read, original, self, checkpoint)


def _load_weights(folder: str, original: Method, self: Any, *args: Any) -> None:
    """Each rank reads its own slices. Adapters are left to peft."""
    path = fsdp2_files.find(self.model, folder, fsdp2_files.MODEL)
    if _reads_by_itself(self, path):
        return original(self, *args)
    if any(_present(self, folder, SINGLE_FILE, INDEX_FILE)):
        return _reading_with(lambda: load_pretrained(self.model, folder), original, self, *args)
    if path is not None:
        read = functools.partial(fsdp2_files.load_model, self.model, path)
        return _reading_with(read, original, self, *args)
    if not hasattr(self.model, "active_peft_config"):
        return original(self, *args)
    # peft would read the adapters onto the first GPU, on every rank.
    on_host = functools.partial(self.model.load_adapter, torch_device="cpu")
    with shadowed(self.model, load_adapter=on_host):
        return original(self, *args)


def _load_checkpoint(
    original: Method, self: Any, resume_from_checkpoint: str, model: Any = None
) -> None:
    _load_weights(resume_from_checkpoint, original, self, resume_from_checkpoint, model)


def _load_best_model(original: Method, self: Any) -> None:
    _load_weights(self.state.best_model_checkpoint, original, self)


def adapt(module: ModuleType) -> None:
    patch(module, "Trainer.__init__", _init, None)  # `model_init` makes the model only in there
    patch(module, "Trainer._move_model_to_device", _stay_in_place, any_needs_adapting)
    patch(module, "Trainer.save_model", _save_model, _is_ours)
    patch(module, "Trainer._save_optimizer_and_scheduler", _save_optimizer, _is_ours)
    resuming: dict[str, Method] = {
        "train": _train,
        "_load_optimizer_and_scheduler": _load_optimizer,
        "_load_from_checkpoint": _load_checkpoint,
        "_load_best_model": _load_best_model,
    }
    for name, method in resuming.items():
        patch(module, f"Trainer.{name}", method, _may_resume, is_checked=False)
