"""What the files of a save are called, in every version."""

import re

FORMAT = "hyper-parallel checkpoint"
MANIFEST = "checkpoint.json"
INDEX = "index.json"
FILE_OF_SECTION = {
    "model": "model",
    "state": "optimizer",
    "optimizer": "optimizer",
    "extra": "extra",
}

is_our_file = re.compile(
    r"checkpoint\.json|index\.json|rank-[0-9]{5,}\.json"
    r"|(?:model|optimizer|extra)-[0-9]{5,}\.safetensors"
).fullmatch


def record_file(rank: int) -> str:
    return f"rank-{rank:05d}.json"


def tensor_file(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05d}.safetensors"
