"""Gives `verify` right outputs from NumPy, PyTorch and onnxruntime, and counts those that it fails.

    python -m benchmarks.verdicts.false_alarms --peer_python PYTHON

An output is right if its sums stay in float32. A peer that rounds its sums to half precision before
the bias is judged with `round_sum`, which declares that. One that rounds partial sums is not right,
and has a table of its own. The exit status is 1 if there is a false alarm.
"""

import argparse
import dataclasses
import math
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import tqdm

from benchmarks.verdicts import cases, numpy_outputs, outputs, tables
from benchmarks.verdicts.cases import Case
from benchmarks.verdicts.formats import DTYPES
from jaxconv import testing

_ROOT = pathlib.Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Result:
    """The verdict on one case's output."""

    case: Case
    rounds: str
    error: float  # See `Output.error`.
    ok: bool
    is_conclusive: bool
    failed_test: str | None
    cause: str | None
    ok_once_declared: bool  # With its half-precision partial sums stated.

    @property
    def is_right(self) -> bool:
        return self.rounds != outputs.PARTIAL_SUMS

    @property
    def is_false_alarm(self) -> bool:
        return self.is_right and not self.ok


def verify_options(case: Case, rounds: str = outputs.ONCE) -> dict[str, Any]:
    """Returns the keyword arguments of `verify` that are not arrays."""
    options: dict[str, Any] = {"subscripts": "ik,kj->ij"}
    if case.op != "matmul":
        options = case.geometry | {"layout": "channels_first"}
    if case.op == "conv_transpose":
        options["op"] = case.op
    if case.gradient:
        options["gradient"] = case.gradient
    if case.out_dtype != case.dtype:
        options["out_dtype"] = case.out_dtype
    if numpy_outputs.uses_tf32(case):
        options["operands"] = "xf32"  # TF32 by truncation.
    if rounds == outputs.BEFORE_BIAS:
        options["round_sum"] = case.dtype
    return options


def judge(case: Case, folder: pathlib.Path | None = None) -> Result:
    """Returns the verdict on a case's output, which is read from the folder if it is there.

    A NumPy sum that is not there is computed, and saved if there is a folder.
    """
    arrays = cases.make_arrays(case)
    if folder and outputs.path(folder, case).exists():
        output = outputs.load(folder, case, arrays)
    else:
        output = numpy_outputs.compute(case, arrays)
        if folder:
            outputs.save(folder, case, arrays, output)
    options = {"y": output.y, **arrays, **verify_options(case, output.rounds)}
    verdict = declared = testing.verify(**options)
    if output.rounds == outputs.PARTIAL_SUMS:  # One for each tap, or for each batch item.
        additions = max(math.prod(case.w_shape[2:]), case.x_shape[0])
        declared = testing.verify(**options, workspace_dtype=case.dtype, atomic_adds=additions)
    findings = bool(verdict.ok), bool(verdict.is_conclusive), verdict.failed_test, verdict.cause
    return Result(case, output.rounds, output.error, *findings, declared.ok)


def _print_results(results: Sequence[Result]) -> None:
    def row(label: str, group: Sequence[Result]) -> list[object]:
        lengths = [each.case.terms for each in group]
        return [
            label,
            len(group),
            f"{min(lengths):,} to {max(lengths):,}",
            sum(each.is_false_alarm for each in group),
            sum(not each.is_conclusive for each in group),
        ]

    def source(result: Result) -> str:
        case = result.case
        return f"{case.source}, {case.pass_name}" if case.source == "PyTorch" else case.source

    if right := [each for each in results if each.is_right]:
        rows = [row(*each) for each in (*tables.grouped(right, source).items(), ("All", right))]
        header = "Source", "Right outputs", "Terms", "False alarms", "Inconclusive"
        tables.print_table("Right outputs", header, rows)
    if others := [each for each in results if each.rounds != outputs.ONCE]:
        _print_other_roundings(others)
    alarms = [
        f"{each.case}: failed {each.failed_test or 'no test'}, {each.cause or 'no cause'}"
        for each in results
        if each.is_false_alarm
    ]
    tables.print_list("False alarms", alarms)


def _print_other_roundings(results: Sequence[Result]) -> None:
    groups = tables.grouped(
        results, lambda r: (r.case.source, r.case.op, r.case.pass_name, r.rounds)
    )
    rows = [
        [
            *key,
            len(group),
            f"{np.median([each.error for each in group]):.1f}",
            sum(not each.ok for each in group),
            sum(not each.ok_once_declared for each in group),
        ]
        for key, group in groups.items()
    ]
    header = "Source", "Operation", "Pass", "Rounds", "Outputs", "Error"
    header += "Failed by `verify`", "Failed once declared"
    tables.print_table("Outputs that are rounded to half precision more than once", header, rows)
    print("\nThe error is the median RMS error against float64, over that of a single rounding.")


def _parser() -> argparse.ArgumentParser:
    sources = (*cases.METHODS, *cases.PEERS)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--peer_python", help="a Python with torch, onnx, onnxruntime and ml_dtypes"
    )
    parser.add_argument(
        "--keep", type=pathlib.Path, metavar="FOLDER", help="saves outputs there, and reuses them"
    )
    parser.add_argument("--sources", nargs="+", default=sources, choices=sources)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--data", nargs="+", default=cases.DATA, choices=cases.DATA)
    parser.add_argument("--max_terms", type=int, help="leaves out longer sums")
    parser.add_argument("--seed", type=int, default=0, help="sets the shapes and the data")
    return parser


def _with_peer_outputs(
    chosen: Sequence[Case], folder: pathlib.Path, python: str | None, seed: int
) -> list[Case]:
    """Has the peers compute what the folder lacks, and returns the cases that can be judged."""
    for peer in cases.PEERS:
        missing = [c for c in chosen if c.source == peer and not outputs.path(folder, c).exists()]
        if missing and python:
            command = [python, "-m", "benchmarks.verdicts.peers", peer, folder, f"--seed={seed}"]
            subprocess.run([*command, *(case.name for case in missing)], cwd=_ROOT, check=True)
        elif missing:
            print(f"{len(missing)} cases of {peer} are left out; pass --peer_python to run them.")
            chosen = [case for case in chosen if case not in missing]
    return list(chosen)


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    chosen = [
        case
        for source in args.sources
        for case in cases.make_cases(source, args.seed)
        if case.dtype in args.dtypes and case.data in args.data
        if args.max_terms is None or case.terms <= args.max_terms
    ]
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.keep or pathlib.Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if not (chosen := _with_peer_outputs(chosen, folder, args.peer_python, args.seed)):
            parser.error("these flags leave no case to judge.")
        progress = tqdm.tqdm(chosen, unit="output", leave=False, disable=None)
        results = [judge(case, folder) for case in progress]
    _print_results(results)
    return 1 if any(each.is_false_alarm for each in results) else 0


if __name__ == "__main__":
    sys.exit(main())
