"""Recognises which tool some text is for, and reads its problems as the keys of a config."""

import collections
import itertools
import math
import os
import pathlib
from collections.abc import Callable

from jaxconv.check.problems import Keywords
from jaxconv.importers import benchdnn, miopen, text_files

# Real layers are large, so beyond this many products the oracle checks a sample.
_MOST_PRODUCTS, _SAMPLES = 2**32, 256
_MOST_LISTED = 10
type OnUnsupported = Callable[[str], None] | None


def recognises(text: str) -> bool:
    return miopen.recognises(text) or benchdnn.recognises(text)


def tables(
    source: object, folder: pathlib.Path, most: int, on_unsupported: OnUnsupported
) -> list[Keywords]:
    """Returns each distinct problem in `source`, which is their text or the name of a file.

    An unsupported one is an error, unless `on_unsupported` is given to report it.
    """
    if not isinstance(source, str):
        raise TypeError(f"problem={source!r}; pass a command line, a descriptor or a file's name.")
    if os.path.isfile(path := folder / source):
        source, folder = text_files.read(path), path.parent
    if not recognises(source):
        raise ValueError(
            f"{source[:60]!r} is not a file, a MIOpenDriver command or a benchdnn descriptor; "
            "check its spelling."
        )
    reader = miopen.read(source) if miopen.recognises(source) else benchdnn.read(source, folder)
    found = list(itertools.islice(reader, most + 1))
    if len(found) > most:
        raise ValueError(f"there are over {most:,} problems; split them up.")
    refused = [*dict.fromkeys(f"{e.where}: {e.unsupported}" for e in found if e.unsupported)]
    distinct = {repr(each.fields): each.fields for each in found if not each.unsupported}
    if refused and not (distinct and on_unsupported):
        fix = " (`sweep --skip_unsupported` runs the rest)" if distinct else ""
        if len(refused) > _MOST_LISTED:
            refused[_MOST_LISTED:] = [f"and {len(refused) - _MOST_LISTED} more"]
        raise ValueError("\n  ".join([f"jaxconv does not support these{fix}:", *refused]))
    for each in refused:
        assert on_unsupported is not None
        on_unsupported(each)
    if not distinct:
        raise ValueError("there are no problems in it; add a descriptor or a command.")
    seen = collections.Counter[str]()
    for fields in distinct.values():
        seen[name := fields["name"]] += 1
        fields["name"] = name if seen[name] == 1 else f"{name} ({seen[name]})"
        sizes = (fields["batch"], fields["in_channels"], fields["out_channels"])
        if math.prod((*sizes, *fields["size"], *fields["kernel"])) > _MOST_PRODUCTS:
            fields["samples"] = _SAMPLES
    return list(distinct.values())
