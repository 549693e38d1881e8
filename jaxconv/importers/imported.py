"""A problem that was written for another tool."""

import dataclasses
from collections.abc import Callable

from jaxconv.check.problems import ConvProblem, Keywords, Problem


class Unsupported(Exception):
    """The other tool takes this, and jaxconv does not. The message names the feature."""


@dataclasses.dataclass(frozen=True)
class Imported:
    """The keys of a case, and the line that they came from.

    Attributes:
      direction: The passes that it asks for, if the name in `fields` leaves them out.
    """

    fields: Keywords
    kind: type[Problem] = ConvProblem
    direction: str = ""
    where: str = ""


@dataclasses.dataclass(frozen=True)
class Refused:
    """A line that gives no case: it is wrong, or else it needs a feature that jaxconv lacks."""

    where: str
    reason: str
    is_unsupported: bool = False

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


def attempt[**P](
    where: str, parse: Callable[P, Imported | None], *args: P.args, **kwargs: P.kwargs
) -> list[Imported | Refused]:
    """Returns the problem that `parse` finds, if there is one, or the reason for refusing it."""
    try:
        problem = parse(*args, **kwargs)
    except (Unsupported, TypeError, ValueError) as error:
        return [Refused(where, str(error), isinstance(error, Unsupported))]
    return [dataclasses.replace(problem, where=where)] if problem else []
