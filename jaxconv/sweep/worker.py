"""A child process for the cases, so that a sweep outlives a crash or the out-of-memory killer."""

import concurrent.futures
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import Any


class WorkerDied(Exception):
    pass


class WorkerHung(WorkerDied):
    pass


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends when the parent does, however it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent: Any = multiprocessing.parent_process()

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Worker:
    """Calls functions in one child process, which is started when it is needed."""

    def __init__(self) -> None:
        self._pool: concurrent.futures.ProcessPoolExecutor | None = None
        self._pid = 0

    def call[T](
        self, function: Callable[..., T], *arguments: Any, timeout: float | None = None
    ) -> T:
        try:
            if self._pool is None:
                spawn = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
                self._pool = concurrent.futures.ProcessPoolExecutor(1, spawn, _follow_parent)
                self._pid = self._pool.submit(os.getpid).result()
            future = self._pool.submit(function, *arguments)
            if not concurrent.futures.wait([future], timeout).done:
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))
                self.stop()
                raise WorkerHung(f"it had not finished after {timeout} seconds")
            return future.result()
        except BrokenProcessPool:
            self.stop()
            raise WorkerDied("the process died: it ran out of memory, or crashed") from None
        except KeyboardInterrupt:
            if self._pid:
                os.kill(self._pid, signal.SIGTERM)
            raise

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        self._pool, self._pid = None, 0
