"""Digests of arrays, and the JSON file that holds those of a config."""

import hashlib
import json
import pathlib
from collections.abc import Sequence

import numpy as np

from jaxconv import store
from jaxconv.check.errors import located
from jaxconv.check.problems import Problem
from jaxconv.sweep import config
from jaxconv.sweep.results import Record

FORMAT, FORMAT_VERSION = "jaxconv-digests", 1
SUFFIX = ".digests.json"
type Digests = dict[str, dict[str, str]]  # By pattern, and then by array.
type Table = dict[str, Digests]  # By case.


def of(*arrays: np.ndarray) -> str:
    """Returns the first 16 hex digits of the SHA-256 of the arrays' row-major bytes."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def new_file(flag: str, name: str) -> pathlib.Path:
    """Returns a path, having checked before any work is done that writing there loses nothing."""
    with located(f"{flag}={name}"):
        if (path := pathlib.Path(name)).exists():
            raise ValueError("it already exists; remove it, or name another file.")
        if not path.parent.is_dir():
            raise ValueError(f"it is in no folder that exists; create {path.parent}.")
    return path


def write(path: pathlib.Path, table: Table) -> None:
    """Writes a new file whole, or leaves none."""
    document = {"format": FORMAT, "version": FORMAT_VERSION, "cases": table}
    with located(str(path)):
        path.touch(exist_ok=False)
        try:
            path.write_text(json.dumps(document, indent=1, sort_keys=True) + "\n", "utf-8")
        except OSError:
            path.unlink()
            raise


def read(name: str, problems: Sequence[Problem]) -> Table:
    """Returns a file's digests, which must be for just these cases and their patterns."""
    path = config.find(name, SUFFIX)
    with located(str(path)):
        try:
            document = json.loads(path.read_bytes())
        except (RecursionError, ValueError) as error:
            raise ValueError(
                f"this is not JSON ({error}); write it with `jaxconv digests`."
            ) from None
        if not store.matches(document, {"format": FORMAT}):
            raise ValueError("this is not a file of digests; write one with `jaxconv digests`.")
        if document.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"version={document.get('version')!r}, but this jaxconv reads version "
                f"{FORMAT_VERSION}; upgrade jaxconv, or write the file again."
            )
        if not store.matches(table := document.get("cases"), {str: {str: {str: str}}}):
            raise ValueError("it is damaged; write it again with `jaxconv digests`.")
        wanted = {(each.name, pattern) for each in problems for pattern in each.patterns}
        stored = {(case, pattern) for case in table for pattern in table[case]}
        if odd := wanted - stored or stored - wanted:
            case, pattern = min(odd)
            fault = "no digests" if odd <= wanted else "digests that the config would never check,"
            raise ValueError(
                f"it has {fault} for case {case!r} on {pattern!r} data; write it again from this "
                "config."
            )
        return table


def mismatch(actual: Digests, stored: Digests) -> str | None:
    """Returns the first of a run's digests that is not the stored one."""
    for pattern, digests in actual.items():
        for name, digest in digests.items():
            if digest != (wanted := stored[pattern].get(name)):
                hint = ", so the case is not the one that was stored" if name == "inputs" else ""
                return f"{pattern} {name}: the digest is {digest}, not {wanted}{hint}"
    return None


def never_produced(stored: Table, records: Sequence[Record]) -> list[str]:
    """Returns the stored digests that no implementation produced, so that nothing checked them."""

    def listed(case: str, digests: Digests) -> list[str]:
        return [f"{case!r}, {pattern} {name}" for pattern in digests for name in digests[pattern]]

    produced = {each for record in records for each in listed(record["name"], record["digests"])}
    return [each for case in stored for each in listed(case, stored[case]) if each not in produced]


def why_not_shared(records: Sequence[Record]) -> str | None:
    """Returns which implementations disagree, as a file holds one set of digests for each case."""
    first: dict[str, Record] = {}
    for record in (each for each in records if each["digests"]):
        other = first.setdefault(record["name"], record)
        if other["digests"] != record["digests"]:
            return (
                f"{other['implementation']} and {record['implementation']} give other bits on "
                f"{record['name']!r}; list one of them in `implementations`"
            )
    return None
