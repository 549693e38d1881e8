"""Checks your kernel's output against the exact result, and says what went wrong.

  jaxconv verify [PROBLEM] --x FILE --w FILE [--bias FILE] [--residual FILE] --y FILE
  jaxconv verify [PROBLEM] --a FILE --b FILE [--c FILE] [--bias FILE] --y FILE
  jaxconv verify [PROBLEM] --dy FILE [--w FILE --dx FILE] [--x FILE --dw FILE] [--dbias FILE]
  jaxconv verify [PROBLEM] --dumps ARCHIVE_OR_FOLDER
  jaxconv verify GENERATED_FOLDER --y FILE

PROBLEM is a config, a quoted MIOpenDriver command or benchdnn descriptor, or a file of those.
Any key of a config or of its numerics is also a flag, as in
  --stride 2,1 --padding same --layout channels_first --w_order ohwi --round_sum float16
These say what else a right kernel may do:
  --accumulate winograd  --fft  --workspace_dtype float16  --allow_tf32  --rtol 1e-2  --atol 1e-3
--gpu h100 allows the error of those tensor cores, and looks for the order that gives the same bits.
With no PROBLEM, the sizes and types are those of the files.

FILE is .npy, .npz, .safetensors or raw bytes. After it may come any of
  :name=NAME  :dtype=bfloat16  :shape=2,4,17  :strides=96,24,1  :offset=BYTES  :endian=big

The exit status is 0 if the output is right, 1 if it is not, and 2 if it could not be checked
or no test could have seen an error.
"""

import argparse
import os
import pathlib

import numpy as np

from jaxconv.check import building, dumps, plots
from jaxconv.check.dumps import Dump
from jaxconv.check.errors import InputError, located
from jaxconv.check.judge import Judge
from jaxconv.check.problems import KINDS, GradientProblem, Keywords, Problem, gradient
from jaxconv.check.verdict import Verdict
from jaxconv.cli import problem_flags
from jaxconv.cli.parser import Parser, progress_bar
from jaxconv.spec.conv_arguments import STREAM_OPS
from jaxconv.sweep.generate import PROBLEM_FILE

_GRADIENTS = {f"d{name}": name for name in gradient.NAMES}
type Dumps = dict[str, Dump | None]


def _input_names() -> list[str]:
    return [*dict.fromkeys(name for kind in KINDS.values() for name in kind.ARRAYS)]


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    for name in _input_names():
        add(f"--{name}", metavar="FILE", help="an input")
    add("--y", metavar="FILE", help="the kernel's output")
    add("--dy", metavar="FILE", help="the gradient of y, which a backward kernel reads")
    for flag, name in _GRADIENTS.items():
        add(f"--{flag}", metavar="FILE", help=f"the kernel's gradient of {name}")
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
    base, keys = problem_flags.one_case(stated, options.case), problem_flags.given_keys(options)
    passes = [
        building.from_arrays(sources, base, **keys | own)
        for sources, own in _passes(_dumps(options, folder, base), base, keys)
    ]
    verdicts: list[Verdict] = []
    for problem, y in passes:
        print(_summary(problem, y), flush=True)
        verdicts.append(Judge(problem, _rows(problem, options.samples), progress_bar).verdict(y))
        print(verdicts[-1])
    worst = min(verdicts, key=lambda each: (not each.failed_test, each.ok))
    if options.plot:
        with located(f"--plot={options.plot}"):
            plots.draw_errors(worst, pathlib.Path(options.plot))
    return 0 if worst.ok else 1 if worst.failed_test else 2


def _dumps(options: argparse.Namespace, source: str | None, base: Problem | None) -> Dumps:
    outputs = ["y", *_GRADIENTS]
    found: Dumps = {}
    for name in (*_input_names(), "dy", *outputs):
        if (text := getattr(options, name)) is not None:
            with located(f"--{name}={text}"):
                found[name] = None if text == "none" else Dump.parse(text, name)
    if not source:
        return found
    # A layer's dumps often include arrays of the layers around it, and of its other passes.
    shapes = base.shapes() if base else {}
    wanted = {
        "gamma": options.norm or options.op in ("rms_norm", "group_norm") or "gamma" in shapes,
        "frequency": "frequency" in shapes,
        "history": options.op in STREAM_OPS or "history" in shapes,
    } | dict.fromkeys(outputs, not found.keys() & outputs)
    names = [name for name in (*_input_names(), "dy", *outputs) if wanted.get(name, True)]
    with located(f"--dumps={source}"):
        found = dumps.find_all(pathlib.Path(source), names) | found
    if "dy" not in found and "y" in found:
        return {k: v for k, v in found.items() if k not in _GRADIENTS or getattr(options, k)}
    return found


def _passes(found: Dumps, base: Problem | None, keys: Keywords) -> list[tuple[Dumps, Keywords]]:
    """Returns the arrays and the keys for each output that is to be checked."""
    inputs = {name: each for name, each in found.items() if name not in ("y", *_GRADIENTS)}
    passes: list[tuple[Dumps, Keywords]] = [
        (inputs | {"y": found[flag]}, {"gradient": name})
        for flag, name in _GRADIENTS.items()
        if flag in found and keys.get("gradient", name) == name
    ]
    is_backward = building.passes_of(base, keys) != [None]
    if passes and (is_backward or "y" not in found):
        return passes
    if not is_backward and (passes or "y" in found):
        inputs.pop("dy", None)
    return [(inputs | {"y": found.get("y")}, {}), *passes]


def _rows(problem: Problem, samples: str | None) -> np.ndarray:
    if samples is None or samples == "all":
        return problem.sampled_rows(problem.rows.count if samples else None)
    if not (samples.isdecimal() and 0 < len(samples.lstrip("0")) < 19):
        raise InputError(f"--samples={samples!r}; pass a positive number, or all.")
    return problem.sampled_rows(int(samples))


def _summary(problem: Problem, y: np.ndarray) -> str:
    """Returns what was understood, so that a misread file or flag shows."""
    parts = []
    for name, array in (problem.arrays | {"y": y}).items():
        shape, order = list(problem.to_memory(name, array).shape), problem.orders.get(name, "")
        name = f"d{problem.of}" if name == "y" and isinstance(problem, GradientProblem) else name
        parts.append(f"{name} {array.dtype.name}{shape} {order}".rstrip())
    return ", ".join(parts)
