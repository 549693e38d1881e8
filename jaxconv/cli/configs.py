"""Lists the bundled configs."""

import argparse

from jaxconv.cli.parser import Parser
from jaxconv.sweep import config


def add_arguments(parser: Parser) -> None:
    """Adds nothing, as this command has no arguments."""


def run(options: argparse.Namespace) -> int:
    for name, path in config.bundled().items():
        print(f"{name:18}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}")
    return 0
