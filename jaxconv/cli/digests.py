"""Writes digests of the oracle's results, for `sweep --digests` to check any machine against."""

import argparse
import sys

from jaxconv.check.errors import InputError
from jaxconv.cli.parser import Parser
from jaxconv.sweep import config, digests
from jaxconv.sweep.checks import Checks


def add_arguments(parser: Parser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="as for `sweep`")
    parser.add_argument("--out", metavar="FILE", required=True, help="the new file to write")


def run(options: argparse.Namespace) -> int:
    problems, path = config.load(options.config), digests.new_file("--out", options.out)
    for problem in problems:
        problem.require_memory()
        if not problem.is_bitwise:
            raise InputError(
                f"case {problem.name!r} has no bits that every backend shares; give it "
                "numerics.accumulate = 'exact' or 'sequential', and avoid float64 activations."
            )
    table = {}
    for number, each in enumerate(problems, start=1):
        print(f"[{number}/{len(problems)}] {each.name}", file=sys.stderr)
        table[each.name] = {name: Checks(each, name).expected_digests() for name in each.patterns}
    digests.write(path, table)
    return 0
