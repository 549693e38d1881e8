"""The error that a command reports for bad input."""

import contextlib
from collections.abc import Iterator

_CAUSES = (NotImplementedError, OSError, OverflowError, RecursionError, TypeError, ValueError)


class InputError(Exception):
    """A config, flag or file cannot be used. The message is for the user."""


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Turns an error in reading some input into an `InputError` that says which input it was."""
    try:
        yield
    except (InputError, *_CAUSES) as error:
        raise InputError(f"{where}: {error}") from None
