"""A save, opened for reading: what all versions have in common. docs/checkpoints.md has them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hyper_parallel.checkpoint.format import values
from hyper_parallel.checkpoint.format.listed_order import ListedOrder
from hyper_parallel.checkpoint.format.pieces import Reads, StoredTensor
from hyper_parallel.checkpoint.storage.location import DamagedFileError, Location

Record = dict[str, dict[str, Any]]
"""What a rank saved, encoded, by section and name."""
Advance = Callable[[int], None]
"""Is told of each number of bytes that has been read."""


class Save(ABC):
    """Every byte is checked as it is read, and a file is opened only when it is needed."""

    version: int
    id: str
    """Tells it from any other save, wherever each is."""
    run: str
    """Shared by the saves of a job, and of the jobs that resumed from them in that folder."""
    nbytes: int
    world_size: int
    created: str

    def __init__(self, path: Location) -> None:
        self.path = path
        self.listed_order = ListedOrder()
        """A load sets its model's, before it asks for a tensor."""
        self._tensors: dict[str, StoredTensor] = {}

    @abstractmethod
    def record(self, rank: int | None = None) -> Record:
        """Each entry as the first rank to hold it had it, with `rank`'s own laid over that."""

    @abstractmethod
    def differing(self) -> list[str]:
        """The model's entries that were not the same on all ranks that held them."""

    def copies(self) -> Mapping[str, Any]:
        """By the path of a dict in `extra`, all stages' items that are sharded like a parameter."""
        return {}

    @abstractmethod
    def check_sizes(self) -> None:
        """Raise unless every file is there at its full size. It reads no tensor."""

    @abstractmethod
    def _checks(self, advance: Advance) -> Iterator[Callable[[], object]]:
        """Between them, these read every byte."""

    @abstractmethod
    def _tensor(self, kind: str, about: dict[str, Any]) -> StoredTensor: ...

    def faults(self, advance: Advance = lambda nbytes: None) -> list[str]:
        found = []
        for check in self._checks(advance):
            try:
                check()
            except (DamagedFileError, OSError) as error:
                found.append(str(error))
        return list(dict.fromkeys(found))

    def tensor(self, reference: dict[str, Any]) -> StoredTensor:
        """Tied names get the same object."""
        ((kind, about),) = reference.items()
        key = repr(about)
        if key not in self._tensors:
            self._tensors[key] = self._tensor(kind, about)
        return self._tensors[key]

    def outline(self, value: Any) -> Any:
        """A value, with a `StoredTensor` in place of each tensor."""
        return values.decode(value, self.tensor)

    def read(self, value: Any) -> Any:
        """A value, with its tensors whole on the host."""
        reads = Reads()
        result = values.decode(value, lambda reference: reads.new(self.tensor(reference)))
        reads.run()
        return result
