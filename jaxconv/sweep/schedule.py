"""Takes a sweep through its cases: what to resume, what to run in the worker, and what to save."""

import dataclasses
import sys
import time
from collections.abc import Sequence

from jaxconv.check import user_function
from jaxconv.check.errors import InputError
from jaxconv.check.problems import Problem
from jaxconv.store import Store
from jaxconv.sweep import digests, results, runner, table
from jaxconv.sweep.results import Environment, Outcome, Record
from jaxconv.sweep.worker import Worker, WorkerDied

USER_FUNCTION_SECONDS = 600


@dataclasses.dataclass
class Sweep:
    """One run over some problems.

    Attributes:
      timing: None unless it is a benchmark.
      timeout: Seconds for each implementation. By default only a user's function has a limit.
      stored: The digests to require, if any.
      records: The results so far, which outlast an error or an interruption.
    """

    worker: Worker
    environment: Environment
    timing: runner.Timing | None
    timeout: float | None
    store: Store[Record] | None
    stored: digests.Table | None
    records: list[Record] = dataclasses.field(default_factory=list)

    def run(self, problems: Sequence[Problem], needs_digests: bool) -> None:
        names = {name for problem in problems for name in problem.implementations}
        for name in sorted(filter(user_function.is_named, names)):
            try:
                self.worker.call(user_function.check_loads, name, timeout=self._limit([name]))
            except ValueError as error:
                raise InputError(f"implementations: {error}") from None
            except WorkerDied as error:
                raise InputError(f"implementations: {name!r} cannot be loaded: {error}.") from None
        earlier = self.store.records if self.store else []
        done = results.reusable(earlier, self.environment, bool(self.timing), needs_digests)
        print(f"Running on {self.environment['device']['kind']}", file=sys.stderr)
        for number, problem in enumerate(problems, start=1):
            progress = f"[{number}/{len(problems)}] {problem.name}: "
            print(progress, end="", file=sys.stderr, flush=True)
            first, pending = len(self.records), []
            for name in problem.implementations:
                record = done.get((problem.digest(), name))
                # What the stored digests would fail is run again, so that the failure is saved.
                if record and (not self.stored or record["digests"] == self.stored[problem.name]):
                    self.records.append(record)
                else:
                    pending.append(name)
            self._run_problem(problem, pending)
            by_name = {record["implementation"]: record for record in self.records[first:]}
            self.records[first:] = [by_name[name] for name in problem.implementations]
            summary = ", ".join(f"{n} {table.status(by_name[n])}" for n in problem.implementations)
            print(summary if pending else f"{summary} (resumed)", file=sys.stderr, flush=True)

    def _limit(self, names: Sequence[str]) -> float | None:
        is_users = any(map(user_function.is_named, names))
        return self.timeout or (USER_FUNCTION_SECONDS if is_users else None)

    def _run_problem(self, problem: Problem, names: list[str]) -> None:
        """Saves each result as it ends, which for one that is to be timed is after the timing."""
        start, untimed = time.perf_counter(), {}
        try:
            for name in names:
                outcome = self._check(problem, name)
                if self.timing and outcome.status == "pass" and not outcome.interpreted:
                    untimed[name] = outcome
                else:
                    self._save(problem, name, outcome, start)
            if untimed:
                untimed = self._time(problem, untimed)
        finally:
            for name, outcome in untimed.items():
                self._save(problem, name, outcome, start)

    def _check(self, problem: Problem, name: str) -> Outcome:
        try:
            if limit := self._limit([name]):
                self.worker.call(runner.prepare, problem, name)
            outcome = self.worker.call(runner.check, problem, name, timeout=limit)
        except WorkerDied as error:
            return Outcome("error", str(error))
        if outcome.status == "error":
            self.worker.stop()  # A GPU fault spoils every later call in its process.
        if self.stored and outcome.status == "pass":
            why = digests.mismatch(outcome.digests, self.stored[problem.name])
            outcome = dataclasses.replace(outcome, status="fail", message=why) if why else outcome
        return outcome

    def _time(self, problem: Problem, outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
        limit = self._limit(list(outcomes))
        timeout = limit and limit * (len(outcomes) + 1)  # The peers get one share between them.
        try:
            timed = self.worker.call(
                runner.time_together, problem, outcomes, self.timing, timeout=timeout
            )
        except WorkerDied as error:
            message = f"while it was being timed, {error}"
            timed = {
                name: dataclasses.replace(each, status="error", message=message)
                for name, each in outcomes.items()
            }
        if all(each.status == "pass" for each in timed.values()):
            return timed
        self.worker.stop()
        if len(outcomes) == 1:
            return timed
        # One at a time, to find which of them it was.
        return {name: self._time(problem, {name: each})[name] for name, each in outcomes.items()}

    def _save(self, problem: Problem, name: str, outcome: Outcome, start: float) -> None:
        outcome.case_seconds = round(time.perf_counter() - start, 3)
        self.records.append(results.record(problem, name, outcome, self.environment))
        if self.store:
            self.store.append(self.records[-1])
