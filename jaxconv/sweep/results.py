"""A sweep's results, and their JSON Lines file: one record for each case and implementation."""

import dataclasses
import json
import math
import os
import pathlib
from typing import Any

from jaxconv.sweep import user_function
from jaxconv.sweep.case import Case
from jaxconv.sweep.config import ConfigError
from jaxconv.testing.report import ValidationReport

FORMAT = "jaxconv-sweep"
FORMAT_VERSION = 1
STATUSES = ("pass", "fail", "error", "unsupported")
type Record = dict[str, Any]


@dataclasses.dataclass
class Outcome:
    """What happened to one implementation on one case."""

    status: str
    message: str | None = None
    interpreted: bool = False
    checks_run: int = 0
    errors: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    benchmark: dict[str, Any] | None = None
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


def record(
    case: Case, implementation: str, outcome: Outcome, environment: dict[str, Any]
) -> Record:
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "name": case.name,
        "implementation": implementation,
        **dataclasses.asdict(outcome),
        "digest": case.digest(),
        "case": case.definition(),
        "environment": environment,
    }


class ResultsFile:
    """Only ever grows, apart from dropping a last line that an interruption cut short."""

    def __init__(self, path: pathlib.Path, *, resume: bool) -> None:
        self.path = path
        self.earlier: list[Record] = []
        try:
            content = path.read_bytes() if path.exists() else b""
            if content and not resume:
                raise ConfigError(
                    f"--out={path} already has content; pass --resume to continue it, or name "
                    "another file."
                )
            whole = self._read(content)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.truncate(whole)
                if whole and not content[:whole].endswith(b"\n"):
                    file.write(b"\n")
        except OSError as error:
            raise ConfigError(f"--out={path} cannot be used: {error}") from None

    def _read(self, content: bytes) -> int:
        """Fills `earlier`, and returns the length of the whole records."""
        opening = json.dumps({"format": FORMAT})[:-1].encode()
        lines = content.splitlines(keepends=True)
        for number, line in enumerate(lines, start=1):
            if not line.removeprefix(b"\xef\xbb\xbf").strip():
                continue
            try:
                entry = json.loads(line)
            except ValueError:
                unfinished = number == len(lines) and not line.endswith(b"\n")
                if unfinished and line[: len(opening)] == opening[: len(line)]:
                    return len(content) - len(line)
                entry = None
            self.earlier.append(_checked(entry, f"{self.path}, line {number}"))
        return len(content)

    def append(self, entry: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())


def _checked(entry: Any, where: str) -> Record:
    if not isinstance(entry, dict) or entry.get("format") != FORMAT:
        raise ConfigError(f"{where} is not a sweep's record; remove it, or name another file.")
    if entry.get("version") != FORMAT_VERSION:
        raise ConfigError(
            f"{where} has version {entry.get('version')!r}, but this jaxconv reads version "
            f"{FORMAT_VERSION}; upgrade jaxconv, or name another file."
        )
    entry = {"digests": {}, "diagnosis": None} | entry  # The first of this version had neither.
    if not _is_whole(entry):
        raise ConfigError(f"{where} is damaged; remove that line, and its case will run again.")
    return entry


def _is_whole(entry: Record) -> bool:
    """Whether a record has all that resuming and printing will read."""
    try:
        outcome = Outcome(
            **{field.name: entry[field.name] for field in dataclasses.fields(Outcome)}
        )
        texts = [entry["name"], entry["implementation"], entry["digest"], entry["case"]["dtype"]]
        rates = [
            rate
            for each in (outcome.benchmark or {}).values()
            for rate in (each["seconds"], each["flops_per_second"], *each["speedup"].values())
        ]
        texts += [digest for each in outcome.digests.values() for digest in each.values()]
        for each in (outcome.benchmark or {}).values():
            rates.append(1 + (each["temporary_bytes"] or 0))
            texts += each["peer_errors"].values()
        rates.append(entry["case"]["flop_share"] or 1)
        return (
            outcome.status in STATUSES
            and isinstance(entry["environment"]["versions"], dict)
            and all(isinstance(text, str) for text in texts)
            and all(0 < rate < math.inf for rate in rates)
        )
    except (AttributeError, KeyError, TypeError):
        return False


def reusable(
    records: list[Record], environment: dict[str, Any], benchmark: bool, needs_digests: bool
) -> dict[tuple[str, str], Record]:
    """The records that `--resume` keeps, by case digest and implementation.

    Errors are retried, and so is a user's function, which may have changed.
    """

    def setting(environment: dict[str, Any]) -> Any:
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
