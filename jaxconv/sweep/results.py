"""A sweep's results: one record for each case and implementation."""

import dataclasses
import math
from typing import Any

from jaxconv import store
from jaxconv.check import user_function
from jaxconv.check.problems import Problem
from jaxconv.check.report import ValidationReport

STATUSES = ("pass", "fail", "error", "unsupported")
PASSES = {"forward": "fwd", "forward_backward": "fwd+bwd"}  # With their names in a table.
type Record = dict[str, Any]
type Environment = dict[str, Any]


@dataclasses.dataclass
class Outcome:
    """What happened to one implementation on one case. docs/sweeps.md describes the fields."""

    status: str
    message: str | None = None
    interpreted: bool = False
    checks_run: int = 0
    errors: list[Record] = dataclasses.field(default_factory=list)
    benchmark: Record | None = None
    case_seconds: float | None = None
    digests: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    diagnosis: str | None = None

    def add(self, report: ValidationReport) -> None:
        self.checks_run += report.checks
        for error in report.errors:
            finite = error.max_error if math.isfinite(error.max_error) else None  # JSON has no inf.
            self.errors.append(dataclasses.asdict(error) | {"max_error": finite})
        if report.errors and self.status == "pass":
            self.status, self.message = "fail", str(report.errors[0])


def record(problem: Problem, name: str, outcome: Outcome, environment: Environment) -> Record:
    return {
        "name": problem.name,
        "implementation": name,
        **dataclasses.asdict(outcome),
        "digest": problem.digest(),
        "case": problem.definition(),
        "environment": environment,
    }


def _is_benchmark(value: Any) -> bool:
    figures = {
        "seconds": store.is_positive,
        "flops_per_second": store.is_positive,
        "temporary_bytes": (None, 0, store.is_positive),
        "speedup": {str: store.is_positive},
        "peer_errors": {str: str},
    }
    return store.matches(value, {str: figures}) and value.keys() <= PASSES.keys()


def _parse(fields: Record) -> Record:
    """Checks all that resuming and printing will read."""
    fields = {"digests": {}, "diagnosis": None} | fields  # The first records had neither.
    for key in ("name", "implementation", "digest"):
        store.require(fields, key, str, "text")
    for key in ("message", "diagnosis"):
        store.require(fields, key, (str, None), "text or null")
    store.require(fields, "status", STATUSES, f"one of {', '.join(STATUSES)}")
    store.require(fields, "interpreted", bool, "true or false")
    store.require(fields, "digests", {str: {str: str}}, "digests by pattern and array")
    store.require(fields, "benchmark", (None, _is_benchmark), "null or each pass's figures")
    case = {"dtype": str, "flop_share": (None, store.is_positive)}
    store.require(fields, "case", case, "a case's keys")
    store.require(fields, "environment", {"versions": dict}, "a device and versions")
    return fields


FORMAT = store.Format("jaxconv-sweep", 1, _parse)


def reusable(
    records: list[Record], environment: Environment, benchmark: bool, needs_digests: bool
) -> dict[tuple[str, str], Record]:
    """Returns the records that `--resume` keeps, by case digest and implementation.

    Errors are retried, and so is a user's function, which may have changed.
    """

    def setting(environment: Environment) -> object:
        versions = dict(environment["versions"])
        if not benchmark:
            versions.pop("torch", None)
        return environment.get("device"), versions

    def is_complete(entry: Record) -> bool:
        untimed = entry["status"] == "pass" and not entry["interpreted"] and not entry["benchmark"]
        if needs_digests and not (entry["status"] == "pass" and entry["digests"]):
            return False
        if user_function.is_named(entry["implementation"]):
            return False
        return entry["status"] != "error" and not (benchmark and untimed)

    return {
        (entry["digest"], entry["implementation"]): entry
        for entry in records
        if setting(entry["environment"]) == setting(environment) and is_complete(entry)
    }
