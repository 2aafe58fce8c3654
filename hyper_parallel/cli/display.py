"""Tables and a progress bar on the terminal. tqdm is not a dependency."""

import sys
from collections.abc import Sequence

from hyper_parallel.text import printable, size_text, table_text


def print_table(rows: Sequence[Sequence[object]]) -> None:
    for line in table_text(rows, left=sys.maxsize).splitlines():
        print(line.rstrip())


class Progress:
    """A bar on standard error. In a log it takes a line for each quarter."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done, self._shown = printable(label), total, 0, 0
        self._live = sys.stderr.isatty()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._live and self._shown:
            print(file=sys.stderr)

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        percent = min(100, 100 * self._done // max(self._total, 1))
        step = 1 if self._live else 25
        if percent // step > self._shown // step:
            self._shown = percent
            bar = ("#" * (percent * 30 // 100)).ljust(30)
            line = f"{self._label} [{bar}] {percent:3d}% of {size_text(self._total)}"
            print(line, end="\r" if self._live else "\n", file=sys.stderr, flush=True)
