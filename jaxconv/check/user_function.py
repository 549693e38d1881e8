"""Loads and calls a user's kernel, which is named "module:function"."""

import functools
import importlib
import inspect
import os
import pathlib
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np


def is_named(implementation: object) -> bool:
    return isinstance(implementation, str) and ":" in implementation


@functools.cache
def load(name: str) -> Callable[..., Any]:
    """Returns the function. Its module may be in the working directory, or be a .py file's path."""
    source, _, attribute = name.rpartition(":")
    is_path = source.endswith(".py")
    sys.path.append(str(pathlib.Path(source).absolute().parent) if is_path else os.getcwd())
    try:
        names = runpy.run_path(source) if is_path else vars(importlib.import_module(source))
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"{name!r} cannot be loaded ({type(error).__name__}: {error}); name a module or a .py "
            "file, then a colon and a function."
        ) from None
    if not callable(function := names.get(attribute)):
        raise ValueError(f"{source!r} has no function {attribute!r}; check {name!r}.")
    return function


def check_loads(name: str) -> None:
    """As `load`, for a child process, which could not send the function back."""
    load(name)


def not_taken(name: str, keywords: Iterable[str]) -> list[str]:
    """Returns those of the keywords that the function does not take."""
    try:
        parameters = inspect.signature(load(name)).parameters
    except ValueError:  # A compiled function may have no signature.
        return []
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return []
    return [keyword for keyword in keywords if keyword not in parameters]


def call(
    name: str, positional: Iterable[object], keywords: Mapping[str, object]
) -> jax.Array | np.ndarray:
    """Calls it with the keywords that it takes, and row-major copies of the arrays."""

    def copied(value: object) -> object:
        is_concrete = isinstance(value, np.ndarray | jax.Array) and not isinstance(
            value, jax.core.Tracer
        )
        return np.array(value, order="C") if is_concrete else value

    refused = not_taken(name, keywords)
    taken = {key: copied(value) for key, value in keywords.items() if key not in refused}
    try:
        result = load(name)(*map(copied, positional), **taken)
    except SystemExit as error:
        raise RuntimeError(f"{name} called exit({error.code!r})") from None
    if isinstance(result, jax.Array):
        return result
    if not hasattr(result, "shape"):
        raise TypeError(f"{name} returned {result!r:.60}; return a NumPy or JAX array.")
    return np.array(result)  # It may use its buffer again.
