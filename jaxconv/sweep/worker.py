"""A child process for kernels, so that a command outlives one that crashes or hangs."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool


class WorkerDied(Exception):
    """The child process ended during a call."""


class WorkerHung(WorkerDied):
    """A call ran past its timeout, so the child process was killed."""


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends when the parent does, however it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _call_and_flush[T](function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    finally:
        sys.stdout.flush()  # The process will be killed, with whatever it has not written.


class Worker:
    """Calls functions in one child process, which is started when it is needed."""

    def __init__(self) -> None:
        self._pool: concurrent.futures.ProcessPoolExecutor | None = None
        self._pid = 0

    def call[T](
        self, function: Callable[..., T], *arguments: object, timeout: float | None = None
    ) -> T:
        try:
            if self._pool is None:
                spawn = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
                self._pool = concurrent.futures.ProcessPoolExecutor(1, spawn, _follow_parent)
                self._pid = self._pool.submit(os.getpid).result()
            future = self._pool.submit(_call_and_flush, function, *arguments)
            if not concurrent.futures.wait([future], timeout and min(timeout, 2**22)).done:
                self.stop()
                raise WorkerHung(
                    f"it had not finished after {timeout:g} seconds; if it is only slow, raise "
                    "--timeout"
                )
            return future.result()
        except BrokenProcessPool:
            self._pid = 0
            self.stop()
            raise WorkerDied("the process died: it ran out of memory, or crashed") from None

    def stop(self) -> None:
        """Kills the child. Asked to exit, it would wait for any thread that a kernel left."""
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        if self._pool is not None:
            self._pool.shutdown()
        self._pool, self._pid = None, 0
