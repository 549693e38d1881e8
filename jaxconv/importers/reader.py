"""Reads the problems in some text, each line by its own tool, and names them."""

import collections
import dataclasses
import itertools
import math
import os
import pathlib
from collections.abc import Callable, Iterator, Sequence

from jaxconv.check.problems import ConvProblem, Keywords
from jaxconv.importers import benchdnn, commands, miopen, text_files, verbose
from jaxconv.importers.imported import Imported, Refused, attempt

# Real layers are large, so beyond this many products the oracle checks a sample.
_MOST_PRODUCTS, _SAMPLES = 2**32, 256
_MOST_LISTED = 10
SKIP_HINT = "`sweep --skip_unsupported` runs the rest"
type OnUnsupported = Callable[[str], None] | None


def recognises(text: str) -> bool:
    return commands.are_in(text)


def problems(
    source: object, folder: pathlib.Path, most: int, on_unsupported: OnUnsupported
) -> list[Imported]:
    """Returns each distinct problem in `source`, which is their text or the name of a file.

    One that is unsupported or cannot be read is an error, unless `on_unsupported` is given to
    report it.
    """
    if not isinstance(source, str):
        raise TypeError(f"problem={source!r}; pass a command line, a descriptor or a file's name.")
    if os.path.isfile(path := folder / source):
        source, folder = text_files.read(path), path.parent
    if not recognises(source):
        raise ValueError(
            f"{source[:60]!r} is not a file, a MIOpenDriver command, a benchdnn descriptor or an "
            "ONEDNN_VERBOSE line; check its spelling."
        )
    found = list(itertools.islice(_read(source, folder), most + 1))
    if len(found) > most:
        raise ValueError(f"there are over {most:,} problems; split them up.")
    refused = list(dict.fromkeys(each for each in found if isinstance(each, Refused)))
    distinct: dict[str, Imported] = {}
    for each in found:
        if isinstance(each, Imported):
            distinct.setdefault(_identity(each), each)
    if distinct and on_unsupported:
        for each in refused:
            on_unsupported(str(each))
    elif refused:
        raise ValueError(_message(refused, has_others=bool(distinct)))
    if not distinct:
        raise ValueError(
            "there is no convolution, deconvolution or matmul in it; add one, or check any --match."
        )
    kept = list(distinct.values())
    return [
        dataclasses.replace(each, fields=each.fields | {"name": name} | _samples(each))
        for each, name in zip(kept, _names(kept), strict=True)
    ]


def _read(text: str, folder: pathlib.Path) -> Iterator[Imported | Refused]:
    run = benchdnn.Run(folder)
    seen: set[tuple[str, ...]] = set()  # A log repeats its lines at every step.
    for command in commands.find(text):
        if isinstance(command, Refused):
            yield command
            continue
        where, tool = command.where, command.tool
        if tool in ("benchdnn", "batch"):
            run = run if tool == "batch" else benchdnn.Run(folder)
            yield from run.read(where, command.words)
            continue
        words = verbose.record(command.words) if tool == "verbose" else command.words
        if words is None or (tool, *words) in seen:
            continue
        seen.add((tool, *words))
        if tool == "verbose":
            yield from attempt(where, verbose.parse, words)
        else:
            yield from attempt(where, miopen.parse, words, is_logged=tool == "miopen_log")


def _message(refused: Sequence[Refused], *, has_others: bool) -> str:
    """Returns the first mistake, or if there is none, a list of the unsupported features."""
    hint = f" ({SKIP_HINT})" if has_others else ""
    if mistake := next((each for each in refused if not each.is_unsupported), None):
        return f"{mistake}{hint}"
    listed = list(map(str, refused[:_MOST_LISTED]))
    if len(refused) > _MOST_LISTED:
        listed.append(f"and {len(refused) - _MOST_LISTED} more")
    return "\n  ".join([f"jaxconv does not support these{hint}:", *listed])


def _identity(problem: Imported, *ignored: str) -> str:
    fields = sorted(item for item in problem.fields.items() if item[0] not in ignored)
    return repr((problem.kind, fields))


def _names(problems: Sequence[Imported]) -> list[str]:
    """Returns unique names. A repeated one gets a number, or a direction if only that differs."""
    layers = [_identity(each, "checks", "gradients") for each in problems]
    directions = collections.Counter(layers)
    numbers: dict[str, dict[str, int]] = collections.defaultdict(dict)
    first_names: dict[str, str] = {}
    names = []
    for problem, layer in zip(problems, layers, strict=True):
        taken = numbers[name := problem.fields["name"]]
        number = taken.setdefault(_identity(problem, "gradients"), len(taken) + 1)
        name = name if number == 1 else f"{name} ({number})"
        first = first_names.setdefault(layer, name)
        is_one_of_several = problem.direction and directions[layer] > 1
        names.append(f"{first} {problem.direction}" if is_one_of_several else name)
    return names


def _samples(problem: Imported) -> Keywords:
    if not issubclass(problem.kind, ConvProblem):
        return {}
    fields = problem.fields
    sizes = (fields["batch"], fields["in_channels"], fields["out_channels"])
    products = math.prod((*sizes, *fields["size"], *fields["kernel"]))
    return {"samples": _SAMPLES} if products > _MOST_PRODUCTS else {}
