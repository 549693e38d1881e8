"""Tuning's results as text."""

import collections
import dataclasses
import math
from collections.abc import Sequence

from jaxconv.check.problems import RmsNormProblem
from jaxconv.dispatch.records import STATUSES, Record
from jaxconv.sweep import table
from jaxconv.sweep.tune import attempt
from jaxconv.sweep.tune.candidates import Candidate

type Results = Sequence[tuple[Candidate, Record]]


def compiled(candidate: Candidate, registers: int, spilled: int, serialised: bool) -> str:
    facts = f"{registers} registers at launch, {spilled} bytes spilled"
    if serialised:
        facts += ", SERIALISED"
    if candidate.cost is None:
        return f"{candidate.label}: {facts}"
    return f"{'backward, weight gradient ' if candidate.backward else ''}{candidate.cost}; {facts}"


def outcome(record: Record) -> str:
    if record.status != "pass" or record.seconds is None:
        return f"{record.status.upper()} {record.message}"
    return f"pass, {record.seconds * 1e3:.3f} ms" + (
        f" ({record.message})" if record.message else ""
    )


@dataclasses.dataclass(frozen=True)
class Best:
    """The fastest candidate that passed, of one pass of one problem."""

    candidate: Candidate
    record: Record

    @property
    def seconds(self) -> float:
        return self.record.seconds or math.inf

    @property
    def kind(self) -> str:
        if isinstance(self.candidate.problem, RmsNormProblem):
            return "rms_norm"
        return "forward and backward" if self.candidate.backward else "forward"

    @property
    def faster_peer(self) -> tuple[str, float]:
        """The name and seconds of the fastest peer that is not jaxconv's own."""
        others = (pair for pair in self.record.peer_seconds.items() if pair[0] != "xla")
        return min(others, key=lambda pair: pair[1])

    @property
    def rate(self) -> float:
        """In TFLOP/s, or for a norm TB/s."""
        problem = self.candidate.problem
        if self.kind != "rms_norm":
            return problem.flops * (3 if self.candidate.backward else 1) / self.seconds / 1e12
        moved = (problem.shapes()["x"], problem.output_type())
        return sum(each.size * each.dtype.itemsize for each in moved) / self.seconds / 1e12


def best(results: Results) -> list[Best]:
    groups = collections.defaultdict(list)
    for candidate, record in results:
        if record.status == "pass":
            groups[candidate.problem.name, candidate.backward].append(Best(candidate, record))
    return [min(group, key=lambda each: each.seconds) for group in groups.values()]


def weighted_speedup(rows: Sequence[Best]) -> float:
    """Returns the speed-up of a model that spends each `flop_share` of its FLOPs in that layer."""
    problems = [row.candidate.problem for row in rows]
    calls = [(problem.flop_share or problem.flops) / problem.flops for problem in problems]
    peer = sum(count * row.faster_peer[1] for count, row in zip(calls, rows, strict=True))
    return peer / sum(count * row.seconds for count, row in zip(calls, rows, strict=True))


def render(results: Results, device: str) -> str:
    rows = [["case", "best", "ms", "rate", "against", "default"]]
    for each in (found := best(results)):
        peer, seconds = each.faster_peer
        rows.append([
            each.candidate.problem.name,
            each.candidate.label,
            f"{each.seconds * 1e3:.3f}",
            f"{each.rate:.4g} {'TB/s' if each.kind == 'rms_norm' else 'TFLOP/s'}",
            f"{seconds / each.seconds:.2f}x {peer}",
            "pallas" if each.record.beats_xla else "xla",
        ])  # fmt: skip
    lines = [table.columns(rows)]
    for kind in ("forward", "forward and backward"):
        if chosen := [each for each in found if each.kind == kind]:
            lines.append(
                f"{kind}: {weighted_speedup(chosen):.2f}x the faster peer, over {len(chosen)} "
                "cases weighted by FLOPs"
            )
    counts = collections.Counter(record.status for _, record in results)
    lines.append(", ".join(f"{counts[status]} {status}" for status in STATUSES))
    if device == attempt.INTERPRETER:
        lines.append("These times are the interpreter's, and say nothing about a GPU.")
    return "\n".join(filter(None, lines))
