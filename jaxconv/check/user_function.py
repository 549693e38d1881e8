"""Loads and calls a user's kernel, which is named "module:function"."""

import functools
import importlib
import inspect
import os
import pathlib
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxconv.check import tensors
from jaxconv.spec import checks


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


def _parameters(name: str) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(load(name)).parameters
    except ValueError:  # A compiled function may have no signature.
        return None


def not_taken(name: str, keywords: Iterable[str]) -> list[str]:
    """Returns those of the keywords that the function does not take."""
    parameters = _parameters(name)
    if parameters is None or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return []
    return [keyword for keyword in keywords if keyword not in parameters]


def is_backward(name: str) -> bool:
    """Returns whether it is a backward kernel, which is one with a parameter `dy`."""
    return "dy" in (_parameters(name) or ())


def is_streaming(name: str) -> bool:
    return "history" in (_parameters(name) or ())


def takes_torch(name: str) -> bool:
    """Returns whether any of its parameters is annotated as PyTorch's `Tensor`."""
    annotations = (str(each.annotation) for each in (_parameters(name) or {}).values())
    return any(re.search(r"(^|torch\.)Tensor\b", each) for each in annotations)


def _copied(name: str, value: object) -> object:
    """Returns a row-major copy of an array, of the kind that the function takes."""
    if not isinstance(value, np.ndarray | jax.Array) or isinstance(value, jax.core.Tracer):
        return value
    array = np.array(value, order="C")
    return tensors.to_torch(array) if takes_torch(name) else array


def call(
    name: str,
    positional: Iterable[object],
    keywords: Mapping[str, object],
    as_they_are: Mapping[str, object] | None = None,
) -> Any:
    """Calls it with the keywords that it takes, and copies of the arrays."""
    refused = not_taken(name, keywords)
    taken = {key: _copied(name, value) for key, value in keywords.items() if key not in refused}
    arguments = [_copied(name, value) for value in positional]
    try:
        return load(name)(*arguments, **taken | dict(as_they_are or {}))
    except SystemExit as error:
        raise RuntimeError(f"{name} called exit({error.code!r})") from None


def as_array(name: str, result: object) -> jax.Array | np.ndarray:
    """Returns what the function returned, as a JAX array or a NumPy copy."""
    if isinstance(result, jax.Array):
        return result
    if not hasattr(result, "shape"):
        raise TypeError(f"{name} returned {result!r:.60}; return a NumPy, JAX or PyTorch array.")
    return np.array(tensors.to_numpy(result))  # It may use its buffer again.


def backward(
    name: str,
    operands: Mapping[str, Any],
    keywords: Mapping[str, object],
    dy: np.ndarray,
    stated: Sequence[str] | None,
) -> dict[str, Any]:
    """Calls a backward kernel, and returns its gradients by the names of their arrays.

    A single array is the gradient of the one operand that it does not take, or of the bias if it
    takes neither, or else the one that is `stated`.
    """
    arrays = [key for key, each in operands.items() if hasattr(each, "shape")]
    shapes = {f"{key}_shape": operands[key].shape for key in arrays}
    result = call(name, (), {**operands, **keywords, **shapes, "dy": dy})
    if isinstance(result, Mapping):
        names = {f"d{key}": key for key in (*arrays, "bias", "residual", "gamma", "frequency")}
        checks.known_keys(result, names)
        return {
            names[key]: as_array(name, each) for key, each in result.items() if each is not None
        }
    lacking = not_taken(name, arrays)
    found = ["bias"] if lacking == arrays else lacking or stated or ()
    if len(found) != 1 or isinstance(result, tuple | list):
        raise TypeError(
            f"{name} does not say which gradient it returned; return a dict, such as "
            "{'dx': dx, 'dw': dw}."
        )
    return {found[0]: as_array(name, result)}


def autograd(
    name: str, operands: Mapping[str, Any], keywords: Mapping[str, Any], dy: np.ndarray, of: str
) -> np.ndarray:
    """Returns one gradient of a PyTorch function."""
    arguments = {**operands, **keywords}
    arguments[of] = leaf = tensors.to_torch(np.array(arguments[of], order="C")).requires_grad_()
    y = call(name, [arguments.pop(key) for key in operands], arguments)
    if not getattr(y, "requires_grad", False):
        raise NotImplementedError(f"autograd cannot follow it; drop the check of {of}'s gradient")
    # For complex arrays, PyTorch's gradients and cotangents are the conjugates of JAX's.
    conjugate = np.conj if np.iscomplexobj(dy) else np.asarray
    y.backward(tensors.to_torch(np.array(conjugate(dy), order="C")).to(y.device))
    return conjugate(tensors.to_numpy(leaf.grad))
