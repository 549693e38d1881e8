"""Finds the line of the user's code that an equation came from, for error messages."""

import os
import pathlib
from collections.abc import Iterable

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

_PACKAGE = f"{pathlib.Path(__file__).parents[1]}{os.sep}"
_FRAMES = 32


def users_line(equations: Iterable[JaxprEqn]) -> str:
    """Returns the nearest line outside JAX and jaxconv, given an equation and those around it.

    An equation in a `jit` may have none of its own. If the line is an installed library's, the
    result is the library's outermost one, such as a Flax layer's, and any line that called that.
    """
    stacks = (source_info_util.summarize(each.source_info, _FRAMES) for each in equations)
    lines = (line for stack in stacks for line in reversed(stack.splitlines()))
    library: list[str] = []
    for line in lines:
        if line.startswith(_PACKAGE):
            continue
        if "-packages" + os.sep not in line:
            return ", called from ".join([*library[-1:], line])
        library.append(line)
    return library[-1] if library else "an unknown line"
