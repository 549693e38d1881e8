"""Resumable JSON Lines files, which hold a sweep's results and tuning records."""

import codecs
import dataclasses
import json
import os
import pathlib
from collections.abc import Callable
from typing import Any


class WriteError(OSError):
    """A record could not be saved. Those before it are whole."""


def matches(value: object, schema: object) -> bool:
    """Returns whether a JSON value fits a schema.

    A schema is a type, a predicate, a constant, a tuple of alternatives, or a dict of schemas for
    the keys that must be there. In a dict, the key `str` stands for every key.
    """
    if isinstance(schema, type):
        return isinstance(value, schema)
    if isinstance(schema, tuple):
        return any(matches(value, each) for each in schema)
    if isinstance(schema, dict):
        if not isinstance(value, dict):
            return False
        by_key = dict.fromkeys(value, schema[str]) if str in schema else schema
        return all(key in value and matches(value[key], each) for key, each in by_key.items())
    return schema(value) if callable(schema) else value == schema


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-100 < value < 1e100


def require(fields: dict[str, Any], key: str, schema: object, wanted: str) -> None:
    """Raises ValueError, with what to say of the line, unless a field fits its schema."""
    if key not in fields:
        raise ValueError(f"lacks the key {key!r}")
    if not matches(fields[key], schema):
        raise ValueError(f"has {key}={fields[key]!r:.200}, not {wanted}")


@dataclasses.dataclass(frozen=True)
class Format[Record]:
    """A kind of record. `parse` makes one from a line's fields, or raises as `require` does."""

    name: str
    version: int
    parse: Callable[[dict[str, Any]], Record]

    def read(self, path: pathlib.Path) -> tuple[list[Record], list[str]]:
        """Returns the whole records in a file, and what is wrong with each of its other lines."""
        return self.parse_lines(path.read_bytes())

    def parse_lines(self, content: bytes) -> tuple[list[Record], list[str]]:
        records, faults = [], []
        for number, line in enumerate(content.splitlines(), start=1):
            try:
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    records.append(self._parse_line(line))
            except RecursionError:
                faults.append(f"line {number} is nested too deeply")
            except ValueError as error:
                faults.append(f"line {number} {error}")
        return records, faults

    def _parse_line(self, line: bytes) -> Record:
        try:
            fields = json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError("is not UTF-8 text") from None
        except json.JSONDecodeError as error:  # Its own text would say line 1.
            place = f"column {error.colno}, {error.doc[error.pos :][:20]!r}"
            raise ValueError(f"is not JSON ({error.msg}: {place})") from None
        except ValueError:
            raise ValueError("has a number with too many digits") from None
        if not isinstance(fields, dict):
            raise ValueError(f"is not a JSON object but {fields!r:.20}")
        require(fields, "format", self.name, repr(self.name))
        require(fields, "version", self.version, str(self.version))
        return self.parse(fields)


class Store[Record]:
    """A file that records are appended to, each safely on disk before the next is made.

    It only ever grows, apart from dropping a last line that an interruption cut short. Nothing is
    written before `open`, so that the caller can first look at the `records` and `faults`.
    """

    def __init__(self, path: pathlib.Path, format: Format[Record]) -> None:
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        self.path, self._format = path, format
        self._content = path.read_bytes() if path.exists() else b""
        self.is_empty = not self._content
        opening = json.dumps({"format": format.name})[:-1].encode()
        self.has_own_lines = opening in self._content
        last = self._content.rpartition(b"\n")[2]
        if last[: len(opening)] == opening[: len(last)] and not _is_json(last):
            self._content = self._content.removesuffix(last)
        self.records, self.faults = format.parse_lines(self._content)

    def open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(len(self._content))
            if self._content and not self._content.endswith(b"\n"):
                file.write(b"\n")

    def append(self, fields: dict[str, Any]) -> None:
        header = {"format": self._format.name, "version": self._format.version}
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(header | fields, allow_nan=False) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise WriteError(f"{self.path} cannot be written ({error})") from None


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (RecursionError, ValueError) as error:
        return not isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
    return True
