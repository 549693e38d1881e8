"""Digests of arrays, and the JSON file that holds those of a config."""

import hashlib
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxconv.sweep import config
from jaxconv.sweep.case import Case
from jaxconv.sweep.config import ConfigError

FORMAT = "jaxconv-digests"
FORMAT_VERSION = 1
SUFFIX = ".digests.json"
type Digests = dict[str, dict[str, str]]  # By pattern, and then by array.
type Table = dict[str, Digests]  # By case.


def of(*arrays: np.ndarray) -> str:
    """The first 16 hex digits of the SHA-256 of the arrays' row-major bytes."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def new_file(flag: str, name: str) -> pathlib.Path:
    """Checks, before any work is done, that writing there would lose nothing."""
    path = pathlib.Path(name)
    if path.exists():
        raise ConfigError(f"{flag}={name} already exists; remove it, or name another file.")
    if not path.parent.is_dir():
        raise ConfigError(f"{flag}={name} is in no folder that exists; create {path.parent}.")
    return path


def write(path: pathlib.Path, table: Table) -> None:
    document = {"format": FORMAT, "version": FORMAT_VERSION, "cases": table}
    with config.located(str(path)), path.open("x", encoding="utf-8") as file:
        file.write(json.dumps(document, indent=1, sort_keys=True) + "\n")


def read(name: str, cases: Sequence[Case]) -> Table:
    """A file, given by path or by a bundled config's name, that has all these cases."""
    path = config.find(name, SUFFIX)
    with config.located(str(path)):
        try:
            document = json.loads(path.read_bytes())
        except (RecursionError, ValueError) as error:
            raise ValueError(
                f"this is not JSON ({error}); write it with `jaxconv digests`."
            ) from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("this is not a file of digests; write one with `jaxconv digests`.")
        if document.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"version={document.get('version')!r}, but this jaxconv reads version "
                f"{FORMAT_VERSION}; upgrade jaxconv, or write the file again."
            )
        table: Any = document.get("cases")
        if not _holds_text(table, depth=3):
            raise ValueError("it is damaged; write it again with `jaxconv digests`.")
        for case in cases:
            if missing := [each for each in case.patterns if each not in table.get(case.name, ())]:
                raise ValueError(
                    f"it has no digests for case {case.name!r} on {missing[0]!r} data; write it "
                    "again from this config."
                )
        return table


def _holds_text(value: Any, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, str)
    return isinstance(value, dict) and all(_holds_text(each, depth - 1) for each in value.values())


def mismatch(actual: Digests, stored: Digests) -> str | None:
    for pattern, digests in actual.items():
        for name, digest in digests.items():
            if digest != (wanted := stored[pattern].get(name)):
                hint = ", so the case is not the one that was stored" if name == "inputs" else ""
                return f"{pattern} {name}: the digest is {digest}, not {wanted}{hint}"
    return None


def why_not_shared(records: Sequence[dict[str, Any]]) -> str | None:
    """A file holds one set of digests for each case, so its implementations must agree."""
    first: dict[str, dict[str, Any]] = {}
    for record in (each for each in records if each["digests"]):
        other = first.setdefault(record["name"], record)
        if other["digests"] != record["digests"]:
            return (
                f"{other['implementation']} and {record['implementation']} give other bits on "
                f"{record['name']!r}; list one of them in `implementations`"
            )
    return None
