"""Checks convolutions and contractions against an oracle, and times them.

The exit status is 0 if all that was checked is right, 1 if something is not or nothing ran, and 2
if the command could not do its work, as when a config, a flag or a file is wrong.
"""

import io
import sys
import traceback
from collections.abc import Sequence

from jaxconv.check.errors import InputError
from jaxconv.cli import configs, digests, generate, search, sweep, tune, verify
from jaxconv.cli.parser import Parser

COMMANDS = {
    "sweep": sweep,
    "verify": verify,
    "generate": generate,
    "search": search,
    "tune": tune,
    "digests": digests,
    "configs": configs,
}


def build_parsers() -> tuple[Parser, dict[str, Parser]]:
    """Returns the program's parser, and each command's."""
    program = Parser(prog="jaxconv", description=__doc__)
    commands = program.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = str(module.__doc__).splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    return program, commands.choices


def _run(words: Sequence[str]) -> int:
    program, parsers = build_parsers()
    # The flags of `sweep` may come before the command.
    flags, others = parsers.get(words[0] if words else "", parsers["sweep"]).split(words)
    try:
        options = program.parse_args([*others[:1], *flags, *(others[1:] and ["--", *others[1:]])])
    except SystemExit:  # It has printed the help.
        return 0
    return COMMANDS[options.command].run(options)


def main(argv: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    try:
        return _run(argv[1:])
    except (InputError, OSError) as error:
        is_split = any(word.endswith(("MIOpenDriver", "benchdnn")) for word in argv)
        message = f"{error} Put the whole problem in quotes." if is_split else str(error)
    except MemoryError as error:
        message = f"out of memory: {str(error) or 'use a smaller problem, or --samples.'}"
    except KeyboardInterrupt as error:
        print(f"\njaxconv: interrupted. {error}".rstrip(), file=sys.stderr)
        return 130
    except Exception:  # Python's own exit status, 1, would mean a mismatch.
        message = f"this is a bug in jaxconv:\n{traceback.format_exc()}"
    print(f"jaxconv: {message}", file=sys.stderr)
    return 2


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A case's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv))
