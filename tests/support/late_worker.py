"""A worker that does each job at the last moment, so that a missing wait always shows."""

import threading
from collections import deque
from concurrent.futures import Future


class _LateFuture(Future):
    def __init__(self, worker):
        super().__init__()
        self._worker = worker

    def result(self, timeout=None):
        while not self.done():
            self._worker.run_next()
        return super().result()


class LateWorker:
    def __init__(self, monkeypatch):
        self.queue = deque()
        monkeypatch.setattr("hyper_parallel.host.worker.WORKER", self)

    def submit(self, job):
        self.queue.append((future := _LateFuture(self), job))
        return future

    def finish(self):
        while self.queue:
            self.run_next()

    def run_next(self):
        thread = threading.Thread(target=self._run, args=self.queue.popleft())
        thread.start()
        thread.join()

    @staticmethod
    def _run(future, job):
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
