"""Runs a user's function or program on one problem, and has the judge decide."""

import contextlib
import dataclasses
import os
import pathlib
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterable

import jax

from jaxconv.check import building, dumps, user_function
from jaxconv.check.errors import InputError, located
from jaxconv.check.judge import Judge
from jaxconv.check.problems import GradientProblem, Problem
from jaxconv.sweep import generate, runner
from jaxconv.sweep.worker import Worker, WorkerDied, WorkerHung

UNSUPPORTED_STATUS = 77  # As for a skipped test in Automake and Meson.
_LOG_BYTES = 2000


@dataclasses.dataclass(frozen=True)
class Failure:
    """How a kernel failed.

    Attributes:
      sort: What shrinking preserves, such as "wrong values" or an exception's type.
      cause: The judge's sentences that name a known fault, if it found one.
    """

    sort: str
    report: str
    cause: str = ""


@dataclasses.dataclass(frozen=True)
class Unsupported:
    reason: str


type Result = Failure | Unsupported | None  # None is a pass.
type Kernel = Function | Program


class Function:
    """A function named "module:function", which runs in a child process."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout, self._worker = name, timeout, Worker()

    def not_taken(self, keywords: Iterable[str]) -> list[str]:
        """Returns the keywords that it lacks. Raises `InputError` if it cannot be loaded."""
        try:
            self._worker.call(user_function.check_loads, self._name, timeout=self._timeout)
        except ValueError as error:
            raise InputError(str(error)) from None
        except WorkerDied as error:
            raise InputError(f"{self._name!r} cannot be loaded: {error}.") from None
        return self._worker.call(user_function.not_taken, self._name, list(keywords))

    def run(self, problem: Problem) -> Result:
        try:
            self._worker.call(runner.prepare, case := problem.as_case(), self._name)
            outcome = self._worker.call(runner.check, case, self._name, timeout=self._timeout)
        except WorkerDied as error:
            return Failure("hang" if isinstance(error, WorkerHung) else "crash", f"FAIL: {error}.")
        message = outcome.message or ""
        if outcome.status == "pass":
            return None
        if outcome.status == "unsupported":
            return Unsupported(message)
        if outcome.status == "error":
            self.stop()  # A GPU fault spoils every later call in its process.
            return Failure(message.partition(":")[0], f"FAIL: {message}")
        if outcome.errors[0]["mismatch"]:
            return Failure("unusable output", f"FAIL: {message}")
        findings = outcome.diagnosis or ""
        cause = findings if findings.startswith("Cause:") else ""
        return Failure("wrong values", f"FAIL: {message}\n{findings}".rstrip(), cause)

    def stop(self) -> None:
        """Ends the child process. The next run starts another."""
        self._worker.stop()


class Program:
    """A command that reads a folder from `generate`, and writes its output there."""

    def __init__(self, command: str, file_format: str, timeout: float) -> None:
        self._flag, self._format, self._timeout = f"--program={command!r}", file_format, timeout
        with located(self._flag):
            if not (words := shlex.split(command)):
                raise ValueError("it is empty; pass a command, as in './my_kernel {}'.")
        self._words = words if "{}" in command else [*words, "{}"]
        # JAX computes large exact results here, and must leave a GPU's memory to the program.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def not_taken(self, keywords: Iterable[str]) -> list[str]:
        """Returns nothing: a program refuses an option by its exit status."""
        return []

    def run(self, problem: Problem) -> Result:
        jax.clear_caches()  # Hundreds of compiled shapes would fill the memory.
        with tempfile.TemporaryDirectory(prefix="jaxconv-") as root:
            inputs, folder, log = (pathlib.Path(root, name) for name in ("inputs", "case", "log"))
            generate.write(inputs, problem, self._format, iter)
            shutil.copytree(inputs, folder)  # The program may overwrite its inputs.
            status = self._execute(folder, log)
            if status == 0:
                return self._judge(problem, inputs, folder)
            printed = _ending(log)
        if status == UNSUPPORTED_STATUS:
            return Unsupported(printed or f"it exited with status {status}")
        if status is None:
            how = f"had not finished after {self._timeout:g} seconds; if it is only slow, raise "
            how += "--timeout"
        elif status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        else:
            how = f"exited with status {status}"
        return Failure(how, f"FAIL: the program {how}.\n{printed}".rstrip())

    def _execute(self, folder: pathlib.Path, log: pathlib.Path) -> int | None:
        """Returns the program's exit status, or None if it ran out of time."""
        words = [word.replace("{}", str(folder)) for word in self._words]
        with log.open("wb") as file:
            try:
                process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
                )
            except OSError as error:
                raise InputError(
                    f"{self._flag} cannot be started ({error}); begin it with an executable file, "
                    "as in './my_kernel {}'."
                ) from None
        try:
            return process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # A script's children too.
                process.wait()

    def _judge(self, problem: Problem, inputs: pathlib.Path, folder: pathlib.Path) -> Result:
        names = [f"d{problem.of}", "y"] if isinstance(problem, GradientProblem) else ["y"]
        sources = dumps.find_all(inputs, problem.shapes())
        try:
            if not (outputs := dumps.find_all(folder, names)):
                name = f"{names[0]}.{generate.SUFFIXES[self._format]}"
                return Failure("no output", f"FAIL: the program wrote no {name} in its folder.")
            problem, y = building.from_arrays(
                sources | {"y": next(iter(outputs.values()))}, problem.as_case()
            )
        except (InputError, ValueError) as error:
            # After the semicolon comes advice on the flags of `verify`.
            what = str(error).replace(f"{folder}{os.sep}", "").partition("; ")[0]
            return Failure("unusable output", f"FAIL: {what}.")
        verdict = Judge(problem).verdict(y)
        if not verdict.failed_test:
            return None if verdict.ok else Unsupported(str(verdict).splitlines()[0])
        cause = " ".join(verdict.findings()) if verdict.causes else ""
        return Failure("wrong values", str(verdict), cause)

    def stop(self) -> None:
        """Does nothing, as each run has its own process."""


def _ending(log: pathlib.Path) -> str:
    """Returns the last of what a program printed."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        return file.read().decode(errors="replace").strip()
