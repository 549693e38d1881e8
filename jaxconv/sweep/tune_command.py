"""Checks and times the Hopper kernels' candidate configs, and records them.

  jaxconv tune CONFIG [--budget SECONDS] [--out FILE]
  jaxconv tune CONFIG --compile_only

Calls with implementation=None then use the kernel wherever it passed and beat "xla". Records are
saved as they are made, and a second run continues from them. With no GPU, --compile_only prints
each candidate's registers, spills and modelled cost.
The exit status is 0 if every candidate that was tried passed, 1 if one did not or there were none,
and 2 if the config or the command line is wrong, or there is no Hopper GPU.
"""

import math
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
from absl import flags

from jaxconv.dispatch import records
from jaxconv.dispatch.records import Record
from jaxconv.spec.target import Target
from jaxconv.sweep import candidates, config, timing_flags, tune_table, tuner
from jaxconv.sweep.candidates import Candidate
from jaxconv.sweep.config import ConfigError
from jaxconv.sweep.tune_file import RecordFile
from jaxconv.sweep.worker import Worker, WorkerDied, WorkerHung

_FOR_TIMING = ("out", "budget", "rounds", "torch_python", "interpret")


def define_flags(values: flags.FlagValues) -> None:
    here: Any = {"flag_values": values}
    flags.DEFINE_string("out", None, "Append here, and not in the folder that calls read.", **here)
    flags.DEFINE_integer("budget", 300, "Start nothing after these seconds.", lower_bound=1, **here)
    flags.DEFINE_integer("timeout", 120, "Seconds for one candidate.", lower_bound=1, **here)
    flags.DEFINE_integer("candidates", 6, "Most configs for one case.", lower_bound=1, **here)
    timing_flags.define(values)
    flags.DEFINE_bool("compile_only", False, "Compile for an H100, and run nothing.", **here)
    flags.DEFINE_alias("compile-only", "compile_only", **here)
    flags.DEFINE_bool("interpret", False, "Rehearse on a CPU. No call uses the records.", **here)


def _by_importance(name: str) -> list[tuple[Any, float]]:
    """The cases that can be tuned, each with its weight in the budget."""
    cases = []
    for case in config.load(name):
        if reason := candidates.why_not_tuned(case):
            print(f"Not tuned: {case.name}: {reason}", file=sys.stderr)
        else:
            cases.append(case)
    has_shares = any(case.flop_share for case in cases)
    weights = [math.sqrt((case.flop_share or 1) if has_shares else case.flops) for case in cases]
    return sorted(zip(cases, weights, strict=True), key=lambda pair: -pair[1])


def run(name: str, options: flags.FlagValues) -> int:
    if options.compile_only and (unused := [f for f in _FOR_TIMING if options[f].present]):
        raise ConfigError(f"--{unused[0]} is for running, which --compile_only does not; drop one.")
    # This process needs no device, and the child shares its own with PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cases, worker = _by_importance(name), Worker()
    try:
        return (_compile if options.compile_only else _tune)(cases, options, worker)
    finally:
        worker.stop()


def _compile(cases: list[tuple[Any, float]], options: flags.FlagValues, worker: Worker) -> int:
    from jaxconv.testing import hopper  # Importing Pallas is slow.

    if hopper.toolkit() is None:
        raise ConfigError("--compile_only needs NVIDIA's compiler; install jaxconv's test extra.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Or NVIDIA's plugin would look for a GPU.
    failures = 0
    print("Costs are from a model, not a measurement.")
    for case, _ in cases:
        print(case.name)
        for candidate in candidates.of(case, Target("cuda"), options.candidates):
            try:
                assembly = worker.call(tuner.assemble, candidate, timeout=options.timeout)
                print(f"  {tune_table.compiled(candidate, *assembly)}", flush=True)
            except Exception as error:
                print(f"  {candidate.label}: ERROR {type(error).__name__}: {error}", flush=True)
                failures += 1
    return int(failures > 0 or not cases)


def _attempt(candidate: Candidate, settings: Any, timeout: int, worker: Worker) -> dict[str, Any]:
    try:
        fields = worker.call(tuner.attempt, candidate, settings, timeout=timeout)
    except WorkerDied as error:
        return {
            "status": "timeout" if isinstance(error, WorkerHung) else "error",
            "message": str(error),
        }
    if fields["status"] == "error":
        worker.stop()  # A GPU fault spoils every later call in its process.
    return fields


def _within_budget(
    cases: list[tuple[Any, float]], here: Target, options: flags.FlagValues
) -> Iterator[Candidate]:
    """Every case's defaults, while time lasts. Other configs come out of the case's own share."""
    end = time.monotonic() + options.budget
    for index, (case, weight) in enumerate(cases):
        now, share = time.monotonic(), weight / sum(each for _, each in cases[index:])
        if now >= end:
            print(f"Out of time, with {len(cases) - index} cases left; run it again to go on.")
            return
        for rank, candidate in enumerate(candidates.of(case, here, options.candidates)):
            is_default = rank == 0 or candidate.backward
            if time.monotonic() < (end if is_default else now + share * (end - now)):
                yield candidate


def _tune(cases: list[tuple[Any, float]], options: flags.FlagValues, worker: Worker) -> int:
    python = timing_flags.torch_python(options)
    settings = tuner.Settings(options.rounds, python, interprets=options.interpret)
    try:
        here = worker.call(tuner.find_target, settings)
    except ValueError as error:
        raise ConfigError(
            f"`tune` needs a Hopper GPU, and JAX's device is {error}; pass --compile_only."
        ) from None
    except OSError as error:
        raise timing_flags.torch_failed(python, error) from None
    device = str(here.device_kind)
    file, results = RecordFile(options.out, device), []
    print(f"Tuning on {device}, into {file.path}", file=sys.stderr)
    for candidate in _within_budget(cases, here, options):
        print(f"{candidate.case.name}, {candidate.label}: ", end="", file=sys.stderr, flush=True)
        record = file.latest.get((candidate.problem, candidate.config))
        if record is None:
            record = Record(
                device,
                jax.__version__,
                records.KERNEL_VERSION,
                candidate.case.name,
                candidate.problem,
                candidate.config,
                **_attempt(candidate, settings, options.timeout, worker),
            )
            file.append(record)
        print(tune_table.outcome(record), file=sys.stderr, flush=True)
        results.append((candidate, record))
    print(tune_table.render(results, device))
    return int({record.status for _, record in results} != {"pass"})
