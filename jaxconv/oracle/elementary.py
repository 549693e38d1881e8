"""The oracle's elementary functions: NumPy's and SciPy's in float64, rounded once."""

import importlib
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.oracle.rounding import store, widen
from jaxconv.spec import checks, formats


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # For one exponent of 0.5, NumPy takes a square root, whose special values differ.
    return np.power(*(np.array(each) for each in np.broadcast_arrays(x, y)))


def logistic(x: np.ndarray) -> np.ndarray:
    return np.where(x < -1, 1 / (1 + np.exp(-x)), 0.5 + 0.5 * np.tanh(x / 2))


def special(name: str) -> Callable[..., np.ndarray]:
    """Returns a function of `scipy.special`, whose slow import waits for the first call."""
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


# By their names in `jax.lax`.
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "cos": np.cos,
    "cosh": np.cosh,
    "div": np.divide,
    "erf": special("erf"),
    "erf_inv": lambda x: np.copysign(special("erfinv")(x), x),
    "erfc": special("erfc"),
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "logistic": logistic,
    "pow": _power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "tan": np.tan,
    "tanh": np.tanh,
}


@np.errstate(all="ignore")
def elementary(name: str, x: ArrayLike, *others: ArrayLike) -> np.ndarray:
    """Returns the function of `jax.lax` that has this name, rounded once to the type of x."""
    function = FUNCTIONS[checks.choice("name", name, FUNCTIONS)]
    dtype = formats.array_dtype("x", np.asarray(x), ("float32", *formats.HALF_DTYPES))
    return store(function(*map(widen, (x, *others))), dtype)
