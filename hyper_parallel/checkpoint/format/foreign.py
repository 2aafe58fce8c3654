"""Recognises the checkpoints of other tools, beside which a run must not start from step 0."""

import contextlib
import re

from hyper_parallel.checkpoint.storage.location import Location

_CHECKPOINT_NAME = re.compile(
    r"checkpoint|ckpt|(step|epoch|iter)[-_=]?[0-9]|^[0-9]+$", re.IGNORECASE
)
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_FOLDERS_SEARCHED = 8


def refuse_foreign(path: Location, names: list[str]) -> None:
    """Raise a `ValueError` if this folder, which holds `names` and no save, has a checkpoint."""
    if "model.safetensors" in names or "model.safetensors.index.json" in names:
        raise ValueError(f"{path} holds a model in Hugging Face's layout. Use load_pretrained.")
    _search(path, names, depth=2, is_named_so=False)


def _search(path: Location, names: list[str], *, depth: int, is_named_so: bool) -> None:
    if any(name == ".metadata" or name.endswith(".distcp") for name in names):
        raise ValueError(
            f"{path} was written by torch.distributed.checkpoint. Load it with get_state_dict, "
            "dcp.load and set_state_dict. To start from step 0, pass another folder."
        )
    for name in names:
        if name.endswith(_WEIGHTS) and (is_named_so or _CHECKPOINT_NAME.search(name)):
            raise ValueError(
                f"{path / name} looks like another tool's checkpoint, which load_checkpoint cannot "
                "open. Load it with that tool. To start from step 0, pass another folder."
            )
    others = [name for name in names if depth and not name.startswith((".", "save-"))]
    others.sort(key=lambda name: (not _CHECKPOINT_NAME.search(name), "." in name, name))
    for name in others[:_FOLDERS_SEARCHED]:
        is_likely = bool(_CHECKPOINT_NAME.search(name))
        unreadable = () if is_likely else (OSError,)  # such as lost+found
        with contextlib.suppress(NotADirectoryError, *unreadable):
            _search(path / name, (path / name).contents(), depth=depth - 1, is_named_so=is_likely)
