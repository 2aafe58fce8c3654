"""Work on offloaded tensors that the worker finishes after the call that asked for it returns."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from hyper_parallel.device.discovery import HOST
from hyper_parallel.host.worker import on_host_after


class JobBatch:
    """The jobs of one call. They run in the order given, but one that is waited for goes first.

    If one fails, the rest are skipped, and the next wait raises its error.
    """

    def __init__(self) -> None:
        self._all: list[HostJob] = []
        self._unstarted: deque[HostJob] = deque()
        self.has_failed = False
        self._error: BaseException | None = None

    def add(self, action: Callable[[], None], after: Sequence["HostJob"] = ()) -> "HostJob":
        self._all.append(HostJob(self, action, after))
        return self._all[-1]

    def start(self) -> None:
        """Have the worker go through all the jobs."""
        self._unstarted = deque(self._all)
        self.start_next()

    def start_next(self) -> None:
        """Queue one more job. One at a time keeps the worker's queue short for what is urgent."""
        while self._unstarted:
            if not (job := self._unstarted.popleft()).is_requested:
                return job.request()

    def wait(self) -> None:
        for job in self._all:
            job.wait()

    def fail(self, error: BaseException) -> None:
        self.has_failed, self._error = True, error

    def raise_if_failed(self) -> None:
        """Raise a job's error, but only once, as the call itself would have."""
        error, self._error = self._error, None
        if error is not None:
            raise error


class HostJob:
    """An action that runs once on the worker, after the jobs in `after`."""

    def __init__(
        self, batch: JobBatch, action: Callable[[], None], after: Sequence["HostJob"]
    ) -> None:
        self._batch, self._after = batch, after
        self._action: Callable[[], None] | None = action
        self._future: Future[None] | None = None

    @property
    def is_requested(self) -> bool:
        """Whether it is in the worker's queue, or done."""
        return self._future is not None or self._action is None

    def request(self) -> None:
        """Put it in the worker's queue, so that whatever is queued from now on runs after it."""
        if not self.is_requested:
            self._future = on_host_after(HOST, None, self._run_and_go_on)

    def wait(self) -> None:
        """Block until it is done, and raise its batch's error if there is one."""
        self.request()
        if self._action is not None:
            assert self._future is not None
            self._future.result()
        self._batch.raise_if_failed()

    def _run(self) -> None:
        """Run it on the worker, and let go of its tensors before anyone hears that it is done."""
        try:
            if self._action is not None and not self._batch.has_failed:
                for earlier in self._after:
                    earlier._run()
                    earlier._batch.raise_if_failed()
                self._action()
        except BaseException as error:
            self._batch.fail(error)
        self._action, self._after = None, ()

    def _run_and_go_on(self) -> None:
        self._run()
        self._batch.start_next()
