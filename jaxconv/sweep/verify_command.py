"""Checks the output of any kernel against the exact result, and says what went wrong.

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

import os
import pathlib
from typing import Any

import numpy as np
from absl import flags

from jaxconv.sweep import problem_flags, verify_inputs
from jaxconv.sweep.case import Case
from jaxconv.sweep.config import ConfigError, located
from jaxconv.sweep.generate_command import PROBLEM_FILE
from jaxconv.verify import dumps, plots, verdict
from jaxconv.verify.dumps import Dump
from jaxconv.verify.subject import Subject


def define_flags(values: flags.FlagValues) -> None:
    here: Any = {"flag_values": values}
    for name in dumps.NAMES:
        what = "kernel's output" if name == "y" else f"array {name}"
        flags.DEFINE_string(name, None, f"The FILE with the {what}.", **here)
    flags.DEFINE_string("dumps", None, "Where to find, by name, the arrays with no flag.", **here)
    flags.DEFINE_string(
        "samples", None, "How many positions to check, or `all`. Default: all, unless slow.", **here
    )
    flags.DEFINE_string("plot", None, "Draw the errors in this .png, .svg or .pdf file.", **here)


def run(problem: str | None, options: flags.FlagValues, fields: dict[str, Any]) -> int:
    if options.plot:
        with located(f"--plot={options.plot}"):
            plots.check(pathlib.Path(options.plot))
    source = options.dumps
    if problem and os.path.isdir(problem):
        problem, source = str(pathlib.Path(problem, PROBLEM_FILE)), source or problem
    base = _one_case(problem, options.case) if problem else None
    case, subject = verify_inputs.subject_of(base, fields, _dumps(options, source))
    print(_summary(case, subject), flush=True)
    result = verdict.judge(subject, _picks(subject, options.samples))
    print(result)
    if options.plot:
        with located(f"--plot={options.plot}"):
            plots.draw_errors(result, pathlib.Path(options.plot))
    return 0 if result.passed else 1


def _one_case(problem: str, choice: str | None) -> Case:
    cases = problem_flags.chosen_cases(problem, choice)
    if len(cases) > 1:
        raise ConfigError(
            f"{problem} has {len(cases)} cases; pass --case with a number, or a name such as "
            f"{cases[0].name!r}."
        )
    return cases[0]


def _dumps(options: flags.FlagValues, source: str | None) -> dict[str, Dump | None]:
    found: dict[str, Dump | None] = {}
    if source:
        with located(f"--dumps={source}"):
            found |= dumps.find_all(pathlib.Path(source))
    for name in dumps.NAMES:
        if (text := options[name].value) is not None:
            with located(f"--{name}={text}"):
                found[name] = None if text == "none" else Dump.parse(text, name)
    return found


def _picks(subject: Subject, samples: str | None) -> np.ndarray:
    if samples is None:
        return verdict.default_picks(subject)
    if samples != "all" and not (samples.isdecimal() and 0 < len(samples.lstrip("0")) < 19):
        raise ConfigError(f"--samples={samples!r}; pass a positive number, or all.")
    is_all = samples == "all" or int(samples) >= subject.rows
    return np.arange(subject.rows) if is_all else subject.sample(int(samples))


def _summary(case: Case, subject: Subject) -> str:
    """What was understood, so that a misread file or flag shows."""
    parts = []
    for name, array in (subject.arrays | {"y": subject.output}).items():
        order = f" {subject.memory[name]}" if name in subject.memory else ""
        parts.append(f"{name} {array.dtype.name}{list(case.to_memory(name, array).shape)}{order}")
    return ", ".join(parts)
