"""Checks each case of a config against the oracle, and can time it.

CONFIG is a TOML file, or the name of a bundled config; `jaxconv configs` lists those. It may also
be a quoted MIOpenDriver command or benchdnn descriptor, or a file of those, or a MIOpen or
ONEDNN_VERBOSE log.
"""

import argparse
import dataclasses
import pathlib
import sys

from jaxconv.check import plots
from jaxconv.check.errors import InputError, located
from jaxconv.check.problems import Problem
from jaxconv.cli import parser as flags
from jaxconv.store import Store, WriteError
from jaxconv.sweep import config, digests, results, runner, table
from jaxconv.sweep.results import Record
from jaxconv.sweep.schedule import USER_FUNCTION_SECONDS, Sweep
from jaxconv.sweep.worker import Worker


def add_arguments(parser: flags.Parser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG")
    add("--out", metavar="FILE", help="save each result here as it ends, as JSON Lines")
    parser.add_switch("--resume", help="skip the cases that --out already has")
    add("--implementations", metavar="A,B", help="run these instead; your own is module:function")
    add("--defaults", action="append", metavar="LINE", help="TOML for the config's [defaults]")
    parser.add_switch("--skip_unsupported", help="go on past imported problems that cannot run")
    limit = f"for each implementation (default: {USER_FUNCTION_SECONDS} for your own, else none)"
    add("--timeout", type=flags.positive_integer, metavar="SECONDS", help=limit)
    add("--digests", metavar="FILE", help="require the digests in this file")
    add("--write_digests", metavar="FILE", help="write the results' digests here")
    parser.add_switch("--benchmark", help="also time each case, beside lax and PyTorch")
    flags.add_timing_flags(parser)
    add("--plot", metavar="FILE", help="draw the benchmark's ratios in this image file")


def run(options: argparse.Namespace) -> int:
    problems, timing = _problems(options), _timing(options)
    stored = digests.read(options.digests, problems) if options.digests else None
    written = options.write_digests and digests.new_file("--write_digests", options.write_digests)
    store, worker = _store(options), Worker()
    try:
        with flags.starting_torch(timing):
            environment = worker.call(runner.environment, timing)
        sweep = Sweep(worker, environment, timing, options.timeout, store, stored)
        sweep.run(problems, needs_digests=bool(stored or written))
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Add --resume to continue." if store else "") from None
    except WriteError as error:
        print(f"\n{table.render(sweep.records)}")
        raise InputError(
            f"{error}, so the sweep stopped. The results so far are above; make room, and add "
            "--resume to continue."
        ) from None
    finally:
        worker.stop()
    print(table.render(records := sweep.records))
    passed = {record["status"] for record in records} - {"unsupported"} == {"pass"}
    if passed and stored and (unchecked := digests.never_produced(stored, records)):
        passed = _fail(
            f"the sweep never produced {len(unchecked)} of the stored digests, such as that of "
            f"{unchecked[0]}; run an implementation and checks that do, or write the file again."
        )
    if written:
        if why_not := digests.why_not_shared(records) if passed else "the sweep did not pass":
            passed = _fail(f"no digests were written, because {why_not}.")
        else:
            digests.write(written, {r["name"]: r["digests"] for r in records if r["digests"]})
    if options.plot:
        _plot(records, pathlib.Path(options.plot))
    return 0 if passed else 1


def _fail(message: str) -> bool:
    print(f"jaxconv: {message}", file=sys.stderr)
    return False


def _problems(options: argparse.Namespace) -> list[Problem]:
    def report(feature: str) -> None:
        print(f"Not supported, so not run: {feature}")

    on_unsupported = report if options.skip_unsupported else None
    problems = config.load(options.config, on_unsupported, options.defaults or ())
    if options.implementations is None:
        return problems
    names = [name.strip(' "') for name in options.implementations.split(",")]
    with located("--implementations"):
        return [dataclasses.replace(problem, implementations=names) for problem in problems]


def _timing(options: argparse.Namespace) -> runner.Timing | None:
    if not options.benchmark:
        for flag in ("rounds", "torch_python", "plot"):
            if getattr(options, flag) is not None:
                raise InputError(f"--{flag} is for timing; add --benchmark.")
        return None
    if options.plot:
        with located(f"--plot={options.plot}"):
            plots.check(pathlib.Path(options.plot))
    return runner.Timing(options.rounds or flags.DEFAULT_ROUNDS, flags.torch_python(options))


def _store(options: argparse.Namespace) -> Store[Record] | None:
    if not options.out:
        if options.resume:
            raise InputError("--resume needs --out FILE, the results to continue.")
        return None
    with located(f"--out={options.out} cannot be used"):
        store = Store(pathlib.Path(options.out), results.FORMAT)
        if not (store.is_empty or options.resume):
            raise ValueError("it has content; pass --resume to continue it, or name another file.")
        if store.faults:
            raise ValueError(
                f"{store.faults[0]}; remove that line, so that its case runs again, or name "
                "another file."
            )
        store.open()
    return store


def _plot(records: list[Record], path: pathlib.Path) -> None:
    if ratios := table.speedups(records):
        with located(f"--plot={path}"):
            plots.draw_ratios(ratios, path)
    else:
        print("jaxconv: nothing was timed beside a peer, so there is no plot.", file=sys.stderr)
