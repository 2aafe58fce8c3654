"""Hugging Face's layout: one safetensors file, or several with an index."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from hyper_parallel.checkpoint.format import folder, tensor_files
from hyper_parallel.checkpoint.format.checksums import MAX_JSON_BYTES, read_whole
from hyper_parallel.checkpoint.format.pieces import StoredTensor, byte_blocks
from hyper_parallel.checkpoint.storage.local import LocalPath
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location, Sink
from hyper_parallel.checkpoint.storage.paths import PathOrUrl, locate

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
MAX_FILE_BYTES = 5 * 10**9

_NUMBERED_FILE = re.compile(r"model-[0-9]{5}-of-[0-9]{5}(-[0-9a-f]{8})?\.safetensors")
_DRAFT = re.compile(r"\.exporting-[0-9a-f]{16}")
_PLACEHOLDER = ".placeholder"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_weights(name_or_path: PathOrUrl) -> dict[str, StoredTensor]:
    """The tensors in a folder, a file or a model on the hub. Only headers are read."""
    path = locate(name_or_path)
    if not path.is_file():
        try:
            names = path.names()
        except (FileNotFoundError, NotADirectoryError):
            is_name = isinstance(name_or_path, str) and HUB_NAME.fullmatch(name_or_path)
            if not is_name or path.name.endswith((".safetensors", ".json")):
                message = f"There are no weights at {path}: it does not exist."
                raise FileNotFoundError(message) from None
            path = LocalPath(_download(str(name_or_path)))
            names = path.names()
        path = _entry_file(path, names)
    if not path.name.endswith(".json"):
        return tensor_files.read_header(path)
    files = _read_index(path)
    headers = {}
    for file in dict.fromkeys(files.values()):
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, though {path.name} names it.")
        headers[file] = tensor_files.read_header(file)
    for name, file in files.items():
        if name not in headers[file]:
            raise DamagedFileError(f"{path} puts {name!r} in {file.name}, which lacks it")
    return {name: headers[file][name] for name, file in files.items()}


def _entry_file(path: Location, names: list[str]) -> Location:
    candidates = [SINGLE_FILE, INDEX_FILE]
    if folder.is_save(path) or any(folder.saves_under(path)):
        advice = "It holds saves: use load_checkpoint."
    elif ADAPTER_FILE in names:
        advice = "It holds an adapter: load its base model, then call peft's load_adapter."
    else:
        names = [name for name in names if not name.startswith(".")]
        others = [name for name in names if name.endswith(".safetensors.index.json")] or [
            name for name in names if name.endswith(".safetensors") and "-of-" not in name
        ]
        candidates += others if len(others) == 1 else ()
        advice = "Name the file to load. Convert pickled weights (.bin, .pt) with save_pretrained."
    for name in candidates:
        if (path / name).is_file():
            return path / name
    raise FileNotFoundError(f"{path} has neither {SINGLE_FILE} nor {INDEX_FILE}. {advice}")


def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for json, which alone would take the last of a repeated key."""
    mapping = dict(pairs)
    for key, value in pairs:
        if mapping[key] is not value and mapping[key] != value:
            raise ValueError(f"it gives {key!r} twice")
    return mapping


def _read_index(path: Location) -> dict[str, Location]:
    try:  # from bytes, json detects UTF-16 and skips a byte order mark
        index = json.loads(read_whole(path, MAX_JSON_BYTES), object_pairs_hook=without_conflicts)
    except (RecursionError, ValueError) as error:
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
            files = sorted(
                {file.name for file in _read_index(LocalPath(path / INDEX_FILE)).values()}
            )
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


def bytes_of(tensor: Any) -> int:
    return tensor.dtype.itemsize * torch.Size(tensor.shape).numel()


def batches(
    tensors: Mapping[str, Any], limit: int, size: Callable[[Any], int] = bytes_of
) -> list[dict[str, Any]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor is alone in its run."""
    runs: list[dict[str, Any]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        nbytes = size(tensor)
        if runs[-1] and used + nbytes > limit:
            runs.append({})
            used = 0
        runs[-1][name] = tensor
        used += nbytes
    return runs


def plan_files(tensors: Mapping[str, Any], is_adapter: bool = False) -> dict[str, dict[str, Any]]:
    """The tensors of each file, in their order. They need only a `dtype` and a `shape`."""
    for name, tensor in tensors.items():
        if tensor.dtype not in tensor_files.DTYPE_CODES:
            raise TypeError(f"{name} is {tensor.dtype}, which safetensors cannot hold.")
    if is_adapter:  # peft reads no index
        return {ADAPTER_FILE: tensor_files.widest_first(tensors)}
    runs = [tensor_files.widest_first(run) for run in batches(tensors, MAX_FILE_BYTES)]
    if len(runs) == 1:
        return {SINGLE_FILE: runs[0]}
    return {
        f"model-{number:05d}-of-{len(runs):05d}.safetensors": run
        for number, run in enumerate(runs, 1)
    }


class WeightsWriter:
    """Writes weights beside an earlier export, which stays whole until `publish` replaces it.

    A store moves a file by copying it. So numbered files are written in their final place, under
    names that are free. Only the rest, such as the index, waits in the hidden folder `draft`.
    """

    def __init__(self, path: Location) -> None:
        self._path, self.draft = path, path / f".exporting-{secrets.token_hex(8)}"
        self.draft.make_folder()
        (self.draft / _PLACEHOLDER).write(b"")  # a bucket has no empty folders to list
        names = path.names()
        for name in set(filter(_DRAFT.fullmatch, names)) - {self.draft.name}:
            _remove(path / name)  # what a killed export left
        self._suffix = f"-{self.draft.name[-8:]}" * any(map(_NUMBERED_FILE.fullmatch, names))
        self._unpublished: list[Location] = []
        self._file: Sink | None = None
        self._names: list[str] = []
        self._weight_map: dict[str, str] = {}
        self._total_size = 0

    def begin_file(self, name: str, tensors: Mapping[str, Any]) -> None:
        if self._file is not None:
            self._file.finish()
        file = self.draft / name
        if _NUMBERED_FILE.fullmatch(name):
            name = name.replace(".", f"{self._suffix}.")
            self._unpublished.append(file := self._path / name)
        self._file = file.create()
        self._file.write(tensor_files.make_header(tensors))
        self._names.append(name)
        self._weight_map.update(dict.fromkeys(tensors, name))

    def append(self, tensor: torch.Tensor) -> None:
        assert self._file is not None
        for block in byte_blocks(tensor):
            self._file.write(block)
        self._total_size += tensor.nbytes

    def publish(self) -> None:
        """Readers start at one file. It is replaced in one step, so they see either export."""
        assert self._file is not None
        self._file.finish()
        path, entry = self._path, self._names[0]
        if len(self._names) > 1:
            entry = INDEX_FILE
            index = {"metadata": {"total_size": self._total_size}, "weight_map": self._weight_map}
            (self.draft / entry).write(f"{json.dumps(index, indent=2)}\n".encode())
        path.sync()
        for name in set(self.draft.names()) - {entry, _PLACEHOLDER}:
            (self.draft / name).move_to(path / name)
        self._unpublished = []  # a move that raises may have happened all the same
        (self.draft / entry).move_to(path / entry)
        path.sync()
        (path / (INDEX_FILE if entry == SINGLE_FILE else SINGLE_FILE)).remove()
        for name in set(filter(_NUMBERED_FILE.fullmatch, path.names())) - set(self._names):
            (path / name).remove()
        path.sync()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        for file in self._unpublished:
            with contextlib.suppress(OSError):
                file.remove()
        _remove(self.draft)


def _remove(draft: Location) -> None:
    if not draft.is_link():
        with contextlib.suppress(OSError):
            for name in draft.names():
                (draft / name).remove()
        draft.remove_folder()
