"""An argparse parser that also takes absl's spellings, and the flags that commands share."""

import argparse
import contextlib
import importlib.util
import os
import pathlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxconv.check.errors import InputError, located
from jaxconv.importers import text_files
from jaxconv.spec import checks
from jaxconv.sweep.runner import Timing

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
DEFAULT_ROUNDS = 7


class Parser(argparse.ArgumentParser):
    """Raises `InputError` for a bad command line. `flags` holds each flag's action by name."""

    def __init__(self, **options: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        self.flags |= {name.lstrip("-"): action for name in names if name.startswith("-")}
        return action

    def add_switch(self, *names: str, help: str) -> None:
        self.add_argument(*names, action=argparse.BooleanOptionalAction, help=help)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`.")

    def split(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """Returns the flags as argparse spells them, and the other words.

        A flag may have one dash or two, and its value may start with a dash. A switch may also be
        `--noname` or `--name=false`. `--undefok=A,B` lets those flags be unknown.
        """
        flags, others, unknown, allowed = (list[str]() for _ in range(4))
        remaining = _with_flag_files(words)
        for word in remaining:
            name, equals, value = word.lstrip("-").partition("=")
            switch = self.flags.get(name.removeprefix("no").removeprefix("-"))
            if word == "--":
                others += remaining
            elif not (word.startswith("-") and name):
                others.append(word)
            elif name == "undefok":
                allowed += (value if equals else next(remaining, "")).replace(" ", "").split(",")
            elif (action := self.flags.get(name)) and action.nargs != 0:
                if not equals and (value := next(remaining, "--")) == "--":
                    self.error(f"--{name} needs a value")
                flags.append(f"--{name}={value}")
            elif action:
                if equals and value.lower() not in _BOOLEANS:
                    self.error(f"--{name}={value} is not true or false")
                flags += _switched(action, _BOOLEANS[value.lower()] if equals else True)
            elif switch and switch.nargs == 0 and not equals:
                flags += _switched(switch, False)
            else:
                unknown.append(name)
        for name in (
            n for n in unknown if n not in allowed and n.removeprefix("no") not in allowed
        ):
            nearest = checks.nearest(name, self.flags, cutoff=0)
            self.error(f"there is no flag --{name}, and the nearest is --{nearest}")
        return flags, others


def _switched(action: argparse.Action, on: bool) -> list[str]:
    if on:
        return [action.option_strings[0]]
    return [each for each in action.option_strings if each.startswith("--no-")][:1]


def _with_flag_files(words: Iterable[str], depth: int = 0) -> Iterator[str]:
    """Replaces `--flagfile FILE` by that file's lines, less blank ones and comments."""
    for word in (remaining := iter(words)):
        name, equals, path = word.partition("=")
        if name not in ("-flagfile", "--flagfile"):
            yield word
            continue
        path = os.path.expanduser(path if equals else next(remaining, ""))
        with located(f"--flagfile={path}"):
            if depth > 16:
                raise ValueError("it includes itself; remove that line.")
            lines = map(str.strip, text_files.read(pathlib.Path(path)).splitlines())
        kept = [line for line in lines if line and not line.startswith(("#", "//"))]
        yield from _with_flag_files(kept, depth + 1)


def positive_integer(text: str) -> int:
    try:
        if 0 < (value := int(text, 0 if text[:2] in ("0x", "0o") else 10)) < 2**63:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a positive integer")


def add_timing_flags(parser: Parser) -> None:
    parser.add_argument(
        "--rounds",
        type=positive_integer,
        metavar="N",
        help=f"timed turns for each contender (default: {DEFAULT_ROUNDS})",
    )
    parser.add_argument(
        "--torch_python", metavar="PATH", help="a Python that has PyTorch (default: this one)"
    )


def torch_python(options: argparse.Namespace) -> str | None:
    """Returns the Python in which to time PyTorch, or says that there is none."""
    python = options.torch_python or (sys.executable if importlib.util.find_spec("torch") else None)
    if python is None:
        print(
            "PyTorch is not installed here; --torch_python names a Python that has it.",
            file=sys.stderr,
        )
    return python


@contextlib.contextmanager
def starting_torch(timing: Timing | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if timing is None:
            raise
        raise InputError(
            f"--torch_python={timing.torch_python} cannot run PyTorch: {error}"
        ) from None


def progress_bar(parts: list[np.ndarray]) -> Iterable[np.ndarray]:
    """Shows a terminal how far the oracle has got."""
    if not sys.stderr.isatty():
        return parts
    import tqdm

    return tqdm.tqdm(parts, "Oracle", leave=False, delay=1, unit="part")
