"""Writes a problem's inputs, its exact output and each element's error bound, for any test to load.

  jaxconv generate [PROBLEM] --out FOLDER [--format raw] [--pattern normal]

PROBLEM, and the flags that state or change it, are as for `jaxconv verify`. If it has several
cases, each gets a numbered folder. manifest.json describes the files.
"""

import dataclasses
import json
import math
import os
import pathlib
from typing import Any

import numpy as np
from absl import flags

from jaxconv.spec import formats
from jaxconv.sweep import config, problem_flags
from jaxconv.sweep.case import Case
from jaxconv.sweep.config import ConfigError, located
from jaxconv.testing import data
from jaxconv.verify import containers

PROBLEM_FILE = "problem.toml"
FORMAT, FORMAT_VERSION = "jaxconv-arrays", 1
_WORKING_BYTES = 64  # For each element, in the oracle's float64 temporaries.


def define_flags(values: flags.FlagValues) -> None:
    here: Any = {"flag_values": values}
    flags.DEFINE_string("out", None, "The folder to write, which must be new or empty.", **here)
    flags.DEFINE_enum("format", "raw", ["raw", "npy", "safetensors"], "Of the arrays.", **here)
    flags.DEFINE_enum("pattern", "normal", data.PATTERNS, "The inputs' values.", **here)


def run(problem: str | None, options: flags.FlagValues, fields: dict[str, Any]) -> int:
    if not options.out:
        raise ConfigError("`generate` needs --out FOLDER, the folder to write.")
    bases = problem_flags.chosen_cases(problem, options.case) if problem else [None]
    with located(f"--pattern={options.pattern}"):
        cases = [problem_flags.build(base, fields) for base in bases]
        cases = [dataclasses.replace(case, patterns=[options.pattern]) for case in cases]
    for case in cases:
        _check_memory(case)
    root = pathlib.Path(options.out)
    with located(f"--out={root}"):
        if root.exists() and any(root.iterdir()):
            raise ValueError("it already has files; remove them, or name another folder.")
        for number, case in enumerate(cases, start=1):
            folder = root / f"{number:0{len(str(len(cases)))}}" if cases[1:] else root
            _write(folder, case, _arrays(case), options.format)
            print(f"{folder}: {case.name}", flush=True)
    return 0


def _check_memory(case: Case) -> None:
    elements = sum(math.prod(each.shape) for each in (*case.shapes().values(), case.output_type()))
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if elements * _WORKING_BYTES > memory:
            raise ConfigError(
                f"{case.name!r} has {elements:,} elements, too many for {memory / 2**30:.0f} GiB "
                "of memory; pass a smaller --batch or --size."
            )


def _arrays(case: Case) -> dict[str, np.ndarray]:
    """Each in its order in memory."""
    inputs, y = case.make_arrays(case.patterns[0]), case.output_type()
    subject = case.subject(inputs, np.empty(y.shape, y.dtype))
    picks, expected = np.arange(subject.rows), subject.output
    bound = np.empty(y.shape, np.float64 if case.needs_x64 else np.float32)
    exact_bound = subject.bound(picks)
    stored = exact_bound.astype(bound.dtype)
    for whole, rows in (
        (expected, subject.expected(picks)),
        (bound, np.where(stored < exact_bound, np.nextafter(stored, np.inf), stored)),
    ):
        np.atleast_1d(whole)[subject.indices(picks)] = rows
    arrays = {name: case.to_memory(name, array) for name, array in inputs.items()}
    return arrays | {"expected": case.to_memory("y", expected), "bound": case.to_memory("y", bound)}


def _write(folder: pathlib.Path, case: Case, arrays: dict[str, np.ndarray], kind: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    entries = {}
    for name, array in arrays.items():
        path = folder / f"{name}.{'bin' if kind == 'raw' else kind}"
        if kind == "raw":
            path.write_bytes(array.tobytes())
        elif kind == "npy":  # It has no names for these types, so it gets their bits.
            is_unnamed = array.dtype.name in ("bfloat16", *formats.FP8_DTYPES)
            np.save(
                path, np.array(array.view(f"u{array.itemsize}") if is_unnamed else array, order="C")
            )
        else:
            containers.write_safetensors(path, name, array)
        order = case.orders.get("y" if name in ("expected", "bound") else name)
        entries[name] = {
            "file": path.name,
            "dtype": array.dtype.name,
            "shape": array.shape,
            "order": order,
        }
    fields = {key: value for key, value in case.definition().items() if value is not None}
    lines = [f"{key} = {_toml(value)}" for key, value in fields.items()]
    heading = next(name for name, each in config.KINDS.items() if isinstance(case, each))
    text = "\n".join([f"version = {config.FORMAT_VERSION}", "", f"[[{heading}]]", *lines, ""])
    (folder / PROBLEM_FILE).write_text(text, "utf-8")
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, "problem": fields, "arrays": entries}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")


def _toml(value: Any) -> str:
    """JSON is TOML, but for its tables."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
