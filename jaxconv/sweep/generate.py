"""Writes a problem's inputs, exact output and error bound to a folder, for any test to load."""

import json
import pathlib

import numpy as np

from jaxconv.check import containers
from jaxconv.check.expectation import Progress
from jaxconv.check.judge import Judge
from jaxconv.check.problems import Problem
from jaxconv.sweep import config

PROBLEM_FILE = "problem.toml"
FORMAT, FORMAT_VERSION = "jaxconv-arrays", 1
SUFFIXES = {"raw": "bin", "npy": "npy", "safetensors": "safetensors"}
WORKING_BYTES = 64  # For each element, in the oracle's float64 temporaries.


def write(folder: pathlib.Path, problem: Problem, file_format: str, progress: Progress) -> None:
    """Writes the arrays for the problem's first pattern, its config and a manifest."""
    problem = problem.with_arrays(problem.make_arrays(problem.patterns[0]))
    judge = Judge(problem, np.arange(problem.rows.count), progress)
    unrounded = judge.bound()
    bound: np.ndarray = unrounded.astype(np.float64 if problem.needs_x64 else np.float32)
    bound = np.where(bound < unrounded, np.nextafter(bound, np.inf), bound)
    outputs = {
        name: problem.rows.assemble(rows).reshape(problem.output_type().shape)
        for name, rows in (("expected", judge.exact_result()), ("bound", bound))
    }
    folder.mkdir(parents=True, exist_ok=True)
    entries = {}
    for name, array in (problem.arrays | outputs).items():
        role, path = "y" if name in outputs else name, folder / f"{name}.{SUFFIXES[file_format]}"
        containers.write(path, array := problem.to_memory(role, array))
        entries[name] = {
            "file": path.name,
            "dtype": array.dtype.name,
            "shape": array.shape,
            "order": problem.orders.get(role),
        }
    (folder / PROBLEM_FILE).write_text(config.as_toml(problem.as_case()), "utf-8")
    keys = config.stated_keys(problem.as_case())
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, "problem": keys, "arrays": entries}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")
