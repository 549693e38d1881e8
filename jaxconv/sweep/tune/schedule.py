"""Takes tuning through its candidates: their order, the time budget, and the file of records."""

import dataclasses
import math
import pathlib
import re
import sys
import time
from collections.abc import Iterator, Sequence

import jax

from jaxconv.check.problems import Problem
from jaxconv.dispatch import records
from jaxconv.dispatch.records import Record
from jaxconv.spec.target import Target
from jaxconv.store import Store
from jaxconv.sweep.tune import attempt, candidates, table
from jaxconv.sweep.tune.candidates import Candidate, Tunable
from jaxconv.sweep.worker import Worker, WorkerDied, WorkerHung

type Weighted = list[tuple[Tunable, float]]


def by_importance(problems: Sequence[Problem]) -> Weighted:
    """Returns the problems that can be tuned, each with its weight in the budget."""
    tunable = []
    for problem in problems:
        if reason := candidates.why_not_tuned(problem):
            print(f"Not tuned: {problem.name}: {reason}", file=sys.stderr)
        elif isinstance(problem, Tunable):
            tunable.append(problem)
    has_shares = any(each.flop_share for each in tunable)
    weights = [math.sqrt((each.flop_share or 1) if has_shares else each.flops) for each in tunable]
    return sorted(zip(tunable, weights, strict=True), key=lambda pair: -pair[1])


def within_budget(problems: Weighted, here: Target, seconds: int, most: int) -> Iterator[Candidate]:
    """Yields every problem's defaults while time lasts, and other configs within its own share."""
    end = time.monotonic() + seconds
    for index, (problem, weight) in enumerate(problems):
        now, share = time.monotonic(), weight / sum(each for _, each in problems[index:])
        if now >= end:
            print(f"Out of time, with {len(problems) - index} cases left; run it again to go on.")
            return
        for rank, candidate in enumerate(candidates.of(problem, here, most)):
            is_default = rank == 0 or candidate.backward
            if time.monotonic() < (end if is_default else now + share * (end - now)):
                yield candidate


def default_path(device: str) -> pathlib.Path:
    """Returns the file for this device in the folder that calls read."""
    slug = re.sub(r"\W+", "_", f"{device} jax {jax.__version__}")
    return records.user_folder() / f"{slug}_kernel_{records.KERNEL_VERSION}.jsonl"


def open_store(path: pathlib.Path) -> Store[Record]:
    store = Store(path, records.FORMAT)
    if store.faults and not store.records and not store.has_own_lines:
        raise ValueError(f"it is not a tuning record ({store.faults[0]}); pass another --out.")
    for fault in store.faults:
        print(f"Ignoring part of {path}: {fault}. Correct or remove it.", file=sys.stderr)
    store.open()
    return store


def run(
    queue: Iterator[Candidate],
    device: str,
    store: Store[Record],
    worker: Worker,
    settings: attempt.Settings,
    timeout: int,
) -> list[tuple[Candidate, Record]]:
    """Returns each candidate's record, which is made and saved unless the store has one."""
    current = (each for each in store.records if each.device == device and each.is_current)
    latest, results = {(each.problem, each.config): each for each in current}, []
    for each in queue:
        print(f"{each.problem.name}, {each.label}: ", end="", file=sys.stderr, flush=True)
        if is_new := (record := latest.get((each.key, each.config))) is None:
            try:
                fields = worker.call(attempt.attempt, each, settings, timeout=timeout)
            except WorkerDied as error:
                status = "timeout" if isinstance(error, WorkerHung) else "error"
                fields = {"status": status, "message": str(error)}
            if fields["status"] == "error":
                worker.stop()  # A GPU fault spoils every later call in its process.
            version, name = records.KERNEL_VERSION, each.problem.name
            record = Record(device, jax.__version__, version, name, each.key, each.config, **fields)
        assert record is not None
        print(table.outcome(record), file=sys.stderr, flush=True)
        if is_new:
            store.append(dataclasses.asdict(record))
        results.append((each, record))
    return results
