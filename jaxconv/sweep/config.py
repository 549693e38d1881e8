"""Finds, reads and writes configs: TOML files whose cases are problems."""

import collections
import dataclasses
import itertools
import json
import math
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxconv.check.errors import InputError, located
from jaxconv.check.problems import KINDS, Keywords, Problem
from jaxconv.importers import reader, text_files
from jaxconv.spec import checks

FORMAT_VERSION = 1
MOST_CASES = 10_000
_TOML_START = re.compile(rf"^[ \t]*(\[+ *|)({'|'.join(KINDS)}|defaults)s? *[]=]", re.M)
type Grid = dict[str, list[Any]]


@dataclasses.dataclass(frozen=True)
class _Table:
    """A table of a config. `line` is where another tool's problem came from, if it is one."""

    kind: type[Problem]
    keys: object
    line: str | None = None


def bundled(suffix: str = ".toml") -> dict[str, pathlib.Path]:
    """Returns the package's configs, or its files with another suffix, by name."""
    paths = pathlib.Path(__file__).parents[1].glob(f"configs/*{suffix}")
    return {path.name.removesuffix(suffix): path for path in sorted(paths)}


def find(name: str, suffix: str = ".toml") -> pathlib.Path:
    """Returns the file that has this path, or else the bundled one that has this name."""
    path, configs = pathlib.Path(name), bundled(suffix)
    if os.path.exists(name) and not path.is_dir():
        return path
    # A missing file in some other folder is a mistake, not a request for a bundled one.
    if path.parent.name in ("", "configs") and path.name.removesuffix(suffix) in configs:
        return configs[path.name.removesuffix(suffix)]
    raise InputError(
        f"{name!r} is not a file or a bundled {suffix} file; the bundled ones are "
        f"{', '.join(configs)}."
    )


def load(
    name: str, on_unsupported: reader.OnUnsupported = None, defaults: Sequence[str] = ()
) -> list[Problem]:
    """Returns every case of a config, given by path or bundled name, with its grids expanded.

    It may instead be another tool's problems, or a file of them. `defaults` are lines of TOML that
    replace keys of its `[defaults]`.
    """
    if not os.path.exists(name) and not name.endswith(".toml") and reader.recognises(name):
        with located(name if len(name) < 60 else f"{name[:57]}..."):
            return _cases({"case": [{"problem": name}]}, pathlib.Path(), on_unsupported, defaults)
    path = find(name)
    with located(str(path)):
        text = text_files.read(path)
        is_toml = path.suffix == ".toml" or _TOML_START.search(text) or not reader.recognises(text)
        document = text_files.parse_toml(text) if is_toml else {"case": [{"problem": text}]}
        return _cases(document, path.parent, on_unsupported, defaults)


def as_toml(problem: Problem) -> str:
    """Returns a config that holds just this problem."""
    heading = next(name for name, kind in KINDS.items() if type(problem) is kind)
    lines = (f"{key} = {_toml(value)}" for key, value in stated_keys(problem).items())
    return "\n".join([f"version = {FORMAT_VERSION}", "", f"[[{heading}]]", *lines, ""])


def stated_keys(problem: Problem) -> Keywords:
    """Returns the keys of its definition that a config can hold, as TOML has no null."""
    keys = problem.definition().items()
    return {key: value for key, value in keys if value is not None and key in problem.config_keys()}


def _toml(value: object) -> str:
    if isinstance(value, dict):  # Anything else is written as in JSON.
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _cases(
    document: Keywords,
    folder: pathlib.Path,
    on_unsupported: reader.OnUnsupported,
    default_lines: Sequence[str],
) -> list[Problem]:
    checks.known_keys(document, ("version", "defaults", *KINDS))
    version = document.get("version", FORMAT_VERSION)
    if not checks.is_integer(version) or version != FORMAT_VERSION:
        raise ValueError(
            f"version={version!r}, but this jaxconv reads only version = {FORMAT_VERSION}."
        )
    tables = {heading: document.get(heading, []) for heading in KINDS}
    if not all(isinstance(each, list) for each in tables.values()) or not any(tables.values()):
        raise ValueError(
            "there are no cases; start each with a line [[case]], in double brackets, or with "
            f"{', '.join(f'[[{heading}]]' for heading in list(KINDS)[1:])}."
        )
    named = [
        (f"{heading} {number}", table)
        for heading, kind in KINDS.items()
        for number, table in enumerate(_tables(kind, tables[heading], folder, on_unsupported), 1)
    ]
    kinds = dict.fromkeys(table.kind for _, table in named)
    keys = [key for kind in kinds for key in kind.default_keys()]
    with located("[defaults]"):
        defaults = _alternatives(document.get("defaults", {}), keys)
    for line in default_lines:
        with located(f"--defaults={line!r}"):
            defaults |= _alternatives(text_files.parse_toml(line), keys)
    grids = [(table, _grid(table.kind, table.keys, name, defaults)) for name, table in named]
    sizes = [math.prod(map(len, grid.values())) for _, grid in grids]
    if sum(sizes) > MOST_CASES:
        largest = grids[sizes.index(max(sizes))][1]["name"][0]
        raise ValueError(
            f"the grids make {sum(sizes):,} cases, over the limit of {MOST_CASES:,}; shorten their "
            f"lists or split the config. Case {largest!r} makes {max(sizes):,}."
        )
    cases = _build(grids, on_unsupported)
    name, count = collections.Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} cases are named {name!r}; rename one, or drop the repeated value."
        )
    return cases


def _tables(
    kind: type[Problem],
    tables: list[object],
    folder: pathlib.Path,
    on_unsupported: reader.OnUnsupported,
) -> Iterator[_Table]:
    for table in tables:
        if kind is KINDS["case"] and isinstance(table, dict) and "problem" in table:
            yield from _imported(table, folder, on_unsupported)
        else:
            yield _Table(kind, table)


def _imported(
    table: Keywords, folder: pathlib.Path, on_unsupported: reader.OnUnsupported
) -> Iterator[_Table]:
    """Yields a table for each problem in its `problem` key.

    Its own keys override theirs, in the kinds of problem that have those keys.
    """
    problems = reader.problems(table["problem"], folder, MOST_CASES, on_unsupported)
    given = {key: value for key, value in table.items() if key not in ("problem", "name")}
    kinds = dict.fromkeys(problem.kind for problem in problems)
    own = _alternatives(given, [key for kind in kinds for key in kind.config_keys()])
    # A line's direction is both `checks` and `gradients`, so other checks replace all of it.
    replaced = {*own, "gradients"} if "checks" in own else {*own}
    for problem in problems:
        fields = {key: value for key, value in problem.fields.items() if key not in replaced}
        fields["name"] = f"{table.get('name', '')} {fields['name']}".strip()
        grid = {key: values for key, values in own.items() if key in problem.kind.config_keys()}
        yield _Table(problem.kind, fields | {"grid": grid}, problem.where)


def _grid(kind: type[Problem], table: object, name: str, defaults: Grid) -> Grid:
    """Returns a case's alternatives for each key, with those defaults that its kind has."""
    name = table.get("name", name) if isinstance(table, dict) else name
    with located(f"case {name!r}"):
        if not isinstance(name, str):
            raise TypeError("name must be a string; put it in quotes.")
        grid = {key: values for key, values in defaults.items() if key in kind.default_keys()}
        grid |= _alternatives(table, kind.config_keys()) | {"name": [name]}
        if missing := [key for key in kind.required_keys() if key not in grid]:
            raise ValueError(f"{', '.join(missing)} must be given, here or in [defaults].")
    return grid


def _alternatives(table: object, keys: list[str]) -> Grid:
    """Returns each key's values: one for a plain key, and several for a key under `grid`."""
    if not isinstance(table, dict) or not isinstance(grid := table.get("grid", {}), dict):
        raise TypeError("expected a table of keys, with lists of values in its `grid` table.")
    checks.known_keys(table, [*keys, "grid"])
    checks.known_keys(grid, [key for key in keys if key != "name"])
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise ValueError(f"grid.{key}={values!r}; pass a list of one or more values.")
        if key in table:
            raise ValueError(f"{key} is given both on its own and in the grid; keep one.")
    return {key: [value] for key, value in table.items() if key != "grid"} | grid


def _build(grids: list[tuple[_Table, Grid]], on_unsupported: reader.OnUnsupported) -> list[Problem]:
    """Returns the cases. `on_unsupported` is told of imported ones that are impossible here."""
    cases, refused = [], []
    for table, grid in grids:
        for fields in _combinations(grid):
            try:
                with located(f"case {fields['name']!r}"):
                    case = table.kind(**fields)
                if table.line and on_unsupported:
                    case.require_memory()
                cases.append(case)
            except (InputError, MemoryError) as error:
                if not table.line:
                    raise
                refused.append(f"{table.line}: {error}")
    if cases and on_unsupported:
        for each in refused:
            on_unsupported(each)
    elif refused:
        raise InputError(f"{refused[0]} ({reader.SKIP_HINT})" if cases else refused[0])
    return cases


def _combinations(grid: Grid) -> Iterator[Keywords]:
    for values in itertools.product(*grid.values()):
        fields = dict(zip(grid, values, strict=True))
        varied = [f"{key}={_label(value)}" for key, value in fields.items() if len(grid[key]) > 1]
        yield fields | {"name": " ".join([fields["name"], *varied])}


def _label(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_label(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_label, value)) + "]"
    return str(value).lower() if isinstance(value, bool) else str(value)
