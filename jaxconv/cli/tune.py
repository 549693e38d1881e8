"""Checks and times the Hopper kernels' candidate configs on your GPU, and records them.

Calls with implementation=None then use the kernel wherever it passed and beat "xla". Records are
saved as they are made, and a second run continues from them. With no GPU, --compile_only prints
each candidate's registers, spills and modelled cost.
"""

import argparse
import os
import pathlib
import sys

from jaxconv.check.errors import InputError, located
from jaxconv.cli import parser as flags
from jaxconv.spec.target import Target
from jaxconv.store import WriteError
from jaxconv.sweep import config
from jaxconv.sweep.tune import attempt, candidates, schedule, table
from jaxconv.sweep.worker import Worker

_FOR_RUNNING = ("out", "budget", "rounds", "torch_python", "interpret")
_DEFAULT_BUDGET = 300


def add_arguments(parser: flags.Parser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="as for `sweep`")
    parser.add_argument("--out", metavar="FILE", help="append here, and not where calls look")
    for name, default, text in (
        ("--budget", None, f"seconds after which nothing starts (default: {_DEFAULT_BUDGET})"),
        ("--timeout", 120, "seconds for one candidate (default: %(default)s)"),
        ("--candidates", 6, "most configs for one case (default: %(default)s)"),
    ):
        parser.add_argument(
            name, type=flags.positive_integer, default=default, metavar="N", help=text
        )
    flags.add_timing_flags(parser)
    parser.add_switch("--compile_only", "--compile-only", help="compile for an H100; run nothing")
    parser.add_switch("--interpret", help="rehearse on a CPU; no call uses the records")


def run(options: argparse.Namespace) -> int:
    unused = [flag for flag in _FOR_RUNNING if getattr(options, flag) is not None]
    if options.compile_only and unused:
        raise InputError(f"--{unused[0]} is for running, which --compile_only does not; drop one.")
    # This process needs no device, and the child shares its own with PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    problems, worker = schedule.by_importance(config.load(options.config)), Worker()
    try:
        return (_compile if options.compile_only else _tune)(problems, options, worker)
    finally:
        worker.stop()


def _compile(problems: schedule.Weighted, options: argparse.Namespace, worker: Worker) -> int:
    from jaxconv.testing import hopper  # Importing Pallas is slow.

    if hopper.toolkit() is None:
        raise InputError("--compile_only needs NVIDIA's compiler; install jaxconv's test extra.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Or NVIDIA's plugin would look for a GPU.
    failures = 0
    print("Costs are from a model, not a measurement.")
    for problem, _ in problems:
        print(problem.name)
        for candidate in candidates.of(problem, Target("cuda"), options.candidates):
            try:
                assembly = worker.call(attempt.assemble, candidate, timeout=options.timeout)
                print(f"  {table.compiled(candidate, *assembly)}", flush=True)
            except Exception as error:
                print(f"  {candidate.label}: ERROR {type(error).__name__}: {error}", flush=True)
                failures += 1
    return 1 if failures or not problems else 0


def _tune(problems: schedule.Weighted, options: argparse.Namespace, worker: Worker) -> int:
    rounds, python = options.rounds or flags.DEFAULT_ROUNDS, flags.torch_python(options)
    settings = attempt.Settings(rounds, python, interprets=bool(options.interpret))
    try:
        with flags.starting_torch(settings):
            here = worker.call(attempt.find_target, settings)
    except ValueError as error:
        raise InputError(
            f"`tune` needs a Hopper GPU, and JAX's device is {error}; pass --compile_only."
        ) from None
    device, budget = str(here.device_kind), options.budget or _DEFAULT_BUDGET
    path = pathlib.Path(options.out) if options.out else schedule.default_path(device)
    queue = schedule.within_budget(problems, here, budget, options.candidates)
    with located(f"{path} cannot be used"):
        store = schedule.open_store(path)
    print(f"Tuning on {device}, into {path}", file=sys.stderr)
    try:
        results = schedule.run(queue, device, store, worker, settings, options.timeout)
    except WriteError as error:
        raise InputError(f"{error}; make room, and run it again to go on.") from None
    print(table.render(results, device))
    return 0 if {record.status for _, record in results} == {"pass"} else 1
