"""transformers' `Trainer`: the checkpoints of a plain run, written from and read into shards."""

import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hyper_parallel.checkpoint.consolidate import consolidate_optimizer_state
from hyper_parallel.checkpoint.huggingface.hub_files import INDEX_FILE, SINGLE_FILE
from hyper_parallel.checkpoint.model.ties import repeats, ties_of
from hyper_parallel.checkpoint.pretrained import load_pretrained
from hyper_parallel.integrations import fsdp2_files
from hyper_parallel.integrations.accelerator import bare, check_setup, uses_fsdp2
from hyper_parallel.integrations.common import among_arguments, is_sharded, rank_set_of, roll_call
from hyper_parallel.integrations.patching import check_module, patch
from hyper_parallel.integrations.pretrained import prepare_to_save

Method = Callable[..., Any]
OPTIMIZER_FILE, SCHEDULER_FILE = "optimizer.pt", "scheduler.pt"


def _init(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if is_sharded(self.model):
        _check_arguments(self)


def _train(
    original: Method, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """A trainer that adds adapters, as TRL's do, has its model sharded after `__init__`."""
    _check_arguments(self)
    if resume_from_checkpoint is True:
        resume_from_checkpoint = _newest_finished(Path(self.args.output_dir)) or True
        hint = f"All hosts must see the same checkpoints in {self.args.output_dir}."
        rank_set_of(self.model).check_same([Path(str(resume_from_checkpoint)).name], hint=hint)
    return original(self, resume_from_checkpoint, *args, **kwargs)


def _newest_finished(run: Path) -> str | None:
    """The newest checkpoint that no kill cut short. `Trainer` writes its own state last."""
    folders = [each for each in run.iterdir() if re.fullmatch(r"checkpoint-\d+", each.name)]
    for folder in sorted(folders, key=lambda each: -int(each.name.partition("-")[2])):
        try:
            json.loads((folder / "trainer_state.json").read_text())
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
            warnings.warn(f"Passing over {folder}, whose save did not finish.", stacklevel=1)
        else:
            return str(folder)
    return None


def _check_arguments(self: Any) -> None:
    check_module("transformers.trainer")
    check_setup(self.accelerator, self.model)
    if self.args.n_gpu > 1:
        raise ValueError(
            "Trainer would copy the sharded model to several devices with DataParallel. Launch "
            "one process a device with torchrun."
        )
    if self.args.save_on_each_node and not uses_fsdp2(self.accelerator):
        raise ValueError(
            "save_on_each_node is not supported for a sharded model, which only the first rank "
            "gathers. Make output_dir a folder that all hosts share."
        )


def _stay_in_place(*_: Any, **__: Any) -> None:
    """`fully_shard` has put the shards where they belong, which may be the host."""


def _save_model(
    original: Method, self: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    rank_set = roll_call(self.model, "Trainer.save_model")
    output_dir = self.args.output_dir if output_dir is None else output_dir
    state = prepare_to_save(self.model, rank_set, output_dir)
    if not hasattr(self.model, "save_pretrained"):  # safetensors refuses one tensor under two names
        tied = repeats(state, ties_of(self.model))
        state = {name: value for name, value in state.items() if name not in tied}
    with rank_set.raising_together():
        if self.args.should_save:
            self._save(output_dir, state_dict=state)
        elif state:
            self.model.save_pretrained(output_dir, state_dict=state, is_main_process=False)
    if self.args.push_to_hub and not _internal_call:
        self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)


def _save_optimizer(original: Method, self: Any, output_dir: str) -> None:
    state = consolidate_optimizer_state(self.model, bare(self.optimizer))
    with rank_set_of(self.model).raising_together():
        if state is not None:
            torch.save(state, Path(output_dir, OPTIMIZER_FILE))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_FILE))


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


def _load_optimizer(original: Method, self: Any, checkpoint: str | None) -> None:
    if checkpoint is None:
        return
    is_plain, has_schedule = _present(self, checkpoint, OPTIMIZER_FILE, SCHEDULER_FILE)
    path = fsdp2_files.find(self.model, checkpoint, fsdp2_files.OPTIMIZER)
    path = Path(checkpoint, OPTIMIZER_FILE) if is_plain else path
    if path is None or not has_schedule:
        lacking = "optimizer state" if path is None else SCHEDULER_FILE
        warnings.warn(
            f"{checkpoint} holds no {lacking}, so training goes on with a fresh optimizer and "
            "learning-rate schedule. To resume those too, save with save_only_model=False.",
            stacklevel=1,
        )
        return
    if not is_plain and _reads_by_itself(self, path):
        original(self, checkpoint)
        return
    with rank_set_of(self.model).raising_together():
        schedule = torch.load(Path(checkpoint, SCHEDULER_FILE), weights_only=True)
    fsdp2_files.load_optimizer(self.model, bare(self.optimizer), path)
    self.lr_scheduler.load_state_dict(schedule)


def _load_weights(self: Any, folder: str, otherwise: Callable[[], None]) -> None:
    """Each rank reads its own slices. Adapters are left to peft."""
    path = fsdp2_files.find(self.model, folder, fsdp2_files.MODEL)
    # From a full state dict, torch cannot load adapters alone beside bitsandbytes' weights.
    is_quantized = getattr(self.model, "is_quantized", False) and hasattr(self.model, "peft_config")
    if _reads_by_itself(self, path) and not (is_quantized and path and path.is_file()):
        otherwise()
    elif any(_present(self, folder, SINGLE_FILE, INDEX_FILE)):
        load_pretrained(self.model, folder)
    elif path is not None:
        fsdp2_files.load_model(self.model, path)
    else:
        otherwise()


def _load_checkpoint(original: Method, self: Any, folder: str, model: Any = None) -> None:
    _load_weights(self, folder, lambda: original(self, folder, model))


def _load_best_model(original: Method, self: Any) -> None:
    _load_weights(self, self.state.best_model_checkpoint, lambda: original(self))


def _has_sharded_model(self: Any, /, *args: Any, **kwargs: Any) -> bool:
    return is_sharded(self.model)


def _is_ours_to_save(self: Any, /, *args: Any, **kwargs: Any) -> bool:
    """With an FSDP2 configuration, `Trainer` writes the files that it always has."""
    return is_sharded(self.model) and not uses_fsdp2(self.accelerator)


def adapt(module: ModuleType) -> None:
    patch(module, "Trainer.__init__", _init, None)  # `model_init` makes the model only in there
    patch(module, "Trainer._move_model_to_device", _stay_in_place, among_arguments(is_sharded))
    patch(module, "Trainer.save_model", _save_model, _is_ours_to_save)
    patch(module, "Trainer._save_optimizer_and_scheduler", _save_optimizer, _is_ours_to_save)
    methods: dict[str, Method] = {
        "train": _train,
        "_load_optimizer_and_scheduler": _load_optimizer,
        "_load_from_checkpoint": _load_checkpoint,
        "_load_best_model": _load_best_model,
    }
    for name, method in methods.items():
        patch(module, f"Trainer.{name}", method, _has_sharded_model)
    # Our clipping, which accelerate calls, spans meshes by itself and works under offload.
    mixed_meshes = "Trainer._has_mixed_mesh_grads"
    patch(module, mixed_meshes, lambda *_: False, _has_sharded_model, optional=True)
