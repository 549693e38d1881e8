"""Checks your kernel's output against the exact result, and says what went wrong.

  jaxconv verify [PROBLEM] --x FILE --w FILE [--bias FILE] [--residual FILE] --y FILE
  jaxconv verify [PROBLEM] --a FILE --b FILE [--c FILE] --y FILE
  jaxconv verify [PROBLEM] --dumps ARCHIVE_OR_FOLDER
  jaxconv verify GENERATED_FOLDER --y FILE

PROBLEM is a config, a quoted MIOpenDriver command or benchdnn descriptor, or a file of those.
Any key of a config or of its numerics is also a flag, as in
  --stride 2,1 --padding same --layout channels_first --w_order ohwi --round_sum float16
With no PROBLEM, the sizes and types are those of the files.

FILE is .npy, .npz, .safetensors or raw bytes. After it may come any of
  :name=NAME  :dtype=bfloat16  :shape=2,4,17  :strides=96,24,1  :offset=BYTES  :endian=big

The exit status is 0 if the output is right, 1 if it is not, and 2 if it could not be checked.
"""

import argparse
import os
import pathlib

import numpy as np

from jaxconv.check import building, dumps, plots
from jaxconv.check.dumps import Dump
from jaxconv.check.errors import InputError, located
from jaxconv.check.judge import Judge
from jaxconv.check.problems import KINDS, Problem
from jaxconv.cli import problem_flags
from jaxconv.cli.parser import Parser, progress_bar
from jaxconv.sweep.generate import PROBLEM_FILE

# Beyond these a check takes minutes, so by default it is of a sample.
_MOST_PRODUCTS, _MOST_ELEMENTS = 2**33, 2**24


def _array_names() -> list[str]:
    return [*dict.fromkeys(name for kind in KINDS.values() for name in kind.ARRAYS), "y"]


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    for name in _array_names():
        add(f"--{name}", metavar="FILE", help="the kernel's output" if name == "y" else "an input")
    add("--dumps", metavar="PATH", help="where to find, by name, the arrays that have no flag")
    add(
        "--samples", metavar="N", help="how many positions to check, or all (default: all if quick)"
    )
    add("--plot", metavar="FILE", help="draw the errors in this .png, .svg or .pdf file")
    problem_flags.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    if options.plot:
        with located(f"--plot={options.plot}"):
            plots.check(pathlib.Path(options.plot))
    stated, folder = options.problem, options.dumps
    if stated and os.path.isdir(stated):
        stated, folder = os.path.join(stated, PROBLEM_FILE), folder or stated
    cases = problem_flags.chosen_cases(stated, options.case)
    if len(cases) > 1:
        raise InputError(
            f"{stated} has {len(cases)} cases; pass --case with a number, or a name such as "
            f"{cases[0].name!r}."
        )
    base, keys = next(iter(cases), None), problem_flags.given_keys(options)
    problem, y = building.from_arrays(_dumps(options, folder, base), base, **keys)
    print(_summary(problem, y), flush=True)
    verdict = Judge(problem, _rows(problem, options.samples), progress_bar).verdict(y)
    print(verdict)
    if options.plot:
        with located(f"--plot={options.plot}"):
            plots.draw_errors(verdict, pathlib.Path(options.plot))
    return 0 if verdict.ok else 1


def _dumps(
    options: argparse.Namespace, source: str | None, base: Problem | None
) -> dict[str, Dump | None]:
    found: dict[str, Dump | None] = {}
    if source:
        # A layer's dumps often include the gamma of a norm that is not being checked.
        has_norm = options.norm or (base and "gamma" in base.shapes())
        names = [name for name in _array_names() if name != "gamma" or has_norm]
        with located(f"--dumps={source}"):
            found |= dumps.find_all(pathlib.Path(source), names)
    for name in _array_names():
        if (text := getattr(options, name)) is not None:
            with located(f"--{name}={text}"):
                found[name] = None if text == "none" else Dump.parse(text, name)
    return found


def _rows(problem: Problem, samples: str | None) -> np.ndarray:
    rows = problem.rows
    if samples is None:
        most = min(_MOST_PRODUCTS // max(problem.terms, 1), _MOST_ELEMENTS) // rows.columns
        return np.arange(rows.count) if rows.count <= most else rows.sample(most // 4)
    if samples != "all" and not (samples.isdecimal() and 0 < len(samples.lstrip("0")) < 19):
        raise InputError(f"--samples={samples!r}; pass a positive number, or all.")
    is_all = samples == "all" or int(samples) >= rows.count
    return np.arange(rows.count) if is_all else rows.sample(int(samples))


def _summary(problem: Problem, y: np.ndarray) -> str:
    """Returns what was understood, so that a misread file or flag shows."""
    parts = []
    for name, array in (problem.arrays | {"y": y}).items():
        shape, order = list(problem.to_memory(name, array).shape), problem.orders.get(name, "")
        parts.append(f"{name} {array.dtype.name}{shape} {order}".rstrip())
    return ", ".join(parts)
