"""One rank's error, in a form in which the other ranks can raise it too."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """One rank's error. Unlike an exception, it always survives pickling."""

    rank: int
    name: str
    """Of the error's own class."""
    kind: type[Exception]
    """That class, or its nearest base that another rank can make."""
    text: str
    errno: int | None

    @staticmethod
    def of(error: Exception, rank: int) -> "Failure":
        kind = next(kind for kind in type(error).__mro__ if _can_be_rebuilt(kind))
        errno = error.errno if isinstance(error, OSError) else None
        return Failure(rank, type(error).__name__, kind, str(error), errno)

    def error(self) -> Exception:
        """An exception like the original, whose message begins with its rank."""
        text = self.text if self.kind.__name__ == self.name else f"{self.name}: {self.text}"
        # An error that an inner block has shared already names its rank.
        named = text.lstrip("'\"").startswith("On rank ")
        return self.kind(text if named else f"On rank {self.rank}: {text}")


def raise_first(
    failures: Iterable[Failure | None],
    as_error: Callable[[Failure], Exception],
    cause: Exception | None,
) -> None:
    """Raise the lowest rank's failure, if there is any. `cause` is this rank's own error."""
    first = min(filter(None, failures), key=lambda failure: failure.rank, default=None)
    if first is not None:
        error = as_error(first)
        if isinstance(error, OSError):
            error.errno = first.errno
        raise error from cause


def _can_be_rebuilt(kind: type) -> bool:
    """Whether another rank can find this class, and make one from a message alone."""
    try:
        pickle.dumps(kind)
        return issubclass(kind, Exception) and "message" in str(kind("message"))
    except Exception:
        return False
