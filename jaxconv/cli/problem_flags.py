"""The arguments with which `verify` and `generate` state a problem: the keys of a config."""

import argparse
import contextlib
import dataclasses
import tomllib
from collections.abc import Callable

from jaxconv.check import data
from jaxconv.check.errors import InputError
from jaxconv.check.problems import KINDS, OPS, Keywords, Problem
from jaxconv.cli.parser import Parser
from jaxconv.spec import checks
from jaxconv.spec.numerics import Numerics
from jaxconv.sweep import config

_NO_FLAG = (
    *("name", "implementations", "patterns", "checks", "flop_share", "samples", "interpret"),
    *("packed", "workspace_limit", "chunks", "gradients", "arrays"),
)


def add_arguments(parser: Parser) -> None:
    """Adds PROBLEM, `--case`, and a flag for each key whose name the command has not taken."""
    parser.add_argument("problem", nargs="?", metavar="PROBLEM")
    parser.add_argument("--case", metavar="NAME", help="which case of PROBLEM, by name or number")
    parser.add_argument("--op", choices=OPS, help="the function (default: what the flags imply)")
    parser.add_argument("--gradient", metavar="NAME", help="the backward pass for x, w, bias, ...")
    keys = []
    for field in (
        field for kind in (*KINDS.values(), Numerics) for field in dataclasses.fields(kind)
    ):
        if field.name in _NO_FLAG or field.name in parser.flags:
            continue
        keys.append(field.name)
        if field.type in (bool, bool | None):
            parser.add_switch(f"--{field.name}", help=argparse.SUPPRESS)
        else:
            read: Callable[[str], object] = str if field.type in (str, str | None) else _value
            parser.add_argument(f"--{field.name}", type=read, help=argparse.SUPPRESS)
    parser.set_defaults(keys=keys)


def add_pattern(parser: Parser) -> None:
    help = f"the data (default: {data.EXACT_SUMS} for sums of over 1024 terms, else normal)"
    parser.add_argument("--pattern", choices=(data.EXACT_SUMS, *data.PATTERNS), help=help)


def _value(text: str) -> object:
    """Reads TOML, in which a list needs no brackets and a word no quotes."""
    with contextlib.suppress(RecursionError, ValueError):
        return tomllib.loads(f"value = {text}")["value"]
    with contextlib.suppress(RecursionError, ValueError):
        return tomllib.loads(f"value = [{text}]")["value"]
    return [_value(each.strip()) for each in text.split(",")] if "," in text else text


def given_keys(options: argparse.Namespace) -> Keywords:
    names = ("op", "gradient", *options.keys)
    return {key: value for key in names if (value := getattr(options, key)) is not None}


def one_case(source: str | None, choice: str | None) -> Problem | None:
    """Returns the only case of PROBLEM, or the one that `--case` names."""
    if len(cases := chosen_cases(source, choice)) > 1:
        raise InputError(
            f"{source} has {len(cases)} cases; pass --case with a number, or a name such as "
            f"{cases[0].name!r}."
        )
    return next(iter(cases), None)


def chosen_cases(source: str | None, choice: str | None) -> list[Problem]:
    """Returns the cases of PROBLEM, or the one that `--case` names. Without one there are none."""
    if source is None:
        if choice:
            raise InputError(f"--case={choice} chooses from a PROBLEM; pass one.")
        return []
    cases = config.load(source)
    names = [case.name for case in cases]
    if choice in names:
        return [cases[names.index(choice)]]
    if choice and choice in map(str, range(1, len(cases) + 1)):
        return [cases[int(choice) - 1]]
    if choice is not None:
        raise InputError(
            f"--case={choice!r} is not in {source}; pass a number from 1 to {len(cases)}, or a "
            f"name such as {checks.nearest(choice, names, cutoff=0)!r}."
        )
    return cases
