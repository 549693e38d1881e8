"""Checks convolutions and contractions against the oracle, and times them.

  jaxconv sweep CONFIG [--out FILE [--resume]] [--benchmark] [--digests FILE]
  jaxconv digests CONFIG --out FILE
  jaxconv configs

CONFIG is a TOML file, or the name of a bundled config; `jaxconv configs` lists those.
`digests` writes what the oracle makes of each case, for --digests to check any backend against.
The exit status is 0 if every case that ran passed, 1 if one did not or none ran, and 2 if the
config or the command line is wrong.
"""

import importlib.util
import io
import pathlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from jaxconv.sweep import config, digests, results, runner, table
from jaxconv.sweep.case import Case
from jaxconv.sweep.config import ConfigError
from jaxconv.sweep.worker import Worker, WorkerDied


def _define_flags() -> flags.FlagValues:
    """Not absl's global flags, which belong to whatever program imports this."""
    values = flags.FlagValues()
    here: Any = {"flag_values": values}
    flags.DEFINE_string("out", None, "Write a JSON Lines record here as each case ends.", **here)
    flags.DEFINE_bool("resume", False, "Skip the cases that --out already has.", **here)
    flags.DEFINE_bool("benchmark", False, "Also time each case, beside lax and PyTorch.", **here)
    flags.DEFINE_integer("rounds", 7, "Timed turns for each contender.", lower_bound=1, **here)
    flags.DEFINE_string(
        "torch_python", None, "A Python that has PyTorch. By default this one, if it does.", **here
    )
    flags.DEFINE_string("digests", None, "Require the digests in this file.", **here)
    flags.DEFINE_string("write_digests", None, "Write the outputs' digests here.", **here)
    flags.DEFINE_bool("help", False, "Show this.", short_name="h", **here)
    return values


def main(argv: Sequence[str]) -> int:
    options = _define_flags()
    try:
        match options(list(argv))[1:]:
            case _ if options.help:
                print(
                    f"{__doc__}\n{options.get_help(include_special_flags=False).split(':', 1)[1]}"
                )
                return 0
            case ["configs"]:
                for name, path in config.bundled().items():
                    print(f"{name:18}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}")
                return 0
            case ["sweep", name]:
                return _sweep(config.load(name), options)
            case ["digests", name]:
                return _write_oracle_digests(config.load(name), options)
            case words:
                raise ConfigError(
                    "expected `sweep CONFIG`, `digests CONFIG` or `configs`, not "
                    f"{' '.join(words)!r}; see --help."
                )
    except (ConfigError, flags.Error) as error:
        print(f"jaxconv: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " Add --resume to continue." if options.out else ""
        print(f"\njaxconv: interrupted.{hint}", file=sys.stderr)
        return 130


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A case's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv))


def _settings(options: flags.FlagValues) -> runner.Settings:
    if not options.benchmark:
        for flag in ("rounds", "torch_python"):
            if options[flag].present:
                raise ConfigError(f"--{flag} is for timing; add --benchmark.")
        return runner.Settings()
    python = options.torch_python or (sys.executable if importlib.util.find_spec("torch") else None)
    if python is None:
        print(
            "PyTorch is not installed here; --torch_python names a Python that has it.",
            file=sys.stderr,
        )
    return runner.Settings(options.rounds, python)


def _write_oracle_digests(cases: list[Case], options: flags.FlagValues) -> int:
    if unused := [flag for flag in options if options[flag].present and flag != "out"]:
        raise ConfigError(f"--{unused[0]} is for `sweep`; `digests` takes only --out.")
    if not options.out:
        raise ConfigError("`digests` needs --out FILE, the file to write.")
    path = digests.new_file("--out", options.out)
    for case in cases:
        if not runner.trial_of(case, "ones").is_portable:
            raise ConfigError(
                f"case {case.name!r} has no bits that every backend shares; give it "
                "numerics.accumulate = 'exact' or 'sequential', and no silu or gelu."
            )
    digests.write(path, {case.name: runner.oracle_digests(case) for case in cases})
    return 0


def _sweep(cases: list[Case], options: flags.FlagValues) -> int:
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
        raise ConfigError(
            f"--torch_python={settings.torch_python} cannot run PyTorch: {error}"
        ) from None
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
