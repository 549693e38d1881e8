"""Reads the files that people write by hand, with errors that show what to correct."""

import pathlib
import re
import tomllib
from typing import Any


def read(path: pathlib.Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text; save it as UTF-8.") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML. An error quotes its line, so that a no-break space, say, can be seen."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if place := re.search(r"\(at line (\d+), column \d+\)$", str(error)):
            line = text.split("\n")[int(place[1]) - 1]
            fix = f"correct the line {line[:100]!r}"
        else:
            fix = "finish the last value, or close the bracket or quote that is open"
        raise ValueError(f"this is not TOML: {error}; {fix}.") from None


def parse_number(name: str, text: str) -> float:
    """Returns the finite number that an option holds."""
    if not re.fullmatch(r"[-+]?(\d{1,20}\.?\d{0,40}|\.\d{1,40})([eE][-+]?\d\d?)?", text, re.ASCII):
        raise ValueError(f"{name} has {text[:40]!r}, which is not a number; pass one such as 0.5.")
    return float(text)
