"""A problem that was written for another tool."""

import dataclasses
from collections.abc import Callable

from jaxconv.check.problems import Keywords


class Unsupported(Exception):
    """The other tool takes this, and jaxconv does not. The message names the feature."""


@dataclasses.dataclass(frozen=True)
class Imported:
    """The keys of a `[[case]]`, or else the feature that keeps it from being one."""

    where: str
    fields: Keywords
    unsupported: str | None = None


def attempt(where: str, parse: Callable[..., Keywords], *arguments: object) -> Imported:
    """Parses one problem. An error says where it is, and an unsupported feature is recorded."""
    try:
        return Imported(where, parse(*arguments))
    except Unsupported as feature:
        return Imported(where, {}, str(feature))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
