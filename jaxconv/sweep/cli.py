"""Checks convolutions and contractions against the oracle, and times them.

  jaxconv sweep CONFIG [--out FILE [--resume]] [--benchmark] [--digests FILE]
  jaxconv digests CONFIG --out FILE
  jaxconv configs
  jaxconv tune --help       Checks and times the Hopper kernels on your GPU.
  jaxconv verify --help     Checks your kernel's output, and says what went wrong.
  jaxconv generate --help   Writes inputs and expected outputs for your own tests.

CONFIG is a TOML file, or the name of a bundled config; `jaxconv configs` lists those. It may also
be a quoted MIOpenDriver command or benchdnn descriptor, or a file of those.
`digests` writes what the oracle makes of each case, for --digests to check any backend against.
The exit status is 0 if every case that ran passed, 1 if one did not or none ran, and 2 if the
config or the command line is wrong.
"""

import io
import sys
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from jaxconv.sweep import (
    config,
    generate_command,
    problem_flags,
    sweep_command,
    tune_command,
    verify_command,
)
from jaxconv.sweep.config import ConfigError

_ONE_PROBLEM = {"verify": verify_command, "generate": generate_command}


def main(argv: Sequence[str]) -> int:
    options = flags.FlagValues()  # Not absl's global flags, which belong to whoever imports this.
    flags.DEFINE_bool("help", False, "Show this.", short_name="h", flag_values=options)
    try:
        if argv[1:] and argv[1] in _ONE_PROBLEM:
            return _run_one_problem(_ONE_PROBLEM[argv[1]], argv[1:], options)
        if list(argv[1:2]) == ["tune"]:
            return _tune(argv[1:], options)
        return _run_config(argv, options)
    except (ConfigError, flags.Error) as error:
        is_split = any(word.endswith(("MIOpenDriver", "benchdnn")) for word in argv)
        print(f"jaxconv: {error}{is_split * ' Put the whole problem in quotes.'}", file=sys.stderr)
        return 2
    except MemoryError:
        print("jaxconv: out of memory; use a smaller problem, or --samples.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " Add --resume to continue." if "resume" in options and options.out else ""
        print(f"\njaxconv: interrupted.{hint}", file=sys.stderr)
        return 130


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A case's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv))


def _show_help(text: str | None, options: flags.FlagValues, hidden: Sequence[str] = ()) -> int:
    print(text)
    for name in (name for name in options if name not in (*hidden, "h", "help")):
        default = f" Default: {options[name].default}." * bool(options[name].default)
        print(f"  --{name:18}{options[name].help}{default}")
    return 0


def _run_config(argv: Sequence[str], options: flags.FlagValues) -> int:
    sweep_command.define_flags(options)
    match options(list(argv))[1:]:
        case _ if options.help:
            return _show_help(__doc__, options)
        case ["configs"]:
            for name, path in config.bundled().items():
                print(f"{name:18}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}")
            return 0
        case ["sweep", name]:
            return sweep_command.run(name, options)
        case ["digests", name]:
            return sweep_command.write_oracle_digests(name, options)
        case words:
            raise ConfigError(
                "expected `sweep CONFIG`, `tune CONFIG`, `verify`, `generate`, `digests CONFIG` or "
                "`configs`, not "
                f"{' '.join(words)!r}; see --help."
            )


def _tune(argv: Sequence[str], options: flags.FlagValues) -> int:
    tune_command.define_flags(options)
    words = options(list(argv))[1:]
    if options.help:
        return _show_help(tune_command.__doc__, options, ["compile-only"])
    if len(words) != 1:
        raise ConfigError(f"`tune` takes one CONFIG, not {words}; see `jaxconv tune --help`.")
    return tune_command.run(words[0], options)


def _run_one_problem(command: ModuleType, argv: Sequence[str], options: flags.FlagValues) -> int:
    command.define_flags(options)
    keys = problem_flags.define(options)
    words = options(list(argv))[1:]
    if options.help:
        return _show_help(command.__doc__, options, keys)
    if len(words) > 1:
        raise ConfigError(f"`{argv[0]}` takes one PROBLEM, not {words}; name files with flags.")
    if options.case and not words:
        raise ConfigError(f"--case={options.case} chooses from a PROBLEM; pass one.")
    return command.run(words[0] if words else None, options, problem_flags.given(options, keys))
