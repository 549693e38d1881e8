"""Writes a problem's inputs, exact output and error bound, for your own tests.

PROBLEM, and the flags that state or change it, are as for `jaxconv verify`. If it has several
cases or gradients, each gets a numbered folder. manifest.json describes the files.
"""

import argparse
import pathlib

from jaxconv.check import building
from jaxconv.check.data import EXACT_SUMS
from jaxconv.check.errors import located
from jaxconv.check.problems import Problem
from jaxconv.cli import problem_flags
from jaxconv.cli.parser import Parser, progress_bar
from jaxconv.sweep import generate


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--out", metavar="FOLDER", required=True, help="where to write; it must be new or empty")
    add("--format", choices=generate.SUFFIXES, default="raw", help="of the arrays (default: raw)")
    problem_flags.add_pattern(parser)
    problem_flags.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    bases: list[Problem | None] = [*problem_flags.chosen_cases(options.problem, options.case)]
    keys = problem_flags.given_keys(options)
    problems = []
    for base in bases or [None]:
        # The problem.toml of a folder with either default pattern gives that folder again.
        stated = next((p for p in ("normal", EXACT_SUMS) if base and base.patterns == (p,)), None)
        for gradient in building.passes_of(base, keys):
            problem = building.from_keys(base, keys | {"gradient": gradient})
            with located(f"--pattern={options.pattern}"):
                problems.append(problem.with_pattern(options.pattern or stated))
    for problem in problems:
        problem.require_memory(generate.WORKING_BYTES)
    with located(f"--out={options.out}"):
        if (root := pathlib.Path(options.out)).exists() and any(root.iterdir()):
            raise ValueError("it already has files; remove them, or name another folder.")
        for number, problem in enumerate(problems, start=1):
            folder = root / f"{number:0{len(str(len(problems)))}}" if problems[1:] else root
            generate.write(folder, problem, options.format, progress_bar)
            print(f"{folder}: {problem.name}", flush=True)
    return 0
