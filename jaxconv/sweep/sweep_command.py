"""`jaxconv sweep` and `jaxconv digests`."""

import dataclasses
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

from jaxconv.sweep import config, digests, results, runner, table, timing_flags, user_function
from jaxconv.sweep.case import Case
from jaxconv.sweep.config import ConfigError
from jaxconv.sweep.worker import Worker, WorkerDied
from jaxconv.verify import plots


def define_flags(values: flags.FlagValues) -> None:
    here: Any = {"flag_values": values}
    flags.DEFINE_string("out", None, "Write a JSON Lines record here as each case ends.", **here)
    flags.DEFINE_bool("resume", False, "Skip the cases that --out already has.", **here)
    flags.DEFINE_bool("benchmark", False, "Also time each case, beside lax and PyTorch.", **here)
    timing_flags.define(values)
    flags.DEFINE_string("digests", None, "Require the digests in this file.", **here)
    flags.DEFINE_string("write_digests", None, "Write the outputs' digests here.", **here)
    flags.DEFINE_list(
        "implementations", None, "Run these instead. Your own is module:function.", **here
    )
    flags.DEFINE_multi_string("defaults", [], "A line of TOML for the config's [defaults].", **here)
    flags.DEFINE_bool("skip_unsupported", False, "Go on past such imported problems.", **here)
    flags.DEFINE_string("plot", None, "Draw --benchmark's ratios in this image file.", **here)


def _cases(name: str, options: flags.FlagValues) -> list[Case]:
    def tell(feature: str) -> None:
        print(f"Not supported, so not run: {feature}")

    cases = config.load(name, tell if options.skip_unsupported else None, options.defaults)
    if options.implementations is None:
        return cases
    with config.located("--implementations"):
        return [
            dataclasses.replace(case, implementations=options.implementations) for case in cases
        ]


def _settings(options: flags.FlagValues) -> runner.Settings:
    if not options.benchmark:
        for flag in ("rounds", "torch_python", "plot"):
            if options[flag].present:
                raise ConfigError(f"--{flag} is for timing; add --benchmark.")
        return runner.Settings()
    if options.plot:
        with config.located(f"--plot={options.plot}"):
            plots.check(pathlib.Path(options.plot))
    return runner.Settings(options.rounds, timing_flags.torch_python(options))


def write_oracle_digests(name: str, options: flags.FlagValues) -> int:
    cases = config.load(name)
    if unused := [flag for flag in options if options[flag].present and flag != "out"]:
        raise ConfigError(f"--{unused[0]} is for `sweep`; `digests` takes only --out.")
    if not options.out:
        raise ConfigError("`digests` needs --out FILE, the file to write.")
    path = digests.new_file("--out", options.out)
    for case in cases:
        if not case.spec().is_bitwise:
            raise ConfigError(
                f"case {case.name!r} has no bits that every backend shares; give it "
                "numerics.accumulate = 'exact' or 'sequential', and no norm, silu or gelu."
            )
    digests.write(path, {case.name: runner.oracle_digests(case) for case in cases})
    return 0


def run(name: str, options: flags.FlagValues) -> int:
    cases = _cases(name, options)
    if options.resume and not options.out:
        raise ConfigError("--resume needs --out FILE, the results to continue.")
    settings = _settings(options)
    stored = digests.read(options.digests, cases) if options.digests else None
    written = options.write_digests and digests.new_file("--write_digests", options.write_digests)
    file = (
        results.ResultsFile(pathlib.Path(options.out), resume=options.resume)
        if options.out
        else None
    )
    worker = Worker()
    try:
        records = list(_records(cases, settings, worker, file, stored, bool(stored or written)))
    finally:
        worker.stop()
    print(table.render(records))
    if options.plot and (ratios := table.speedups(records)):
        with config.located(f"--plot={options.plot}"):
            plots.draw_ratios(ratios, pathlib.Path(options.plot))
    elif options.plot:
        print("jaxconv: nothing was timed beside a peer, so there is no plot.", file=sys.stderr)
    statuses = {record["status"] for record in records}
    passed = statuses - {"unsupported"} == {"pass"}
    if written:
        why_not = digests.why_not_shared(records) if passed else "the sweep did not pass"
        if why_not:
            print(f"jaxconv: no digests were written, because {why_not}.", file=sys.stderr)
            return 1
        digests.write(
            written, {each["name"]: each["digests"] for each in records if each["digests"]}
        )
    return 0 if passed else 1


def _records(
    cases: list[Case],
    settings: runner.Settings,
    worker: Worker,
    file: results.ResultsFile | None,
    stored: digests.Table | None,
    needs_digests: bool,
) -> Iterator[results.Record]:
    try:
        environment = worker.call(runner.environment, settings)
    except OSError as error:
        raise timing_flags.torch_failed(settings.torch_python, error) from None
    named = {name for case in cases for name in case.implementations}
    for name in sorted(filter(user_function.is_named, named)):
        try:
            worker.call(user_function.check_loads, name)
        except (ValueError, WorkerDied) as error:
            raise ConfigError(f"implementations: {error}") from None
    done = results.reusable(
        file.earlier if file else [], environment, bool(settings.rounds), needs_digests
    )
    print(f"Running on {environment['device']['kind']}", file=sys.stderr)
    for number, case in enumerate(cases, start=1):
        print(f"[{number}/{len(cases)}] {case.name}: ", end="", file=sys.stderr, flush=True)
        records = {name: done.get((case.digest(), name), {}) for name in case.implementations}
        if stored:  # What these digests would fail is run again, so that the failure is recorded.
            records = {
                name: {}
                if digests.mismatch(record.get("digests", {}), stored[case.name])
                else record
                for name, record in records.items()
            }
        pending = [name for name, record in records.items() if not record]
        for name, outcome in _outcomes(case, pending, settings, worker).items():
            if (
                stored
                and outcome.status == "pass"
                and (why := digests.mismatch(outcome.digests, stored[case.name]))
            ):
                outcome.status, outcome.message = "fail", why
            records[name] = results.record(case, name, outcome, environment)
            if file:
                file.append(records[name])
        summary = ", ".join(f"{name} {table.status(record)}" for name, record in records.items())
        print(summary if pending else f"{summary} (resumed)", file=sys.stderr, flush=True)
        yield from records.values()


def _outcomes(
    case: Case, implementations: list[str], settings: runner.Settings, worker: Worker
) -> dict[str, results.Outcome]:
    if not implementations:
        return {}
    try:
        outcomes = worker.call(runner.run_case, case, implementations, settings)
    except WorkerDied as error:
        if len(implementations) == 1:
            return {implementations[0]: results.Outcome("error", str(error))}
        # One at a time, to find which of them it was.
        return {name: _outcomes(case, [name], settings, worker)[name] for name in implementations}
    if any(outcome.status == "error" for outcome in outcomes.values()):
        worker.stop()  # A GPU fault spoils every later call in its process.
    return outcomes
