"""Hugging Face's layout: one safetensors file, or several with an index."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hyper_parallel.checkpoint.format import folder, tensor_files
from hyper_parallel.checkpoint.format.tensor_files import (
    DamagedFileError,
    DurableFile,
    StoredTensor,
)

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_FILE_BYTES = 5 * 10**9

_NUMBERED_FILE = re.compile(r"model-[0-9]{5}-of-[0-9]{5}\.safetensors")
_DRAFT = re.compile(r"\.exporting-[0-9a-f]{16}")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_weights(name_or_path: str | os.PathLike[str]) -> dict[str, StoredTensor]:
    """The tensors in a folder, a file or a model on the hub. Only headers are read."""
    path = folder.local_path(name_or_path)
    if not path.exists():
        is_name = isinstance(name_or_path, str) and _HUB_NAME.fullmatch(name_or_path)
        if not is_name or path.suffix in (".safetensors", ".json"):
            raise FileNotFoundError(f"There are no weights at {path}: it does not exist.")
        path = _download(str(name_or_path))
    if path.is_dir():
        path = _entry_file(path)
    if path.suffix != ".json":
        return tensor_files.read_header(path)[0]
    files = _read_index(path)
    headers = {}
    for file in dict.fromkeys(files.values()):
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, though {path.name} names it.")
        headers[file] = tensor_files.read_header(file)[0]
    for name, file in files.items():
        if name not in headers[file]:
            raise DamagedFileError(f"{path} puts {name!r} in {file.name}, which lacks it")
    return {name: headers[file][name] for name, file in files.items()}


def _entry_file(path: Path) -> Path:
    if folder.is_save(path) or folder.saves_under(path):
        candidates = [path / SINGLE_FILE, path / INDEX_FILE]
        advice = "It holds saves: use load_checkpoint."
    else:
        others = list(path.glob("[!.]*.safetensors.index.json")) or [
            file for file in path.glob("[!.]*.safetensors") if "-of-" not in file.name
        ]
        candidates = [path / SINGLE_FILE, path / INDEX_FILE, *(others if len(others) == 1 else ())]
        advice = "Name the file to load. Convert pickled weights (.bin, .pt) with save_pretrained."
    for file in candidates:
        if file.is_file():
            return file
    raise FileNotFoundError(f"{path} has neither {SINGLE_FILE} nor {INDEX_FILE}. {advice}")


def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for json, which alone would take the last of a repeated key."""
    mapping = dict(pairs)
    for key, value in pairs:
        if mapping[key] is not value and mapping[key] != value:
            raise ValueError(f"it gives {key!r} twice")
    return mapping


def _read_index(path: Path) -> dict[str, Path]:
    try:  # from bytes, json detects UTF-16 and skips a byte order mark
        index = json.loads(path.read_bytes(), object_pairs_hook=without_conflicts)
    except ValueError as error:
        raise DamagedFileError(f"{path} is not valid JSON: {error}") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict):
        raise DamagedFileError(f'{path} has no "weight_map" from tensor names to files')
    return {name: tensor_files.file_in(path.parent, file, path) for name, file in files.items()}


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ImportError(
            f"There is no folder {name!r}. To download a model of that name, "
            "pip install '.[hub]' in a clone of hyper_parallel"
        ) from None
    try:
        path = Path(snapshot_download(name, allow_patterns=[SINGLE_FILE, INDEX_FILE]))
        if not (path / SINGLE_FILE).exists() and (path / INDEX_FILE).exists():
            files = sorted({file.name for file in _read_index(path / INDEX_FILE).values()})
            snapshot_download(name, revision=path.name, allow_patterns=files)
    except DamagedFileError:
        raise
    except Exception as error:  # the hub's errors share no base class
        raise OSError(
            f"There is no folder {name!r}, and the hub did not supply a model of that name: {error}"
        ) from error
    if not path.is_dir():
        raise FileNotFoundError(f"{name} on the hub has neither {SINGLE_FILE} nor {INDEX_FILE}.")
    return path


def batches(tensors: Mapping[str, Any], limit: int) -> list[dict[str, Any]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor is alone in its run."""
    runs: list[dict[str, Any]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        nbytes = tensor.dtype.itemsize * torch.Size(tensor.shape).numel()
        if runs[-1] and used + nbytes > limit:
            runs.append({})
            used = 0
        runs[-1][name] = tensor
        used += nbytes
    return runs


def plan_files(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The tensors of each file, in their order. They need only a `dtype` and a `shape`."""
    for name, tensor in tensors.items():
        if tensor.dtype not in tensor_files.DTYPE_CODES:
            raise TypeError(f"{name} is {tensor.dtype}, which safetensors cannot hold.")
    runs = [tensor_files.widest_first(run) for run in batches(tensors, MAX_FILE_BYTES)]
    if len(runs) == 1:
        return {SINGLE_FILE: runs[0]}
    return {
        f"model-{number:05d}-of-{len(runs):05d}.safetensors": run
        for number, run in enumerate(runs, 1)
    }


class WeightsWriter:
    """Writes weights in a hidden folder, `draft`, whose files `publish` then moves into place."""

    def __init__(self, path: Path) -> None:
        folder.make_folder(path)
        for name in filter(_DRAFT.fullmatch, os.listdir(path)):  # what a killed export left
            shutil.rmtree(path / name, ignore_errors=True)
        self.draft = path / f".exporting-{secrets.token_hex(8)}"
        self.draft.mkdir()
        self._file: DurableFile | None = None
        self._weight_map: dict[str, str] = {}
        self._total_size = 0

    def begin_file(self, name: str, tensors: Mapping[str, Any]) -> None:
        if self._file is not None:
            self._file.finish()
        self._file = DurableFile(self.draft / name)
        self._file.write(tensor_files.make_header(tensors))
        self._weight_map.update(dict.fromkeys(tensors, name))

    def append(self, tensor: torch.Tensor) -> None:
        assert self._file is not None
        self._file.write_tensor(tensor)
        self._total_size += tensor.nbytes

    def publish(self) -> None:
        """Readers start at one file. It goes first and comes last, so they never see a mixture."""
        assert self._file is not None
        self._file.finish()
        path, entry = self.draft.parent, SINGLE_FILE
        if self._file.path.name != SINGLE_FILE:
            entry = INDEX_FILE
            index = {"metadata": {"total_size": self._total_size}, "weight_map": self._weight_map}
            tensor_files.write_json(self.draft / entry, index, indent=2)
            (path / SINGLE_FILE).unlink(missing_ok=True)
        (path / INDEX_FILE).unlink(missing_ok=True)
        names = sorted(os.listdir(self.draft), key=lambda name: name == entry)
        for name in names:
            (self.draft / name).replace(path / name)
        for name in set(filter(_NUMBERED_FILE.fullmatch, os.listdir(path))) - set(names):
            (path / name).unlink()
        folder.sync(path)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        shutil.rmtree(self.draft, ignore_errors=True)
