"""Searches for a shape on which your kernel fails, and shrinks it.

  jaxconv search kernels.py:conv [PROBLEM]
  jaxconv search --program './my_kernel {}' [PROBLEM]

A function is called as in a sweep. A program gets a folder from `jaxconv generate` in place of {},
and writes y there. To skip a shape, raise NotImplementedError, or exit with status 77.

PROBLEM gives the kind of problem, its rank and its types. The flags of `jaxconv generate` fix keys:
  --dtype float16 --layout channels_first --kernel 3 --bias true
Every other size, stride, dilation, padding and number of groups is varied.

The exit status is 0 if all passed, 1 if one failed, and 2 if nothing could be checked.
"""

import argparse
import collections
import itertools
import json
import shlex
import sys

from jaxconv.check import user_function
from jaxconv.check.errors import InputError, located
from jaxconv.check.problems import Keywords
from jaxconv.cli import problem_flags
from jaxconv.cli.parser import Parser, positive_integer
from jaxconv.spec import checks
from jaxconv.sweep import generate
from jaxconv.sweep.search import shapes, shrinking
from jaxconv.sweep.search.kernels import Failure, Function, Kernel, Program, Unsupported
from jaxconv.sweep.search.space import DEFAULT_RANK, OPTIONS, Shape, Space

_SECONDS = 30


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument

    def add_count(name: str, help: str, default: int | None = None, metavar: str = "N") -> None:
        help += f" (default: {default})" if default else ""
        add(name, type=positive_integer, default=default, metavar=metavar, help=help)

    add("function", nargs="?", metavar="FUNCTION", help="module:function, or file.py:function")
    add("--program", metavar="COMMAND", help="run this on each shape's folder, which is {}")
    add("--format", choices=generate.SUFFIXES, help="of a program's arrays (default: raw)")
    problem_flags.add_pattern(parser)
    add_count("--rank", f"how many spatial axes (default: PROBLEM's, or {DEFAULT_RANK})")
    add_count("--trials", "how many shapes to try", 300)
    add_count("--products", "the most multiplications in one shape", 2**20)
    add_count("--timeout", f"for each shape (default: {_SECONDS})", metavar="SECONDS")
    add("--seed", type=int, metavar="N", help="of the shapes and the data (default: 0)")
    problem_flags.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    if options.program is not None and options.problem is None:
        if user_function.is_named(options.function) and " " not in options.function:
            raise InputError(f"{options.function!r} and --program are two kernels; pass one.")
        options.function, options.problem = None, options.function
    kernel = _kernel(options)
    with located("--seed"):
        seed = checks.integer("seed", options.seed or 0, least=0)
    try:
        space = Space(
            problem_flags.one_case(options.problem, options.case),
            problem_flags.given_keys(options) | {"seed": seed},
            rank=options.rank,
            not_taken=kernel.not_taken(OPTIONS.values()),
            pattern=options.pattern,
            most_products=options.products,
        )
        return _search(options, space, kernel, seed)
    finally:
        kernel.stop()


def _kernel(options: argparse.Namespace) -> Kernel:
    name, timeout = options.function, options.timeout or _SECONDS
    if options.program is not None:
        if name is not None:
            raise InputError(f"{name!r} and --program are two kernels; pass one.")
        return Program(options.program, options.format or "raw", timeout)
    if not user_function.is_named(name):
        what = "there is no kernel" if name is None else f"{name!r} does not name a function"
        raise InputError(
            f"{what}; pass one as in kernels.py:conv, or --program='./my_kernel {{}}'."
        )
    if options.format:
        raise InputError(f"--format={options.format} is for a --program's files; leave it out.")
    return Function(name, timeout)


def _search(options: argparse.Namespace, space: Space, kernel: Kernel, seed: int) -> int:
    passed, unsupported = 0, collections.Counter[str]()
    for trial, shape in enumerate(itertools.islice(shapes.draw(space, seed), options.trials), 1):
        if trial == 1:
            axes = f" with --rank={space.rank}" if "size" in space.kind.config_keys() else ""
            varied = ", ".join(space.keys(shape)) if space.variables else "nothing"
            print(f"Checking {space.kind.NOUN}{axes}, and varying {varied}.", flush=True)
        _show_progress(f"Trial {trial} of {options.trials}")
        result = kernel.run(space.problem(shape))
        _show_progress("")
        if isinstance(result, Failure):
            print(f"Trial {trial} failed: {_as_flags(space.keys(shape))}".rstrip(": "), flush=True)
            _shrink_and_report(options, space, kernel, shape, result)
            return 1
        if isinstance(result, Unsupported):
            unsupported[result.reason] += 1
        else:
            passed += 1
    reason = unsupported.most_common(1)[0][0] if unsupported else None
    if not passed:
        raise InputError(
            f"nothing ran, as the kernel supports none of {unsupported.total()} shapes ({reason}); "
            "fix the keys that it needs with flags, as in --stride 1."
        )
    print(f"PASS: {passed} ran, and {unsupported.total()} were unsupported.")
    if reason:
        print(f"The most common reason: {reason}")
    return 0


def _shrink_and_report(
    options: argparse.Namespace, space: Space, kernel: Kernel, shape: Shape, failure: Failure
) -> None:
    found, notes = [(shape, failure)], []
    try:
        for step in shrinking.shrink(space, kernel, shape, failure):
            found.append(step)
            _show_progress(f"Shrinking, step {len(found) - 1}; Ctrl-C keeps the smallest so far")
        kernel.stop()  # The printed command will start afresh too.
        if space.variables and not isinstance(kernel.run(space.problem(found[-1][0])), Failure):
            notes.append(
                "Note: it did not fail again in a new process. Look for a race, uninitialised "
                "memory, or state left by an earlier call."
            )
    except KeyboardInterrupt:
        notes.append("Note: shrinking was interrupted, so a smaller shape may fail too.")
    _show_progress("")
    shape, failure = found[-1]
    if space.variables:
        print(f"Smallest failing shape: {_as_flags(space.keys(shape))}")
    print(failure.report)
    # A few elements are too little evidence for the judge to name a cause.
    if not failure.cause and (explained := [each for each in found if each[1].cause]):
        larger, its_failure = explained[-1]
        print(f"A larger shape shows why: {_as_flags(space.keys(larger))}\n{its_failure.cause}")
    print(*notes, f"To reproduce it:\n  {_command(options, space.keys(shape))}", sep="\n")


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _command(options: argparse.Namespace, keys: Keywords) -> str:
    """Returns the search in which every key is fixed, so that it has just one shape."""
    words = [each for each in (options.function, options.problem) if each is not None]
    own = ("program", "format", "case", "pattern", "timeout", "seed")
    given = {name: value for name in own if (value := getattr(options, name)) is not None}
    flags = _as_flags(given | problem_flags.given_keys(options) | keys)
    return f"jaxconv search {shlex.join(words)}".rstrip() + f" {flags}"


def _as_flags(keys: Keywords) -> str:
    """Returns keys as shell-quoted flags. JSON with = in place of : is TOML."""

    def text(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", "="))

    return " ".join(f"--{key}={shlex.quote(text(value))}" for key, value in keys.items())
