"""Names, sizes and tables as people read them. It imports no framework."""

from collections.abc import Sequence
from typing import Any


def printable(text: object) -> str:
    """Names come from files, and must not drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"


def listing(names: Sequence[Any], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def table_text(rows: Sequence[Sequence[object]], left: int) -> str:
    """The first `left` columns hold words, and the others figures, which align to the right."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        cells = list(map(printable, column))
        align, width = str.ljust if index < left else str.rjust, max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))
